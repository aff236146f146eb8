"""What each code stands for, prepacking and its inverse, and quantization."""

from dataclasses import replace

import pytest
import torch
from support.checks import assert_equal, assert_same_bits
from support.weights import (
    FLOAT,
    FP8,
    FP8_BLOCK,
    FP8_FP8,
    PAIRS,
    VARIANTS,
    Format,
    assemble,
    each_format,
    each_half_type,
    exact_input,
    random_weight,
)

import turnout
from turnout import _native, _reference

BUILT_LIBRARY = _native.library  # The CPU back end, also while the emulation stands in for it.


def decoded(backend, format, weight, dtype=torch.bfloat16, gain=1.0):
    """The weight's values as the kernels see them, read out with an identity matrix."""
    packed = backend.once(turnout.prepack, weight[0], format.compute)
    x, options = exact_input(format, torch.eye(weight.shape[-1]) * gain, dtype)
    return backend.once(turnout.linear, x, packed, out_dtype=torch.float32, **options).T[None]


def check_decoding(backend, format, weight, expected, dtype=torch.bfloat16):
    assert_equal(weight.dequantize(), expected)
    assert_equal(decoded(backend, format, weight, dtype), expected)


def every_code(count, outputs, inputs):
    """Each code, at each position within a word."""
    return ((torch.arange(outputs)[:, None] + 5 * torch.arange(inputs)) % count)[None]


def float_values(codes, name):
    ml_dtypes = pytest.importorskip("ml_dtypes")
    return torch.from_numpy(codes.byte().numpy().view(getattr(ml_dtypes, name)).astype("float64"))


@each_half_type
@each_format(
    [
        f
        for f in PAIRS + VARIANTS
        if f.name.startswith("int") and f.group_size in (0, 128) and not f.per_tensor
    ]
)
def test_every_integer_code_and_zero_point(backend, format, dtype):
    count, lowest = (16, 0) if format.name == "int4" else (256, -128)
    codes = every_code(count, 256, 32) + lowest
    zeros = (torch.arange(256).view(1, 256, 1) * 7 % count + lowest) if format.zeros else None
    weight = assemble(format, codes, torch.full((1, 256, 1), 0.5), dtype, zeros)
    middle = lowest + count // 2 if zeros is None else zeros
    check_decoding(backend, format, weight, (codes - middle) * 0.5, dtype)


FP8_FORMATS = [replace(f, compute=c) for f in (FP8_FP8, FP8_BLOCK) for c in (None, "fp8")]


@each_half_type
@each_format(FP8_FORMATS)
def test_every_finite_fp8_code(backend, format, dtype):
    codes = every_code(256, 256, 32)
    codes = codes.masked_fill(codes % 128 == 127, 0)
    scales = torch.ones(format.scales_shape(*codes.shape))
    weight = assemble(format, codes.byte().view(FP8), scales, dtype)
    check_decoding(backend, format, weight, float_values(codes, "float8_e4m3fn"), dtype)


@each_half_type
@each_format(FP8_FORMATS)
def test_fp8_nan_codes_spoil_only_their_channel(backend, format, dtype):
    codes = torch.full((1, 4, 16), 0x38, dtype=torch.uint8)
    codes[0, 1, 3], codes[0, 2, 8] = 0x7F, 0xFF
    weight = assemble(format, codes.view(FP8), torch.ones(format.scales_shape(1, 4, 16)), dtype)
    values = decoded(backend, format, weight, dtype)
    assert_equal(values[0, range(4), [0, 3, 8, 0]], [1, torch.nan, torch.nan, 1])


def mxfp4_weight(scale_bytes):
    codes = every_code(16, len(scale_bytes), 32)
    weight = assemble(Format("mxfp4"), codes, torch.ones(1, len(scale_bytes), 1), None)
    scale_bytes = torch.tensor(scale_bytes, dtype=torch.uint8).view(1, -1, 1)
    expected = float_values(codes, "float4_e2m1fn") * float_values(scale_bytes, "float8_e8m0fnu")
    return replace(weight, scales=scale_bytes), expected


@pytest.mark.parametrize(
    ("dtype", "scale_bytes"), [(torch.bfloat16, range(2, 253)), (torch.float16, range(114, 141))]
)
def test_every_mxfp4_code_and_scale_in_the_activations_range(backend, dtype, scale_bytes):
    check_decoding(backend, Format("mxfp4"), *mxfp4_weight(scale_bytes), dtype)


