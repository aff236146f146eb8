"""Bad input is named, with its value, and the next call works.

A case is a statement, so that it is also the test's name. It sees the fields of `small` as names.
"""

import pytest
import torch

import turnout

ROUTING = [
    ("route(logits, 5)", ValueError, "top_k is 5, but there are only 4 experts"),
    ("route(logits, 0)", ValueError, "top_k.* is 0; it must be from 1 to 64"),
    ("route(logits, 2**32 + 1)", ValueError, "top_k is 4294967297"),
    ("route(logits, 2.0)", TypeError, "top_k is the float 2; pass an int"),
    ("route(logits, 2, 'tanh')", ValueError, "scoring is 'tanh'; use one of 'softmax'"),
    ("route(logits, 2, num_groups=3)", ValueError, "num_groups is 3; it must divide the 4"),
    ("route(logits, 2, num_groups=2, top_groups=3)", ValueError, "top_groups is 3"),
    ("route(logits, 3, num_groups=2)", ValueError, "top_k is 3, but .* only 2 experts"),
    ("route(logits, 2, scale=float('nan'))", ValueError, "scale is nan"),
    ("route(logits, 2, bias=logits[0, :3])", ValueError, r"bias has shape \[3\].*\[4\]"),
    ("route(logits, 2, bias=logits[0, 0])", ValueError, "bias has 0 dimensions"),
    ("route(logits.double(), 2)", TypeError, "logits has type float64"),
    ("route(logits.int(), 2)", TypeError, "logits has type int32; it must be float32 or"),
    ("route(logits.tolist(), 2)", TypeError, "logits is of type list"),
    ("route(logits[0, 0], 1)", ValueError, r"logits has shape \[\]"),
    ("plan(ids, 0)", ValueError, "num_experts is 0"),
    ("plan(ids.float(), 4)", TypeError, "ids has type float32; it must be int32 or int64"),
    ("plan(ids.short(), 4)", TypeError, "ids has type int16"),
]

WEIGHTS = [
    ("quantize(up, 'int3')", ValueError, "format is 'int3'; use one of 'int4'"),
    ("quantize(up, 'int4', 48)", ValueError, "group_size 48 .* for int4; use 32, 64, 128"),
    ("quantize(up, 'mxfp4', 64)", ValueError, "group_size 64 .* always has 32"),
    ("quantize(up, 'fp8', 32)", ValueError, "group_size 32 is not supported for fp8"),
    ("quantize(up, 'fp8', symmetric=False)", ValueError, "fp8 has no zero points"),
    ("quantize(up, 'int4', per_tensor=True)", ValueError, "per_tensor is True for int4"),
    ("quantize(up.double(), 'int4')", TypeError, "w has type torch.float64"),
    ("quantize(up[0, 0], 'int4')", ValueError, r"w has shape \[64\]"),
    ("quantize(up[:, :0], 'int4')", ValueError, "w has 0 outputs"),
    ("prepack(up.double())", TypeError, "weight has type torch.float64"),
    ("prepack(dense)", TypeError, "weight is of type PackedWeight"),
    ("prepack(up, 'int4')", ValueError, "compute is 'int4'; use one of None, 'int8', 'fp8'"),
    ("prepack(up, device='meta')", ValueError, "device is meta"),
    ("prepack(up, 'int8')", ValueError, "in bfloat16 does not support; the supported pairs"),
    ("prepack(quantize(up, 'mxfp4'), 'fp8')", ValueError, "supported pairs"),
    ("prepack(quantize(up, 'nvfp4'), 'int8')", ValueError, "supported pairs"),
    ("prepack(quantize(up, 'fp8'), 'int8')", ValueError, "supported pairs"),
    ("prepack(quantize(up, 'int8'), 'fp8')", ValueError, "supported pairs"),
    ("prepack(quantize(up, 'int8', 32), 'int8')", ValueError, "int8 with groups does not"),
    ("prepack(quantize(up, 'int8', symmetric=False), 'int8')", ValueError, "zero points does not"),
]

