"""Every way to ask for a derivative through a layer raises, with respect to any of its tensors."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import turnout

REFUSAL = "Turnout is for inference"


@pytest.fixture
def functions(small):
    """Each is a function of one tensor, with a value for it."""
    x, ids, weights, experts = small.x, small.ids, small.weights, small.experts
    ones, linear = small.logits.new_ones, turnout.linear
    up, down = (turnout.quantize(w, "int8") for w in (small.up, small.down))
    dense, stack, codes = turnout.prepack(up[0], "int8"), turnout.prepack(up), x.to(torch.int8)
    scaled = turnout.Experts(
        up, down, compute="int8", up_bias=ones(4, 96), up_static_scales=ones(4)
    )
    shared = turnout.Experts(small.up[0], small.down[0], down_bias=ones(64))
    options = {"router_bias": ones(4), "bias": ones(4), "shared_gate": small.router[:1]}
    layer = turnout.MoE(small.router, scaled, 2, shared, **options)
    offsets = turnout.plan(ids[:, :1], 4).offsets

    def of_buffer(module, name, *inputs):
        return lambda t: func.functional_call(module, {name: t}, inputs), module.get_buffer(name)

    def into_out(x):
        out = torch.zeros_like(x)
        experts(x, ids, weights, out=out)
        return out

    return {
        "route": (lambda t: turnout.route(t, 2)[1], small.logits),
        "route bias": (lambda t: turnout.route(small.logits, 2, bias=t)[1], ones(4)),
        "linear": (lambda t: linear(t, small.dense), x),
        "linear bias": (lambda t: linear(x, small.dense, t), ones(96)),
        "linear x_scales": (lambda t: linear(codes, dense, x_scales=t), ones(5, 1)),
        "linear static_scales": (lambda t: linear(x, dense, static_scales=t), ones(1)),
        "grouped_linear": (lambda t: turnout.grouped_linear(t, stack, offsets), x),
        "experts": (lambda t: experts(t, ids, weights), x),
        "experts weights": (lambda t: experts(x, ids, t), weights),
        "experts x_scales": (lambda t: scaled(codes, ids, weights, x_scales=t), ones(5, 1)),
        "experts out": (into_out, x),
        "experts up_bias": of_buffer(scaled, "up_bias", x, ids, weights),
        "experts static_scales": of_buffer(scaled, "up_static_scales", x, ids, weights),
        "layer": (layer, x),
        "layer logits": (lambda t: layer(x, logits=t), small.logits),
        **{
            f"layer {name}": of_buffer(layer, name, x)
            for name in ("bias", "router_bias", "experts.up_bias", "shared.down_bias")
        },
    }


def forward_mode(function, value):
    with forward_ad.dual_level():
        function(forward_ad.make_dual(value, torch.ones_like(value)))


def backward(function, value):
    function(value.clone().requires_grad_()).backward()


WAYS = {
    "backward": backward,
    "forward mode": forward_mode,
    "forward mode under no_grad": torch.no_grad()(forward_mode),
    "grad": lambda f, t: func.grad(f)(t),
    "jvp": lambda f, t: func.jvp(f, (t,), (torch.ones_like(t),)),
    "vjp": lambda f, t: func.vjp(f, t)[1](t.new_ones((), dtype=torch.float32)),
    "jacrev": lambda f, t: func.jacrev(f)(t),
    "jacfwd": lambda f, t: func.jacfwd(f)(t),
    "grad of vmap": lambda f, t: func.grad(lambda u: func.vmap(f)(u[None]).sum())(t),
    "autograd's jvp": lambda f, t: torch.autograd.functional.jvp(f, t, torch.ones_like(t)),
    "checkpoint": lambda f, t: backward(lambda u: checkpoint(f, u, use_reentrant=False), t),
    "reentrant checkpoint": lambda f, t: backward(
        lambda u: checkpoint(f, u, use_reentrant=True), t
    ),
}


def with_residual(function):
    """As in a model, the result has a derivative even if that of `function` is dropped."""
    return lambda t: function(t).float().sum() + t.float().sum()


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("way", WAYS)
def test_every_derivative_is_refused(functions, way):
    for name, (function, value) in functions.items():
        with pytest.raises(RuntimeError, match=REFUSAL):
            WAYS[way](with_residual(function), value)
            pytest.fail(f"{name} has a derivative")


def test_outputs_are_those_of_a_call_without_gradients(functions):
    for name, (function, value) in functions.items():
        expected = function(value)
        assert not expected.requires_grad, name
        assert torch.equal(function(value.clone().requires_grad_()), expected), name


@pytest.mark.parametrize("way", ["backward", "forward mode", "jvp", "grad"])
def test_a_traced_graph_refuses_too(functions, way):
    function, value = functions["layer"]
    with pytest.raises(RuntimeError, match=REFUSAL):
        WAYS[way](make_fx(with_residual(function))(value), value)


@pytest.mark.parametrize("name", ["linear static_scales", "experts out", "layer router_bias"])
def test_a_compiled_backward_is_refused(functions, name):
    torch.compiler.reset()
    function, value = functions[name]
    with pytest.raises(RuntimeError, match=REFUSAL):
        backward(torch.compile(with_residual(function), backend="aot_eager"), value)


@pytest.mark.parametrize("way", ["forward mode", "grad", "jvp"])
def test_packing_a_weight_that_is_being_differentiated_is_refused(small, way):
    for pack in (
        turnout.prepack,
        lambda w: turnout.prepack(turnout.quantize(w, "int8")),
    ):
        with pytest.raises(RuntimeError, match=REFUSAL):
            WAYS[way](lambda w, pack=pack: turnout.linear(small.x, pack(w)).sum(), small.up[0])


def test_what_comes_after_a_layer_can_be_differentiated(small):
    layer, head = turnout.MoE(small.router, small.experts, 2), small.normal(64).float()
    expected = layer(small.x).float()[0]

    def function(head):
        return (layer(small.x).float()[0] * head).sum()

    assert torch.equal(func.grad(function)(head), expected)
    assert torch.equal(func.jacfwd(function)(head), expected)
    assert torch.equal(torch.autograd.grad(function(head.requires_grad_()), head)[0], expected)
