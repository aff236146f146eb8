"""Times layers with cold caches: many in one CUDA graph, or one by one on the CPU."""

from __future__ import annotations

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

Call = Callable[[], Tensor]

_TURNS = 3
_GPU_TURN_MS = 13.0
_CPU_TURN_S = 0.25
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


class Timer:
    """Times `calls` as often as asked. `outputs` holds what the timed calls returned.

    On a GPU, `flush` empties L2 before each replay, for calls that read too little to evict it.
    `between` puts an ordinary kernel before each call, as attention is in a model, so that no
    layer starts under the one before it by PDL. Its time is measured alone, and subtracted.
    On the CPU, the cache is flushed before every call.
    """

    def __init__(
        self,
        calls: Sequence[Call],
        device: torch.device,
        flush: bool = False,
        between: bool = False,
    ) -> None:
        # The graph holds only addresses, so the calls are kept for the tensors that they own.
        self._calls, self._device, self._flush = calls, device, flush
        self.between_us: float | None = None
        if device.type != "cuda":
            with torch.no_grad():
                self.outputs = [call() for call in calls]
            return
        if between:
            self.between_us = _between_us(device)
            calls = [functools.partial(_after_ordinary_kernel, device, call) for call in calls]
        with torch.no_grad(), torch.cuda.device(device):
            self._graph, self.outputs = capture(calls)
        (first_ms,) = self._replay(1)
        self._replays = min(max(int(_GPU_TURN_MS / first_ms), 2), 17)

    def turn(self) -> list[float]:
        """A few samples of the microseconds of one call."""
        if self._device.type == "cuda":
            times = self._replay(self._replays)
            return [ms * 1e3 / len(self._calls) - (self.between_us or 0) for ms in times]
        passes: list[float] = []
        while len(passes) < 5 and sum(passes) < _CPU_TURN_S:
            passes.append(self._cpu_pass())
        return [seconds * 1e6 / len(self._calls) for seconds in passes]

    def _replay(self, count: int) -> list[float]:
        # Nothing waits between replays, so the host's time to launch one stays hidden.
        marks = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        with torch.cuda.device(self._device):
            self._graph.replay()  # Untimed: it keeps the GPU busy while the next one is launched.
            for start, end in marks:
                if self._flush:
                    _flush_buffer(self._device).sum()
                start.record()
                self._graph.replay()
                end.record()
            torch.cuda.synchronize()
        return [start.elapsed_time(end) for start, end in marks]

    def _cpu_pass(self) -> float:
        seconds = 0.0
        with torch.no_grad():
            for index, call in enumerate(self._calls):
                _flush_buffer(self._device).sum()
                start = time.perf_counter()
                self.outputs[index] = call()
                seconds += time.perf_counter() - start
        return seconds


def take_turns(timers: Sequence[Timer]) -> list[float]:
    """Each timer's median microseconds. The order rotates, as a chip's clock drifts with load."""
    samples: list[list[float]] = [[] for _ in timers]
    for turn in range(_TURNS):
        for place in range(len(timers)):
            index = (turn + place) % len(timers)
            samples[index] += timers[index].turn()
    return [statistics.median(times) for times in samples]


def time_calls(
    calls: Sequence[Call], device: torch.device, flush: bool = False, between: bool = False
) -> tuple[float, list[Tensor]]:
    """The median microseconds of one call, and what the timed calls returned."""
    timer = Timer(calls, device, flush, between)
    return take_turns([timer])[0], timer.outputs


@functools.cache
def _scratch(device: torch.device) -> Tensor:
    return torch.zeros(4096, device=device)


def _ordinary_kernel(device: torch.device) -> Tensor:
    """A short one, so that subtracting its time adds little noise."""
    return _scratch(device).neg_()


def _after_ordinary_kernel(device: torch.device, call: Call) -> Tensor:
    _ordinary_kernel(device)
    return call()


@functools.cache
def _between_us(device: torch.device) -> float:
    """From a graph long enough that the start of a replay is no part of it."""
    return time_calls([functools.partial(_ordinary_kernel, device)] * 256, device)[0]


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


@functools.cache
def _flush_buffer(device: torch.device) -> Tensor:
    return torch.ones(3 * cache_bytes(device) // 4, device=device)
