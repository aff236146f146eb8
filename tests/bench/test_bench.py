"""The `turnout` command and the scripts in benchmarks/."""

import dataclasses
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
from turnout._bench import catalog, peers, roofline, timing, workload
from turnout._bench.spec import Shape
from turnout._bench.weights import LayerWeights, random_weights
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


def cases():
    return json.loads(Path("cases.json").read_text())


def test_info_from_python_m():
    command = [sys.executable, "-m", "turnout", "info"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert turnout.__version__ in text and "portable" in text and "fp8_block" in text
    assert "int4       bf16, int8, fp8, int8_group\n" in text and "Q4_K" in text


@each_device
def test_bench_measures_every_combination(run, device):
    if not _native.has_fp8(device):
        pytest.skip("this GPU has no FP8 products")
    status, text = run(
        f"turnout bench {TINY} --format int4,fp8 --compute bf16 --compute fp8 --tokens 1,70 "
        f"--routing uniform,skewed,same --device {device} --json cases.json --plot cases.png "
        "--peer none"
    )
    assert status == 0, text
    ours = [case for case in cases() if case["impl"] == "turnout"]
    combinations = itertools.product(["int4", "fp8"], ["bf16", "fp8"], [1, 70], catalog.ROUTINGS)
    found = [(c["format"], c["compute"], c["tokens"], c["routing"]) for c in ours]
    assert sorted(found) == sorted(combinations)
    assert len(cases()) - len(ours) == text.count("grouped_mm") == 6
    for case in cases():
        assert case.keys() == FIELDS | ({"between_us"} if device == "cuda" else set())
        assert case["us"] > 0 and case["floor_us"] > 0
        assert (
            0.02 < case["rel_err"] < 0.11
            if case["compute"] == "fp8"
            else 0 < case["rel_err"] < 0.015
        )
    assert Path("cases.png").read_bytes().startswith(b"\x89PNG")


@each_device
@pytest.mark.parametrize("gated", [False, True])
def test_the_baseline_runs_with_and_without_a_gate(run, monkeypatch, device, gated):
    monkeypatch.setitem(catalog.MODELS, "tiny", Shape(4, 2, 64, 32, gated))
    options = f"--tokens 9 --device {device} --peer none --json cases.json"
    status, text = run(f"turnout bench --model tiny {options}")
    assert status == 0, text
    assert all(case["rel_err"] < 0.015 for case in cases())
    assert [case["impl"] for case in cases()] == ["torch-grouped_mm", "turnout", "turnout"]


def test_a_failing_case_spares_the_rest(run, monkeypatch):
    forward = turnout.MoE.forward

    def faulty(self, x, **options):
        if len(x) == 2:
            raise RuntimeError("out of memory")
        return forward(self, x, **options) * (len(x) != 3)

    monkeypatch.setattr(turnout.MoE, "forward", faulty)
    options = "--format int4 --tokens 2,3,4 --device cpu --no-baseline --json cases.json"
    status, text = run(f"turnout bench {TINY} {options}")
    assert status == 1 and "2 of 3 cases failed" in text
    raised, wrong, right = cases()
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
        Path("cases.json").write_text(earlier)
    assert run(f"{QUICK} --json cases.json")[0] == 130
    assert cases() == ["earlier"] if earlier else [case["tokens"] for case in cases()] == [1, 2]
    assert os.listdir() == ["cases.json"]


def test_on_a_full_disk_bench_keeps_the_old_files_and_prints_its_cases(run, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = {"cases.json": "[]", "cases.png": "a plot"}
    for name, content in before.items():
        Path(name).write_text(content)
    monkeypatch.setattr(os, "fsync", full)
    status, text = run(f"{QUICK} --json cases.json --plot cases.png")
    assert status == 1 and "could not be written: No space left" in text
    printed = json.loads(text[text.index("[\n{") : text.index("\n]\n") + 2])
    assert [case["tokens"] for case in printed] == [1, 2, 3]
    assert {path.name: path.read_text() for path in Path().iterdir()} == before


def test_bench_passes_over_a_gpu_that_it_cannot_use(run, monkeypatch):
    describe = _native.describe

    def only_cpu(device):
        if device.type == "cuda":
            raise RuntimeError("this GPU is too old")
        return describe(device)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(_native, "describe", only_cpu)
    assert parse_device(None) == torch.device("cpu")
    assert "too old; --device cpu" in run("turnout bench --device cuda")[1]


def test_without_fp8_bench_takes_16_bit_activations(run, monkeypatch, small_layers):
    for module in ("turnout._bench.catalog", "turnout._cli.bench"):
        monkeypatch.setattr(f"{module}.has_fp8", lambda device: False)
    options = "--tokens 2 --device cpu --no-baseline --json cases.json"
    for choice, pairs in (
        ("--layer qwen3-30b-fp8", ["fp8_block/bf16"]),
        (f"{TINY} --all --format int4,int8,fp8", ["fp8/bf16", "int8/int8", "int4/bf16"]),
    ):
        assert run(f"turnout bench {choice} {options}")[0] == 0
        assert [f"{case['format']}/{case['compute']}" for case in cases()] == pairs
    status, text = run(f"turnout bench {TINY} --compute fp8 {options}")
    assert status == 2 and "--compute fp8 needs a GPU of compute capability 8.9" in text


@pytest.mark.parametrize(("has_fp8", "rate"), [(False, 1), (True, 2)])
def test_the_int8_roofline_tries_fp8_only_where_there_is_some(monkeypatch, has_fp8, rate):
    rates = {torch.int8: 1, torch.float8_e4m3fn: 2}
    monkeypatch.setattr(roofline, "has_fp8", lambda device: has_fp8)
    monkeypatch.setattr(roofline, "_gemm_rate", lambda device, dtype: rates[dtype])
    assert roofline.operations_per_second(torch.device("cuda"), "int8") == rate


def plain_peer(operands):
    """Runs what a peer is handed, and so checks the stacking and the padding."""
    spec = operands.spec

    def project(x, matrices):
        y = x @ matrices.dequantize().mT
        return y if matrices.bias is None else y + matrices.bias[:, None]

    def every_expert(x, gate_up, down):
        gate, up = project(x, gate_up).chunk(2, dim=-1)
        if spec.oai:
            gate, up = gate.clamp(max=7), up.clamp(-7, 7) + 1
        return project(gate * torch.sigmoid(gate * (1.702 if spec.oai else 1)) * up, down)

    def layer(given, logits, config):
        x = given.float()
        if logits is None:
            logits = x @ operands.router.float().T
            logits += 0 if operands.router_bias is None else operands.router_bias
        options = {"bias": operands.selection_bias, **spec.routing._asdict()}
        ids, weights = turnout.route(logits, spec.shape.top_k, **options)
        outputs = every_expert(x, operands.gate_up, operands.down)
        y = (outputs[ids, torch.arange(len(x))[:, None]] * weights[..., None]).sum(1)
        if operands.shared:
            gate = (x @ operands.shared_gate.float().T).sigmoid() if spec.shared_gate else 1
            y += gate * every_expert(x, *operands.shared)[0]
        return y.to(given.dtype)

    return layer


def add_peer(monkeypatch, name, prepare, load=lambda: "1.0", **options):
    pairs = (*catalog.STANDARD_PAIRS, ("nvfp4", "bf16"))
    peer = peers.Peer(pairs, load, prepare, device_type="cpu", **options)
    monkeypatch.setitem(peers.PEERS, name, peer)


@pytest.fixture
def small_layers(monkeypatch):
    """Every real layer with all its traits, at a size that is quick and that peers must pad."""
    for name, spec in catalog.LAYERS.items():
        shape = Shape(32 if spec.routing.num_groups > 1 else 8, 3, 320, 192)
        monkeypatch.setitem(catalog.LAYERS, name, dataclasses.replace(spec, shape=shape))
    monkeypatch.setattr(workload, "layer_count", lambda tokens: 2)
    monkeypatch.setattr(timing, "_CPU_TURN_S", 1e-9)


def small_weights(name):
    spec = catalog.LAYERS[name]
    return LayerWeights(random_weights(spec.shape, torch.device("cpu")), spec)


def test_every_real_layer_is_right_in_turnout_the_baseline_and_a_peer(
    run, monkeypatch, small_layers
):
    add_peer(monkeypatch, "plain", plain_peer)
    options = "--tokens 16 --device cpu --peer plain --json cases.json --plot cases.png"
    status, text = run(f"turnout bench --layer standard,held-out {options}")
    assert status == 0, text
    impls = "torch-grouped_mm", "turnout", "plain"
    assert [(c["model"], c["impl"]) for c in cases()] == list(
        itertools.product(catalog.STANDARD_LAYERS | catalog.HELD_OUT_LAYERS, impls)
    )
    assert all(case.keys() == FIELDS and case["routing"] == "model" for case in cases()), text
    assert all(0 < case["rel_err"] < 0.003 for case in cases() if case["impl"] == "plain")
    assert "int4/fp16" in text and "of standard layers" in text and "of held-out layers" in text
    assert Path("cases.png").read_bytes().startswith(b"\x89PNG")


def test_gguf_layers_have_a_mean_of_their_own(run, small_layers):
    status, text = run("turnout bench --layer qwen3-30b-q8_0 --tokens 2 --no-baseline --device cpu")
    assert status == 0 and "of gguf layers" in text and "of standard layers" not in text, text


@each_device
def test_real_layers_are_the_default(run, small_layers, device):
    status, text = run(
        f"turnout bench --tokens 2 --no-baseline --device {device} --json cases.json"
    )
    assert status == 0, text
    expected = list(catalog.STANDARD_LAYERS)[: 1 if device == "cpu" else None]
    assert [case["model"] for case in cases()] == expected


@pytest.mark.gpu
def test_back_to_back_subtracts_nothing(run, small_layers):
    assert run("turnout bench --tokens 2 --no-baseline --back-to-back --json cases.json")[0] == 0
    assert all(case.keys() == FIELDS for case in cases())


@pytest.mark.parametrize(
    ("layer", "part"),
    [
        ("qwen3.5-35b-int4", "shared"),
        ("kimi-k2-tp8-int4-g32", "selection_bias"),
        ("gpt-oss-20b-mxfp4", "router_bias"),
    ],
)
def test_a_peer_that_skips_part_of_the_layer_fails(run, monkeypatch, small_layers, layer, part):
    add_peer(monkeypatch, "lazy", lambda operands: plain_peer(operands._replace(**{part: None})))
    status, text = run(
        f"turnout bench --layer {layer} --tokens 8,16,32 --device cpu --no-baseline --peer lazy"
    )
    assert status == 0 and "lazy FAILED: a row is off by" in text


def test_checked_tokens_are_far_from_a_tie(small_layers):
    weights = small_weights("qwen3-30b-int4")
    x = workload.tokens_without_near_ties(weights, 1000, torch.Generator().manual_seed(0))

    def least_gap(x):
        best = (x.double() @ weights.router.double().T).topk(4).values
        return (best[:, 2] - best[:, 3]).min()

    assert len(x) == 1000 and least_gap(x) > 0.02 > least_gap(torch.randn_like(x))


def test_the_roofline_counts_the_router_and_the_shared_expert(monkeypatch, small_layers):
    weights = small_weights("qwen3-next-fp8")
    case = workload.make_workload(weights, 1, "model")
    expert, router = 3 * 320 * 192, (8 + 1) * 320
    monkeypatch.setattr(roofline, "read_bytes_per_second", lambda _: 1e6)
    monkeypatch.setattr(roofline, "operations_per_second", lambda *_: 1e12)
    scales = 3 * (3 * 2) * 4
    assert roofline.time_us(weights.spec, case) == pytest.approx(
        4 * (expert + scales) + 2 * router + 4 * 320
    )
    monkeypatch.setattr(roofline, "operations_per_second", lambda _, c: {"fp8": 2, "bf16": 1}[c])
    assert roofline.time_us(weights.spec, case) == pytest.approx(1e6 * (4 * expert + 2 * router))


def test_a_peer_gets_its_fastest_configuration_that_is_right(run, monkeypatch, small_layers):
    clock = [0.0]
    seconds = {"raises": 0, "slow": 3, "wrong": 1, "fast": 2, "slower": 4}

    def prepare(operands):
        def layer(x, logits, config):
            assert config != "raises"
            clock[0] += seconds[config]
            return x if config == "wrong" else plain_peer(operands)(x, logits, config)

        return layer

    def now():
        clock[0] += 1e-6
        return clock[0]

    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=now))
    add_peer(monkeypatch, "tuned", prepare, configs=lambda spec, tokens: list(seconds))
    assert (
        run("turnout bench --tokens 2 --device cpu --no-baseline --peer tuned --json cases.json")[0]
        == 0
    )
    assert (cases()[1]["config"], cases()[1]["us"]) == ("fast", pytest.approx(2e6, abs=2))


