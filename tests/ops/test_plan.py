"""Packing routes by expert."""

import pytest
import torch
from support.checks import assert_same_bits
from support.layers import ids_with_counts

import turnout
from turnout import _reference


def plan_checked(run, ids, experts):
    plan = run(turnout.plan, ids, experts)
    assert_same_bits(plan, tuple(_reference.plan(ids, experts)))
    return _reference.Plan(*(part.tolist() for part in plan))


def test_order_is_stable_and_repeats_count(backend):
    plan = plan_checked(backend.run, torch.tensor([[2, 0], [2, 2], [-1, 0]]), 4)
    assert plan == (
        [2, 0, 3, 0],
        [0, 2, 2, 5, 5],
        [0, 2, 0, 1, 1, -1],
        [0, 0, 2, 2, 2, -1],
        [1, 5, 0, 2, 3, -1],
        [2, 0, 3, 4, -1, 1],
    )


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts"),
    [(1, 1, 1), (1, 8, 128), (33, 3, 31), (70, 32, 60), (9, 64, 129)],
)
def test_matches_a_stable_sort(backend, dtype, tokens, top_k, experts):
    plan_checked(backend.run, torch.randint(experts, (tokens, top_k), dtype=dtype), experts)


def test_order_holds_across_blocks(backend):
    ids = torch.randint(128, (4097, 16), dtype=torch.int32)
    expected = tuple(_reference.plan(ids, 128))
    for _ in range({"gpu": 100, "cpu": 10, "emulated": 1}[backend.kind]):
        assert_same_bits(backend.once(turnout.plan, ids, 128), expected)


def test_invalid_ids_are_skipped(backend):
    ids = torch.tensor(
        [[-1, 1], [-7, 4], [2**32 + 1, 3], [-(2**63), 2**63 - 1], [2**31, 1 - 2**32]]
    )
    assert plan_checked(backend.run, ids, 4).counts == [0, 1, 0, 1]
    plan_checked(backend.run, torch.randint(-9, 18, (90, 3), dtype=torch.int32), 9)


def test_a_batch_of_only_invalid_ids(backend):
    assert plan_checked(backend.run, torch.full((40, 2), -1), 4).inverse == [-1] * 80


def test_zero_tokens(backend):
    assert plan_checked(backend.run, torch.empty(0, 2, dtype=torch.int32), 3).offsets == [0] * 4
    plan_checked(backend.once, torch.tensor([[1, 2]]), 3)


@pytest.mark.parametrize("counts", [[0, 5, 0, 0, 1, 0], [0] * 70 + [3], [40] + [0] * 70])
def test_empty_experts(backend, counts):
    assert plan_checked(backend.run, ids_with_counts(counts), len(counts)).counts == counts


def test_one_expert_takes_every_route(backend):
    assert plan_checked(backend.once, torch.full((1000, 2), 7), 8).counts == [0] * 7 + [2000]


@pytest.mark.parametrize("experts", [1024, 1025, 4096])
def test_many_experts(backend, experts):
    ids = torch.randint(experts, (40, 8))
    ids[::3, 0] = experts - 1
    plan_checked(backend.run, ids, experts)


def test_more_experts_than_the_limit_is_refused(backend):
    with pytest.raises(ValueError, match="4096"):
        backend.once(turnout.plan, torch.tensor([[4096]]), 4097)


def test_just_over_4096_routes(backend):
    plan_checked(backend.once, torch.randint(16, (513, 8)), 16)


@pytest.mark.backends("cpu", "gpu")
def test_counts_past_16_bits(backend):
    ids = torch.randint(3, (300_000, 1), dtype=torch.int32)
    assert min(plan_checked(backend.once, ids, 3).counts) > 2**16
