"""Times one layer across GPUs with each transport, beside the whole layer on one GPU.

    torchrun --standalone --nproc-per-node 8 benchmarks/gpu/parallel.py

Every rank has the same number of tokens, which is also the capacity. A time is the slowest rank's
median over replays of a CUDA graph of several layers, and the sides take turns. Each side must give
the bits of the whole layer. The bytes are the sectors of 32 that one call changes in the ranks'
buffers, over the size of its routed rows: a token once for each rank that it needs, and a result
for each route.
"""

from __future__ import annotations

import argparse
import os
import statistics
from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

import turnout
from turnout._bench.catalog import find_shape
from turnout._bench.spec import Shape

LAYERS = 6  # Their weights outgrow L2.
ROUNDS = 15
MOST_COLLECTIVE_ROWS = 1 << 17  # With a capacity, that transport returns a row for every place.


def random_experts(shape: Shape, format: str, share: range) -> list[turnout.Experts]:
    """All of them, and this rank's. Every rank draws the same."""
    sizes = (shape.inner, shape.hidden), (shape.hidden, shape.inner), (shape.inner, shape.hidden)
    up, down, gate = (
        turnout.quantize(torch.randn(shape.experts, *size).bfloat16() * size[1] ** -0.5, format)
        for size in sizes
    )
    compute = "fp8" if format.startswith("fp8") else None
    parts = (slice(None), slice(share.start, share.stop))
    return [turnout.Experts(up[part], down[part], gate[part], compute=compute) for part in parts]


def over_ranks(value: float, operation: dist.ReduceOp.RedOpType) -> float:
    total = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(total, operation)
    return total.item()


def bytes_moved(layer: turnout.ExpertParallel, ids: Tensor, hidden: int) -> tuple[float, float]:
    """After the layer's first call: those that changed, and those of the routed rows."""
    assert layer._peers is not None
    changed = 32 * layer._peers._mapped.own.view(-1, 32).any(1).sum().item()
    ranks = torch.bucketize(ids, torch.tensor(layer._counts).cumsum(0), right=True)
    messages = nn.functional.one_hot(ranks, dist.get_world_size()).any(1).sum().item()
    routed = (messages + ids.numel()) * hidden * 2
    return over_ranks(changed, dist.ReduceOp.SUM), over_ranks(routed, dist.ReduceOp.SUM)


def capture(
    layers: Sequence[nn.Module], inputs: Sequence[Sequence[Tensor]]
) -> tuple[torch.cuda.CUDAGraph, list[Tensor]]:
    calls = [partial(layer, *each) for layer, each in zip(layers, inputs, strict=True)]
    for call in calls:  # In a layer's first call, the hosts talk.
        call()
    graph = torch.cuda.CUDAGraph()
    # NCCL's watchdog thread polls events, which the default mode counts against the capture.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        return graph, [call() for call in calls]


def microseconds(graphs: Sequence[torch.cuda.CUDAGraph]) -> list[float]:
    times: list[list[float]] = [[] for _ in graphs]
    for _ in range(ROUNDS):
        for graph, samples in zip(graphs, times, strict=True):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            dist.barrier()
            graph.replay()  # Lines the ranks up, and hides the next launch.
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            samples.append(start.elapsed_time(end) * 1e3 / LAYERS)
    return [over_ranks(statistics.median(each), dist.ReduceOp.MAX) for each in times]


def compare(shape: Shape, pairs: list[list[turnout.Experts]], tokens: int) -> str:
    x = torch.randn(tokens, shape.hidden).bfloat16()
    inputs = [(x, *turnout.route(torch.randn(tokens, shape.experts), shape.top_k)) for _ in pairs]
    spread = partial(turnout.ExpertParallel, num_experts=shape.experts, capacity=tokens)
    peers = [spread(local, transport="peer") for _, local in pairs]
    sides: list[Sequence[nn.Module]] = [[whole for whole, _ in pairs], peers]
    if dist.get_world_size() * tokens * shape.top_k <= MOST_COLLECTIVE_ROWS:
        sides.append([spread(local, overlap=False) for _, local in pairs])
    peers[0](*inputs[0])
    peers[0].synchronize()
    changed, routed = bytes_moved(peers[0], inputs[0][1], shape.hidden)
    captured = [capture(side, inputs) for side in sides]
    times = microseconds([graph for graph, _ in captured])
    for graph, outputs in captured:
        if not all(map(torch.equal, outputs, captured[0][1])):
            raise SystemExit(f"at {tokens} tokens a transport's output differs from one GPU's")
        graph.reset()  # NCCL will not shut down while a graph holds its work.
    cells = [f"{each:.1f}" for each in times] + [""] * (3 - len(times))
    sent = changed / tokens / dist.get_world_size() / 1e3
    return f"| {tokens} | {' | '.join(cells)} | {sent:.1f} | {changed / routed:.3f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="qwen3-30b-a3b")
    parser.add_argument("--format", default="int4", help="as for turnout.quantize")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 128, 4096])
    options = parser.parse_args()
    if not dist.is_torchelastic_launched():
        parser.error("start it with torchrun --standalone --nproc-per-node GPUS")

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    rank, size, shape = dist.get_rank(), dist.get_world_size(), find_shape(options.model)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    share = turnout.expert_range(shape.experts, rank, size)
    with device:
        pairs = [random_experts(shape, options.format, share) for _ in range(LAYERS)]
        torch.manual_seed(1 + rank)
        rows = [compare(shape, pairs, tokens) for tokens in options.tokens]
    if rank == 0:
        print(f"{options.model} in {options.format} on {size} x {torch.cuda.get_device_name()}\n")
        print(
            "| Tokens a rank | Whole layer, µs | Peer | Collective | kB a token | Over the rows |"
        )
        print("|--:" * 6 + "|", *rows, sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
