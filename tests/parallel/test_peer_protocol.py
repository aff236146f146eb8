"""The peer transport's kernels, on emulated GPUs that take turns in seeded orders."""

import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support.backend import EMULATED_CARDS, SCHEDULES, emulated_library, forced
from support.checks import assert_same_bits
from support.layers import random_layer
from support.peers import Ranks, changing_inputs, in_turns, shares_of
from support.spread import experts_of
from support.weights import FLOAT, FP8_BLOCK, INT4, W8A8

from turnout import _native

ROOT = Path(__file__).parents[2]
SHAPE = (8, 72, 32)
emulated = pytest.mark.emulated


@pytest.fixture
def library(request):
    path = emulated_library(EMULATED_CARDS.get(getattr(request, "param", None)))
    with _native.use_library(path):
        yield path


def assert_as_one_gpu(library, layer, counts, calls, seed, capacity=5, top_k=2, settings=None):
    ranks, whole = Ranks(shares_of(layer, counts), capacity, top_k), experts_of(layer)

    def work(rank):
        with forced(**settings or {}):
            return [ranks.call(rank, *inputs) for inputs in calls[rank]]

    for rank, outputs in enumerate(in_turns(library, len(counts), seed, work)):
        for number, (inputs, output) in enumerate(zip(calls[rank], outputs, strict=True)):
            assert_same_bits(output, whole(*inputs), f"on rank {rank} in call {number}")


@emulated
@pytest.mark.parametrize("seed", range(24))
def test_any_order_gives_the_bits_of_one_gpu(library, seed):
    torch.manual_seed(seed)
    counts = [(4, 4), (1, 5, 2), (2, 2, 2, 2), (1,) * 8][seed % 4 if seed < 8 else seed % 3]
    layer = random_layer(INT4, shape=SHAPE)
    calls = [[changing_inputs(layer, 5, 2) for _ in range(4)] for _ in counts]
    assert_as_one_gpu(library, layer, counts, calls, seed)


@emulated
@pytest.mark.sanitize
@pytest.mark.parametrize("library", [None, "ada"], indirect=True)
@pytest.mark.parametrize(
    ("format", "dtype", "options"),
    [
        (INT4, torch.bfloat16, {"biases": True}),
        (FLOAT, torch.float16, {"weights_on_input": True, "gated": False}),
        (FP8_BLOCK, torch.bfloat16, {}),
        (W8A8, torch.float16, {"up_static_scales": torch.linspace(0.02, 0.04, 3)}),
        (replace(INT4, compute="int8_group"), torch.bfloat16, {}),
    ],
    ids=str,
)
def test_each_schedule_stores_its_rows_at_their_owners(library, format, dtype, options):
    layer = random_layer(format, dtype, (3, 139, 40), **options)
    calls = [[changing_inputs(layer, 20, 3, dtype, tokens)] for tokens in (20, 13)]
    x, ids, weights = calls[1][0]
    calls[1][0] = x.T.contiguous().T, ids.long(), weights.half()
    for seed, settings in enumerate(SCHEDULES[1::2]):
        assert_as_one_gpu(library, layer, (2, 1), calls, seed, 20, 3, settings)


@emulated
def test_long_rows_and_many_slots(library):
    layer = random_layer(FLOAT, shape=(2, 8200, 8), gated=False)
    x, _, _ = layer.inputs(1, 1)
    ids = torch.full((1, 40), -1)
    ids[0, 3], ids[0, 37] = 0, 1
    assert_as_one_gpu(library, layer, (1, 1), [[(x, ids, torch.rand(1, 40))]] * 2, 0, 1, 40)


@emulated
@pytest.mark.parametrize("seed", range(4))
def test_a_rank_that_stops_gives_the_others_nan_and_an_error(library, seed):
    layer = random_layer(INT4, shape=SHAPE)
    ranks = Ranks(shares_of(layer, (3, 3, 2)), 5, 2, timeout=0.05)
    inputs = layer.inputs(4, 2)
    outputs = in_turns(
        library, 3, seed, lambda rank: [ranks.call(rank, *inputs) for _ in range(2 - (rank == 1))]
    )
    for rank in (0, 2):
        assert_same_bits(outputs[rank][0], experts_of(layer)(*inputs))
        assert outputs[rank][1].isnan().all()
        with pytest.raises(RuntimeError, match=r"rank 1 did not come within 0\.05 seconds"):
            ranks.call(rank, *inputs)
    # It finds that the others have given up, although they had announced this call.
    assert ranks.call(1, *inputs).isnan().all()
    with pytest.raises(RuntimeError, match="rank 1 did not come"):
        ranks.layers[1].check()


@emulated
def test_too_many_tokens_are_refused_before_anything_is_sent(library):
    layer = random_layer(INT4, shape=SHAPE)
    ranks = Ranks(shares_of(layer, (4, 4)), 5, 2)
    with pytest.raises(ValueError, match="6 tokens, over the capacity of 5"):
        ranks.call(0, *layer.inputs(6, 2))
    assert not any(buffer.any() for buffer in ranks.buffers)


@emulated
def test_only_rows_that_exist_travel(library):
    layer, counts = random_layer(INT4, shape=(8, 2048, 32), gated=False), (2, 2, 2, 2)
    ranks = Ranks(shares_of(layer, counts), 32, 4)
    inputs = [layer.inputs(tokens, 4) for tokens in (5, 0, 2, 7)]
    in_turns(library, 4, 0, lambda rank: ranks.call(rank, *inputs[rank]))
    written = sum(32 * buffer.view(-1, 32).any(1).sum() for buffer in ranks.buffers)
    rows = sum(len({*(row // 2).tolist()}) + len(row) for _, ids, _ in inputs for row in ids)
    assert rows * 4096 <= written <= 1.05 * rows * 4096


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="nvcc is needed to write PTX")
def test_every_flag_has_system_scope(tmp_path):
    """One GPU, and the emulation, would hide a narrower scope."""
    options = ["-std=c++20", "--expt-relaxed-constexpr", "-arch=sm_90", "-Iinclude", "-Isrc"]
    source, ptx = "src/cuda/parallel/exchange.cu", tmp_path / "exchange.ptx"
    subprocess.run(["nvcc", "--ptx", *options, source, "-o", ptx], cwd=ROOT, check=True)
    ordering = (
        r"\b(?:(?:ld|st)\.(?:acquire|release|relaxed|volatile)|atom|red|fence|membar)\.[\w.]*"
    )
    found = set(re.findall(ordering, ptx.read_text()))
    assert found == {"ld.acquire.sys.global.b64", "st.release.sys.global.b64"}