def test_timers_take_turns_in_a_rotating_order():
    order = []
    timers = [types.SimpleNamespace(turn=lambda n=n: order.append(n) or [n]) for n in range(3)]
    assert timing.take_turns(timers) == [0, 1, 2]
    assert order == [0, 1, 2, 1, 2, 0, 2, 0, 1]


def test_means_of_real_layers_take_the_best_right_peer_and_count_what_is_missing(run):
    def case(model, tokens, impl, us, **more):
        pair = {"format": "int4", "compute": "bf16", "routing": "model", "floor_us": 10}
        return (
            {"device": "gpu", "model": model, "tokens": tokens, "impl": impl, "us": us}
            | pair
            | more
        )

    made_up = [case("a", 1, "turnout", 20), case("a", 1, "fast", 40), case("a", 1, "slow", 90)]
    made_up += [
        case("b", 1, "turnout", 80),
        case("b", 1, "slow", 640),
        case("b", 1, "bad", 1, error="off"),
    ]
    made_up += [case("a", 8, "turnout", 30), case("b", 8, "turnout", 1, error="off")]
    Path("cases.json").write_text(json.dumps(made_up))
    status, text = run("gpu/compare.py cases.json --plot layers.png")
    assert status == 0
    assert "| time over roofline | 4.00 | 3.00 (1/2) |" in text
    assert (
        "| speed-up over the best peer | 4.00 | - |" in text and "| a | 2.00 (fast) | - |" in text
    )
    assert Path("layers.png").read_bytes().startswith(b"\x89PNG")


