"""The `turnout` command and the scripts in benchmarks/."""

import csv
import errno
import importlib
import itertools
import json
import os
import runpy
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

import turnout
from turnout import _cli, _native
from turnout._bench import baseline, catalog, peers, timing, workload
from turnout._cli.bench import parse_device

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
TINY = "--model 4x2x128x128"
FIELDS = {"device", "model", "format", "compute", "tokens", "routing", "impl"}
FIELDS |= {"us", "floor_us", "rel_err"}
each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs a command line in an empty folder, and returns its status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(BENCHMARKS / "gpu")
    monkeypatch.setattr(timing, "_flush_buffer", lambda device: torch.ones(1))  # Saves time.

    def command(line):
        program, *_ = sys.argv = line.split()
        status = 0
        try:
            if program == "turnout":
                _cli.main()
            else:
                runpy.run_path(str(BENCHMARKS / program), run_name="__main__")
        except SystemExit as ended:
            status = ended.code
        return status, "".join(capsys.readouterr())

    monkeypatch.setattr(sys, "argv", sys.argv)
    return command


def cells():
    return json.loads(Path("cells.json").read_text())


def test_info_from_python_m():
    command = [sys.executable, "-m", "turnout", "info"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert turnout.__version__ in text and "portable" in text and "fp8_block" in text
    assert "int4       bf16, int8, fp8, int8_group\n" in text


@each_device
def test_bench_measures_every_combination(run, device):
    status, text = run(
        f"turnout bench {TINY} --format int4,fp8 --compute bf16 --compute fp8 --tokens 1,70 "
        f"--routing uniform,skewed,same --device {device} --json cells.json --plot cells.png "
        "--peer none"
    )
    assert status == 0, text
    ours = [cell for cell in cells() if cell["impl"] == "turnout"]
    combinations = itertools.product(["int4", "fp8"], ["bf16", "fp8"], [1, 70], catalog.ROUTINGS)
    found = [(c["format"], c["compute"], c["tokens"], c["routing"]) for c in ours]
    assert sorted(found) == sorted(combinations)
    assert len(cells()) - len(ours) == text.count("grouped_mm") == 6
    for cell in cells():
        assert cell.keys() == FIELDS
        assert cell["us"] > 0 and cell["floor_us"] > 0
        assert (
            0.02 < cell["rel_err"] < 0.11
            if cell["compute"] == "fp8"
            else 0 < cell["rel_err"] < 0.015
        )
    assert Path("cells.png").read_bytes().startswith(b"\x89PNG")


@each_device
@pytest.mark.parametrize("gated", [False, True])
def test_the_baseline_needs_no_transformers(run, monkeypatch, device, gated):
    monkeypatch.setattr(baseline, "_has_transformers", lambda: False)
    monkeypatch.setitem(catalog.MODELS, "tiny", catalog.Shape(4, 2, 64, 32, gated))
    options = f"--tokens 9 --device {device} --peer none --json cells.json"
    status, text = run(f"turnout bench --model tiny {options}")
    assert status == 0, text
    assert [cell["impl"] for cell in cells()] == ["torch-grouped_mm", "turnout", "turnout"]


def test_a_failing_cell_spares_the_rest(run, monkeypatch):
    forward = turnout.MoE.forward

    def faulty(self, x, **options):
        if len(x) == 2:
            raise RuntimeError("out of memory")
        return forward(self, x, **options) * (len(x) != 3)

    monkeypatch.setattr(turnout.MoE, "forward", faulty)
    options = "--format int4 --tokens 2,3,4 --device cpu --no-baseline --json cells.json"
    status, text = run(f"turnout bench {TINY} {options}")
    assert status == 1 and "2 of 3 cells failed" in text
    raised, wrong, right = cells()
    assert (raised["us"], raised["error"]) == (None, "out of memory")
    assert wrong["rel_err"] == 1 and "off by" in wrong["error"]
    assert right.keys() == FIELDS


QUICK = f"turnout bench {TINY} --format int4 --tokens 1,2,3 --device cpu --no-baseline"


@pytest.mark.parametrize("earlier", [None, '["earlier"]'])
def test_a_stopped_bench_loses_no_results(run, monkeypatch, earlier):
    forward = turnout.MoE.forward

    def stopped(self, x, **options):
        if len(x) == 3:
            raise KeyboardInterrupt
        return forward(self, x, **options)

    monkeypatch.setattr(turnout.MoE, "forward", stopped)
    if earlier:
        Path("cells.json").write_text(earlier)
    assert run(f"{QUICK} --json cells.json")[0] == 130
    assert cells() == ["earlier"] if earlier else [cell["tokens"] for cell in cells()] == [1, 2]
    assert os.listdir() == ["cells.json"]


def test_on_a_full_disk_bench_keeps_the_old_files_and_prints_its_cells(run, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = {"cells.json": "[]", "cells.png": "a plot"}
    for name, content in before.items():
        Path(name).write_text(content)
    monkeypatch.setattr(os, "fsync", full)
    status, text = run(f"{QUICK} --json cells.json --plot cells.png")
    assert status == 1 and "could not be written: No space left" in text
    printed = json.loads(text[text.index("[\n{") : text.index("\n]\n") + 2])
    assert [cell["tokens"] for cell in printed] == [1, 2, 3]
    assert {path.name: path.read_text() for path in Path().iterdir()} == before


def test_bench_passes_over_a_gpu_that_it_cannot_use(run, monkeypatch):
    describe = _native.describe

    def only_cpu(device):
        if device.type == "cuda":
            raise RuntimeError("this GPU is not a Hopper")
        return describe(device)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(_native, "describe", only_cpu)
    assert parse_device(None) == torch.device("cpu")
    assert "not a Hopper; --device cpu" in run("turnout bench --device cuda")[1]


def plain_peer(gate_up, down, compute):
    """Runs what a peer is handed, and so checks the stacking and the padding."""

    def values(matrices):
        if matrices.format == "bf16":
            return matrices.codes.float()
        group_size = 128 * (matrices.format == "int4")
        return turnout.QuantizedWeight(*matrices[:3], group_size=group_size).dequantize()

    gate, up = values(gate_up).chunk(2, dim=1)

    def layer(x, logits, top_k):
        ids, weights = peers.torch_glue.route(x, logits, top_k)
        inner = torch.nn.functional.silu(x.float() @ gate.mT) * (x.float() @ up.mT)
        outputs = (inner @ values(down).mT)[ids, torch.arange(len(x))[:, None]]
        return peers.torch_glue.combine(outputs, weights).to(x.dtype)

    return layer


def add_peer(monkeypatch, name, prepare, load=lambda: "1.0"):
    peer = peers.Peer(catalog.STANDARD_PAIRS, load, prepare, device_type="cpu")
    monkeypatch.setitem(peers.PEERS, name, peer)


def test_a_peer_gets_our_weights_in_every_format(run, monkeypatch):
    add_peer(monkeypatch, "plain", plain_peer)
    status, text = run(
        "turnout bench --all --model 4x2x320x192 --tokens 70 --device cpu --json cells.json"
    )
    assert status == 0 and "peer plain: 1.0" in text
    assert "peer humming: untested: it does not run on cpu" in text
    theirs = [cell for cell in cells() if cell["impl"] == "plain"]
    assert [(cell["format"], cell["compute"]) for cell in theirs] == list(catalog.STANDARD_PAIRS)
    assert all(cell.keys() == FIELDS and 0 < cell["rel_err"] < 0.003 for cell in theirs)


def test_peers_that_are_missing_raise_or_err_are_marked_and_not_fatal(run, monkeypatch):
    def raising(*_):
        raise AssertionError("no kernel for this shape")

    add_peer(monkeypatch, "missing", plain_peer, lambda: importlib.import_module("no_such_peer"))
    add_peer(monkeypatch, "raising", raising)
    add_peer(monkeypatch, "wrong", lambda *_: lambda x, logits, top_k: x)
    add_peer(monkeypatch, "unasked", plain_peer)
    options = "--no-baseline --peer missing,raising,wrong --json cells.json --plot cells.png"
    status, text = run(f"turnout bench {TINY} --format int4 --tokens 3 --device cpu {options}")
    assert status == 0 and "unasked" not in text
    assert "peer missing: untested: No module named 'no_such_peer'" in text
    assert "raising untested: no kernel for this shape" in text
    assert "wrong FAILED: a row is off by" in text
    ours, wrong = cells()
    assert ours.keys() == FIELDS and wrong.keys() == FIELDS | {"error"}


@pytest.mark.parametrize(("tokens", "block_rows"), [(1, 128), (50, 8), (64, 16)])
def test_the_torch_glue_gives_each_expert_whole_blocks(tokens, block_rows):
    ids = torch.randint(3, (tokens, 2)) * 2 + 1
    row_routes, block_experts, used = peers.torch_glue.align(ids, block_rows, 7)
    rows, owners = [], []
    for expert in range(7):
        routes = (ids.flatten() == expert).nonzero().flatten().tolist()
        rows += routes + [ids.numel()] * (-len(routes) % block_rows)
        owners += [expert] * (len(rows) // block_rows - len(owners))
    assert used.tolist() == [len(rows)]
    assert row_routes.tolist() == rows + [ids.numel()] * (len(row_routes) - len(rows))
    assert block_experts.tolist() == owners + [-1] * (len(block_experts) - len(owners))


def test_a_folder_named_vllm_is_not_taken_for_the_peer(monkeypatch):
    package = types.ModuleType("vllm")
    package.__path__ = []
    monkeypatch.setitem(sys.modules, "vllm", package)
    monkeypatch.delitem(sys.modules, "vllm.model_executor.layers.fused_moe", raising=False)
    with pytest.raises(ImportError, match="model_executor"):
        peers.PEERS["vllm-triton"].load()


@pytest.mark.gpu
@pytest.mark.parametrize("name", peers.PEERS)
def test_an_installed_peer_runs_and_is_right(run, name):
    try:
        peers.PEERS[name].load()
    except ImportError as failure:
        pytest.skip(f"{name} is not installed: {failure}")
    options = f"--tokens 70 --no-baseline --peer {name} --json cells.json"
    status, text = run(f"turnout bench --all --model 8x2x448x192 {options}")
    theirs = [cell for cell in cells() if cell["impl"] != "turnout" and "error" not in cell]
    assert status == 0 and len(theirs) == len(peers.PEERS[name].pairs), text


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ("--model qwen", "qwen3-30b-a3b"),
        ("--model 2x3x8x8", "lower the top-k"),
        ("--format int3", "nvfp4"),
        ("--compute fp4", "int8"),
        ("--format mxfp4 --compute fp8", "mxfp4/bf16"),
        ("--all --format nvfp4", "mxfp4/bf16"),
        ("--tokens 8,0", "from 1 up"),
        ("--tokens many", "from 1 up"),
        ("--routing zipf", "skewed"),
        ("--peer cutlass", "vllm-marlin"),
        ("--device tpu", "cuda:N"),
        ("--device cuda:99", "use cpu"),
        ("--json missing/cells.json", "existing folder"),
        ("--json a.png --plot a.png", "a file of its own"),
        ("--plot cells.txt", ".png"),
    ],
)
def test_a_bad_option_gets_one_line_with_the_remedy(run, options, remedy):
    status, text = run(f"turnout bench {options}")
    assert status == 2
    assert text.startswith("error: --") and remedy in text and text.count("\n") == 1


def test_routings_differ_in_skew_and_from_layer_to_layer():
    shape, shares = catalog.Shape(32, 2, 8, 8), {}
    for routing in catalog.ROUTINGS:
        ids = (
            workload.make_workload(shape, 512, routing, torch.device("cpu")).logits.topk(2).indices
        )
        counts = torch.stack([layer.flatten().bincount(minlength=32) for layer in ids])
        assert len(set(counts.argmax(-1).tolist())) > 1
        shares[routing] = counts.amax(-1).float().mean() / 512
    assert shares["uniform"] < 0.12 and 0.35 < shares["skewed"] < 0.55 and shares["same"] == 1


def peer_rows():
    return list(csv.DictReader((BENCHMARKS / "gpu/peers-h100.csv").read_text().splitlines()))


def test_the_standard_cells_are_those_of_the_peers():
    pairs = catalog.choose_pairs([], [], standard=True)
    ours = itertools.product(catalog.STANDARD_MODELS, pairs, catalog.STANDARD_TOKENS)
    theirs = [(r["model"], (r["format"], r["compute"]), int(r["tokens"])) for r in peer_rows()]
    assert sorted(ours) == sorted(theirs)


def test_compare_takes_geometric_means_and_lists_the_losses(run):
    fixed = {"device": "H100", "routing": "uniform", "impl": "turnout", "floor_us": 1}
    made_up = [
        row | fixed | {"us": float(row["best_peer_us"]) * (2 if row["tokens"] == "1" else 0.5)}
        for row in peer_rows()
    ]
    Path("cells.json").write_text(json.dumps(made_up))
    status, text = run("gpu/compare.py cells.json")
    assert status == 0
    assert f"| all | 168 of 168 | {2 ** (4 / 6):.2f} | 0.50 | 2.00 |" in text
    assert "48 of 48" in text and "28 of 168 cells are more than 5% slower" in text


def test_compare_takes_the_fastest_right_peer_of_the_same_run(run):
    cell = {"device": "cpu", "model": "m", "format": "int4", "compute": "bf16", "tokens": 3}
    cell |= {"routing": "uniform", "floor_us": 1}
    times = {"turnout": 10, "slow": 30, "fast": 8}
    cells = [cell | {"impl": impl, "us": us} for impl, us in times.items()]
    cells.append(cell | {"impl": "wrong", "us": 2, "error": "a row is off"})
    cells.append(cell | {"impl": "elsewhere", "us": 2, "routing": "skewed"})
    Path("cells.json").write_text(json.dumps(cells))
    status, text = run("gpu/compare.py cells.json --same-run")
    assert status == 0
    assert "| m | int4/bf16 | 3 | 10 | 8.0 | 1.25 | fast |" in text


@pytest.mark.parametrize("content", [None, "", '[\n{"device": "H1'])
def test_compare_names_a_missing_or_cut_file(run, content):
    if content is not None:
        Path("cells.json").write_text(content)
    message, _ = run("gpu/compare.py cells.json")  # Python prints it, and exits with status 1.
    assert "cannot read cells.json" in message and "turnout bench --json" in message


@each_device
def test_sweep(run, device):
    kernels = "--kernels" * (device == "cuda")
    status, text = run(
        f"gpu/sweep.py {TINY} --tokens 3 --device {device} {kernels} up.stages=2 no=1"
    )
    assert status == 0
    assert "[0]" in text and "[1]" in text and "BITS" not in text and "FAILED" not in text
    assert ("@" in text) == (device == "cuda")


@each_device
def test_dense(run, device):
    status, text = run(f"gpu/dense.py --size 128 --tokens 1,32 --device {device}")
    assert status == 0
    errors = {
        line.split("|")[1].strip(): line.split("|")[-2].strip() for line in text.splitlines()[4:]
    }
    assert errors["turnout.int8_linear"] == "0.00%"
    assert 0 < float(errors["turnout.linear, int4"].rstrip("%")) < 1.5


def test_formats(run):
    status, text = run(f"formats.py {TINY} --device cpu")
    assert status == 0 and "| `int4` | 4.125 |" in text
