"""vLLM's engine with and without `--quantization turnout`: step time, throughput, load time, error.

    python benchmarks/serving/compare.py --layers 4 --json serving.json

Each checkpoint has some random layers with a real model's shapes. All engines start at once, on one
GPU, with vLLM's defaults, and then take turns in short rounds. Times are medians. The wall clock is
that of `LLMEngine.step`. The GPU's time is between events around the model and the sampler, with
the host ahead. The error is the mean distance of a token's log-probability from that of
transformers in float32. On an H100, four layers of every model and format fit at once.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

# These must be set before vLLM is imported. It reports nothing, and listens only on loopback.
os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1")
os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")

Row = dict[str, Any]
STEPS = 12  # In a round.


def _answer(pipe: Any, options: dict[str, Any]) -> None:
    try:
        from engine import Engine

        engine = Engine(options)
        pipe.send(engine.kernel())
        while True:
            method, arguments = pipe.recv()
            pipe.send(getattr(engine, method)(*arguments))
    except Exception:
        pipe.send(RuntimeError(traceback.format_exc()))


class Side:
    """An engine in another process."""

    def __init__(self, context: Any, row: Row, options: dict[str, Any]) -> None:
        self.row, (self.pipe, theirs) = row, context.Pipe()
        self.process = context.Process(target=_answer, args=(theirs, options))
        self.process.start()
        theirs.close()

    def answer(self) -> Any:
        if isinstance(answer := self.pipe.recv(), Exception):
            raise answer
        return answer

    def __call__(self, method: str, *arguments: Any) -> Any:
        self.pipe.send((method, arguments))
        return self.answer()

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def in_turns(sides: Sequence[Side], key: str, rounds: int, *call: Any) -> None:
    times: dict[Side, list[float]] = {side: [] for side in sides}
    for round in range(rounds):
        for side in sides[:: -1 if round % 2 else 1]:
            times[side] += side(*call)
    for side in sides:
        side.row[key] = statistics.median(times[side])


def measure(sides: Sequence[Side], args: argparse.Namespace) -> None:
    for batch in args.batches:
        for side in sides:
            side("begin", batch, (STEPS + 2) * (args.rounds + 1))
        in_turns(sides, f"wall {batch}", args.rounds, "decode", STEPS)
        in_turns(sides, f"gpu {batch}", 2, "on_gpu", "decode", 3)
    for side in sides:
        side("begin", 0, 0)
        side("prefill", args.prefill, 2)
    in_turns(sides, "wall prefill", args.rounds, "prefill", args.prefill, 2)
    in_turns(sides, "gpu prefill", 2, "on_gpu", "prefill", args.prefill, 2)
    in_turns(sides, "load", args.loads, "load")


def engine_options(folder: Path, side: str, args: argparse.Namespace) -> dict[str, Any]:
    options = {
        "model": str(folder),
        "skip_tokenizer_init": True,
        "max_model_len": args.prefill + 64,
        "max_num_batched_tokens": args.prefill,
        "max_num_seqs": max(8, *args.batches),
        "enable_prefix_caching": False,
        # The engines share the GPU, so none may take all its memory.
        "gpu_memory_utilization": 0.02,
        "kv_cache_memory_bytes": args.layers * (192 if "3.5" in folder.parent.name else 64) << 20,
    }
    chosen = {"quantization": "turnout"} if side == "turnout" else {"moe_backend": side}
    return options | chosen | dict(args.engine)


def _start(context: Any, root: Path, args: argparse.Namespace) -> dict[Any, list[Side]]:
    import checkpoints

    cases = [(model, format) for format in args.formats for model in args.models]
    with ProcessPoolExecutor(len(cases), context) as pool:
        jobs = [
            pool.submit(checkpoints.write, root.joinpath(*case), *case, args.layers, args.device)
            for case in cases
        ]
        for job in jobs:
            job.result()
    # On some GPUs vLLM's own choice for INT4 is not Marlin.
    return {
        (model, format): [
            Side(
                context,
                {"model": model, "format": format, "side": side},
                engine_options(root / model / format, side, args),
            )
            for side in ("turnout", *(args.int4_peers if format == "int4" else ["auto"]))
        ]
        for model, format in cases
    }


def _ready(sides: list[Side], deadline: float) -> list[Side]:
    for side in sides:
        try:
            if not side.pipe.poll(max(0, deadline - time.monotonic())):
                raise RuntimeError("it took longer than --patience")
            side.row["kernel"] = side.answer()
        except (RuntimeError, EOFError) as error:
            side.row["failure"] = f"did not start: {error}"
            side.stop()
    return [side for side in sides if "failure" not in side.row]


def _add_errors(context: Any, samples: dict[Any, list[Any]], args: argparse.Namespace) -> None:
    import checkpoints

    at_once = max(1, 16 // args.layers)  # A layer takes about 3 GB in float32.
    with ProcessPoolExecutor(at_once, context) as pool:
        jobs = {
            case: pool.submit(
                checkpoints.log_probabilities,
                case[0],
                case[1],
                args.layers,
                args.device,
                [ids for _, sequences, _ in found for ids in sequences],
            )
            for case, found in samples.items()
        }
        for case, found in samples.items():
            expected = iter(jobs[case].result())
            for row, _, scores in found:
                pairs = (pair for each in scores for pair in zip(each, next(expected), strict=True))
                row["error"] = statistics.fmean(abs(a - b) for a, b in pairs)


def run(args: argparse.Namespace, save: Callable[[list[Row]], Any]) -> list[Row]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["checkpoints", "engine"])
    with tempfile.TemporaryDirectory() as root:
        groups, samples = _start(context, Path(root), args), {}
        everyone = [side for sides in groups.values() for side in sides]
        rows = [side.row for side in everyone]
        try:
            deadline = time.monotonic() + args.patience
            groups = {case: _ready(sides, deadline) for case, sides in groups.items()}
            for case, sides in groups.items():
                if sides:
                    samples[case] = [(side.row, *side("sample")) for side in sides]
                    measure(sides, args)
                for side in sides:
                    side.stop()
                save(rows)
        finally:
            for side in everyone:
                side.stop()
    if samples:
        _add_errors(context, samples, args)
    save(rows)
    return rows


def report(rows: list[Row], batches: list[int]) -> None:
    cases = [*map(str, batches), "prefill"]
    keys = [f"{clock} {case}" for clock in ("gpu", "wall") for case in cases]
    print("Step times in µs:", "", sep="\n")
    headings = "model", "format", "kernel", *keys, f"tokens/s at {max(batches)}", "load, s", "error"
    print("|", " | ".join(headings), "|\n" + "|---" * len(headings) + "|")
    done = [row for row in rows if "failure" not in row]
    for row in done:
        rate = max(batches) / row[f"wall {max(batches)}"]
        times = (f"{row[key] * 1e6:,.0f}" for key in keys)
        rest = f"{rate:,.0f}", f"{row['load']:.2f}", f"{row['error']:.4f}"
        print("|", " | ".join((row["model"], row["format"], row["kernel"], *times, *rest)), "|")
    print("\nThe peer's time over Turnout's, as a geometric mean (and the least):\n")
    ours = {(row["model"], row["format"]): row for row in done if row["side"] == "turnout"}
    peers = [
        row for row in done if row["side"] != "turnout" and (row["model"], row["format"]) in ours
    ]
    for format, kernel in dict.fromkeys((row["format"], row["kernel"]) for row in peers):
        figures = []
        for clock in ("gpu", "wall", "load"):
            ratios = [
                row[key] / ours[row["model"], format][key]
                for row in peers
                for key in row
                if (row["format"], row["kernel"], key.split()[0]) == (format, kernel, clock)
            ]
            figures.append(f"{clock} {statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f})")
        print(f"{format}, {kernel}: {', '.join(figures)}")
    for row in rows:
        if "failure" in row:
            print(f"\n{row['model']} in {row['format']} with {row['side']} {row['failure']}")


def main() -> int:
    from checkpoints import FORMATS, MODELS

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16, 64])
    parser.add_argument("--prefill", type=int, default=4096, help="tokens")
    parser.add_argument("--int4-peers", nargs="+", default=["auto", "marlin"], help="--moe-backend")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--loads", type=int, default=3, help="rounds of loading")
    parser.add_argument(
        "--patience", type=float, default=1800, help="seconds for the engines to start"
    )
    parser.add_argument(
        "--engine", type=json.loads, default={}, help="more arguments of LLM, in JSON"
    )
    parser.add_argument("--device", default="cuda", help="of transformers")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    rows = run(args, lambda rows: args.json and args.json.write_text(json.dumps(rows, indent=1)))
    report(rows, args.batches)
    return any("failure" in row for row in rows)


if __name__ == "__main__":
    raise SystemExit(main())