def test_a_peer_gets_our_weights_in_every_format(run, monkeypatch):
    add_peer(monkeypatch, "plain", plain_peer)
    status, text = run(
        "turnout bench --all --model 4x2x320x192 --tokens 70 --device cpu --json cases.json"
    )
    assert status == 0 and "peer plain: 1.0" in text
    assert "peer humming: untested: it does not run on cpu" in text
    theirs = [case for case in cases() if case["impl"] == "plain"]
    assert [(case["format"], case["compute"]) for case in theirs] == list(catalog.STANDARD_PAIRS)
    assert all(case.keys() == FIELDS and 0 < case["rel_err"] < 0.003 for case in theirs)


def test_peers_that_are_missing_raise_or_err_are_marked_and_not_fatal(run, monkeypatch):
    def raising(*_):
        raise AssertionError("no kernel for this shape")

    add_peer(monkeypatch, "missing", plain_peer, lambda: importlib.import_module("no_such_peer"))
    add_peer(monkeypatch, "raising", raising)
    add_peer(monkeypatch, "wrong", lambda *_: lambda x, logits, config: x)
    add_peer(monkeypatch, "unasked", plain_peer)
    options = "--no-baseline --peer missing,raising,wrong --json cases.json --plot cases.png"
    status, text = run(f"turnout bench {TINY} --format int4 --tokens 3 --device cpu {options}")
    assert status == 0 and "unasked" not in text
    assert "peer missing: untested: No module named 'no_such_peer'" in text
    assert "raising untested: no kernel for this shape" in text
    assert "wrong FAILED: a row is off by" in text
    ours, wrong = cases()
    assert ours.keys() == FIELDS and wrong.keys() == FIELDS | {"error"}


