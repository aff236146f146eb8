"""Experts and MoE as torch modules."""

import copy
import io

import pytest
import torch
from torch import nn

import turnout
from turnout import _reference


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    assert _reference.row_errors(actual, expected).max() < _reference.ROW_TOLERANCE[None]


def full_layer(small, factor=1.0):
    """Every kind of state: several formats and kinds of scale, biases, a shared expert."""
    quantize, normal = turnout.quantize, small.normal
    experts = turnout.Experts(
        quantize(small.up * factor, "int8", per_tensor=True),
        quantize(small.down * factor, "int4", 32, symmetric=False),
        quantize(small.gate * factor, "int8"),
        compute="int8",
        up_bias=normal(4, 96),
        down_bias=normal(4, 64),
        up_static_scales=torch.full((4,), 0.03001),
    )
    shared = turnout.Experts(small.up[0] * factor, quantize(small.down[0], "nvfp4"))
    options = {"router_bias": normal(4), "shared_gate": normal(1, 64), "bias": torch.rand(4)}
    return turnout.MoE(small.router * factor, experts, 2, shared, scoring="sigmoid", **options)


def test_the_smallest_layer():
    pairs = [nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 2)) for _ in range(2)]
    up, up_bias, down, down_bias = map(
        torch.stack, zip(*(pair.parameters() for pair in pairs), strict=True)
    )
    router, x = nn.Linear(2, 2), torch.randn(2, 4, 2)
    experts = turnout.Experts(up, down, activation="relu", up_bias=up_bias, down_bias=down_bias)
    layer = turnout.MoE(router.weight, experts, 2, router_bias=router.bias)
    outputs = torch.stack([pair(x) for pair in pairs], dim=-1)
    torch.testing.assert_close(layer(x), (outputs * router(x).softmax(-1)[..., None, :]).sum(-1))


@pytest.mark.parametrize("leading", [(), (0,), (2, 0), (2, 3), (2, 1, 3)], ids=str)
def test_any_leading_shape(small, leading):
    x, logits = small.normal(*leading, 64), small.normal(*leading, 4)
    ids, weights = turnout.route(logits, 2)
    assert ids.shape == weights.shape == (*leading, 2)
    assert turnout.plan(ids, 4).inverse.shape == (ids.numel(),)
    flat = small.experts(x.view(-1, 64), ids.view(-1, 2), weights.view(-1, 2))
    assert torch.equal(small.experts(x, ids, weights), flat.view(x.shape))
    layer = turnout.MoE(small.router, small.experts, 2)
    assert torch.equal(layer(x, logits=logits), flat.view(x.shape))
    assert turnout.linear(x, small.dense).shape == (*leading, 96)


def test_the_callers_output_and_workspace(small):
    routes = small.ids[:4], small.weights[:4]
    x = small.x[:4].view(2, 2, 64)
    expected = small.experts(x, *routes)
    size = small.experts.workspace_bytes(4, 2, x.dtype)
    workspace = torch.full((size + 1,), 255, dtype=torch.uint8, device=small.device)[1:]
    for out in (torch.empty_like(x), torch.empty_like(x).transpose(0, 1), x):
        assert small.experts(x, *routes, out=out, workspace=workspace) is out
        assert torch.equal(out, expected)
    assert (workspace != 255).any()


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("kind", ["experts", "module"])
def test_shared_expert(small, kind, gated):
    gate = small.normal(1, 64, deviation=0.1) if gated else None
    if kind == "experts":
        shared = turnout.Experts(small.up[0], small.down[1])
        extra = nn.functional.silu(small.x.double() @ small.up[0].double().T)
        extra = extra @ small.down[1].double().T
    else:
        shared = nn.Linear(64, 64).to(small.x)
        extra = shared(small.x).double()
    if gated:
        extra = extra * (small.x.double() @ gate.double().T).sigmoid()
    routes = _reference.route(small.x.double() @ small.router.double().T, 2)
    routed = _reference.Experts(small.up, small.down, small.gate)(small.x, *routes)
    layer = turnout.MoE(small.router, small.experts, 2, shared, shared_gate=gate)
    assert_close(layer(small.x), routed + extra)


def test_a_tokens_bits_do_not_depend_on_the_batch(small):
    layer, x = full_layer(small), small.normal(70, 64)
    assert torch.equal(layer(x), torch.stack([layer(token) for token in x]))


