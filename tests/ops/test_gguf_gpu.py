"""GGUF's formats in the CUDA kernels, against the values that the gguf package gives them."""

import pytest
import torch
from support.backend import forced
from support.blocks import (
    GPU_TYPES,
    TYPES,
    block_size,
    random_blocks,
    random_bytes,
    random_gguf,
    short_blocks,
    values_by_gguf,
)
from support.checks import assert_equal, assert_rows_close, assert_same_bits
from support.layers import ids_with_counts
from support.weights import HALF_TYPES, type_name

import turnout
from turnout import _reference
from turnout._weights.packed import layout_of, look_up_rows, pack, slices_of
from turnout._weights.quantized import as_stack

from_gguf = turnout.QuantizedWeight.from_gguf
pytestmark = pytest.mark.backends("emulated", "gpu")
each_type = pytest.mark.parametrize("type", GPU_TYPES)
each_dtype = pytest.mark.parametrize("dtype", HALF_TYPES, ids=type_name)


def ragged_inputs(type):
    """Not a whole number of the kernels' blocks, if the type allows that."""
    return 256 if block_size(type)[0] == 256 else 160


def values_in_a_product(backend, blocks, type, dtype):
    weight = from_gguf(blocks, type)

    def call(x, weight):
        return turnout.linear(x, turnout.prepack(weight), out_dtype=torch.float32)

    return backend.once(call, torch.eye(weight.shape[1], dtype=dtype), weight).T


@pytest.mark.sanitize
@each_type
def test_packing_keeps_every_byte_at_nearly_the_size_of_the_file(backend, type):
    def round_trip(weight):
        packed = turnout.prepack(weight)
        return packed.unpack().codes, packed.nbytes

    blocks = random_bytes(type, (2, 64, 512)).flatten(-2)
    again, size = backend.once(round_trip, from_gguf(blocks, type))
    assert_same_bits(again, blocks)
    assert blocks.nbytes <= size <= 1.03 * blocks.nbytes
    strided = random_bytes(type, (70, ragged_inputs(type))).flatten(-2).T.contiguous().T
    assert_same_bits(backend.once(round_trip, from_gguf(strided, type))[0], strided)


@each_dtype
@each_type
def test_a_product_reads_each_value_within_the_rounding_of_its_group(backend, type, dtype):
    shape = 40, ragged_inputs(type)
    blocks = short_blocks(type, shape)
    assert_equal(values_in_a_product(backend, blocks, type, dtype), values_by_gguf(blocks, type))
    blocks = random_blocks(type, shape)
    expected = values_by_gguf(blocks, type).view(-1, 32)
    errors = values_in_a_product(backend, blocks, type, dtype).reshape(-1, 32) - expected
    # The slope, the offset and the value each round once, by half a unit in the last place.
    assert (errors.abs() <= 1.5 * torch.finfo(dtype).eps * expected.abs().amax(1, True)).all()


@pytest.mark.sanitize
@each_type
def test_an_embedding_has_exactly_the_values(backend, type):
    def call(weight, ids):
        stacks = [as_stack("weight", weight)]
        layout = layout_of(stacks, None)
        return look_up_rows(pack(layout, slices_of(stacks), ids.device), layout, ids, torch.float32)

    blocks = random_blocks(type, (70, ragged_inputs(type)))
    ids = torch.cat((torch.randperm(70), torch.tensor([-1, 70])))
    rows = backend.once(call, from_gguf(blocks, type), ids)
    assert_equal(rows[:70], values_by_gguf(blocks, type)[ids[:70]])
    assert rows[70:].isnan().all()


# The pairs of llama.cpp's Q4_K_M, Q5_K_M and Q4_0, also where rows are no multiple of 256.
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("first", "second", "fuses"),
    [
        ("Q4_K", "Q6_K", True),
        ("Q5_K", "Q6_K", True),
        ("Q4_0", "Q4_1", True),
        ("Q5_K", "Q5_1", True),
        ("Q4_K", "Q5_0", False),
        ("Q4_K", "Q8_0", False),
        ("MXFP4", "MXFP4", True),
    ],
)
def test_a_layer_whose_down_projection_has_another_type(backend, first, second, fuses):
    inner, ids = ragged_inputs(second), ids_with_counts([1, 0, 4, 18])
    parts = {role: random_gguf(first, (4, inner, 256)) for role in ("gate", "up")}
    parts["down"] = random_gguf(second, (4, 256, inner))
    inputs = torch.randn(len(ids), 256).bfloat16(), ids, torch.rand(len(ids), 1)
    layer = backend.once(turnout.Experts, **parts, compute="int8_group")
    y = backend.run(layer, *inputs)
    assert_rows_close(y, _reference.Experts(**parts)(*inputs), 0.015)
    with forced() as report:
        assert_same_bits(backend.once(layer, *(each[:7] for each in inputs)), y[:7])
    assert (report[-1]["kernel"] == "decode") == fuses


@pytest.mark.parametrize("type", sorted({*TYPES} - {*GPU_TYPES}))
def test_the_other_types_are_refused_by_name(backend, type):
    with pytest.raises(ValueError, match=f"{type.lower()}, and of GGUF's formats a GPU runs only"):
        backend.once(turnout.prepack, random_gguf(type, (8, 256)))


def test_a_gate_of_another_type_is_refused(backend):
    up, down, gate = (random_gguf(type, (256, 256)) for type in ("Q4_K", "Q4_K", "Q5_K"))
    with pytest.raises(ValueError, match=r"is q5_k and up is q4_k; only .* on the CPU"):
        backend.once(turnout.Experts, up, down, gate)
