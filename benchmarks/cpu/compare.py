"""Times one MoE layer on the CPU in Turnout, ggml and transformers, taking turns in one run.

    benchmarks/cpu/build_peers.sh
    python benchmarks/cpu/compare.py

Every side starts from the same bfloat16 weights and router logits, and reads its weights from
memory, not from a cache. Each keeps its best time over the rounds, as do the ceilings behind the
floor. The error is the worst checked row's, against FP64 on the weights before quantization.
One thread is timed by its CPU time, which leaves out the turns of other programs.
"""

from __future__ import annotations

import argparse
import ctypes
import itertools
import math
import mmap
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

import turnout
from turnout import _native, _reference
from turnout._bench.catalog import find_shape
from turnout._bench.spec import Shape
from turnout._bench.weights import FloatWeights, random_weights
from turnout._bench.workload import random_logits

COLD_BYTES = 1 << 29  # What each side's copies of the weights add up to, at least.
CHECKED_TOKENS = 8
BITS = {"q4_0": 4, "q8_0": 8, "bf16": 16}


@dataclass(frozen=True)
class Side:
    name: str
    run: Callable[[Tensor, Tensor], Tensor]  # Takes x and logits.
    x_type: torch.dtype = torch.bfloat16
    expert_bytes: int = 0  # Turnout only, for the floor.


class Peers:
    """The library that build_peers.sh makes."""

    def __init__(self, folder: Path) -> None:
        if not (path := folder / "libpeers.so").is_file():
            raise SystemExit(f"{path} is missing; run benchmarks/cpu/build_peers.sh first")
        self._library = library = ctypes.CDLL(str(path))
        library.layer_new.restype = library.layer_run.restype = ctypes.c_void_p
        for function in (library.read_bandwidth, library.int8_rate, library.bfloat16_rate):
            function.restype = ctypes.c_double
        pages = mmap.mmap(-1, 2 * COLD_BYTES, mmap.MAP_PRIVATE)
        pages.madvise(mmap.MADV_HUGEPAGE)
        self._memory = torch.frombuffer(pages, dtype=torch.uint8).fill_(1)

    def ceilings(self, ggml_type: str) -> tuple[float, float]:
        """One sample of bytes a second and of operations a second."""
        threads, library = torch.get_num_threads(), self._library
        size = ctypes.c_size_t(self._memory.nbytes)
        rate = library.bfloat16_rate if ggml_type == "bf16" else library.int8_rate
        return library.read_bandwidth(address(self._memory), size, threads), rate(threads)

    def sides(self, weights: FloatWeights, ggml_type: str, stack: ExitStack) -> Iterator[Side]:
        shape, library = weights.shape, self._library
        for repack in (False, True):
            options = repack, copy_count(shape, ggml_type), torch.get_num_threads()
            sizes = shape.experts, shape.hidden, shape.inner
            data = address(weights.gate_up), address(weights.down)
            layer = ctypes.c_void_p(library.layer_new(ggml_type.encode(), *options, *sizes, *data))
            if not layer:
                continue
            stack.callback(library.layer_free, layer)

            def run(x: Tensor, logits: Tensor, layer: ctypes.c_void_p = layer) -> Tensor:
                out = library.layer_run(layer, address(x), address(logits), len(x), shape.top_k)
                memory = (ctypes.c_float * x.numel()).from_address(out)
                return torch.frombuffer(memory, dtype=torch.float32)

            yield Side(f"ggml {ggml_type}{', repacked' if repack else ''}", run, torch.float32)


def address(tensor: Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor.data_ptr())


def copy_count(shape: Shape, ggml_type: str) -> int:
    return math.ceil(COLD_BYTES / (shape.experts * shape.expert_weights * BITS[ggml_type] / 8))


def turnout_side(
    weights: FloatWeights, ggml_type: str, group_size: int, compute: str | None
) -> Side:
    def convert(weight: Tensor) -> Tensor | turnout.QuantizedWeight:
        if ggml_type == "q4_0":
            return turnout.quantize(weight, "int4", group_size=group_size)
        return turnout.quantize(weight, "int8") if ggml_type == "q8_0" else weight

    shape = weights.shape
    parts = {name: convert(weight) for name, weight in weights.projections().items()}
    router = weights.down.new_zeros(shape.experts, shape.hidden)  # The logits are given.
    layers = itertools.cycle(
        [
            turnout.MoE(
                router,
                turnout.Experts(parts["up"], parts["down"], parts["gate"], compute=compute),
                shape.top_k,
            )
            for _ in range(copy_count(shape, ggml_type))
        ]
    )
    name = {"q4_0": f"int4, groups of {group_size}", "q8_0": "int8", "bf16": "bf16"}[ggml_type]
    return Side(
        f"turnout {name}, compute={compute}",
        lambda x, logits: next(layers)(x, logits=logits),
        expert_bytes=sum(part.nbytes for part in parts.values()) // shape.experts,
    )