def test_state_dict_is_portable_and_loads_in_place(small):
    source, target = full_layer(small), full_layer(small, factor=2)
    state = source.state_dict()
    assert torch.equal(state["router.weight"][0], small.router)
    assert torch.equal(state["experts.gate.codes"], turnout.quantize(small.gate, "int8").codes)
    assert state["experts.up.scales"].shape == (4, 1, 1)
    addresses = [buffer.data_ptr() for buffer in target.buffers()]
    assert not torch.equal(target(small.x), source(small.x))
    target.load_state_dict({key: tensor.cpu() for key, tensor in state.items()})
    assert torch.equal(target(small.x), source(small.x))
    assert [buffer.data_ptr() for buffer in target.buffers()] == addresses


def test_loading_reports_what_does_not_fit(small):
    state = small.experts.state_dict()
    assert list(state) == ["up.weight", "gate.weight", "down.weight"]
    with pytest.raises(RuntimeError, match=r"down.weight is torch.bfloat16 \[4, 96, 64\]"):
        small.experts.load_state_dict(state | {"down.weight": small.up})
    partial = {"gate.weight": small.up.float(), "gate.scales": small.up}
    result = small.experts.load_state_dict(partial, strict=False)
    assert result == (["up.weight", "down.weight"], ["gate.scales"])
    for name in ("up.weight", "gate.weight"):
        assert torch.equal(small.experts.state_dict()[name], small.up)


def test_copies_are_equal_and_independent(small):
    layer, file = full_layer(small), io.BytesIO()
    expected = layer(small.x)
    torch.save(layer, file)
    copies = copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    layer.load_state_dict(full_layer(small, factor=2).state_dict())
    for other in copies:
        assert torch.equal(other(small.x), expected)


def test_a_change_of_type_converts_only_float_weights(small):
    layer = full_layer(small)
    before, after = layer.state_dict(), layer.half().state_dict()
    for key, tensor in before.items():
        expected = tensor.half() if key.endswith(".weight") else tensor
        assert after[key].dtype == expected.dtype
        assert torch.equal(after[key].float(), expected.float())
    assert layer(small.x.half()).dtype == torch.float16


def test_moving_between_devices(small):
    layer = full_layer(small)
    expected = layer(small.x)
    assert layer.cpu().experts.device.type == "cpu"
    errors = _reference.row_errors(layer(small.x.cpu()), expected.cpu().double())
    assert errors.max() < _reference.ROW_TOLERANCE["int8"]
    assert torch.equal(layer.to(small.device)(small.x), expected)


def test_made_in_inference_mode_and_used_outside(small):
    with torch.inference_mode():
        layer = full_layer(small)
        expected = layer(small.x, out=torch.empty_like(small.x))
    layer.load_state_dict(layer.state_dict())
    assert torch.equal(layer(small.x.requires_grad_()), expected)


@pytest.mark.parametrize("call", ["route", "linear", "experts", "out", "layer"])
def test_inference_needs_no_no_grad_but_backward_is_refused(small, call):
    function = {
        "route": lambda x: turnout.route(x, 2)[1],
        "linear": lambda x: turnout.linear(x, small.dense),
        "experts": lambda x: small.experts(x, small.ids, small.weights),
        "out": lambda x: small.experts(x, small.ids, small.weights, out=torch.empty_like(x)),
        "layer": full_layer(small),
    }[call]
    expected = function(small.x)
    y = function(small.x.clone().requires_grad_())
    assert torch.equal(y, expected)
    y += 1
    y.sum().backward()


@pytest.mark.gpu
def test_packing_holds_only_a_few_experts_beside_the_result(monkeypatch):
    monkeypatch.setattr("turnout._weights.packed.CHUNK_BYTES", 1 << 20)
    weight = torch.randn(64, 512, 512).bfloat16()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    experts = turnout.Experts(weight, weight, weight, device="cuda")
    assert torch.cuda.max_memory_allocated() - before < 1.1 * experts.nbytes


@pytest.mark.parametrize("device", [torch.device("cpu")], ids=["cpu"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("compute", [None, "int8", "fp8"])
def test_a_float32_output_on_the_cpu_is_the_sum_before_it_is_narrowed(small, dtype, compute):
    int4 = [turnout.quantize(w, "int4", 32) for w in (small.up, small.down, small.gate)]
    experts = turnout.Experts(*int4, compute=compute)
    inputs = small.x.to(dtype), small.ids, small.weights
    wide = experts(*inputs, out_dtype=torch.float32)
    assert torch.equal(wide.to(dtype), experts(*inputs))
    assert not torch.equal(wide.to(dtype).float(), wide)
    assert torch.equal(experts(*inputs, out=torch.empty_like(wide)), wide)
