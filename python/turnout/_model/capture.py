"""Captures a function in a CUDA graph, and finds beforehand what would break the capture."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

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

    A capture that meets one fails, and can leave torch's allocator and generator unusable.
    """

    found: str | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if self.found is None and _needs_host(op, args, result):
            self.found = str(op)
        return result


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
        with torch.cuda.device(device), torch.cuda.stream(stream):
            torch.cuda.current_blas_handle()  # A thread cannot make its handle during a capture.
            self._graph.capture_begin(last and last.pool(), capture_error_mode="thread_local")
            try:
                self._result = function()
            finally:
                self._graph.capture_end()
        weakref.finalize(self, _idle[device].append, (stream, self._graph))

    def __call__(self) -> Tensor:
        self._graph.replay()
        return self._result
