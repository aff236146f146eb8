"""Dense and grouped products."""

import itertools

import pytest
import torch
from support.backend import forced
from support.checks import TIGHT, assert_equal, assert_rows_close, assert_same_bits
from support.weights import (
    EIGHT_BIT,
    FLOAT,
    INT4,
    PAIRS,
    PATHS,
    VARIANTS,
    Format,
    each_format,
    each_half_type,
    exact_input,
    integer_weight,
    random_weight,
    type_name,
    values_of,
)

import turnout
from turnout import _reference


def pack(backend, format, weight):
    return backend.once(turnout.prepack, weight, format.compute)


def check_exact(backend, run, format, rows, outputs, inputs, dtype=torch.bfloat16):
    weight = integer_weight(format, (1, outputs, inputs), dtype)[0]
    values = torch.randint(-2, 3, (rows, inputs))
    values[:, -1] = 1
    x, options = exact_input(format, values, dtype)
    y = run(turnout.linear, x, pack(backend, format, weight), out_dtype=torch.float32, **options)
    assert_equal(y, values.double() @ values_of(weight).T)


def grouped_product(x, weight, offsets, bias=None):
    y = torch.zeros(len(x), weight.shape[1], dtype=torch.float64)
    for expert, (start, end) in enumerate(itertools.pairwise(offsets)):
        y[start:end] = x[start:end].double() @ values_of(weight[expert]).T
        y[start:end] += 0 if bias is None else bias[expert]
    return y


def rounded_alike(format, x, static_scale=None):
    codes, scales = _reference.quantize_rows(x, format.compute, format.block, static_scale)
    return _reference.dequantize_rows(codes, scales, format.block)


@each_half_type
@each_format(PAIRS + VARIANTS)
def test_small_integers_are_exact(backend, format, dtype):
    check_exact(backend, backend.run, format, 11, 70, 300, dtype)


@each_half_type
@each_format(PAIRS + VARIANTS)
def test_matches_the_reference(backend, format, dtype):
    weight, bias = random_weight(format, (1, 136, 264), dtype)[0], torch.randn(136).to(dtype)
    x = (torch.randn(5, 264) * torch.logspace(-1, 1, 5)[:, None]).to(dtype)
    y = backend.once(turnout.linear, x, pack(backend, format, weight), bias)
    assert y.dtype == dtype
    tolerance = _reference.ROW_TOLERANCE[format.compute]
    assert_rows_close(y, x.double() @ values_of(weight).T + bias, tolerance)
    seen = rounded_alike(format, x) if format.compute else x.double()
    assert_rows_close(y, seen @ values_of(weight).T + bias, TIGHT)


@pytest.mark.backends("cpu")
@each_format(PAIRS)
def test_float32_on_the_cpu(backend, format):
    weight, x = random_weight(format, (1, 70, 300), torch.float32)[0], torch.randn(9, 300)
    y = backend.run(turnout.linear, x, pack(backend, format, weight))
    seen = rounded_alike(format, x) if format.compute else x.double()
    assert_rows_close(y, seen @ values_of(weight).T, 1e-5)


@pytest.mark.backends("emulated", "gpu")
def test_float32_is_refused_on_a_gpu(backend):
    with pytest.raises(TypeError, match="float32"):
        pack(backend, FLOAT, torch.randn(2, 8, 8))
    router = pack(backend, FLOAT, torch.randn(8, 8))
    with pytest.raises(TypeError, match="float32 output"):
        backend.once(turnout.linear, torch.randn(2, 8).bfloat16(), router)
    packed = pack(backend, INT4, random_weight(INT4, (1, 8, 8))[0])
    with pytest.raises(TypeError, match="float32"):
        backend.once(turnout.linear, torch.randn(2, 8), packed)


@each_format(PATHS)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [
        (1, 1, 1),
        (3, 7, 33),
        (8, 64, 128),
        (9, 257, 65),
        (161, 65, 129),
        (2, 8, 1400),
        (17, 520, 16),
    ],
)
def test_tile_remainders(backend, format, rows, outputs, inputs):
    check_exact(backend, backend.run, format, rows, outputs, inputs)


@pytest.mark.sanitize
@pytest.mark.backends("emulated", "gpu")
@pytest.mark.parametrize("rows, stages", [(5, 3), (5, 6), (5, 7), (13, 3), (13, 7), (40, 6)])
def test_a_long_row_wraps_the_pipeline_many_times(backend, rows, stages):
    with forced(schedule="streaming", warpgroups=1, stages=stages):
        check_exact(backend, backend.once, INT4, rows, 70, 128 * 23)


@pytest.mark.backends("emulated", "gpu")
@pytest.mark.parametrize("rows", [330, 1000, 1700])
def test_dense_tiles_that_narrow_to_fill_the_last_round(backend, rows):
    check_exact(backend, backend.once, FLOAT, rows, 8192 if backend.kind == "gpu" else 256, 72)


@each_format(PATHS)
def test_every_tile_width(backend, format):
    counts = [1, 8, 9, *range(17, 162, 16), 63, 160]
    offsets = [0, *itertools.accumulate(counts)]
    weight = integer_weight(format, (len(counts), 8, 40))
    values = torch.randint(-2, 3, (offsets[-1], 40))
    x, options = exact_input(format, values)
    arguments = x, pack(backend, format, weight), torch.tensor(offsets)
    y = backend.run(turnout.grouped_linear, *arguments, out_dtype=torch.float32, **options)
    assert_equal(y, grouped_product(values, weight, offsets))


