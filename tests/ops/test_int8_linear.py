"""Exact integer products."""

import pytest
import torch
from support.checks import assert_equal

import turnout


def random_int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def filled(value, rows, inputs):
    return torch.full((rows, inputs), value, dtype=torch.int8)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [(1, 1, 1), (5, 3, 7), (16, 64, 128), (33, 130, 515), (170, 9, 40)],
)
def test_exact_over_the_full_range(backend, rows, outputs, inputs):
    a, w = random_int8(rows, inputs), random_int8(outputs, inputs)
    y = backend.run(turnout.int8_linear, a, backend.once(turnout.prepack, w))
    assert y.dtype == torch.int32
    assert_equal(y, a.double() @ w.double().T)
    assert_equal(backend.once(turnout.int8_linear, a, w), y)


@pytest.mark.parametrize(
    ("left", "right", "inputs", "expected"),
    [
        (127, 127, 2, 32_258),
        (127, -128, 64, -1_040_384),
        (-128, 127, 64, -1_040_384),
        (-128, -128, 64, 1_048_576),
        (127, 127, 1041, 16_790_289),  # Odd and above 2^24, so FP32 cannot hold it.
    ],
)
def test_nothing_saturates_or_passes_through_fp32(backend, left, right, inputs, expected):
    y = backend.run(turnout.int8_linear, filled(left, 3, inputs), filled(right, 2, inputs))
    assert_equal(y, [[expected] * 2] * 3)


def test_the_longest_sum_that_fits_is_exact(backend):
    inputs = 2**17 - 1
    a = torch.cat([filled(-128, 1, inputs), filled(127, 1, inputs)])
    assert_equal(backend.once(turnout.int8_linear, a, a), a.double() @ a.double().T)


def test_a_sum_that_could_overflow_is_refused(backend):
    a = filled(-128, 1, 2**17)
    with pytest.raises(ValueError, match="131072"):
        backend.once(turnout.int8_linear, a, a)


@pytest.mark.sanitize
@pytest.mark.parametrize("alpha", [0.0013, -0.01, 1e30])
def test_int8_output_is_scaled_in_fp32_and_saturated(backend, alpha):
    a, w = random_int8(19, 70), random_int8(67, 70)
    y = backend.run(turnout.int8_linear, a, w, torch.int8, alpha)
    assert y.dtype == torch.int8
    scaled = (a.double() @ w.double().T).float() * torch.tensor(alpha)
    assert_equal(y, scaled.round().clamp(-128, 127))


def test_int8_output_rounds_ties_to_even(backend):
    a = torch.tensor([[1, 0], [3, 0], [5, 0], [-5, 0], [1, 127], [-1, -128]], dtype=torch.int8)
    w = torch.tensor([[1, 2]], dtype=torch.int8)
    y = backend.once(turnout.int8_linear, a, w, torch.int8, 0.5)
    assert_equal(y.flatten(), [0, 2, 2, -2, 127, -128])
