"""Shows that ten times the tokens cost at most eleven times the time and workspace.

python benchmarks/scaling.py [--model M] [--format F] [--compute C] [--tokens T]
"""

from __future__ import annotations

import argparse
import sys

import torch

from turnout import _reference
from turnout._bench import catalog
from turnout._bench.cells import device_name, measure
from turnout._bench.weights import FormatWeights, random_weights
from turnout._bench.workload import expected_rows, make_workload
from turnout._cli.bench import parse_device, split_list

LARGEST_GROWTH = 11


def grows_linearly(weights: FormatWeights, compute: str, tokens: int, device: torch.device) -> bool:
    shape = weights.shape
    workloads = [make_workload(shape, n, "uniform", device) for n in (tokens, 10 * tokens)]
    expected = expected_rows(weights.reference(), shape.top_k, workloads)
    times, sizes, errors = [], [], []
    for workload, rows in zip(workloads, expected, strict=True):
        us, outputs = measure(weights.calls(compute, workload), workload, weights.expert_bytes)
        experts = weights.prepack(compute).experts
        times.append(us / 1e3)
        sizes.append(experts.workspace_bytes(workload.tokens, shape.top_k, torch.bfloat16) / 1e6)
        errors.append(_reference.row_errors(workload.checked_outputs(outputs), rows).max().item())
    growth = (
        f"{small:,.1f} to {large:,.1f} ({large / small:.2f}x)" for small, large in (times, sizes)
    )
    print(*growth, f"{max(errors):.2%} |", sep=" | ", flush=True)
    right = max(errors) <= _reference.ROW_TOLERANCE[None if compute == "bf16" else compute]
    return right and max(times[1] / times[0], sizes[1] / sizes[0]) <= LARGEST_GROWTH


def main() -> None:
    parser = argparse.ArgumentParser(description="Time and workspace at ten times the tokens.")
    parser.add_argument("--model", default="qwen3-30b-a3b")
    parser.add_argument("--format", default="bf16,int4,int8")
    parser.add_argument("--compute", action="append")
    parser.add_argument("--tokens", type=int, help="16,384 on a GPU and 512 on the CPU by default")
    parser.add_argument("--device")
    options = parser.parse_args()
    device = parse_device(options.device)
    tokens = options.tokens or (16384 if device.type == "cuda" else 512)
    pairs = catalog.choose_pairs(split_list([options.format]), split_list(options.compute))
    source = random_weights(catalog.find_shape(options.model), device)
    print(f"{options.model} on {device_name(device)}, from {tokens:,} to {10 * tokens:,} tokens\n")
    print("| format/compute | time, ms | workspace, MB | error |\n" + "| --- " * 4 + "|")
    passed = []
    for format, compute in pairs:
        print(f"| {format}/{compute} | ", end="")
        passed.append(grows_linearly(FormatWeights(source, format), compute, tokens, device))
    if not all(passed):
        sys.exit(f"error: a line is wrong, or grew more than {LARGEST_GROWTH} times")


if __name__ == "__main__":
    main()
