"""GGUF's formats in GEMMs and layers, against the values that the gguf package gives them."""

import io

import gguf
import pytest
import torch
from support.blocks import (
    HALVES,
    TYPES,
    block_size,
    each_type,
    random_blocks,
    random_bytes,
    random_gguf,
    values_by_gguf,
)
from support.checks import assert_equal, assert_rows_close, assert_same_bits
from support.layers import ids_with_counts
from support.weights import Format, random_weight, values_of

import turnout
from turnout import _reference

from_gguf = turnout.QuantizedWeight.from_gguf
on_cpu = pytest.mark.backends("cpu")
each_compute = pytest.mark.parametrize("compute", [None, "int8_group"])


def product(x, weight, compute):
    return turnout.linear(x, turnout.prepack(weight, compute), out_dtype=torch.float32)


def rounded(x, compute):
    if compute is None:
        return x.double()
    return _reference.dequantize_rows(*_reference.quantize_rows(x, compute), 32)


def ragged_inputs(type):
    """More than two chunks of the kernel, and not a whole number of them if blocks allow that."""
    return 512 + (3 * block_size(type)[0]) % 512


@each_type
def test_values_are_those_of_the_gguf_package_for_any_bytes(type):
    blocks = random_bytes(type, (2, 9, 512)).flatten(-2)
    weight = from_gguf(blocks.numpy(), gguf.GGMLQuantizationType[type])
    assert weight.shape == (2, 9, 512) and weight.nbytes == blocks.nbytes
    assert_same_bits(weight.dequantize(), values_by_gguf(blocks, type))


@on_cpu
@pytest.mark.sanitize
@each_type
def test_the_kernels_read_exactly_those_values(backend, type):
    inputs = ragged_inputs(type)
    blocks = random_blocks(type, (70, inputs))
    y = backend.once(product, torch.eye(inputs), from_gguf(blocks, type), None)
    assert_equal(y, values_by_gguf(blocks, type).T)


@on_cpu
@pytest.mark.parametrize("type", ["MXFP4", "NVFP4"])
def test_every_scale_byte_whose_values_are_finite(backend, type):
    blocks = random_bytes(type, (256, 64))
    blocks[..., : 4 if type == "NVFP4" else 1] = torch.arange(256)[:, None, None]
    blocks = blocks[: 253 if type == "MXFP4" else 256].flatten(-2)
    y = backend.once(product, torch.eye(64), from_gguf(blocks, type), None)
    assert_equal(y, values_by_gguf(blocks, type).T)


@on_cpu
@pytest.mark.sanitize
@each_compute
@each_type
def test_a_product_is_right_and_the_same_in_every_batch(backend, type, compute):
    inputs = ragged_inputs(type)
    weight = random_gguf(type, (70, inputs))
    x = (torch.randn(37, inputs) * torch.randn(37, inputs).exp()).bfloat16()
    y = backend.run(product, x, weight, compute)
    assert_rows_close(y, rounded(x, compute) @ values_of(weight).T, 2e-5)
    for rows in (*range(1, 9), 11, 16, 17):
        assert_same_bits(backend.once(product, x[:rows], weight, compute), y[:rows])


