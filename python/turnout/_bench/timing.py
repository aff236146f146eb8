"""Times layers with cold caches: back to back in a CUDA graph, or one by one on the CPU."""

from __future__ import annotations

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

Call = Callable[[], Tensor]

_GPU_BUDGET_MS = 40.0
_CPU_BUDGET_S = 1.0
# Even a cache that evicts at random keeps under 1% of a cycle this many times its size.
_CYCLE_OVER_CACHE = 5


@functools.cache
def cache_bytes(device: torch.device) -> int:
    """The size of the last-level cache."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).L2_cache_size)
    files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(f.read_text().strip().rstrip("K")) << 10 for f in files), default=64 << 20)


def copies_for_cold_cache(device: torch.device, bytes_per_call: float, calls: int) -> int:
    """How many copies of the weights `calls` calls take in turn: a power of two, as `calls` is."""
    if device.type != "cuda":
        return 1  # The CPU's cache is flushed between the timed calls instead.
    needed = math.ceil(_CYCLE_OVER_CACHE * cache_bytes(device) / bytes_per_call)
    return min(1 << (needed - 1).bit_length(), calls)


def time_calls(
    calls: Sequence[Call], device: torch.device, flush: bool = False
) -> tuple[float, list[Tensor]]:
    """The median microseconds of one call, and what the timed calls returned.

    `flush` empties a GPU's L2 before each replay, for calls that read too little to evict it.
    """
    with torch.no_grad():
        if device.type != "cuda":
            return _time_on_cpu(calls, device)
        with torch.cuda.device(device):
            graph, outputs = capture(calls)
            return _median_replay_ms(graph, device, flush) * 1e3 / len(calls), outputs


def needs_flush(device: torch.device, bytes_per_replay: float) -> bool:
    return bytes_per_replay < _CYCLE_OVER_CACHE * cache_bytes(device)


@functools.cache
def _capture_stream(device_index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device_index)


def capture(calls: Sequence[Call]) -> tuple[torch.cuda.CUDAGraph, list[Tensor]]:
    """One graph of all the calls. `torch.cuda.graph` would run the garbage collector each time."""
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream(torch.cuda.current_device())
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        calls[0]()
        stream.synchronize()
        torch.cuda.empty_cache()  # A capture cannot reclaim the memory of earlier graphs.
        graph.capture_begin()
        try:
            outputs = [call() for call in calls]
        finally:
            graph.capture_end()
    for output in outputs:
        output.view(torch.uint8).fill_(0xFF)  # The memory may hold an earlier case's right answer.
    return graph, outputs


def _median_replay_ms(graph: torch.cuda.CUDAGraph, device: torch.device, flush: bool) -> float:
    def replay(count: int) -> list[float]:
        # Nothing waits between replays, so the host's time to launch one stays hidden.
        marks = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        for start, end in marks:
            if flush:
                _flush_buffer(device).sum()
            start.record()
            graph.replay()
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) for start, end in marks]

    (first,) = replay(1)
    return statistics.median(replay(min(max(int(_GPU_BUDGET_MS / first), 5), 51)))


@functools.cache
def _flush_buffer(device: torch.device) -> Tensor:
    return torch.ones(3 * cache_bytes(device) // 4, device=device)


def _time_on_cpu(calls: Sequence[Call], device: torch.device) -> tuple[float, list[Tensor]]:
    outputs = [calls[0]()] * len(calls)
    passes: list[float] = []
    for done in itertools.count(1):
        seconds = 0.0
        for index, call in enumerate(calls):
            _flush_buffer(device).sum()
            start = time.perf_counter()
            outputs[index] = call()
            seconds += time.perf_counter() - start
        passes.append(seconds)
        if done >= 15 or (done >= 3 and sum(passes) > _CPU_BUDGET_S):
            break
    return statistics.median(passes) * 1e6 / len(calls), outputs
