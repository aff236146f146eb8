"""The limits of docs/limits.md: reached, and refused one step further before any allocation."""

import itertools

import pytest
import torch

import turnout
from turnout import _native, _reference


def repeated(*shape, dtype=torch.bfloat16):
    return torch.zeros((), dtype=dtype).expand(shape)


def repeated_ids(*shape):
    return repeated(*shape, dtype=torch.int32)


def forbid_allocation(shape, dtype, device, role):
    pytest.fail(f"allocated {shape} for {role} before refusing")


TOO_LARGE = {
    "route experts": (lambda _: turnout.route(repeated(1, 4097), 1), "4097.* to 4096"),
    "route top_k": (lambda _: turnout.route(repeated(1, 128), 65), "65.* to 64"),
    "route tokens": (lambda _: turnout.route(repeated(2**29 + 1, 4), 2), "split the batch"),
    "plan experts": (lambda _: turnout.plan(repeated_ids(1, 1), 4097), "4097.* to 4096"),
    "plan top_k": (lambda _: turnout.plan(repeated_ids(1, 65), 8), "65.* to 64"),
    "plan routes": (lambda _: turnout.plan(repeated_ids(2**30 + 1, 1), 8), "1073741824 routes"),
    "quantize inputs": (lambda _: turnout.quantize(repeated(8, 2**20 + 1), "int4"), "1048577 in"),
    "prepack outputs": (lambda _: turnout.prepack(repeated(2**20 + 1, 8)), "1048577 outputs"),
    "prepack experts": (lambda _: turnout.prepack(repeated(4097, 8, 8)), "4097 experts"),
    "Experts": (
        lambda _: turnout.Experts(repeated(4097, 8, 8), repeated(4097, 8, 8)),
        "up has 4097 experts",
    ),
    "int32 sums": (
        lambda _: turnout.int8_linear(*[repeated(1, 2**17, dtype=torch.int8)] * 2),
        "131072 inputs.* more than 131071 could overflow",
    ),
    "linear rows": (lambda s: turnout.linear(repeated(2**30 + 1, 64), s.dense), "split the batch"),
    "layer routes": (
        lambda s: s.experts(repeated(2**28, 64), repeated_ids(2**28, 8), repeated(2**28, 8)),
        "268435456 tokens with top_k 8",
    ),
    "layer top_k": (
        lambda s: s.experts(repeated(5, 64), repeated_ids(5, 65), repeated(5, 65)),
        "65.* to 64",
    ),
}


@pytest.mark.parametrize("device", [torch.device("cpu")], ids=["cpu"])
@pytest.mark.parametrize("case", TOO_LARGE)
def test_refused_before_any_allocation(small, case):
    call, message = TOO_LARGE[case]
    with _native.use_allocator(forbid_allocation), pytest.raises(ValueError, match=message):
        call(small)


def test_most_experts_and_routes_a_token(device):
    up, down = torch.randn(2, 4096, 8, 8).to(device, torch.bfloat16)
    x, logits = torch.randn(3, 8).to(up), torch.randn(3, 4096).to(device)
    logits[:, -1] = 5
    ids, weights = turnout.route(logits, 64)
    assert torch.equal(ids.long(), _reference.route(logits, 64)[0])
    y = turnout.Experts(up, down)(x, ids, weights)
    expected = _reference.Experts(up, down)(x, ids, weights)
    assert _reference.row_errors(y, expected).max() < _reference.ROW_TOLERANCE[None]


def test_widest_exact_integer_gemm(device):
    lowest = torch.full((1, 2**17 - 1), -128, dtype=torch.int8, device=device)
    assert turnout.int8_linear(lowest, lowest).item() == 2**31 - 2**14


def test_most_inputs_and_outputs(device):
    ones = torch.ones(1, 2**20, dtype=torch.bfloat16, device=device)
    assert turnout.linear(ones, turnout.prepack(ones)).item() == 2**20
    assert torch.equal(turnout.linear(ones[:, :1], turnout.prepack(ones.T)), ones)


def test_workspace_grows_no_faster_than_the_batch(small):
    sizes = [small.experts.workspace_bytes(512 * 10**n, 2, torch.bfloat16) for n in range(4)]
    assert all(0 < a <= b <= 11 * a for a, b in itertools.pairwise(sizes))
