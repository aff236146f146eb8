"""Counts the bytes that ExpertParallel sends for DeepSeek V3's layer, and models its time.

python benchmarks/traffic.py [--ranks 8 64]

The ranks are gloo processes on loopback. They have the model's hidden size and router, and narrow
experts, whose width does not change what is sent. The times are a model, not a measurement.
"""

from __future__ import annotations

import argparse
import os
import tempfile
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

import turnout
from turnout._parallel import arithmetic

EXPERTS, TOP_K, HIDDEN, INNER = 256, 8, 7168, 2048
SAMPLE_TOKENS = 2048
# Measured on one H100: read bandwidth, and the dense rate of each compute type.
MEMORY_RATE, FLOP_RATES = 3.19e12, {None: 791e12, "fp8": 1512e12}
# Assumed, for one GPU in one direction: NVLink in a host of 8, and 400 Gb/s between hosts.
HOST_GPUS, HOST_RATE, NETWORK_RATE = 8, 450e9, 50e9

# Compute, whether the bits are those of one process, and whether the capacity is fixed.
CASES = (
    (None, True, False),
    ("fp8", True, False),
    ("fp8", False, False),
    ("fp8", True, True),
    ("fp8", False, True),
)


def sent_bytes(compute: str | None, same_bits: bool, fixed: bool) -> torch.Tensor:
    """A token's mean bytes, [outward or back, within its host or beyond]."""
    rank, size = dist.get_rank(), dist.get_world_size()
    count = len(turnout.expert_range(EXPERTS, rank, size))
    ones = torch.ones(count, 1, HIDDEN)
    up, down = (turnout.quantize(weight, "fp8_block") for weight in (ones, ones.mT))
    experts = turnout.Experts(up, down, compute=compute)
    tokens = 1 if fixed else SAMPLE_TOKENS // size  # Fixed sizes are the same for every token.
    options: dict[str, Any] = {"capacity": tokens if fixed else None, "same_bits": same_bits}
    layer = turnout.ExpertParallel(experts, EXPERTS, **options)
    routing: dict[str, Any] = {"bias": torch.zeros(EXPERTS), "num_groups": 8, "top_groups": 4}
    ids, weights = turnout.route(torch.randn(tokens, EXPERTS), TOP_K, "sigmoid", **routing)
    with (
        # Return rows in 16 bits, as a GPU does. The CPU's own are FP32.
        mock.patch.object(arithmetic, "rounds_each_route", lambda device: True),
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy,
    ):
        layer(torch.randn(tokens, HIDDEN).bfloat16(), ids, weights)
    totals = torch.zeros(2, 2, dtype=torch.float64)
    for total, call in zip(totals, spy.call_args_list[-2:], strict=True):
        _, source, _, sends, _ = call.args
        for peer, rows in enumerate(sends):
            total[int(peer // HOST_GPUS != rank // HOST_GPUS)] += rows * source.shape[1]
    dist.all_reduce(totals)
    return totals / (tokens * size)


def modelled_us(sent: torch.Tensor, compute: str | None, size: int, tokens: int) -> float:
    """Outward, the experts, and back, one after another, each at its ceiling."""
    links = tokens * (sent / torch.tensor([HOST_RATE, NETWORK_RATE])).amax(1).sum()
    hit = EXPERTS / size * (1 - (1 - TOP_K / EXPERTS) ** (tokens * size))
    parameters = 3 * HIDDEN * INNER  # A byte each.
    work = max(
        hit * parameters / MEMORY_RATE, 2 * tokens * TOP_K * parameters / FLOP_RATES[compute]
    )
    return float(links + work) * 1e6


def run_rank(rank: int, size: int, store: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", f"file://{store}", world_size=size, rank=rank)
    for compute, same_bits, fixed in CASES:
        sent = sent_bytes(compute, same_bits, fixed)
        cells = [str(size), str(compute), str(same_bits), "fixed" if fixed else "exact"]
        cells += [f"{total:,.0f}" for total in sent.sum(1)]
        cells += [f"{modelled_us(sent, compute, size, tokens):,.0f}" for tokens in (1, 128, 4096)]
        if rank == 0:
            print(f"| {' | '.join(cells)} |", flush=True)
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64])
    sizes = parser.parse_args().ranks
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    columns = ["Ranks", "compute", "same_bits", "Sizes", "Bytes out", "Bytes back"]
    columns += [f"Model us, {tokens} a rank" for tokens in (1, 128, 4096)]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            arguments = size, f"{folder}/store"
            start_processes(run_rank, arguments, size, start_method="fork")


if __name__ == "__main__":
    main()
