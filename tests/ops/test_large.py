"""Offsets past 2^31. Everything stays on the GPU, and a sample of rows is checked."""

import fcntl

import pytest
import torch
from support.checks import assert_equal, assert_rows_close, assert_same_bits

import turnout
from turnout import _reference

pytestmark = [pytest.mark.gpu, pytest.mark.large]

each_pair = pytest.mark.parametrize(
    ("format", "compute"), [("bf16", None), ("int4", None), ("int8", "int8"), ("fp8_block", "fp8")]
)


@pytest.fixture(autouse=True)
def one_at_a_time():
    """Parallel workers share the GPU's memory, and one case takes up to a third of it."""
    torch.manual_seed(0)
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        torch.cuda.empty_cache()


def randn(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def random_weight(format, *shape):
    weight = randn(*shape).mul_(shape[-1] ** -0.5)
    return weight if format == "bf16" else turnout.quantize(weight, format)


@each_pair
@pytest.mark.parametrize(
    ("tokens", "top_k", "hidden", "inner"),
    [(37_450, 8, 7168, 128), (37_450, 8, 128, 7168), (300_000, 1, 7168, 128)],
    ids=["routed rows", "inner rows", "tokens"],
)
def test_row_offsets(format, compute, tokens, top_k, hidden, inner):
    up, gate = (random_weight(format, 8, inner, hidden) for _ in range(2))
    down = random_weight(format, 8, hidden, inner)
    experts, x = turnout.Experts(up, down, gate, compute=compute), randn(tokens, hidden)
    ids, weights = turnout.route(randn(tokens, 8), top_k)
    ids[-4:] = 7  # The last tokens take the last rows.
    rows = _reference.sample_rows(tokens, 64).cuda()
    y = experts(x, ids, weights)[rows]
    sample = x[rows], ids[rows], weights[rows]
    assert_same_bits(y, experts(*sample))
    expected = _reference.Experts(up, down, gate)(*sample)
    assert_rows_close(y, expected, _reference.ROW_TOLERANCE[compute])


@each_pair
def test_weight_offsets(format, compute):
    weight = random_weight(format, 513, 2048, 4096)
    packed, x = turnout.prepack(weight, compute), randn(2, 4096)
    offsets = torch.tensor([0] * 512 + [1, 2], device="cuda")
    y = turnout.grouped_linear(x, packed, offsets)
    for row, expert in enumerate((511, 512)):
        alone = turnout.linear(x[row], turnout.prepack(weight[expert], compute))
        assert_same_bits(y[row], alone)
        expected = _reference.matrix(weight, expert) @ x[row].double()
        assert_rows_close(alone, expected, _reference.ROW_TOLERANCE[compute])
    assert_same_bits(packed.unpack()[512], weight[512])


@pytest.mark.parametrize("format", ["int4", "fp8", "nvfp4"])
def test_quantize_offsets(format):
    w = randn(257, 2048, 4096)
    last = turnout.quantize(w, format)[256]
    assert_same_bits(last, turnout.quantize(w[256], format))
    assert_rows_close(last.dequantize(), w[256].double(), 0.15)


@pytest.mark.parametrize(("outputs", "inputs"), [(7168, 64), (64, 7168)])
def test_dense_offsets(outputs, inputs):
    a = torch.randint(-128, 128, (300_000, inputs), device="cuda", dtype=torch.int8)
    w = torch.randint(-128, 128, (outputs, inputs), device="cuda", dtype=torch.int8)
    rows = _reference.sample_rows(len(a), 64).cuda()
    expected = a[rows].double() @ w.double().T
    assert_equal(turnout.int8_linear(a, w)[rows], expected)
    y = turnout.linear(a.bfloat16(), turnout.prepack(w.bfloat16()))
    assert_rows_close(y[rows], expected, 0.005)