@on_cpu
@pytest.mark.parametrize("rows", [2, 6])
@each_type
def test_extreme_codes_do_not_overflow_a_narrow_sum(backend, type, rows):
    """Each row of the weight repeats one byte, so that all its codes can be the largest."""
    inputs, size = block_size(type)
    blocks = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, size)
    for offset in HALVES[type]:
        blocks[:, offset : offset + 2] = torch.ones(1).half().view(torch.uint8)
    if not HALVES[type]:
        blocks[:, : inputs // 16 if type == "NVFP4" else 1] = 0x78
    x = torch.full((rows, inputs), -128.0)
    x[1::2], x[1::2, ::32] = 127, -128
    y = backend.once(product, x, from_gguf(blocks, type), "int8_group")
    assert_rows_close(y, x.double() @ values_by_gguf(blocks, type).double().T, 1e-6)


@on_cpu
@each_compute
@pytest.mark.parametrize("type", ["Q4_K", "Q6_K", "IQ4_NL"])
def test_what_is_not_finite_spoils_only_its_token_or_output(backend, type, compute):
    blocks, x = random_blocks(type, (40, 512)), torch.randn(5, 512)
    x[0], x[1, 290], x[2, 3] = 0, torch.nan, torch.inf
    blocks[7, HALVES[type][0] + 1] = 0x7E
    y = backend.once(product, x, from_gguf(blocks, type), compute)
    others = torch.arange(40) != 7
    assert y[:, 7].isnan().all() and not y[1:3].isfinite().any()
    assert not y[0, others].any() and y[3:, others].isfinite().all()


@on_cpu
@pytest.mark.sanitize
@each_type
def test_packing_keeps_every_byte_at_the_size_of_the_file(backend, type):
    blocks = random_bytes(type, (2, 128, 768)).flatten(-2)
    packed = backend.once(turnout.prepack, from_gguf(blocks, type), "int8_group")
    assert packed.nbytes == blocks.nbytes
    assert_same_bits(packed.unpack().codes, blocks)
    strided = blocks[:, 5:42].mT.contiguous().mT
    assert_same_bits(turnout.prepack(from_gguf(strided, type)).unpack().codes, strided)


def layer_of(types, experts=4, hidden=256, inner=256):
    gate, up = (random_gguf(type, (experts, inner, hidden)) for type in types[:2])
    return {"gate": gate, "up": up, "down": random_gguf(types[2], (experts, hidden, inner))}


# Each type once in each place, and beside gates whose groups and centres differ from its own.
MIXTURES = [(TYPES[i], TYPES[(i + 5) % 14], TYPES[(i + 9) % 14]) for i in range(14)]


@on_cpu
@each_compute
@pytest.mark.parametrize("types", [("Q4_K", "Q4_K", "Q6_K"), *MIXTURES], ids="-".join)
def test_a_layer_whose_projections_differ_in_type(backend, types, compute):
    parts, ids = layer_of(types), ids_with_counts([1, 0, 6, 20])
    x, weights = torch.randn(len(ids), 256), torch.rand(len(ids), 1)
    y = backend.run(backend.once(turnout.Experts, **parts, compute=compute), x, ids, weights)
    alike = _reference.Experts(**parts, compute=compute, block=32)
    assert_rows_close(y, alike(x, ids, weights), 0.008 if compute else 2e-5)


@on_cpu
@pytest.mark.sanitize
def test_a_layer_with_an_odd_number_of_small_blocks_and_biases(backend):
    parts, ids = layer_of(("MXFP4", "Q5_0", "Q8_0"), 3, 96, 160), ids_with_counts([2, 9, 1])
    parts |= {"up_bias": torch.randn(3, 160), "gate_bias": torch.randn(3, 160)}
    x, weights = torch.randn(len(ids), 96), torch.rand(len(ids), 1)
    y = backend.run(backend.once(turnout.Experts, **parts, compute="int8_group"), x, ids, weights)
    alike = _reference.Experts(**parts, compute="int8_group", block=32)
    assert_rows_close(y, alike(x, ids, weights), 0.008)


def test_a_layer_is_saved_as_its_blocks():
    parts = layer_of(("Q3_K", "Q4_K", "Q6_K"))
    layer, file = turnout.Experts(**parts, compute="int8_group"), io.BytesIO()
    for role, weight in parts.items():
        assert_same_bits(layer.state_dict()[f"{role}.codes"], weight.codes)
    other = turnout.Experts(**layer_of(("Q3_K", "Q4_K", "Q6_K")), compute="int8_group")
    other.load_state_dict(layer.state_dict())
    torch.save(layer, file)
    file.seek(0)
    inputs = torch.randn(5, 256), torch.randint(4, (5, 2)), torch.rand(5, 2)
    for copy in (other, torch.load(file, weights_only=False)):
        assert_same_bits(copy(*inputs), layer(*inputs))


@pytest.mark.parametrize("world_size", [2, 3])
def test_experts_are_split_between_blocks(world_size):
    parts = layer_of(("Q5_0", "Q4_K", "IQ4_XS"), inner=512)
    inputs = torch.randn(5, 256), torch.randint(4, (5, 2)), torch.rand(5, 2)
    shares = [
        turnout.split_experts(**parts, rank=r, world_size=world_size) for r in range(world_size)
    ]
    assert_rows_close(
        sum(share(*inputs) for share in shares), _reference.Experts(**parts)(*inputs), 2e-5
    )


@on_cpu
@pytest.mark.sanitize
@pytest.mark.parametrize("inputs", [1, 45, 576, 601])
def test_our_own_mxfp4_takes_int8_activations(backend, inputs):
    weight, x = random_weight(Format("mxfp4"), (1, 70, inputs))[0], torch.randn(9, inputs)
    y = backend.run(product, x, weight, "int8_group")
    assert_rows_close(y, rounded(x, "int8_group") @ values_of(weight).T, 2e-5)
    again = turnout.prepack(weight, "int8_group").unpack()
    assert_same_bits((again.codes, again.scales), (weight.codes, weight.scales))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda b: from_gguf(b, "IQ2_XS"), ValueError, "type is 'IQ2_XS'.*Q4_K"),
        (lambda b: from_gguf(b, "Q6_K"), ValueError, "144 bytes; in Q6_K .* blocks of 210"),
        (lambda b: from_gguf(b.char(), "Q4_K"), TypeError, "int8.*uint8"),
        (lambda b: from_gguf(b[0], "Q4_K"), ValueError, r"must be \[out, in\]"),
        (lambda b: turnout.quantize(b.float(), "q4_k"), ValueError, "format is 'q4_k'"),
        (lambda b: turnout.prepack(from_gguf(b, "Q4_K"), "int8"), ValueError, "supported pairs"),
        (
            lambda b: turnout.Experts(from_gguf(b, "Q4_K"), torch.ones(256, 8), torch.ones(8, 256)),
            ValueError,
            "gate has format float32, but up has q4_k",
        ),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(random_blocks("Q4_K", (8, 256)))
