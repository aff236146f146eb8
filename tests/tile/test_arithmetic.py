"""Conversions, products, maps and reductions. Small integers make most results exact."""

import math

import pytest
import torch
from support.checks import assert_equal, assert_rows_close

pytestmark = [pytest.mark.backends("emulated", "gpu"), pytest.mark.hopper]

KERNELS = "tests/tile/kernels/arithmetic.cu"
TYPES = {
    "float": torch.float32,
    "int32_t": torch.int32,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "e4m3": torch.float8_e4m3fn,
    "s8": torch.int8,
}


def integers(name, *shape, most=4):
    return torch.randint(-most, most + 1, shape).to(TYPES[name])


def expected_conversion(values, dtype):
    if values.dtype == dtype:
        return values
    values = values.float()
    if dtype == torch.float8_e4m3fn:
        return values.clamp(-448, 448).to(dtype)
    if dtype.is_floating_point:
        return values.to(dtype)
    limits = torch.iinfo(dtype)
    return values.double().nan_to_num(0).round().clamp(limits.min, limits.max)


@pytest.mark.parametrize("name", TYPES)
def test_convert(launch, name):
    dtype = TYPES[name]
    values = torch.randint(256, (1024 * dtype.itemsize,), dtype=torch.uint8).view(dtype)
    if dtype.itemsize == 1:
        values.view(torch.uint8)[:256] = torch.arange(256)
    else:
        values[:512] = torch.arange(-256, 256) * (0.5 if dtype.is_floating_point else 3)
    if dtype.is_floating_point and dtype.itemsize > 1:
        values[-3:] = torch.tensor([math.inf, -math.inf, math.nan])
    outputs = [torch.zeros(1024).to(other) for other in TYPES.values()]
    launch(KERNELS, f"converted<{name}>", *outputs, values, grid=8)
    for output in outputs:
        assert_equal(output, expected_conversion(values, output.dtype).double())


@pytest.mark.parametrize(
    ("name", "columns", "k", "in_registers", "transposed"),
    [
        ("bf16", 256, 128, "false", "true"),
        ("bf16", 192, 48, "true", "false"),
        ("f16", 8, 64, "true", "true"),
        ("f16", 256, 128, "false", "false"),
        ("e4m3", 48, 256, "false", "true"),
        ("s8", 208, 128, "false", "true"),
    ],
)
def test_matmul(launch, name, columns, k, in_registers, transposed):
    most = 127 if name == "s8" else 4
    a, b = integers(name, 64, k, most=most), integers(name, k, columns, most=most)
    c = integers("int32_t" if name == "s8" else "float", 64, columns)
    expected = c.double() + 2 * a.double() @ b.double()
    stored = b.T.contiguous() if transposed == "true" else b
    launch(KERNELS, f"product<{name}, {columns}, {k}, {in_registers}, {transposed}>", c, a, stored)
    assert_equal(c, expected)


def test_map_and_copy(launch):
    tile, vectors = integers("float", 64, 48, most=1000), integers("float", 2, 64, most=50)
    out, vectors_out = torch.zeros(3, 64, 48), torch.zeros(2, 64)
    launch(KERNELS, "mapped<48>", out, vectors_out, tile, vectors, 2.5)
    assert_equal(out[0], 1000 * torch.arange(64)[:, None] + torch.arange(48))
    assert_equal(out[1], tile.bfloat16().float() * vectors[0, :, None] - vectors[1, :48] * 2.5)
    assert_equal(out[2], torch.full((64, 48), 2.5))
    expected = vectors + torch.arange(64)
    expected[1, 48:] = 0
    assert_equal(vectors_out, expected)


@pytest.mark.parametrize(
    ("total", "name", "columns"),
    [("float", "float", 40), ("float", "bf16", 128), ("int32_t",) * 2 + (8,)],
)
def test_reductions(launch, total, name, columns):
    tiles = integers(name, 2, 64, columns, most=10**7 if name == "int32_t" else 10**4)
    if name != "int32_t":
        tiles[1, 37, 5] = math.nan
    of_rows, of_columns = integers(total, 2, 3, 64), integers(total, 2, 3, columns)
    launch(KERNELS, f"reduced<{total}, {name}, {columns}>", of_rows, of_columns, tiles, threads=256)
    for actual, axis in ((of_rows, 2), (of_columns, 1)):
        results = [reduce(tiles.double(), axis) for reduce in (torch.sum, torch.amax, torch.amin)]
        assert_equal(actual, torch.stack(results, 1))


def test_the_parts_make_attention(launch):
    q, k, v = torch.randn(3, 100, 64).bfloat16()
    out = torch.zeros(100, 64)
    launch(KERNELS, "attention<128>", out, q, k, v, grid=2)
    attend = torch.nn.functional.scaled_dot_product_attention
    # The weights are rounded to bfloat16, by 2^-8 at most.
    assert_rows_close(out, attend(q.double(), k.double(), v.double(), is_causal=True), 2**-8)