GEMMS = [
    ("linear(x, up[0])", TypeError, "packed is of type Tensor; pass the result of turnout.prepack"),
    ("linear(x[:, :63], dense)", ValueError, r"x has shape \[5, 63\].*\[any, 64\]"),
    ("linear(x.half(), dense)", TypeError, "x has type float16, but the weights are bfloat16"),
    ("linear(x.to('meta'), dense)", ValueError, "x is on meta"),
    ("linear(x, prepack(up))", ValueError, "weight has 4 experts.*grouped_linear"),
    ("linear(x, dense, x[0])", ValueError, r"bias has shape \[1, 64\].*\[1, 96\]"),
    ("linear(x, dense, out_dtype=torch.int32)", TypeError, "out has type int32"),
    ("linear(x, dense, out=x)", ValueError, r"out has shape \[5, 64\].*\[5, 96\]"),
    ("linear(x, prepack(up[0, :64]), out=x)", ValueError, "out overlaps x"),
    ("linear(x, dense, out=down[0, :1].expand(5, 96))", ValueError, "elements may overlap"),
    ("linear(x, dense, x_scales=logits[:, :1])", ValueError, "x_scales .* native compute"),
    ("linear(x, dense, static_scales=logits[0, :1])", ValueError, "static_scales was given"),
    ("linear(codes, w8a8)", TypeError, "x has type int8 but no x_scales"),
    ("linear(x, w8a8, x_scales=logits[:, :1])", TypeError, "bfloat16; with x_scales and int8"),
    ("linear(codes, w8a8, x_scales=logits)", ValueError, r"x_scales has shape \[5, 4\]"),
    ("linear(codes, w8a8, x_scales=logits[:, :1], static_scales=logits[0, 0])", ValueError, "both"),
    ("grouped_linear(x, prepack(up), ids[:4, 0])", ValueError, r"offsets has shape \[4\].*\[5\]"),
    ("grouped_linear(x, prepack(up), logits[:, 0])", TypeError, "offsets has type float32"),
    ("grouped_linear(x, prepack(up), None)", TypeError, "offsets is of type NoneType"),
    ("int8_linear(x, codes)", TypeError, "a has type torch.bfloat16"),
    ("int8_linear(codes, x)", TypeError, "w has type torch.bfloat16"),
    ("int8_linear(codes, codes, alpha=0.5)", ValueError, "alpha is 0.5, but an int32 output"),
    ("int8_linear(codes, codes, torch.float32)", TypeError, "float32; it must be int8 or int32"),
    (
        "int8_linear(codes, codes, out=codes[:, :5])",
        TypeError,
        "int8, but out_dtype is torch.int32",
    ),
    ("int8_linear(codes, prepack(quantize(x, 'int4'), 'int8'))", ValueError, "weight is int4"),
]

LAYERS = [
    ("Experts(up, up)", ValueError, r"down has shape \[4, 96, 64\].*must be \[4, 64, 96\]"),
    ("Experts(up, down, gate[:3])", ValueError, "gate has experts 3, but up has 4"),
    ("Experts(up, down, quantize(gate, 'int4'))", ValueError, "gate has format int4"),
    ("Experts(quantize(up, 'int4'), down, compute='int8')", ValueError, "down in bfloat16"),
    ("Experts(up, down, activation='tanh')", ValueError, "activation is 'tanh'; use one of"),
    ("Experts(up, down, activation=Activation(up_limit=-1))", ValueError, "up_limit is -1"),
    ("Experts(up, down, gate_bias=up[..., 0])", ValueError, "gate_bias .* there is no gate"),
    ("Experts(up, down, down_bias=up[..., 0])", ValueError, r"down_bias has shape \[4, 96\]"),
    ("Experts(up, down, up_static_scales=logits[0])", ValueError, "up_static_scales was given"),
    ("experts(x[:, :8], ids, weights)", ValueError, r"x has shape \[5, 8\].*\[any, 64\]"),
    ("experts(x, ids[:4], weights)", ValueError, r"ids has shape \[4, 2\].*\[5, any\]"),
    ("experts(x[None], ids[:, None], weights)", ValueError, r"ids has shape \[5, 1, 2\]"),
    ("experts(x, ids, weights[:, :1])", ValueError, r"weights has shape \[5, 1\].*\[5, 2\]"),
    ("experts(x, weights, ids)", TypeError, "ids has type float32"),
    ("experts(x.half(), ids, weights)", TypeError, "float16, but the weights are bfloat16"),
    ("experts(x.int(), ids, weights)", TypeError, "x has type int32"),
    ("experts(x.double(), ids, weights)", TypeError, "x has type float64"),
    ("experts(x, ids.to('meta'), weights)", ValueError, "ids is on meta"),
    ("experts(x, ids, weights, logits[0])", TypeError, "expert_map has type float32"),
    ("experts(x, ids, weights, out=x.half())", TypeError, "out has type float16"),
    ("experts(x, ids, weights, out=x[:4])", ValueError, r"out has shape \[4, 64\]"),
    ("experts(up[0, :5], ids, weights, out=up[0, 1:6])", ValueError, "out overlaps x"),
    ("experts(x, ids, x[:, :2], out=x)", ValueError, "out overlaps weights"),
    ("experts(x, ids, weights, workspace=codes[0])", ValueError, "workspace has 64 bytes; this"),
    ("experts(x, ids, weights, workspace=x.new_empty(0))", ValueError, "workspace has 0 bytes"),
    ("experts(x.to('meta'), ids, weights)", ValueError, "x is on meta"),
    ("experts(None, ids, weights)", TypeError, "x is of type NoneType"),
    ("experts(x[0, 0], ids, weights)", ValueError, r"x has shape \[\]"),
    ("experts(x, ids, weights, out=x[None].mT)", ValueError, r"out has shape \[1, 64, 5\]"),
    ("experts(x, None, weights)", TypeError, "ids is of type NoneType"),
    ("experts(x[None], ids, weights, out=x.clone())", ValueError, r"out has shape \[5, 64\]"),
    ("experts(x, ids, weights, workspace=up.mT)", ValueError, "workspace has strides"),
    ("MoE(router, experts, 5)", ValueError, "top_k is 5, but there are only 4 experts"),
    ("MoE(router.T, experts, 2)", ValueError, r"router_weight has shape \[64, 4\].*\[4, 64\]"),
    ("MoE(router, up, 2)", TypeError, "experts is of type Tensor"),
    ("MoE(router, experts, 2, experts)", ValueError, "shared has 4 experts"),
    ("MoE(router, experts, 2, shared_gate=x[:1])", ValueError, "shared_gate .* without shared"),
    ("MoE(router, experts, 2, router_bias=x[0])", ValueError, r"router_bias has shape \[64\]"),
    ("MoE(router, experts, 2)(x, logits=logits[:, :3])", ValueError, r"logits has shape \[5, 3\]"),
]