def test_a_folder_named_vllm_is_not_taken_for_the_peer(monkeypatch):
    package = types.ModuleType("vllm")
    package.__path__ = []
    monkeypatch.setitem(sys.modules, "vllm", package)
    monkeypatch.delitem(sys.modules, "vllm.model_executor.layers.fused_moe", raising=False)
    with pytest.raises(ImportError, match="model_executor"):
        peers.PEERS["vllm-triton"].load()


@pytest.mark.gpu
@pytest.mark.parametrize("name", peers.PEERS)
def test_an_installed_peer_runs_and_is_right(run, monkeypatch, small_layers, name):
    if name == "flashinfer-colonels" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("its tiles are for Hopper")
    try:
        peers.PEERS[name].load()
    except ImportError as failure:
        pytest.skip(f"{name} is not installed: {failure}")
    if not _native.has_fp8("cuda") and any(pair[1] == "fp8" for pair in peers.PEERS[name].pairs):
        pytest.skip("this GPU has no FP8 products")
    options = f"--tokens 70 --no-baseline --peer {name} --json cases.json"
    model = "8x2x448x192"
    if name == "flashinfer-colonels":  # It needs more alignment than the padding gives.
        model = "8x2x512x256"
        for layer, spec in catalog.LAYERS.items():
            shape = spec.shape._replace(hidden=512)
            monkeypatch.setitem(catalog.LAYERS, layer, dataclasses.replace(spec, shape=shape))
    status, text = run(f"turnout bench --all --model {model} {options}")
    theirs = [case for case in cases() if case["impl"] != "turnout" and "error" not in case]
    assert status == 0, text
    assert len(theirs) == len({*peers.PEERS[name].pairs} & {*catalog.STANDARD_PAIRS}), text
    status, text = run(f"turnout bench --layer standard {options}")
    assert status == 0 and "untested" not in text and "FAILED" not in text, text


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ("--layer qwen", "held-out"),
        ("--layer standard --format int4", "only one of the two"),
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
        ("--json missing/cases.json", "existing folder"),
        ("--json a.png --plot a.png", "a file of its own"),
        ("--plot cases.txt", ".png"),
    ],
)
def test_a_bad_option_gets_one_line_with_the_remedy(run, options, remedy):
    status, text = run(f"turnout bench {options}")
    assert status == 2
    assert text.startswith("error: --") and remedy in text and text.count("\n") == 1


