"""Tracing: torch.compile, fake tensors and CUDA graphs give the bits of an eager call."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import turnout


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def everything(small):
    """A function of x that goes through every op."""
    int4 = [turnout.quantize(w, "int4", 32) for w in (small.up, small.down, small.gate)]
    experts = turnout.Experts(*int4, activation="oai", down_bias=small.normal(4, 64))
    shared = turnout.Experts(small.up[0], small.down[0])
    layer = turnout.MoE(small.router, experts, 2, shared, shared_gate=small.router[:1], scale=2.5)
    router, stack = turnout.prepack(small.router), turnout.prepack(int4[0], "int8")
    codes = small.normal(7, 64, deviation=30).to(torch.int8)
    packed_codes = turnout.prepack(codes)

    def function(x):
        ids, weights = turnout.route(turnout.linear(x, router, out_dtype=torch.float32), 2)
        plan = turnout.plan(ids, 4)
        rows = x.flatten(0, -2)[plan.packed_token]
        a = (x > 0).to(torch.int8)
        return (
            layer(x),
            small.experts(x, ids, weights, out=torch.empty_like(x)),
            turnout.grouped_linear(rows, stack, plan.offsets),
            turnout.int8_linear(a, codes),
            turnout.int8_linear(a, packed_codes, torch.int8, 0.25),
            *plan,
        )

    return function


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dynamic", [None, True])
def test_one_graph_for_changing_batches(small, everything, dynamic):
    compiled = torch.compile(everything, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for tokens in (3, 9):
        x = small.normal(2, tokens, 64)
        assert_identical(compiled(x), everything(x))
    x = small.normal(2, 17, 64)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_identical(compiled(x), everything(x))


def test_layers_of_different_shapes_share_compiled_code(small):
    for inner, activation in ((96, "silu"), (32, "oai"), (48, "clamped")):
        experts = turnout.Experts(small.up[:, :inner], small.down[..., :inner], None, activation)
        layer = turnout.MoE(small.router, experts, inner // 32, scale=inner / 7)
        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
        assert_identical(compiled(small.x), layer(small.x))


def test_a_gated_shared_module_compiles_with_its_layer(small):
    layer = turnout.MoE(small.router, small.experts, 2, torch.nn.Tanh(), shared_gate=small.x[:1])
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_identical(compiled(small.x), layer(small.x))


def test_the_default_compiler(small):
    layer = turnout.MoE(small.router, small.experts, 2)
    assert_identical(torch.compile(layer, fullgraph=True)(small.x), layer(small.x))


def test_compiles_with_gradients_on(small):
    layer, x = turnout.MoE(small.router, small.experts, 2), small.x.clone().requires_grad_()
    y = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    assert_identical(y, layer(small.x))
    assert_identical(*(torch.autograd.grad(each.sum(), x)[0] for each in (y, layer(x))))


def test_a_tracer_on_real_tensors_sees_the_ops(small, everything):
    graph, x = make_fx(everything)(small.x), small.normal(5, 64)
    assert_identical(graph(x), everything(x))


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda", 0)], ids=["cuda"])
def test_a_cuda_graph_follows_new_input_and_new_weights(small, everything):
    graph, x = torch.cuda.CUDAGraph(), small.x.clone()
    with torch.cuda.graph(graph):
        outputs = everything(x)
    x.copy_(small.normal(5, 64))
    small.experts.load_state_dict({"up.weight": small.gate}, strict=False)
    graph.replay()
    assert_identical(outputs, everything(x))
