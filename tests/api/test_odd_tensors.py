"""A tensor whose address and strides do not tell its values gives the right result, or an error."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import turnout

BUFFERS = ("router_bias", "experts.down_bias")


@pytest.fixture
def arguments(small):
    """For each tensor that a function takes: a call that has only that argument, and its value."""
    ones, x = small.logits.new_ones, small.x
    up, down = (turnout.quantize(w, "int8") for w in (small.up, small.down))
    w8a8, stack = turnout.prepack(up[0], "int8"), turnout.prepack(up)
    experts = turnout.Experts(up, down, compute="int8", down_bias=ones(4, 64))
    layer = turnout.MoE(small.router, experts, 2, router_bias=small.logits[0])
    routes = {"ids": small.ids, "weights": small.weights}
    offsets, expert_map = turnout.plan(small.ids[:, :1], 4).offsets, small.ids.new_tensor([1, 0, 2])

    def with_buffer(name):
        return lambda t: torch.func.functional_call(layer, {name: t}, x), layer.get_buffer(name)

    functions = {
        "route": (lambda **k: turnout.route(top_k=2, **k)[1], {"logits": small.logits}),
        "biased": (lambda **k: turnout.route(small.logits, 2, **k)[1], {"bias": small.logits[0]}),
        "plan": (lambda ids: turnout.plan(ids, 4).inverse, {"ids": small.ids}),
        "linear": (
            lambda **k: turnout.linear(packed=w8a8, **k),
            {"x": x[None], "bias": ones(96), "static_scales": ones(1) / 30},
        ),
        "quantized": (
            lambda **k: turnout.linear(packed=w8a8, **k),
            {"x": x.char(), "x_scales": ones(5, 1), "out": x.new_zeros(5, 96)},
        ),
        "grouped": (
            lambda **k: turnout.grouped_linear(packed=stack, **k),
            {"rows": x, "offsets": offsets},
        ),
        "int8_linear": (turnout.int8_linear, {"a": x.char(), "w": up.codes[0]}),
        "experts": (experts, {"x": x, **routes, "expert_map": expert_map, "out": x.clone()}),
        "layer": (layer, {"x": x, "logits": small.logits, "out": x.clone()}),
        "prepack": (lambda weight: turnout.prepack(weight).unpack(), {"weight": small.up}),
        "quantize": (lambda w: turnout.quantize(w, "int8").codes, {"w": small.up}),
        "QuantizedWeight": (
            lambda **k: turnout.prepack(turnout.QuantizedWeight("int8", **k)).unpack().dequantize(),
            {"codes": up.codes, "scales": up.scales},
        ),
        "Experts": (
            lambda **k: turnout.Experts(**k)(x, **routes),
            {"up": small.up, "down": small.down, "gate": small.gate, "up_bias": ones(4, 96)},
        ),
        "MoE": (
            lambda **k: turnout.MoE(experts=experts, top_k=2, **k)(x),
            {"router_weight": small.router, "bias": small.logits[0]},
        ),
    }
    cases = {
        f"{title} {name}": (lambda t, f=function, k=given, n=name: f(**k | {n: t}), value)
        for title, (function, given) in functions.items()
        for name, value in given.items()
    }
    return cases | {name: with_buffer(name) for name in BUFFERS}


def test_a_lazily_negated_view(arguments):
    for name, (call, value) in arguments.items():
        expected, view = call(value).clone(), torch._neg_view(-value)
        assert view.is_neg() and torch.equal(view, value)
        if name[0].isupper() or name.startswith(("prepack", "quantize ")):
            with pytest.raises(ValueError, match="resolve_neg"):
                call(view)
        else:
            assert torch.equal(call(view), expected), name


@pytest.mark.parametrize("kept", ["nothing", "all but one element"])
@pytest.mark.parametrize("step", [1, 2])
def test_a_view_of_storage_that_has_shrunk(arguments, kept, step):
    for name, (call, value) in arguments.items():
        view = value.new_empty(4 + step * value.numel())[3 + step :: step].view(value.shape)
        assert torch.equal(call(view.copy_(value)).clone(), call(value)), name
        storage = view.untyped_storage()
        storage.resize_(0 if kept == "nothing" else storage.nbytes() - value.itemsize)
        # torch's own message comes first where a view of the argument is taken.
        with pytest.raises((ValueError, RuntimeError), match=r"freed or resized|out of bounds"):
            call(view)
            pytest.fail(f"{name} was read")


def test_packed_weights_whose_storage_was_freed(small):
    for buffer in (*small.experts.buffers(), small.dense._data):
        buffer.untyped_storage().resize_(0)
    for call in (
        lambda: small.experts(small.x, small.ids, small.weights),
        lambda: turnout.linear(small.x, small.dense),
        small.experts.state_dict,
        small.experts.half,
    ):
        with pytest.raises(ValueError, match="freed or resized"):
            call()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (torch.Tensor.to_sparse, "to_dense"),
        (lambda t: torch.nested.nested_tensor(list(t)), "nested"),
        (lambda t: torch.nested.nested_tensor([t, t], layout=torch.jagged), "nested"),
    ],
    ids=["sparse", "nested", "jagged"],
)
def test_other_layouts_are_named(arguments, change, message):
    for name, (call, value) in arguments.items():
        if name in BUFFERS:
            continue
        with pytest.raises(TypeError, match=message):
            call(change(value))
            pytest.fail(f"{name} was read")


def test_a_wrapper_subclass_is_opened_as_an_input_and_refused_as_a_weight(small):
    pair = turnout.linear(TwoTensor(small.x, -small.x), small.dense)
    expected = turnout.linear(small.x, small.dense)
    assert torch.equal(pair.a, expected) and torch.equal(pair.b, -expected)
    for pack in (turnout.prepack, lambda w: turnout.quantize(w, "int8")):
        with pytest.raises(TypeError, match="TwoTensor, whose values are not in its own memory"):
            pack(TwoTensor(small.up, small.up))


def test_a_subclass_with_its_own_memory_is_read(arguments):
    class Tagged(torch.Tensor):
        pass

    for name, (call, value) in arguments.items():
        assert torch.equal(call(value.as_subclass(Tagged)).clone(), call(value)), name


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_and_functionalize(small):
    layer, x = turnout.MoE(small.router, small.experts, 2), small.normal(3, 5, 64)
    assert torch.equal(torch.func.vmap(layer)(x), layer(x))
    assert torch.equal(torch.func.functionalize(layer)(x), layer(x))
    with pytest.raises(TypeError, match=r"transform of torch\.func"):
        torch.func.vmap(turnout.prepack)(small.up)
