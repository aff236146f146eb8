"""Float weights that are read where they lie."""

import pytest
import torch
from support.checks import assert_rows_close, assert_same_bits
from support.layers import ids_with_counts, random_layer
from support.stock import LAYOUTS, FusedStockExperts, StockLayout, stacked
from support.weights import HALF_TYPES, each_half_type, type_name

import turnout
from turnout._dispatch import ops
from turnout.integrations._stock import in_place_integers

each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=str)


def run_stock(layout, tensors, *inputs):
    return FusedStockExperts(layout, tensors)(*inputs)


def assert_as_packed(backend, y, packed):
    """A CPU adds in another order, which can move a value to the next 16-bit number."""
    if backend.kind == "cpu":
        assert_rows_close(y, packed.double(), 1e-5 if y.dtype == torch.float32 else 0.004)
    else:
        assert_same_bits(y, packed)


def check_layer(backend, layout, layer, inputs, run=None):
    y = (run or backend.once)(run_stock, layout, stacked(layout, layer.parts), *inputs)
    layer.check(y, *inputs)
    alone = (each[-1:] for each in inputs)
    assert_same_bits(backend.once(run_stock, layout, stacked(layout, layer.parts), *alone), y[-1:])
    assert_as_packed(backend, y, backend.once(layer.build(backend), *inputs))


@pytest.fixture
def packs_nothing_in_calls(backend):
    yield
    assert "copy" not in backend.memory.roles


@pytest.mark.sanitize
@pytest.mark.parametrize("tokens", [2, 45])
@each_layout
def test_every_layout_in_every_configuration(backend, packs_nothing_in_calls, layout, tokens):
    layer = random_layer(gated=layout.gated)
    check_layer(backend, layout, layer, layer.inputs(tokens), backend.run)


@pytest.mark.parametrize("tokens", [1, 30])
@each_layout
def test_float16_with_biases(backend, packs_nothing_in_calls, layout, tokens):
    layer = random_layer(dtype=torch.float16, gated=layout.gated, biases=True)
    check_layer(backend, layout, layer, layer.inputs(tokens, dtype=torch.float16))


@pytest.mark.backends("cpu", "gpu")
@each_half_type
@each_layout
def test_many_stripes_and_rows(backend, packs_nothing_in_calls, layout, dtype):
    layer = random_layer(dtype=dtype, shape=(5, 1216, 640), gated=layout.gated)
    ids = ids_with_counts([1, 0, 7, 40, 203])
    x, _, weights = layer.inputs(len(ids), 1, dtype)
    check_layer(backend, layout, layer, (x, ids, weights), backend.run)


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("dtype", [torch.float32, *HALF_TYPES], ids=type_name)
@each_layout
def test_a_tokens_bits_do_not_depend_on_its_batch(backend, layout, dtype):
    layer = random_layer(dtype=dtype, shape=(1, 1100, 140), gated=layout.gated)
    tensors, inputs = stacked(layout, layer.parts), layer.inputs(40, 1, dtype)
    y = backend.once(run_stock, layout, tensors, *inputs)
    for tokens in (*range(1, 8), 12, 13, 17, 33):
        few = backend.once(run_stock, layout, tensors, *(each[:tokens] for each in inputs))
        assert_same_bits(few, y[:tokens], f"in a batch of {tokens}")


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=type_name)
@each_layout
def test_float32_input(backend, layout, dtype):
    layer = random_layer(dtype=dtype, gated=layout.gated)
    check_layer(backend, layout, layer, layer.inputs(9, dtype=torch.float32))


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 67, 40), (3, 72, 35), (2, 72, 36)], ids=str)
@each_layout
def test_sizes_that_no_tensor_copy_can_address(backend, layout, shape):
    layer = random_layer(shape=shape, gated=layout.gated)
    check_layer(backend, layout, layer, layer.inputs(5))
    if shape == (3, 67, 40):
        assert ("copy" in backend.memory.roles) == (backend.kind != "cpu")


VIEWS = {
    "padded": lambda w: torch.nn.functional.pad(w, (0, 8, 0, 3))[:, : w.shape[1], : w.shape[2]],
    "misaligned": lambda w: torch.cat([w.new_zeros(1), w.flatten()])[1:].view(w.shape),
    "spread": lambda w: w.repeat_interleave(3, -1)[..., ::3],
    "experts_last": lambda w: w.permute(1, 2, 0).contiguous().permute(2, 0, 1),
    "one_expert_repeated": lambda w: w[:1].expand(w.shape),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("layout", [StockLayout(), LAYOUTS[2]], ids=str)
def test_any_strides(backend, layout, view):
    layer = random_layer()
    tensors = {name: VIEWS[view](w) for name, w in stacked(layout, layer.parts).items()}
    plain, inputs = {name: w.contiguous() for name, w in tensors.items()}, layer.inputs(5)
    outputs = (backend.once(run_stock, layout, each, *inputs) for each in (tensors, plain))
    assert_as_packed(backend, *outputs)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=type_name)
def test_a_grouped_product(backend, packs_nothing_in_calls, dtype, transposed):
    weight, x = torch.randn(3, 136, 200).to(dtype), torch.randn(40, 200).to(dtype)
    bias, offsets = torch.randn(3, 136), torch.tensor([0, 3, 3, 40])

    def in_place(x, weight, offsets, bias):
        return ops.linear(x, dtype, weight, in_place_integers(136), offsets, bias)

    lying = weight.mT.contiguous().mT if transposed else weight
    y = backend.run(in_place, x, lying, offsets, bias)
    experts = [0] * 3 + [2] * 37
    expected = (weight[experts].double() @ x.double()[..., None])[..., 0] + bias[experts]
    assert_rows_close(y, expected, 0.004)
    packed = backend.once(turnout.prepack, weight)
    assert_as_packed(backend, y, backend.once(turnout.grouped_linear, x, packed, offsets, bias))
