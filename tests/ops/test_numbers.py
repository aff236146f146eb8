"""Rounding, range and repeatability."""

from dataclasses import replace

import pytest
import torch
from support.checks import assert_equal, assert_rows_close, assert_same_bits
from support.layers import Layer, random_layer
from support.weights import (
    EIGHT_BIT,
    FLOAT,
    FP8_BLOCK,
    FP8_FP8,
    INT4,
    PAIRS,
    PATHS,
    W8A8,
    each_format,
    each_half_type,
    encode,
    exact_input,
    random_weight,
)

import turnout
from turnout import _native

ONE_ROUTE = torch.zeros(1, 1, dtype=torch.int32)


def product(run, backend, format, x, values, **options):
    packed = backend.once(turnout.prepack, encode(format, values[None])[0], format.compute)
    return run(turnout.linear, x, packed, out_dtype=torch.float32, **options)


@each_format(EIGHT_BIT)
def test_a_row_of_zeros_gives_the_bias(backend, format):
    packed = backend.once(turnout.prepack, random_weight(format, (1, 9, 256))[0], format.compute)
    x, bias = torch.randn(3, 256).bfloat16(), torch.randn(9).bfloat16()
    x[1], x[2, :128] = 0, 0
    y = backend.once(turnout.linear, x, packed, bias)
    assert_equal(y[1], bias)
    assert y.isfinite().all()


@each_format(EIGHT_BIT)
def test_zeros_between_the_products_give_zeros(backend, format):
    layer = random_layer(format, shape=(2, 72, 136))
    x, ids, weights = layer.inputs(4)
    x[2] = 0
    layer.check(backend.once(layer.build(backend), x, ids, weights), x, ids, weights)


@pytest.mark.parametrize(
    ("format", "values", "codes"),
    [
        (W8A8, [0.5, 1.5, 2.5, -2.5, 0.6, 127.6, -300], [0, 2, 2, -2, 1, 127, -127]),
        (FP8_FP8, [500, -1e4, 17, 19, 2**-10, 3 * 2**-10], [448, -448, 16, 20, 0, 2**-8]),
    ],
    ids=["int8", "fp8"],
)
def test_activations_round_to_even_and_clamp(backend, format, values, codes):
    x, eye = torch.tensor([values], dtype=torch.float16), torch.eye(len(values))
    y = product(backend.once, backend, format, x, eye, static_scales=torch.ones(1))
    assert_equal(y[0], codes)


@each_format(EIGHT_BIT)
def test_a_non_finite_input_makes_only_its_row_nan(backend, format):
    x = torch.ones(4, 200).bfloat16()
    x[1, 199], x[2, 0] = torch.nan, -torch.inf
    y = product(backend.once, backend, format, x, torch.ones(3, 200))
    assert y[1:3].isnan().all()
    assert_rows_close(y[::3], torch.full((2, 3), 200.0).double(), 1e-3)


STATIC = [format for format in EIGHT_BIT if format.block is None]


@each_format(STATIC)
def test_a_static_scale_keeps_a_nan_and_clips_an_infinity(backend, format):
    packed = backend.once(turnout.prepack, random_weight(format, (1, 9, 200))[0], format.compute)
    x, scale = torch.randn(4, 200).bfloat16(), torch.tensor([0.03])
    x[1, 199], x[2, 0], x[3] = torch.nan, -torch.inf, x[2]
    x[3, 0] = -1000
    y = backend.run(turnout.linear, x, packed, static_scales=scale)
    assert y[1].isnan().all() and y[0].isfinite().all() and y[3].isfinite().all()
    assert_same_bits(y[2], y[3])


@pytest.mark.parametrize("tokens", [3, 40])
@each_format(STATIC)
def test_static_scales_keep_a_nan_before_either_projection(backend, format, tokens):
    scales = {f"{name}_static_scales": torch.rand(4) / 50 + 0.03 for name in ("up", "down")}
    layer = random_layer(format, biases=True, **scales)
    layer.parts["up_bias"][1, 130] = torch.nan
    x, _, weights = layer.inputs(tokens, 1)
    ids = torch.full((tokens, 1), 2)
    x[0, 7], ids[1] = torch.nan, 1
    experts = layer.build(backend)
    for path in ("separate", "decode"):
        with _native.tuning(f"{backend.base_tuning} path={path}"), _native.kernel_report() as ran:
            y = backend.once(experts, x, ids, weights)
        assert y[:2].isnan().all() and y[2:].isfinite().all()
        decodes = path == "decode" and tokens == 3 and backend.kind != "cpu"
        assert (ran[0]["kernel"] == "decode") == decodes


@each_format(PATHS)
@pytest.mark.parametrize("size", [2.0**-60, 2.0**60])
def test_bfloat16_keeps_its_range(backend, format, size):
    layer = random_layer(format, shape=(2, 72, 64), gated=False, activation="relu")
    x, ids, weights = layer.inputs(4)
    y = backend.once(layer.build(backend), x * size, ids, weights)
    layer.check(y, x * size, ids, weights)


def scalar_layer(format, dtype, activation, **values):
    """One channel of each projection holds its value, as the code 1 times a scale."""
    one = torch.zeros(1, 16, 16)
    one[0, 0, 0] = 1
    parts = {}
    for name, value in values.items():
        scales = torch.full(format.scales_shape(1, 16, 16), float(value))
        parts[name] = encode(format, one * value if format == FLOAT else one, dtype, scales)
    return Layer(format, activation, **parts), one[0, :1].to(dtype)


