"""Which derivatives a layer has, and that all others raise. ops/test_gradients.py checks values."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import turnout
from turnout._layers.adapted import AdaptedExperts
from turnout._training.native import Lora

REFUSAL = "Turnout has no (backward pass|derivative)"
FROZEN = ("scales", "up_bias", "down_bias")  # The ends of the names that have no gradient.
CHOOSING = ("route bias", "layer bias")  # Their gradient is zero.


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
    value = value.clone().requires_grad_()
    function(value).backward()
    return value.grad


def compiled_backward(function, value):
    torch.compiler.reset()
    return backward(torch.compile(function, backend="aot_eager"), value)


BACKWARD = {
    "backward": backward,
    "checkpoint": lambda f, t: backward(lambda u: checkpoint(f, u, use_reentrant=False), t),
    "reentrant checkpoint": lambda f, t: backward(
        lambda u: checkpoint(f, u, use_reentrant=True), t
    ),
}
WAYS = {
    "forward mode": forward_mode,
    "forward mode under no_grad": torch.no_grad()(forward_mode),
    "grad": lambda f, t: func.grad(f)(t),
    "jvp": lambda f, t: func.jvp(f, (t,), (torch.ones_like(t),)),
    "vjp": lambda f, t: func.vjp(f, t)[1](t.new_ones((), dtype=torch.float32)),
    "jacrev": lambda f, t: func.jacrev(f)(t),
    "jacfwd": lambda f, t: func.jacfwd(f)(t),
    "grad of vmap": lambda f, t: func.grad(lambda u: func.vmap(f)(u[None]).sum())(t),
    "autograd's jvp": lambda f, t: torch.autograd.functional.jvp(f, t, torch.ones_like(t)),
}


def with_residual(function):
    """As in a model, the result has a derivative even if that of `function` is dropped."""
    return lambda t: function(t).float().sum() + t.float().sum()


def squared(function):
    return lambda t: function(t).float().square().sum()


@pytest.mark.parametrize("way", BACKWARD)
def test_a_gradient_is_there_or_raises(functions, way):
    for name, (function, value) in functions.items():
        if name.endswith(FROZEN):
            with pytest.raises(RuntimeError, match="no backward pass"):
                BACKWARD[way](with_residual(function), value)
                pytest.fail(f"{name} has a gradient")
        else:
            gradient = BACKWARD[way](squared(function), value)
            assert torch.equal(gradient, backward(squared(function), value)), name
            assert gradient.any() != (name in CHOOSING), name


def test_a_second_derivative_is_refused(functions):
    for name, (function, value) in functions.items():
        if not name.endswith(FROZEN):
            value = value.clone().requires_grad_()
            (first,) = torch.autograd.grad(with_residual(function)(value), value, create_graph=True)
            with pytest.raises(RuntimeError, match="second order"):
                (first.float().sum() + value.float().sum()).backward()
                pytest.fail(f"{name} has a second derivative")


def test_no_tokens_have_an_empty_gradient(functions):
    for name in ("linear", "layer", "route"):
        function, value = functions[name]
        assert backward(squared(function), value[:0]).shape == value[:0].shape


def test_a_map_leaves_out_the_gradients_of_absent_experts(small):
    places = torch.tensor([2, -1, 0, 3, 1], device=small.device)
    ids = torch.randint(-1, 7, (5, 3), device=small.device)
    local = torch.where((ids >= 0) & (ids < 5), places[ids.clamp(0, 4)], -1)
    found, expected = (
        backward(
            squared(lambda t, a=given: small.experts(small.x, a[0], t, a[1])), small.logits[:, :3]
        )
        for given in ((ids, places), (local, None))
    )
    assert torch.equal(found, expected) and torch.equal(found != 0, local >= 0)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("way", WAYS)
def test_other_derivatives_are_refused(functions, way):
    for name, (function, value) in functions.items():
        with pytest.raises(RuntimeError, match=REFUSAL):
            WAYS[way](with_residual(function), value)
            pytest.fail(f"{name} has a derivative")


def test_outputs_are_those_of_a_call_without_gradients(functions):
    for name, (function, value) in functions.items():
        expected = function(value)
        assert not expected.requires_grad, name
        assert torch.equal(function(value.clone().requires_grad_()), expected), name


@pytest.mark.parametrize("way", ["forward mode", "jvp", "grad"])
def test_a_traced_graph_refuses_too(functions, way):
    function, value = functions["layer"]
    with pytest.raises(RuntimeError, match=REFUSAL):
        WAYS[way](make_fx(with_residual(function))(value), value)


@pytest.mark.parametrize("name", ["route", "linear", "experts out", "layer router_bias"])
def test_a_compiled_backward_gives_the_same_bits(functions, name):
    function, value = functions[name]
    found, expected = (way(squared(function), value) for way in (compiled_backward, backward))
    assert torch.equal(found, expected)


def test_a_compiled_backward_is_refused_only_when_it_runs(functions):
    function, value = functions["linear static_scales"]
    torch.compiler.reset()
    y = torch.compile(with_residual(function), backend="aot_eager")(value.requires_grad_())
    with pytest.raises(RuntimeError, match=REFUSAL):
        y.backward()


@torch.no_grad()
def test_a_decoding_layer_with_lora_compiles_as_one_graph(small):
    layer = turnout.MoE(small.router, small.experts, 2, torch.nn.Tanh())
    loras = {"down": Lora(small.down[:, :4], small.down[..., :4])}
    run = AdaptedExperts(small.experts, loras).within(layer, torch.bfloat16)
    torch.compiler.reset()
    found = torch.compile(run, fullgraph=True, backend="aot_eager")(small.x)
    assert torch.equal(found, run(small.x)) and not torch.equal(found, layer(small.x))


def test_lora_compiles_as_one_graph(small):
    def function(a):
        loras = {"down": Lora(a, small.down[..., :4])}
        return AdaptedExperts(small.experts, loras)(small.x, small.ids, small.weights).sum()

    torch.compiler.reset()
    compiled, a = torch.compile(function, fullgraph=True, backend="aot_eager"), small.down[:, :4]
    assert torch.equal(backward(compiled, a), backward(function, a))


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
