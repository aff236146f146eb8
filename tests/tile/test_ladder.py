"""The three examples in examples/tile."""

import math
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from support.checks import assert_rows_close, assert_same_bits

import turnout

pytestmark = pytest.mark.hopper
ROOT = Path(__file__).parents[2]
PLAIN = "examples/tile/matmul.cu"
PIPELINED = "examples/tile/pipelined_matmul.cu"
GROUPED = "examples/tile/grouped_epilogue.cu"

on_both = pytest.mark.backends("emulated", "gpu")

# One row; K shorter than the ring, and not a multiple of it; ragged edges; a short last band.
SHAPES = [(1, 8, 8), (128, 256, 64), (130, 264, 64 * 5 + 8), (128 * 17, 300, 16), (70, 520, 64 * 9)]
UNALIGNED = [(67, 259, 77), (5, 9, 0)]


def problem(m, n, k):
    """Sums of small integers are exact, so the only rounding is the last."""
    a, b = torch.randint(-4, 5, (m, k)).bfloat16(), torch.randint(-4, 5, (n, k)).bfloat16()
    return torch.full((m, n), math.nan).bfloat16(), a, b, (a.double() @ b.double().T).bfloat16()


@pytest.mark.parametrize(
    ("file", "name"),
    [
        (PLAIN, "plain_matmul"),
        (PIPELINED, "matmul_from_descriptors"),
        (PIPELINED, "matmul_from_pointers"),
        (PIPELINED, "matmul_of_shape<8192, 8192, 8192>"),
        (GROUPED, "grouped_mish"),
    ],
)
def test_nvrtc_compiles_it_with_no_warning_spill_or_serialized_wgmma(tmp_path, file, name):
    pytest.importorskip("cuda.bindings.nvrtc")
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        kernel = turnout.tile.compile(ROOT / file, name, cache_dir=tmp_path)
    assert kernel.log == ""
    assert kernel.cubin.startswith(b"\x7fELF") and kernel.symbol.encode() in kernel.cubin


@on_both
@pytest.mark.parametrize(("m", "n", "k"), SHAPES + UNALIGNED)
def test_plain_matmul(launch, m, n, k):
    c, a, b, expected = problem(m, n, k)
    grid = math.ceil(m / 64) * math.ceil(n / 128)
    launch(PLAIN, "plain_matmul", c, a, b.T.contiguous(), grid=grid)
    assert_same_bits(c, expected)


@on_both
@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
def test_pipelined_matmul_from_descriptors(launch, m, n, k):
    c, a, b, expected = problem(m, n, k)
    launch(PIPELINED, "matmul_from_descriptors", c, a, b, grid=2, threads=384)
    assert_same_bits(c, expected)


@on_both
@pytest.mark.parametrize(("m", "n", "k"), SHAPES + UNALIGNED)
def test_pipelined_matmul_from_pointers(launch, m, n, k):
    c, a, b, expected = problem(m, n, k)
    launch(PIPELINED, "matmul_from_pointers", c, a, b, m, n, k, grid=3, threads=384)
    assert_same_bits(c, expected)


@on_both
def test_grouped_epilogue(launch, backend):
    tokens, experts, columns, k = 150, 5, 200, 136
    ids = torch.multinomial(torch.tensor([9.0, 1, 0, 3, 1, 1]).expand(tokens, -1), 2).int()
    plan = turnout.plan(ids, experts)
    used = int(plan.offsets[-1])
    assert plan.counts[0] > 128 and plan.counts[2] == 0 and used < ids.numel()
    rows = torch.randn(tokens, k).bfloat16()[plan.packed_token]
    weights = (torch.randn(experts, columns, k) / k**0.5).bfloat16()
    bias, scales = torch.randn(experts, columns), torch.rand(ids.numel()) + 0.5
    bias[:, :2] = torch.tensor([100.0, -100.0])
    out = torch.zeros(ids.numel(), columns).bfloat16()
    arguments = out, rows, weights, plan.offsets, bias, scales
    launch(GROUPED, "grouped_mish", *arguments, grid=3, threads=384)

    expert = plan.packed_expert[:used]
    sums = torch.einsum("rk,rck->rc", rows[:used].double(), weights[expert].double()) + bias[expert]
    expected = scales[:used, None] * torch.nn.functional.mish(sums)
    for part in (slice(0, 2), slice(2, None)):
        assert_rows_close(out[:used, part], expected[:, part], 2**-8)
    assert not out[used:].any()


@pytest.mark.parametrize("launched", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_the_manuals_first_kernel(tmp_path, monkeypatch, launched):
    pytest.importorskip("cuda.bindings.nvrtc")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/tile.md").read_text(), re.S)[1]
    names = {}
    exec(code if launched else code.partition("\nx = ")[0], names)
    assert names["center"].log == ""
    if launched:
        rows = names["x"].float()
        assert rows.mean(1).abs().max() < 2**-9 and rows.std(1).min() > 0.2


@pytest.mark.gpu
@pytest.mark.parametrize("script", ["from_torch.py", "from_tinygrad.py"])
def test_the_scripts_run(script):
    if "tinygrad" in script:
        pytest.importorskip("tinygrad")
    command = [sys.executable, ROOT / "examples/tile" / script]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    errors = [float(line.split()[-1].rstrip("%")) for line in result.stdout.splitlines()]
    assert errors and max(errors) < 0.5, result.stdout