ONLY_ON_A_GPU = [
    ("experts(x.cpu(), ids, weights)", ValueError, "x is on cpu, but .* is on cuda:0"),
    ("experts(x, ids.cpu(), weights)", ValueError, "ids is on cpu"),
    ("experts(x, ids, weights, workspace=up.cpu())", ValueError, "workspace is on cpu"),
    ("linear(x, dense.to('cpu'))", ValueError, "x is on cuda:0, but weight is on cpu"),
    ("route(logits, 2, bias=logits[0].cpu())", ValueError, "bias is on cpu"),
    ("experts(x.float(), ids, weights)", TypeError, "x has type float32, which only the CPU"),
    ("Experts(up.float(), down)", TypeError, "up has type float32, which only the CPU runs"),
    ("experts.float()", TypeError, "up has type float32, which only the CPU runs"),
]


def cases(table):
    return pytest.mark.parametrize(
        ("statement", "error", "message"), table, ids=[case[0] for case in table]
    )


def check(small, statement, error, message):
    names = vars(turnout) | vars(small) | {"torch": torch, "codes": small.x.to(torch.int8)}
    names["w8a8"] = turnout.prepack(turnout.quantize(small.up[0], "int8"), "int8")
    before = small.experts(small.x, small.ids, small.weights)
    with pytest.raises(error, match=message):
        eval(statement, names)
    assert torch.equal(small.experts(small.x, small.ids, small.weights), before)


@cases(ROUTING + WEIGHTS + GEMMS + LAYERS)
def test_refused(small, statement, error, message):
    check(small, statement, error, message)


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda", 0)], ids=["cuda"])
@cases(ONLY_ON_A_GPU)
def test_refused_on_a_gpu(small, statement, error, message):
    check(small, statement, error, message)


def test_a_workspace_must_not_hold_the_input(small):
    size = small.experts.workspace_bytes(5, 2, torch.bfloat16)
    workspace = small.x.new_zeros(size)
    with pytest.raises(ValueError, match="workspace overlaps x"):
        small.experts(workspace[:320].view(5, 64), small.ids, small.weights, workspace=workspace)


@pytest.mark.parametrize("split", ["columns", "alternate columns", "alternate rows"])
def test_output_and_input_may_take_turns_in_one_buffer(small, split):
    buffer = small.x.new_zeros(10, 128)
    x, out = {
        "columns": (buffer[:5, :64], buffer[:5, 64:]),
        "alternate columns": (buffer[:5, ::2], buffer[:5, 1::2]),
        "alternate rows": (buffer[1::2, :64], buffer[::2, :64]),
    }[split]
    small.experts(x.copy_(small.x), small.ids, small.weights, out=out)
    assert torch.equal(out, small.experts(small.x, small.ids, small.weights))
    assert torch.equal(x, small.x)


def test_every_real_overlap_is_refused():
    packed = turnout.prepack(torch.eye(3))
    buffer, addresses = torch.zeros(128), torch.arange(128)
    accepted = refused = 0
    for first, second in torch.randint(0, 12, (2000, 2, 3)).tolist():
        views = [((3, 3), (rows, 1 + step % 4), start) for rows, step, start in (first, second)]
        read, written = (set(addresses.as_strided(*view).flatten().tolist()) for view in views)
        try:
            turnout.linear(buffer.as_strided(*views[0]), packed, out=buffer.as_strided(*views[1]))
        except ValueError:
            refused += 1
        else:
            accepted += 1
            assert len(written) == 9 and not read & written, views
    assert accepted > 10 and refused > 10
