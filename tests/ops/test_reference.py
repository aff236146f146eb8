"""The reference against values worked out by hand, since everything else is judged by it."""

import math

import pytest
import torch
from support.checks import assert_equal, assert_rows_close

from turnout import _reference


def test_softmax_routing():
    logits = torch.tensor([[1.0, 4, 2, 1]]).log()
    ids, weights = _reference.route(logits, 3, renormalize=False, scale=2.0)
    assert ids.tolist() == [[1, 2, 0]]
    assert weights[0].tolist() == pytest.approx([1, 0.5, 0.25])


def test_groups_are_ranked_by_one_key_without_a_bias_and_by_two_with():
    logits, groups = torch.tensor([[3.0, -3, 1, 2]]), {"num_groups": 2, "top_groups": 1}
    assert _reference.route(logits, 2, "sigmoid", **groups)[0].tolist() == [[0, 1]]
    assert _reference.route(logits, 2, "sigmoid", bias=torch.zeros(4), **groups)[0].tolist() == [
        [3, 2]
    ]


def test_layer():
    # Expert 0 is 2 * relu(x0) on channel 0, and expert 1 is relu(x0 + x1) + 1 on channel 1.
    experts = _reference.Experts(
        up=torch.tensor([[[1.0, 0]], [[1, 1]]]),
        down=torch.tensor([[[2.0], [0]], [[0], [1]]]),
        down_bias=torch.tensor([[0.0, 0], [0, 1]]),
        activation=torch.relu,
    )
    x, ids = torch.tensor([[3.0, 4], [-1, 5]]), torch.tensor([[0, 1, 2], [1, 1, 0]])
    weights = torch.tensor([[0.5, 0.25, math.nan], [1, 2, 8]])
    assert_equal(experts(x, ids, weights), [[3, 2], [0, 15]])
    assert_equal(experts(x, ids, weights, torch.tensor([1, -1])), [[0, 4], [0, 40]])


def test_activation_scales():
    x = torch.tensor([[254.0, 1, 3, -5], [0, 0, 0, 0], [1, math.inf, 0, 0]])
    codes, scales = _reference.quantize_rows(x, "int8")
    assert_equal(codes[:2], [[127, 0, 2, -2], [0, 0, 0, 0]])
    assert scales[0] == 2 and 0 < scales[1] < 1e-30 and scales[2].isnan()
    codes, scales = _reference.quantize_rows(torch.tensor([[448.0, 17, 896]]), "fp8", block=2)
    assert_equal(_reference.dequantize_rows(codes, scales, 2), [[448, 16, 896]])


def test_row_errors_hide_nothing():
    expected = torch.tensor([[3.0, 4], [3, 4], [3, 4], [0, 0], [0, 0]]).double()
    actual = torch.tensor([[3, 4.5], [0, 0], [3, math.nan], [0, 0], [0, 1e-30]])
    assert_equal(_reference.row_errors(actual, expected), [0.1, 1, math.inf, 0, math.inf])
    with pytest.raises(AssertionError, match="zeros"):
        assert_rows_close(actual[3], expected[3], 0.1)


def test_a_sample_holds_the_first_and_last_rows():
    rows = _reference.sample_rows(1000, 10).tolist()
    assert (rows[0], rows[-1], len(set(rows))) == (0, 999, 10)
    assert _reference.sample_rows(3, 10).tolist() == [0, 1, 2]
