"""The plan on Vulkan equals the CPU's, and a stable sort, exactly."""

import pytest
import torch
from support.checks import assert_same_bits
from support.layers import ids_with_counts

import turnout
from turnout import _reference, vulkan

pytestmark = pytest.mark.usefixtures("device")


def plan_checked(ids, experts):
    plan = vulkan.plan(ids, experts)
    assert isinstance(plan, turnout.Plan)
    assert_same_bits(plan, tuple(turnout.plan(ids, experts)))
    assert_same_bits(plan, tuple(_reference.plan(ids, experts)))
    return _reference.Plan(*(part.tolist() for part in plan))


def test_order_is_stable_and_repeats_count():
    plan = plan_checked(torch.tensor([[2, 0], [2, 2], [-1, 0]]), 4)
    assert (plan.counts, plan.offsets) == ([2, 0, 3, 0], [0, 2, 2, 5, 5])
    assert plan.packed_slot == [1, 5, 0, 2, 3, -1]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts"),
    [(1, 1, 1), (1, 8, 128), (255, 1, 7), (4, 64, 65), (257, 1, 9), (341, 3, 257), (900, 22, 896)],
)
def test_sizes_around_tiles_and_chunks(dtype, tokens, top_k, experts):
    plan_checked(torch.randint(-1, experts + 1, (tokens, top_k), dtype=dtype), experts)


def test_order_holds_across_workgroups():
    ids = torch.randint(128, (4097, 16), dtype=torch.int32)
    expected = tuple(turnout.plan(ids, 128))
    for _ in range(100):
        assert_same_bits(vulkan.plan(ids, 128), expected)


def test_invalid_ids_are_skipped():
    ids = [[-1, 1], [-7, 4], [2**32 + 1, 3], [-(2**63), 2**63 - 1], [2**31, 1 - 2**32]]
    assert plan_checked(torch.tensor(ids), 4).counts == [0, 1, 0, 1]
    assert plan_checked(torch.full((700, 2), -1), 4).inverse == [-1] * 1400


def test_zero_tokens():
    assert plan_checked(torch.empty(0, 2, dtype=torch.int32), 3).offsets == [0] * 4
    plan_checked(torch.tensor([[1, 2]]), 3)


@pytest.mark.parametrize("counts", [[0, 5, 0, 0, 1, 0], [0] * 70 + [3], [40] + [0] * 70])
def test_empty_experts(counts):
    assert plan_checked(ids_with_counts(counts), len(counts)).counts == counts


def test_one_expert_takes_every_route():
    assert plan_checked(torch.full((1000, 2), 7), 8).counts == [0] * 7 + [2000]


@pytest.mark.parametrize("experts", [1024, 1025, 4096])
def test_many_experts(experts):
    ids = torch.randint(experts, (2000, 8))
    ids[::3, 0] = experts - 1
    plan_checked(ids, experts)


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts"), [(513, 8, 16), (300_000, 1, 3), (140_000, 8, 4096)]
)
def test_no_hidden_caps(tokens, top_k, experts):
    plan_checked(torch.randint(experts, (tokens, top_k), dtype=torch.int32), experts)


def test_any_leading_shape_and_stride():
    ids = torch.randint(9, (5, 6, 14))
    for view in (ids, ids[0, 0], ids.permute(2, 0, 1)[::2], ids[0, :1].expand(30, 14)):
        plan_checked(view, 9)


@pytest.mark.gpu
def test_cuda_works_beside_vulkan_and_the_plan_returns_to_it():
    ids = torch.randint(256, (16384, 8), device="cuda")
    assert_same_bits(vulkan.plan(ids, 256), tuple(turnout.plan(ids, 256)))
