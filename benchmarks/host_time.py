"""Times what an eager call of a layer costs the host, in microseconds.

    python benchmarks/host_time.py [--device cuda]

On a GPU the calls are queued behind a long kernel, so the time is that of Python, the binding,
validation, allocation and the launches, and none of it is waiting. On the CPU the layer is tiny,
and its arithmetic is part of the time. A call with no tokens launches and computes nothing.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import turnout
from turnout import _native

CALLS = 50  # Their launches fit in the driver's queue.
BLOCKING_CYCLES = 10_000_000  # Longer than it takes to queue them.


def build(device: torch.device) -> tuple[turnout.MoE, turnout.MoE]:
    """A layer without a shared expert, and one with."""
    on_gpu = device.type == "cuda"
    count, top_k, hidden, inner = (128, 8, 2048, 768) if on_gpu else (4, 1, 64, 32)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device) * 0.02

    def experts(count: int) -> turnout.Experts:
        shapes = (inner, hidden), (hidden, inner), (inner, hidden)
        up, down, gate = (turnout.quantize(normal(count, *shape), "int4") for shape in shapes)
        return turnout.Experts(up, down, gate, compute=None if on_gpu else "int8")

    arguments = normal(count, hidden), experts(count), top_k
    return turnout.MoE(*arguments), turnout.MoE(*arguments, experts(1))


def calls(
    layer: turnout.MoE, with_shared: turnout.MoE, leading: tuple[int, ...]
) -> dict[str, Callable[[], Tensor]]:
    experts = layer.experts
    x = torch.randn(*leading, experts.hidden_size).to(experts.device, torch.bfloat16)
    logits = torch.randn(*leading, experts.num_experts, device=x.device)
    ids, weights = turnout.route(logits, layer.top_k)
    size = experts.workspace_bytes(x.shape[:-1].numel(), layer.top_k, x.dtype)
    buffers = {"out": torch.empty_like(x), "workspace": x.new_empty(size, dtype=torch.uint8)}
    return {
        "`experts(x, ids, weights)`": partial(experts, x, ids, weights),
        "The same with `out` and `workspace`": partial(experts, x, ids, weights, **buffers),
        "`layer(x, logits=logits)`": partial(layer, x, logits=logits),
        "`layer(x)`": partial(layer, x),
        "The same with a shared expert": partial(with_shared, x),
        "For scale, `torch.add(x, x)`": partial(torch.add, x, x),
    }


def sample(call: Callable[[], Tensor], device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda._sleep(BLOCKING_CYCLES)
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--rounds", type=int, default=25)
    options = parser.parse_args()
    device = torch.empty(0, device=options.device).device
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.set_grad_enabled(False)

    layers = build(device)
    shapes = [leading for tokens in options.tokens for leading in ((tokens,), (1, tokens))]
    columns = [calls(*layers, leading) for leading in shapes]
    samples: dict[str, list[list[float]]] = {name: [[] for _ in shapes] for name in columns[0]}
    for _ in range(options.rounds):
        for name, row in samples.items():
            for column, times in zip(columns, row, strict=True):
                times.append(sample(column[name], device))

    print(f"{_native.describe(device)}\nMedian microseconds a call, by the shape of x.\n")
    print("| Call |", " | ".join(f"[{', '.join(map(str, shape))}, H]" for shape in shapes), "|")
    print("|---" * (len(shapes) + 1) + "|")
    for name, row in samples.items():
        print(f"| {name} |", " | ".join(f"{statistics.median(times):.1f}" for times in row), "|")


if __name__ == "__main__":
    main()
