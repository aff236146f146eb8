"""From logits to ids and weights."""

from math import inf, nan

import pytest
import torch
from support.checks import assert_equal, assert_same_bits

import turnout
from turnout import _reference

SCORINGS = ("softmax", "sigmoid", "sqrt_softplus")


def route_checked(backend, logits, top_k, **options):
    logits = torch.as_tensor(logits, dtype=getattr(logits, "dtype", torch.float32))
    ids, weights = backend.once(turnout.route, logits, top_k, **options)
    expected_ids, expected_weights = _reference.route(logits, top_k, **options)
    assert (ids.dtype, weights.dtype) == (torch.int32, torch.float32)
    assert_equal(ids, expected_ids)
    assert torch.allclose(weights.double(), expected_weights, rtol=2e-5, atol=1e-30)
    return ids.tolist(), weights


def spaced_logits(tokens, experts):
    """Far enough apart that the last bit of an exponential cannot reorder them."""
    return torch.rand(tokens, experts).argsort(-1) * (8 / experts) - 4


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize(
    ("experts", "top_k"),
    [(1, 1), (31, 1), (31, 31), (60, 4), (64, 64), (129, 8), (512, 22), (1025, 33), (4096, 64)],
)
def test_odd_sizes(backend, scoring, experts, top_k):
    route_checked(backend, spaced_logits(5, experts), top_k, scoring=scoring)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("experts", [8, 128, 384, 2048])
def test_types_and_scale(backend, dtype, renormalize, experts):
    logits = torch.randn(9, experts).to(dtype)
    route_checked(backend, logits, 6, renormalize=renormalize, scale=2.5)


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    ("experts", "groups", "kept", "top_k"),
    [(256, 8, 4, 8), (160, 8, 3, 6), (60, 1, 1, 4), (12, 12, 5, 5), (132, 44, 40, 7), (6, 2, 1, 3)],
)
def test_groups_and_bias(backend, scoring, biased, experts, groups, kept, top_k):
    options = {"bias": torch.randn(experts) * 0.1} if biased else {}
    options |= {"scoring": scoring, "num_groups": groups, "top_groups": kept}
    route_checked(backend, spaced_logits(11, experts), top_k, **options)


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize("experts", [8, 200])
def test_non_finite_logits_give_distinct_ids_and_spare_other_rows(backend, scoring, experts):
    clean = spaced_logits(7, experts)
    logits = clean.clone()
    logits[1], logits[2], logits[3, [2, 5]] = nan, -inf, inf
    logits[4, ::2], logits[4, 1] = nan, -inf
    ids, weights = backend.once(turnout.route, logits, 3, scoring)
    assert_equal(ids, _reference.route(logits, 3, scoring)[0])
    assert ids[1].tolist() == ids[2].tolist() == [0, 1, 2]
    assert ids[3, :2].tolist() == [2, 5]
    assert_equal(weights[1], [0, 0, 0])
    if scoring == "softmax":
        assert_equal(weights[3], [0.5, 0.5, 0])
    clean_ids, clean_weights = backend.once(turnout.route, clean, 3, scoring)
    rest = [0, 5, 6]
    assert_same_bits((ids[rest], weights[rest]), (clean_ids[rest], clean_weights[rest]))


@pytest.mark.parametrize("scoring", SCORINGS)
def test_nan_ranks_below_minus_infinity(backend, scoring):
    assert route_checked(backend, [[nan, -inf, -nan, 0]], 4, scoring=scoring)[0] == [[3, 1, 0, 2]]


def test_non_finite_logits_in_groups_give_distinct_ids(backend):
    logits = torch.tensor([nan, -inf, inf]).repeat_interleave(16).view(3, 16)
    options = {"bias": torch.zeros(16), "num_groups": 4, "top_groups": 2}
    ids, _ = route_checked(backend, logits, 6, scoring="sigmoid", **options)
    assert ids == [list(range(6))] * 3


@pytest.mark.parametrize("scoring", SCORINGS)
def test_a_tie_goes_to_the_lower_id(backend, scoring):
    logits = [[1, 5, 5, 5], [0, 0, 0, 0], [-0.0, 0.0, -0.0, 0.0]]
    assert route_checked(backend, logits, 2, scoring=scoring)[0] == [[1, 2], [0, 1], [0, 1]]
    route_checked(backend, torch.randint(3, (9, 300)).float(), 40, scoring=scoring)


@pytest.mark.parametrize("top_k", [4, 5, 8, 32])
def test_the_best_experts_may_be_32_apart(backend, top_k):
    """One lane of a warp then holds them all. The last rows also have ties, in it and beyond."""
    logits = spaced_logits(6, 300)
    logits[:, 7::32] += 9
    logits[3, [39, 103]], logits[4, [71, 40]], logits[5, [7, 39, 8, 200]] = 20, 20, 20
    route_checked(backend, logits, top_k)


def test_a_tie_between_groups_goes_to_the_lower_group(backend):
    logits = torch.randint(2, (16, 48)).float()
    route_checked(backend, logits, 5, scoring="sigmoid", num_groups=16, top_groups=3)


@pytest.mark.parametrize("shift", [0.0, -1.0, -1e4])
def test_negative_keys_beat_the_masked_groups(backend, shift):
    keys = torch.tensor([-0.1, -0.2, -0.5, -0.6]) + shift
    options = {"scoring": "sigmoid", "num_groups": 2, "top_groups": 1}
    assert route_checked(backend, [[0] * 4], 2, bias=keys - 0.5, **options)[0] == [[0, 1]]
    assert route_checked(backend, [[0] * 4], 2, bias=keys.flip(0) - 0.5, **options)[0] == [[3, 2]]


def test_scores_that_sum_to_zero_give_finite_weights(backend):
    bias = torch.tensor([4.0, 3, 2, 1])
    ids, weights = route_checked(backend, [[-200] * 4], 2, scoring="sigmoid", bias=bias)
    assert ids == [[0, 1]]
    assert weights.isfinite().all()


def test_a_large_bias_does_not_swamp_the_weights(backend):
    bias = torch.tensor([12.0, 12, 11, 11])
    _, weights = route_checked(backend, [[-17, -18, -30, -30]], 2, scoring="sigmoid", bias=bias)
    assert weights[0].tolist() == pytest.approx([0.7311, 0.2689], abs=1e-4)


def test_the_bias_keeps_its_precision_beside_16_bit_logits(backend):
    logits, bias = torch.zeros(1, 2, dtype=torch.bfloat16), torch.tensor([12.01, 12.02])
    assert route_checked(backend, logits, 1, scoring="sigmoid", bias=bias)[0] == [[1]]


@pytest.mark.parametrize("scoring", SCORINGS)
def test_large_logits_do_not_overflow(backend, scoring):
    route_checked(backend, [[900, 1000, -1000, 999], [-30, -25, -28, -40]], 3, scoring=scoring)


def test_more_routes_than_experts_is_refused(backend):
    with pytest.raises(ValueError, match="top_k"):
        backend.once(turnout.route, torch.randn(2, 31), 32)
    route_checked(backend, torch.randn(2, 31), 31)


def test_zero_tokens(backend):
    ids, weights = backend.once(turnout.route, torch.empty(0, 8), 2)
    assert ids.shape == weights.shape == (0, 2)
    route_checked(backend, torch.randn(3, 8), 2)


@pytest.mark.backends("cpu", "gpu")
def test_more_tokens_than_a_grid_dimension_holds(backend):
    route_checked(backend, torch.randn(300_000, 4), 1, renormalize=False)
