"""int4's search for scales, and the negative scales that it gives."""

from dataclasses import replace

import pytest
import torch
from support.checks import assert_equal, assert_rows_close
from support.weights import Format, each_format, random_weight

import turnout


def errors(values, w, size):
    return (values - w).view(-1, size).square().sum(1)


def best_of_many(groups):
    """The least squared error of each row, over 401 positive and negative steps."""
    ratios = torch.cat((torch.linspace(6, 14, 201), -torch.linspace(6, 14, 200)))
    steps = groups.abs().amax(1)[:, None, None] / ratios[:, None]
    values = (groups[:, None] / steps).round().clamp(-8, 7) * steps
    return (values - groups[:, None]).square().sum(2).amin(1)


@pytest.mark.parametrize("size", [32, 128, 512])
def test_it_is_near_the_best_and_never_behind_the_extreme_over_minus_8(backend, size):
    w = torch.randn(16, 512)
    weight = backend.once(turnout.quantize, w, "int4", size)
    found, groups = errors(weight.dequantize(), w, size), w.view(-1, size)
    steps = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    plain = errors((groups / steps).round().clamp(-8, 7) * steps, groups, size)
    assert (found <= 1.002 * plain).all() and found.sum() < 0.93 * plain.sum()
    assert found.sum() < 1.03 * best_of_many(groups).sum()
    assert (weight.scales < 0).any() and (weight.scales > 0).any()


@pytest.mark.parametrize("shift", [0.0, 1.0, -5.0])
def test_with_zero_points_it_is_never_behind_the_whole_range(backend, shift):
    w = torch.randn(16, 256) + shift
    weight = backend.once(turnout.quantize, w, "int4", 64, False)
    groups = w.view(-1, 64)
    low, high = groups.amin(1, True).clamp(max=0), groups.amax(1, True).clamp(min=0)
    steps = (high - low) / 15
    zeros = (-low / steps).round()
    plain = errors((groups / steps).round().clamp(-zeros, 15 - zeros) * steps, groups, 64)
    found = errors(weight.dequantize(), w, 64)
    assert (found <= 1.002 * plain).all() and found.sum() < 0.97 * plain.sum()
    assert (weight.scales > 0).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("extreme", [-8, 7])
def test_weights_that_were_int4_come_back_exactly(backend, dtype, extreme):
    levels = torch.randint(-6, 7, (30, 32))
    levels[:, 5] = extreme
    w = (levels * torch.arange(-29, 31, 2)[:, None] / 1024).to(dtype)
    assert_equal(backend.once(turnout.quantize, w, "int4", 32).dequantize(), w)


@pytest.mark.parametrize("symmetric", [True, False])
def test_extreme_sizes_and_what_is_not_finite(backend, symmetric):
    w = torch.randn(5, 64) * torch.tensor([1e-36, 1e37, 1, 1, 1])[:, None]
    w[2, 3], w[3, 40] = torch.nan, -torch.inf
    values = backend.once(turnout.quantize, w, "int4", 32, symmetric).dequantize()
    assert_rows_close(values[[0, 1, 4]] / w[[0, 1, 4], :1], w[[0, 1, 4]] / w[[0, 1, 4], :1], 0.12)
    assert values[2, :32].isnan().all() and values[3, 32:].isnan().all()
    assert values[2, 32:].isfinite().all() and values[3, :32].isfinite().all()


@pytest.mark.parametrize("tokens", [3, 40])
@each_format([Format("int4", c, size) for c in (None, "int8", "fp8") for size in (32, 128, 0)])
def test_kernels_take_negative_scales(backend, format, tokens):
    """Negating a group's scales and its inputs changes no product."""
    weight = random_weight(format, (1, 72, 256))[0]
    signs = 1 - 2 * (torch.arange(weight.scales.shape[1]) % 3 != 1).to(weight.scales.dtype)
    x = torch.randn(tokens, 256).bfloat16()
    flipped = x * signs.repeat_interleave(256 // len(signs)).to(x)

    def multiply(rows, matrix):
        return turnout.linear(rows, turnout.prepack(matrix, format.compute))

    found = backend.once(multiply, flipped, replace(weight, scales=weight.scales * signs))
    assert_equal(found, backend.once(multiply, x, weight))
