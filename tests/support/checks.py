"""Comparisons that look at every element or row, and say which one is wrong."""

import torch

import turnout
from turnout import _reference

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# A row's error where the reference rounds activations to 8 bits as the back end does. What is left
# is up to four roundings to bfloat16, each with a root mean square of 0.17%.
TIGHT = 0.008


def _fail_where(wrong, actual, expected, context):
    if wrong.any():
        places = wrong.nonzero()
        first, last = tuple(places[0].tolist()), tuple(places[-1].tolist())
        raise AssertionError(
            f"{len(places)} of {wrong.numel()} elements of {list(wrong.shape)} differ {context}: "
            f"{first} is {actual[first].item()}, not {expected[first].item()}; the last is {last}"
        )


def assert_same_bits(actual, expected, context=""):
    if isinstance(expected, turnout.QuantizedWeight):
        assert repr(actual) == repr(expected)
        actual, expected = (tuple(weight._tensors().values()) for weight in (actual, expected))
    if isinstance(expected, tuple):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same_bits(*pair, f"in part {index} {context}")
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), context
    bits = _INTEGERS[expected.dtype.itemsize]
    _fail_where(actual.view(bits) != expected.view(bits), actual, expected, context)


def assert_equal(actual, expected):
    """The same values, in whatever types. NaN equals NaN, and 0 equals -0."""
    actual, expected = actual.double(), torch.as_tensor(expected, dtype=torch.float64)
    assert actual.shape == expected.shape
    _fail_where((actual != expected) & ~(actual.isnan() & expected.isnan()), actual, expected, "")


def assert_rows_close(actual, expected, tolerance):
    assert actual.shape == expected.shape
    assert expected.any(), "an output of zeros would pass"
    errors = _reference.row_errors(actual, expected).flatten()
    wrong = (errors > tolerance).nonzero().flatten().tolist()
    assert not wrong, (
        f"row {errors.argmax()} is off by {errors.max():.3%}, over {tolerance:.2%}; "
        f"{len(wrong)} of {len(errors)} rows are wrong: {wrong[:20]}"
    )
