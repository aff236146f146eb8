"""Times cases of `turnout bench` under several tuning strings (see src/core/tuning.h).

    python benchmarks/gpu/sweep.py --layer qwen3-30b-int4 --tokens 1,8 "up.schedule=wide"

Each line has a case's roofline and error, then microseconds by the rule [0] and under each
string. `*` marks the fastest, and BITS an output that differs from the rule's.
"""

from __future__ import annotations

import argparse
import re
import statistics
from collections.abc import Sequence

import torch
from torch.profiler import ProfilerActivity, profile

from turnout import _native, _reference
from turnout._bench import catalog, roofline, timing
from turnout._bench.running import prepack
from turnout._bench.spec import LayerSpec
from turnout._bench.weights import LayerWeights, random_weights
from turnout._bench.workload import Layer, Workload, expected_rows, make_workload
from turnout._cli.bench import choose_layers, parse_device, parse_tokens, split_list


def short_name(kernel: str) -> str:
    """The function's name, without its namespaces and arguments."""
    head = re.split(r"[<(]", kernel.replace("(anonymous namespace)", ""))[0]
    return re.split(r"[ :]", head.strip())[-1]


def kernel_times(calls: Sequence[timing.Call]) -> str:
    """A layer's kernels in launch order, as name duration@end in median microseconds.

    A kernel launched early spends part of its duration waiting for the one before it. Its end,
    counted from the end of the previous layer, shows what it adds.
    """
    with torch.no_grad():
        graph, _outputs = timing.capture(calls)
        graph.replay()
        torch.cuda.synchronize()
        with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
            for _ in range(3):
                graph.replay()
            torch.cuda.synchronize()
    kernels = [e for e in trace.events() if e.device_type.name == "CUDA"]
    kernels.sort(key=lambda event: event.time_range.start)
    per_layer, rest = divmod(len(kernels), 3 * len(calls))
    if rest or not per_layer:
        return f"the profiler saw {len(kernels)} kernels in {3 * len(calls)} layers"
    spans = [event.time_range for event in kernels]
    firsts = [i for i in range(0, len(spans), per_layer) if i % (per_layer * len(calls))]
    texts = []
    for step in range(per_layer):
        duration = statistics.median(spans[i + step].elapsed_us() for i in firsts)
        end = statistics.median(spans[i + step].end - spans[i - 1].end for i in firsts)
        texts.append(f"{short_name(kernels[step].name)} {duration:.1f}@{end:.1f}")
    return "  ".join(texts)


def sweep_case(
    calls: Sequence[timing.Call],
    workload: Workload,
    expected: torch.Tensor,
    options: argparse.Namespace,
) -> str:
    def measure() -> tuple[float, list[torch.Tensor]]:
        between = not options.back_to_back
        return timing.time_calls(calls, workload.x.device, workload.needs_flush, between)

    default_us, default = measure()
    error = _reference.row_errors(workload.checked_outputs(default), expected).max().item()
    times, marks = {0: default_us}, {}
    details = [f"[0] {kernel_times(calls)}"] if options.kernels else []
    for index, text in enumerate(options.tunings, 1):
        try:
            with _native.tuning(text):
                times[index], outputs = measure()
                if options.kernels:
                    details.append(f"[{index}] {kernel_times(calls)}")
        except (ValueError, RuntimeError) as refusal:
            details.append(f"[{index}] {str(refusal).splitlines()[0][:100]}")
            continue
        marks[index] = "" if all(map(torch.equal, outputs, default)) else " BITS"
    best = min(times, key=lambda index: times[index])
    figures = (f"[{i}] {us:.1f}{'*' * (i == best)}{marks.get(i, '')}" for i, us in times.items())
    return "\n    ".join([f"err {error:.2%} | {' '.join(figures)}", *details])


def sweep_layer(spec: LayerSpec, routings: list[str], options: argparse.Namespace) -> None:
    sizes = parse_tokens(split_list(options.tokens)) or catalog.STANDARD_TOKENS
    weights = LayerWeights(random_weights(spec.shape, parse_device(options.device)), spec)
    workloads = [make_workload(weights, t, routing) for routing in routings for t in sizes]
    copies: list[Layer] = []
    for workload, rows in zip(workloads, expected_rows(weights, workloads), strict=True):
        case = f"{spec.name} {spec.format}/{spec.compute_name} {workload.tokens} {workload.routing}"
        print(f"{case} roofline {roofline.time_us(spec, workload):.1f}", end=" ")
        try:
            calls = workload.calls(copies, lambda: prepack(weights))
            print(sweep_case(calls, workload, rows, options), flush=True)
        except (ValueError, RuntimeError) as failure:
            print(f"FAILED: {str(failure).splitlines()[0]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tunings", nargs="*", help="tuning strings, each in quotes")
    for name in ("layer", "model", "format", "compute", "tokens", "routing"):
        parser.add_argument(f"--{name}", action="append", help="as in turnout bench")
    for name in ("all", "back-to-back"):
        parser.add_argument(f"--{name}", action="store_true", help="as in turnout bench")
    parser.add_argument("--device", help="as in turnout bench")
    parser.add_argument("--kernels", action="store_true", help="also time each kernel on a GPU")
    options = parser.parse_intermixed_args()
    for index, text in enumerate(options.tunings, 1):
        print(f"[{index}] {text}")
    layer, model, compute, routing = map(
        split_list, (options.layer, options.model, options.compute, options.routing)
    )
    formats = split_list(options.format) or ["int4"] * bool(
        (model or compute or routing) and not options.all
    )
    layers, routings = choose_layers(layer, model, formats, compute, routing, options.all)
    for spec in layers or catalog.find_layers(["standard"])[:1]:
        sweep_layer(spec, routings, options)


if __name__ == "__main__":
    main()