def test_routings_differ_in_skew_and_from_layer_to_layer():
    shape, shares = Shape(32, 2, 8, 8), {}
    for routing in catalog.ROUTINGS:
        generator = torch.Generator().manual_seed(512)
        ids = workload.random_logits(shape, 4, 512, routing, generator).topk(2).indices
        counts = torch.stack([layer.flatten().bincount(minlength=32) for layer in ids])
        assert len(set(counts.argmax(-1).tolist())) > 1
        shares[routing] = counts.amax(-1).float().mean() / 512
    assert shares["uniform"] < 0.12 and 0.35 < shares["skewed"] < 0.55 and shares["same"] == 1


def test_compare_takes_geometric_means_and_lists_the_losses(run):
    pairs, made_up = catalog.choose_pairs([], [], standard=True), []
    for model, pair, tokens in itertools.product(
        catalog.STANDARD_MODELS, pairs, catalog.STANDARD_TOKENS
    ):
        case = {"model": model, "format": pair[0], "compute": pair[1], "tokens": tokens}
        case |= {"routing": "uniform", "floor_us": 1}
        made_up.append(case | {"impl": "peer", "us": 10 * tokens})
        made_up.append(case | {"impl": "turnout", "us": 20 if tokens == 1 else 5 * tokens})
    Path("cases.json").write_text(json.dumps(made_up))
    status, text = run("gpu/compare.py cases.json")
    assert status == 0
    assert f"| all | 168 of 168 | {2 ** (4 / 6):.2f} | 0.50 | 2.00 |" in text
    assert "48 of 48" in text and "28 of 168 cases are more than 5% slower" in text


def test_compare_takes_the_fastest_right_peer_of_the_same_run(run):
    case = {"device": "cpu", "model": "m", "format": "int4", "compute": "bf16", "tokens": 3}
    case |= {"routing": "uniform", "floor_us": 1}
    times = {"turnout": 10, "slow": 30, "fast": 8}
    cases = [case | {"impl": impl, "us": us} for impl, us in times.items()]
    cases.append(case | {"impl": "wrong", "us": 2, "error": "a row is off"})
    cases.append(case | {"impl": "elsewhere", "us": 2, "routing": "skewed"})
    Path("cases.json").write_text(json.dumps(cases))
    status, text = run("gpu/compare.py cases.json")
    assert status == 0
    assert "| m | int4/bf16 | 3 | 10 | 8.0 | 1.25 | fast |" in text


@pytest.mark.parametrize("content", [None, "", '[\n{"device": "H1'])
def test_compare_names_a_missing_or_cut_file(run, content):
    if content is not None:
        Path("cases.json").write_text(content)
    message, _ = run("gpu/compare.py cases.json")  # Python prints it, and exits with status 1.
    assert "cannot read cases.json" in message and "turnout bench --json" in message


@each_device
def test_sweep(run, device):
    kernels = "--kernels" * (device == "cuda")
    status, text = run(
        f"gpu/sweep.py {TINY} --tokens 3 --device {device} {kernels} up.stages=2 no=1"
    )
    assert status == 0
    assert "[0]" in text and "[1]" in text and "BITS" not in text and "FAILED" not in text
    assert ("@" in text) == (device == "cuda")


def test_sweep_of_a_real_layer(run, small_layers):
    status, text = run("gpu/sweep.py --layer deepseek-v3-tp8-fp8 --tokens 3 --device cpu")
    assert status == 0 and "fp8_block/fp8 3 model roofline" in text and "FAILED" not in text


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
