"""Captures a function in a CUDA graph, and finds beforehand what would break the capture."""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from turnout._base.collector import paused_gc

aten = torch.ops.aten
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _needs_host(op: Any, arguments: tuple[Any, ...], result: Any) -> bool:
    packet = op.overloadpacket
    if packet in (aten.index, aten.index_put_, aten.index_put):
        indices = [each for each in arguments[1] if each is not None]
        return any(i.dtype == torch.bool or i.device != arguments[0].device for i in indices)
    if packet in (aten._to_copy, aten.to, aten.copy_):
        source = arguments[packet is aten.copy_]
        return isinstance(source, Tensor) and source.device != result.device
    if packet is aten.lift_fresh:
        return bool(result.is_cuda)
    if packet is aten.repeat_interleave:
        return any(isinstance(each, Tensor) for each in arguments[op._overloadname != "Tensor" :])
    return packet is aten.is_nonzero or not _WAITING.isdisjoint(op.tags)


class HostWatch(TorchDispatchMode):
    """Notes the first operation that passes values between the host and the device.

    A capture that meets one fails, and can leave torch's allocator in disorder.
    """

    found: str | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if self.found is None and _needs_host(op, args, result):
            self.found = str(op)
        return result


class Turns:
    """Keeps generations in other threads from sampling while one captures.

    torch raises if a thread draws from a GPU's generator that another's capture has claimed.
    """

    _PATIENCE = 0.02  # Seconds. A thread may be waiting for its streamer's reader.

    def __init__(self) -> None:
        self._changed, self._sampling, self._is_capturing = threading.Condition(), set[int](), False

    def stop_sampling(self) -> None:
        with self._changed:
            self._sampling.discard(threading.get_ident())
            self._changed.notify_all()

    def start_sampling(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._is_capturing)
            self._sampling.add(threading.get_ident())

    @contextmanager
    def alone(self) -> Iterator[bool]:
        """Gives whether this thread may capture."""
        with self._changed:
            is_first, self._is_capturing = not self._is_capturing, True
        try:
            with self._changed:
                is_alone = is_first and self._changed.wait_for(
                    lambda: not self._sampling, self._PATIENCE
                )
            yield is_alone
        finally:
            if is_first:
                with self._changed:
                    self._is_capturing = False
                    self._changed.notify_all()


turns = Turns()


@contextmanager
def _spare_generator(device: torch.device) -> Iterator[None]:
    """A capture claims the generator's state. A step draws nothing, so it gets a copy."""
    generator = torch.cuda.default_generators[device.index]
    own = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        generator.graphsafe_set_state(own)


# By device: streams, each with the last graph captured on it. That graph is never replayed again.
# It keeps its pool of memory for the next one, which would otherwise reserve more.
_idle: defaultdict[torch.device, list[Any]] = defaultdict(list)


class Graph:
    """Runs `function` at each call, and gives the same tensor with new values."""

    def __init__(self, function: Callable[[], Tensor], device: torch.device) -> None:
        try:
            stream, last = _idle[device].pop()
        except IndexError:
            stream, last = torch.cuda.Stream(device), None
        self._graph = torch.cuda.CUDAGraph()
        # torch.cuda.graph would also empty the allocator's cache, which slows the next prompt.
        # Collecting an old model with offloaded experts waits for the GPU, which ends a capture.
        with torch.cuda.device(device), torch.cuda.stream(stream), paused_gc():
            torch.cuda.current_blas_handle()  # A thread cannot make its handle during a capture.
            with _spare_generator(device):
                self._graph.capture_begin(last and last.pool(), capture_error_mode="thread_local")
            try:
                self._result = function()
            finally:
                self._graph.capture_end()
        weakref.finalize(self, _idle[device].append, (stream, self._graph))

    def __call__(self) -> Tensor:
        self._graph.replay()
        return self._result