@each_format(PATHS)
def test_float16_output_is_narrowed_after_the_route_weight(backend, format):
    layer, x = scalar_layer(format, torch.float16, "relu", up=200, down=400)
    y = backend.run(layer.build(backend), x, ONE_ROUTE, torch.tensor([[0.25]]))
    assert_equal(y, x * 20_000)


@each_format(PATHS)
def test_float16_survives_a_large_value_between_the_products(backend, format):
    layer, x = scalar_layer(format, torch.float16, "silu", gate=300, up=300, down=2**-8)
    y = backend.run(layer.build(backend), x, ONE_ROUTE, torch.ones(1, 1))
    assert_rows_close(y, x.double() * 300 * 300 * 2**-8, 0.005)


@pytest.mark.sanitize
@each_format([FLOAT, INT4])
@pytest.mark.parametrize(
    ("gated", "activation"), [(True, "silu"), (True, "gelu"), (False, "relu2")]
)
def test_float16_rows_between_the_products_may_have_any_size(backend, format, gated, activation):
    """Their largest values run from 1e-4 to 1e7, so some rows overflow, some only in part."""
    layer = random_layer(format, torch.float16, (3, 72, 203), gated, activation=activation)
    experts, (x, ids, weights) = layer.build(backend), layer.inputs(48, dtype=torch.float16)
    sizes = torch.logspace(-2.3, 3, 48)[torch.randperm(48), None]
    x, weights = (x * sizes).half(), weights / sizes**2
    y = backend.run(experts, x, ids, weights)
    layer.check(y, x, ids, weights)
    for first in range(0, 48, 8):
        rows = slice(first, first + 8)
        assert_same_bits(backend.once(experts, x[rows], ids[rows], weights[rows]), y[rows])


@each_half_type
def test_routes_are_summed_in_slot_order_in_fp32(backend, dtype):
    layer, x = scalar_layer(FLOAT, dtype, "relu", up=1, down=1)
    # 4096 + 1 needs more than 16 bits. 2^15 + 2^-10 needs more than FP32, so the order shows.
    weights = torch.tensor([[4096, 1, -4096], [2**15, 2**-10, -(2**15)], [2**15, -(2**15), 2**-10]])
    y = backend.run(layer.build(backend), x.expand(3, -1), ONE_ROUTE.expand(3, 3), weights)
    assert_equal(y[:, 0], [1, 0, 2**-10])


@each_format([FP8_FP8, FP8_BLOCK])
def test_fp8_sums_keep_small_products_beside_a_large_one(backend, format):
    values = torch.full((1, 4096), 0.125)
    values[0, 0] = 16
    x, options = exact_input(format, values)
    assert 318 <= product(backend.run, backend, format, x, values, **options).item() <= 319.99


@each_format([FLOAT, INT4, replace(W8A8, compute=None), W8A8, FP8_BLOCK])
def test_partial_sums_stay_in_fp32(backend, format):
    values = torch.zeros(1, 4096)
    values[0, :1025], values[0, -1024:] = 1, -1
    x, options = exact_input(format, values)
    assert product(backend.run, backend, format, x, torch.ones(1, 4096), **options).item() == 1


@each_format(PAIRS)
def test_a_tokens_bits_do_not_depend_on_its_batch(backend, format):
    small = backend.kind == "emulated"
    layer = random_layer(format, shape=(3, 136, 32) if small else (4, 392, 264), biases=True)
    experts, token = layer.build(backend), layer.inputs(1)
    alone = backend.once(experts, *token)
    layer.check(alone, *token)
    for tokens in (4, 16, 64, 257, *([] if small else [1500])):
        batch = layer.inputs(tokens)
        batch[0][::3] *= 1e30
        batch[0][1::5] = torch.nan
        places = sorted({0, tokens // 3, tokens - 1})
        for part, own in zip(batch, token, strict=True):
            part[places] = own
        y = backend.once(experts, *batch)
        assert_same_bits(y[places], alone.expand(len(places), -1), f"among {tokens} tokens")


@each_format(PATHS)
def test_a_tokens_bits_do_not_depend_on_its_batch_through_the_router(backend, format):
    layer = random_layer(format, shape=(4, 136, 64))
    router = (torch.randn(4, 136) / 12).bfloat16()
    moe, x = backend.once(turnout.MoE, router, layer.build(backend), 2), layer.inputs(70)[0]
    y = backend.once(moe, x)
    assert y.any(-1).all()
    for rows in (slice(0, 1), slice(69, 70), slice(20, 29)):
        assert_same_bits(backend.once(moe, x[rows]), y[rows])


@each_format(PATHS)
def test_many_short_groups_give_the_same_bits_every_time(backend, format):
    shape, tokens, runs = {
        "gpu": ((144, 1280, 32), 100, 200),
        "cpu": ((24, 256, 64), 20, 20),
        "emulated": ((10, 640, 32), 6, 4),
    }[backend.kind]
    layer = random_layer(format, shape=shape)
    experts, inputs = layer.build(backend), [layer.inputs(tokens, 4) for _ in range(2)]
    first = [backend.once(experts, *each) for each in inputs]
    layer.check(first[0], *inputs[0])
    inputs = [backend.put(each) for each in inputs]
    outputs = [experts(*inputs[run % 2]) for run in range(runs)]
    for run, y in enumerate(outputs):
        assert_same_bits(y.cpu(), first[run % 2], f"in run {run}")
