"""block::grouped_gemm, with no descriptors and an exact type. The third example has the rest."""

import pytest
import torch
from support.checks import assert_equal

pytestmark = [pytest.mark.backends("emulated", "gpu"), pytest.mark.hopper]

KERNELS = "tests/tile/kernels/arithmetic.cu"


@pytest.mark.parametrize(
    ("offsets", "columns", "k", "grid"),
    [
        ([0, 0, 1, 1, 66, 195, 200], 136, 272, 3),
        ([0, 129, 257], 8, 128 * 7, 1),
        ([5, 70, 90], 130, 37, 40),
        ([0, 0, 0], 16, 16, 2),
        ([0, 10], 16, 0, 2),
        ([-4, 30, 20, 9999], 16, 16, 2),
    ],
    ids=["ragged", "one block", "misaligned", "no rows", "no k", "bad offsets"],
)
def test_each_expert_gets_its_rows_and_no_others(launch, offsets, columns, k, grid):
    rows = torch.randint(-128, 128, (260, k), dtype=torch.int8)
    weights = torch.randint(-128, 128, (len(offsets) - 1, columns, k), dtype=torch.int8)
    out = torch.full((260, columns), -7, dtype=torch.int32)
    expected, given = out.double(), torch.tensor(offsets, dtype=torch.int32)
    bounds = given.clamp(0, 260).cummax(0).values.tolist()
    for weight, first, end in zip(weights, bounds, bounds[1:], strict=False):
        expected[first:end] = rows[first:end].double() @ weight.double().T
    launch(KERNELS, "grouped_plain<s8>", out, rows, weights, given, grid=grid, threads=384)
    assert_equal(out, expected)