@pytest.mark.parametrize("scale_byte", [0, 1, 255])
def test_mxfp4_scales_that_are_tiny_or_nan(backend, scale_byte):
    weight, expected = mxfp4_weight([scale_byte, 127])
    assert_equal(weight.dequantize(), expected)
    assert_equal(decoded(backend, Format("mxfp4"), weight, gain=2.0**60), expected * 2.0**60)


@each_half_type
def test_every_nvfp4_code_and_scale(backend, dtype):
    format, codes = Format("nvfp4"), every_code(16, 127, 32)
    scale_bytes = torch.stack([torch.arange(127), torch.arange(127).flip(0)], dim=-1)[None]
    scales = float_values(scale_bytes, "float8_e4m3fn")
    weight = assemble(format, codes, scales, dtype, global_scales=torch.tensor([2.0**-20]))
    expected = float_values(codes, "float4_e2m1fn") * scales.repeat_interleave(16, -1) * 2.0**-20
    check_decoding(backend, format, weight, expected, dtype)


@each_format(
    [
        replace(FLOAT, compute="int8"),
        Format("int8", "fp8"),
        Format("int8", "int8", group_size=64),
        Format("int8", "int8", zeros=True),
        replace(FP8_FP8, compute="int8"),
        Format("mxfp4", "fp8"),
        Format("nvfp4", "int8"),
    ]
)
def test_an_unsupported_pair_is_refused_with_the_supported_ones(backend, format):
    with pytest.raises(ValueError, match="supported pairs"):
        backend.once(turnout.prepack, random_weight(format, (1, 8, 128)), format.compute)


def round_trip(weight, compute):
    return turnout.prepack(weight, compute).unpack()


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 131, 261)], ids=str)
@each_format(PAIRS + VARIANTS)
def test_unpack_undoes_prepack(backend, format, shape):
    weight = random_weight(format, shape)
    assert_same_bits(backend.once(round_trip, weight, format.compute), weight)


@pytest.mark.sanitize
@each_format(PAIRS)
def test_gate_and_up_come_back_from_one_packed_copy(backend, format):
    shapes = {"up": (2, 75, 130), "gate": (2, 75, 130), "down": (2, 130, 75)}
    weights = {name: random_weight(format, shape, torch.float16) for name, shape in shapes.items()}
    state = backend.once(turnout.Experts, **weights, compute=format.compute).state_dict()
    for name, weight in weights.items():
        for part, tensor in ({"weight": weight} if format == FLOAT else weight._tensors()).items():
            assert_same_bits(state[f"{name}.{part}"].cpu(), tensor, f"in {name}.{part}")


def test_unpack_keeps_every_16_bit_pattern(backend):
    weight = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(256, 256).view(torch.bfloat16)
    assert_same_bits(backend.once(round_trip, weight, None), weight)


# The bounds are the worst row of Gaussian weights, a little above what the code spacing gives.
QUANTIZERS = [
    ("int4", {}, 0.17),
    ("int4", {"group_size": 32}, 0.13),
    ("int4", {"group_size": 64, "symmetric": False}, 0.12),
    ("int4", {"group_size": 0}, 0.2),
    ("int8", {}, 0.012),
    ("int8", {"group_size": 128, "symmetric": False}, 0.009),
    ("int8", {"per_tensor": True}, 0.014),
    ("fp8", {}, 0.035),
    ("fp8", {"per_tensor": True}, 0.035),
    ("fp8_block", {}, 0.035),
    ("mxfp4", {}, 0.16),
    ("nvfp4", {}, 0.12),
]
each_quantizer = pytest.mark.parametrize(
    ("name", "options", "bound"), QUANTIZERS, ids=[f"{n}{[*o.values()]}" for n, o, _ in QUANTIZERS]
)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@each_quantizer
def test_quantize_is_close_and_the_same_everywhere(
    backend, monkeypatch, name, options, bound, dtype
):
    w = (torch.randn(2, 130 if name == "fp8_block" else 9, 261) * 0.02).to(dtype)
    w[1] *= 50
    weight = backend.once(turnout.quantize, w, name, **options)
    assert _reference.row_errors(weight.dequantize(), w.double()).max() < bound
    monkeypatch.setattr(_native, "library", BUILT_LIBRARY)
    with _native.tuning(""):
        assert_same_bits(weight, turnout.quantize(w, name, **options))


@each_quantizer
def test_quantize_keeps_a_block_of_zeros(backend, name, options, bound):
    w = torch.randn(2, 4, 256)
    w[0], w[1, 1], w[1, 2, 128:] = 0, 0, 0
    values = backend.once(turnout.quantize, w, name, **options).dequantize()
    assert not values[w == 0].any()
    assert _reference.row_errors(values, w.double()).max() < 1.2 * bound