@pytest.mark.backends("cpu", "gpu")
@each_format(PAIRS)
def test_widths_that_are_no_multiple_of_128(backend, format):
    check_exact(backend, backend.run, format, 65, 2880 if backend.kind == "gpu" else 320, 2880)


def test_an_identity_input_returns_the_weights(backend):
    format = Format("int4", group_size=64)
    weight = integer_weight(format, (1, 64, 128))[0]
    y = backend.run(turnout.linear, torch.eye(128).bfloat16(), pack(backend, format, weight))
    assert_equal(y.T, values_of(weight))


@pytest.mark.parametrize("compute", [None, "int8", "fp8"])
@pytest.mark.parametrize(("group_size", "inputs"), [(32, 1056), (128, 16512)])
def test_the_last_of_many_scale_groups(backend, compute, group_size, inputs):
    format = Format("int4", compute, group_size)
    weight, x = random_weight(format, (1, 64, inputs))[0], torch.randn(2, inputs).bfloat16()
    x[:, :-group_size] = 0
    y = backend.once(turnout.linear, x, pack(backend, format, weight))
    seen = rounded_alike(format, x) if compute else x.double()
    assert_rows_close(y, seen @ values_of(weight).T, TIGHT)


@pytest.mark.sanitize
@each_half_type
@each_format(PAIRS)
def test_grouped(backend, format, dtype):
    offsets = [0, 0, 5, 5, 5, 23, 23]
    weight, bias = random_weight(format, (6, 72, 136), dtype), torch.randn(6, 72)
    x = torch.randn(23, 136).to(dtype)
    packed = pack(backend, format, weight)
    y = backend.run(turnout.grouped_linear, x, packed, torch.tensor(offsets).int(), bias)
    seen = rounded_alike(format, x) if format.compute else x
    assert_rows_close(y, grouped_product(seen, weight, offsets, bias), TIGHT)


@each_format(PATHS)
@pytest.mark.parametrize(
    ("offsets", "meant"),
    [
        ([0, 16, 24], [0, 16, 24]),
        ([3, 3, 30], [3, 3, 30]),
        ([-5, 20, 2**40], [0, 20, 32]),
        ([4, 12, 7], [4, 12, 12]),
    ],
)
def test_rows_of_no_expert_are_zero_whatever_the_memory_held(backend, format, offsets, meant):
    weight, x = random_weight(format, (2, 40, 72)), torch.randn(32, 72).bfloat16()
    x[: meant[0]], x[meant[-1] :] = torch.nan, torch.nan
    arguments = x, pack(backend, format, weight), torch.tensor(offsets)
    y = backend.run(turnout.grouped_linear, *arguments)
    tolerance = _reference.ROW_TOLERANCE[format.compute]
    assert_rows_close(y, grouped_product(x, weight, meant), tolerance)
    backend.memory.fill = 0
    assert_same_bits(backend.once(turnout.grouped_linear, *arguments), y)


@pytest.mark.parametrize("out_dtype", [torch.float32, torch.bfloat16, torch.float16], ids=type_name)
@each_format(EIGHT_BIT)
def test_quantized_input_equals_quantizing_inside(backend, format, out_dtype):
    weight, x = random_weight(format, (1, 40, 300))[0], torch.randn(7, 300).bfloat16()
    packed = pack(backend, format, weight)
    codes, scales = _reference.quantize_rows(x, format.compute, format.block)
    y = backend.once(turnout.linear, codes, packed, x_scales=scales, out_dtype=out_dtype)
    assert_rows_close(y, rounded_alike(format, x) @ values_of(weight).T, TIGHT)
    assert_same_bits(backend.once(turnout.linear, x, packed, out_dtype=out_dtype), y)


@each_format([format for format in EIGHT_BIT if not format.block])
def test_each_expert_has_its_own_static_scale(backend, format):
    offsets, weight = [0, 4, 4, 13], random_weight(format, (3, 40, 72))
    # The last scale is small enough to clip a third of the inputs.
    scales = torch.tensor([5.0, 9.0, 1.0]) / (127 if format.compute == "int8" else 448)
    x = torch.randn(13, 72).bfloat16()
    arguments = x, pack(backend, format, weight), torch.tensor(offsets)
    y = backend.run(turnout.grouped_linear, *arguments, static_scales=scales)
    seen = torch.cat(
        [rounded_alike(format, x[:4], scales[0]), rounded_alike(format, x[4:], scales[2])]
    )
    assert_rows_close(y, grouped_product(seen, weight, offsets), TIGHT)


@each_format(PATHS)
def test_zero_rows(backend, format):
    packed = pack(backend, format, random_weight(format, (1, 5, 9))[0])
    assert backend.once(turnout.linear, torch.empty(0, 9).bfloat16(), packed).shape == (0, 5)
    check_exact(backend, backend.once, format, 2, 5, 9)


@pytest.mark.backends("emulated", "gpu")
@pytest.mark.parametrize("setting", [{"warpgroups": 16}, {"stages": 1000}], ids=str)
def test_a_tile_that_cannot_fit_is_refused_before_launch(backend, setting):
    with forced(schedule="streaming", **setting), pytest.raises(ValueError):
        check_exact(backend, backend.once, FLOAT, 8, 64, 128)
    check_exact(backend, backend.once, FLOAT, 8, 64, 128)