def transformers_experts(weights: FloatWeights) -> torch.nn.Module:
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    config = Qwen3MoeConfig(
        hidden_size=weights.shape.hidden,
        moe_intermediate_size=weights.shape.inner,
        num_experts=weights.shape.experts,
    )
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        experts = Qwen3MoeExperts(config)
    experts.gate_up_proj = torch.nn.Parameter(weights.gate_up, requires_grad=False)
    experts.down_proj = torch.nn.Parameter(weights.down, requires_grad=False)
    return experts


def transformers_side(weights: FloatWeights) -> Side:
    shape = weights.shape
    copies = [weights] + [
        FloatWeights(shape, weights.gate_up.clone(), weights.down.clone())
        for _ in range(copy_count(shape, "bf16") - 1)
    ]
    layers = itertools.cycle([transformers_experts(copy) for copy in copies])

    def run(x: Tensor, logits: Tensor) -> Tensor:
        scores, ids = logits.softmax(-1).topk(shape.top_k)
        y: Tensor = next(layers)(x, ids, (scores / scores.sum(-1, keepdim=True)).to(x.dtype))
        return y

    return Side("transformers grouped_mm", run)


def compare(
    sides: list[Side], peers: Peers, weights: FloatWeights, ggml_type: str, tokens: int, rounds: int
) -> Iterator[str]:
    """Yields one row of the table for each side."""
    shape, generator = weights.shape, torch.Generator().manual_seed(tokens)
    x = torch.randn(tokens, shape.hidden, generator=generator).bfloat16()
    routings = random_logits(shape, 8 if tokens <= 8 else 1, tokens, "uniform", generator)
    warm_up = random_logits(shape, 1, tokens, "uniform", generator)[0]
    parts = weights.projections()
    expected = _reference.Experts(parts["up"], parts["down"], parts["gate"])(
        x[:CHECKED_TOKENS], *_reference.route(routings[0, :CHECKED_TOKENS], shape.top_k)
    )
    errors = []
    for side in sides:
        out = side.run(x.to(side.x_type), routings[0]).view(x.shape)
        errors.append(_reference.row_errors(out[:CHECKED_TOKENS], expected).max().item())

    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    seconds, bandwidth, rate = [math.inf] * len(sides), 0.0, 0.0
    for _ in range(rounds * (4 if tokens <= 8 else 2 if tokens <= 64 else 1)):
        bandwidth, rate = map(max, (bandwidth, rate), peers.ceilings(ggml_type))
        for index, side in enumerate(sides):
            given, each = x.to(side.x_type), list(routings)
            if tokens <= 8:  # The ceilings have pushed every side's code out of the caches.
                side.run(given, warm_up)
            start = clock()
            for logits in each:
                side.run(given, logits)
            seconds[index] = min(seconds[index], (clock() - start) / len(each))

    hit = sum(len(logits.topk(shape.top_k).indices.unique()) for logits in routings) / len(routings)
    computing = 2 * tokens * shape.top_k * shape.expert_weights / rate
    best_peer = min(t for side, t in zip(sides, seconds, strict=True) if not side.expert_bytes)
    for side, elapsed, error in zip(sides, seconds, errors, strict=True):
        row = f"| {tokens} | {side.name} | {elapsed * 1e3:.3f} | {error:.1%} |"
        if side.expert_bytes:
            floor = max((hit * side.expert_bytes + 2 * x.nbytes) / bandwidth, computing)
            row += f" {best_peer / elapsed:.2f} | {floor / elapsed:.0%} |"
            row += f" {bandwidth / 1e9:.0f} GB/s, {rate / 1e9:.0f} Gop/s |"
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", nargs="+", default=["qwen3-30b-a3b", "granite-1b-a400m"])
    parser.add_argument("--type", nargs="+", default=list(BITS), choices=list(BITS))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 64, 512])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=5, help="more are run for few tokens")
    parser.add_argument("--peers", type=Path, default=Path(__file__).parents[2] / "build/peers")
    options = parser.parse_args()
    if not all(find_shape(model).gated for model in options.model):
        parser.error("--model must name layers with a gate")

    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    peers = Peers(options.peers)
    print(_native.describe("cpu"))
    for model in options.model:
        weights = random_weights(find_shape(model), torch.device("cpu"))
        print(f"\n{model}\n\n| tokens | side | ms | error | speed-up | of floor | ceilings |")
        print("|---" * 7 + "|")
        for ggml_type in options.type:
            with ExitStack() as stack:
                groups = (128, 32) if ggml_type == "q4_0" else (0,)
                computes = (None,) if ggml_type == "bf16" else ("int8_group", "int8")
                choices = itertools.product(groups, computes)
                sides = [turnout_side(weights, ggml_type, *choice) for choice in choices]
                sides += peers.sides(weights, ggml_type, stack)
                if ggml_type == "bf16":
                    sides.append(transformers_side(weights))
                for tokens in options.tokens:
                    rows = compare(sides, peers, weights, ggml_type, tokens, options.rounds)
                    print(*rows, sep="\n", flush=True)


if __name__ == "__main__":
    main()
