"""Times one MoE layer on the CPU in Turnout, ggml and transformers, taking turns in one run.

    benchmarks/cpu/build_peers.sh
    python benchmarks/cpu/compare.py

Every side has the same router logits and the same blocks, which ggml has quantized, and reads them
from memory, not from a cache. Each keeps its best time over the rounds, as do the ceilings behind
the floor. The error is the worst checked row's, against FP64 on those blocks' values. Beside Q4_0
and Q8_0, Turnout also runs its own int4 and int8, each checked against its own values.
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
from turnout._weights.quantized import Weight, gguf_formats

COLD_BYTES = 1 << 29  # What each side's copies of the weights add up to, at least.
CHECKED_TOKENS = 8
DISTINCT_EXPERTS = 8  # The others repeat their values, since ggml takes minutes to quantize all.
OWN_FORMATS = {"Q4_0": (("int4", 128), ("int4", 32)), "Q8_0": (("int8", 0),)}

Parts = dict[str, Weight]  # By role.


@dataclass(frozen=True)
class Side:
    name: str
    run: Callable[[Tensor, Tensor], Tensor]  # Takes x and logits.
    parts: Parts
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
        rate = library.bfloat16_rate if ggml_type == "BF16" else library.int8_rate
        return library.read_bandwidth(address(self._memory), size, threads), rate(threads)

    def quantize(self, weight: Tensor, ggml_type: str) -> Weight:
        if ggml_type == "BF16":
            return weight
        values = weight[:DISTINCT_EXPERTS].float().contiguous()
        rows, inputs = values.flatten(0, 1).shape
        row_bytes = gguf_formats()[ggml_type].codes_shape(rows, inputs)[1]
        blocks = torch.empty((*values.shape[:2], row_bytes), dtype=torch.uint8)
        self._library.quantize_rows(
            address(blocks), ggml_type.encode(), address(values), rows, inputs
        )
        return turnout.QuantizedWeight.from_gguf(
            blocks[torch.arange(len(weight)) % len(blocks)], ggml_type
        )

    def sides(self, shape: Shape, parts: Parts, ggml_type: str, stack: ExitStack) -> Iterator[Side]:
        library = self._library
        stored = {role: w if isinstance(w, Tensor) else w.codes for role, w in parts.items()}
        gate_up, down = torch.cat((stored["gate"], stored["up"]), 1), stored["down"].contiguous()
        for repack in (False, True):
            options = repack, copy_count(parts), torch.get_num_threads()
            sizes = shape.experts, shape.hidden, shape.inner
            data = address(gate_up), address(down)
            layer = ctypes.c_void_p(library.layer_new(ggml_type.encode(), *options, *sizes, *data))
            if not layer:
                continue
            stack.callback(library.layer_free, layer)

            def run(x: Tensor, logits: Tensor, layer: ctypes.c_void_p = layer) -> Tensor:
                out = library.layer_run(layer, address(x), address(logits), len(x), shape.top_k)
                memory = (ctypes.c_float * x.numel()).from_address(out)
                return torch.frombuffer(memory, dtype=torch.float32)

            yield Side(
                f"ggml {ggml_type}{', repacked' if repack else ''}", run, parts, torch.float32
            )


def address(tensor: Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor.data_ptr())


def copy_count(parts: Parts) -> int:
    return math.ceil(COLD_BYTES / sum(part.nbytes for part in parts.values()))


def turnout_side(name: str, shape: Shape, parts: Parts, compute: str | None) -> Side:
    """Where activations are quantized they come as float32, as ggml's do."""
    x_type = torch.float32 if compute else torch.bfloat16
    router = torch.zeros(shape.experts, shape.hidden, dtype=x_type)  # The logits are given.
    layers = itertools.cycle(
        [
            turnout.MoE(
                router,
                turnout.Experts(parts["up"], parts["down"], parts["gate"], compute=compute),
                shape.top_k,
            )
            for _ in range(copy_count(parts))
        ]
    )
    return Side(
        f"turnout {name}, compute={compute}",
        lambda x, logits: next(layers)(x, logits=logits),
        parts,
        x_type,
        sum(part.nbytes for part in parts.values()) // shape.experts,
    )


def sides_of(
    weights: FloatWeights, ggml_type: str, peers: Peers, stack: ExitStack
) -> Iterator[Side]:
    shape, floats = weights.shape, weights.projections()
    parts = {role: peers.quantize(weight, ggml_type) for role, weight in floats.items()}
    yield turnout_side(ggml_type, shape, parts, None if ggml_type == "BF16" else "int8_group")
    for format, group_size in OWN_FORMATS.get(ggml_type, ()):
        own: Parts = {role: turnout.quantize(w, format, group_size) for role, w in floats.items()}
        for compute in ("int8_group", "int8"):
            yield turnout_side(f"{format}, groups of {group_size or 'a row'}", shape, own, compute)
    yield from peers.sides(shape, parts, ggml_type, stack)
    if ggml_type == "BF16":
        yield transformers_side(weights)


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
    shape, parts = weights.shape, Parts(weights.projections())
    copies = [weights] + [
        FloatWeights(shape, weights.gate_up.clone(), weights.down.clone())
        for _ in range(copy_count(parts) - 1)
    ]
    layers = itertools.cycle([transformers_experts(copy) for copy in copies])

    def run(x: Tensor, logits: Tensor) -> Tensor:
        scores, ids = logits.softmax(-1).topk(shape.top_k)
        y: Tensor = next(layers)(x, ids, (scores / scores.sum(-1, keepdim=True)).to(x.dtype))
        return y

    return Side("transformers grouped_mm", run, parts)


def compare(
    sides: list[Side], peers: Peers, weights: FloatWeights, ggml_type: str, tokens: int, rounds: int
) -> Iterator[str]:
    """Yields one row of the table for each side."""
    shape, generator = weights.shape, torch.Generator().manual_seed(tokens)
    x = torch.randn(tokens, shape.hidden, generator=generator).bfloat16()
    routings = random_logits(shape, 8 if tokens <= 8 else 1, tokens, "uniform", generator)
    warm_up = random_logits(shape, 1, tokens, "uniform", generator)[0]
    routes = _reference.route(routings[0, :CHECKED_TOKENS], shape.top_k)
    errors = []
    for side in sides:
        reference = _reference.Experts(side.parts["up"], side.parts["down"], side.parts["gate"])
        expected = reference(x[:CHECKED_TOKENS], *routes)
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
        row = f"| {tokens} | {side.name} | {elapsed * 1e3:.3f} | {error:.2%} |"
        if side.expert_bytes:
            floor = max((hit * side.expert_bytes + 2 * x.nbytes) / bandwidth, computing)
            row += f" {best_peer / elapsed:.2f} | {floor / elapsed:.0%} |"
            row += f" {bandwidth / 1e9:.0f} GB/s, {rate / 1e9:.0f} Gop/s |"
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", nargs="+", default=["qwen3-30b-a3b", "granite-1b-a400m"])
    usual = ["Q4_K", "Q6_K", "IQ4_XS", "MXFP4", "Q4_0", "Q8_0", "BF16"]
    parser.add_argument(
        "--type", nargs="+", default=usual, type=str.upper, choices=[*gguf_formats(), "BF16"]
    )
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
                sides = list(sides_of(weights, ggml_type, peers, stack))
                for tokens in options.tokens:
                    rows = compare(sides, peers, weights, ggml_type, tokens, options.rounds)
                    print(*rows, sep="\n", flush=True)


if __name__ == "__main__":
    main()
