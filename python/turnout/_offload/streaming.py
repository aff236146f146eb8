"""Runs long prompts on the GPU, which gets the experts that it lacks one group ahead of their use.

A group is a layer's missing experts, or as many of them as a buffer holds. Two buffers take turns.
They exist only during a forward pass.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from turnout._offload.layer import Cached, Experts, Layer, copy_to_gpu
from turnout._offload.policy import Array
from turnout._offload.upload import Move, Uploader

_ALIGNMENT = 256


class _Group(NamedTuple):
    experts: Experts
    table: Tensor
    uploaded: Any  # Events: after the buffer's last write, and after its last read.
    is_free: Any


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


class Streamer:
    def __init__(
        self, cached: Mapping[Layer, Cached], uploader: Uploader, group_bytes: int
    ) -> None:
        """`cached` has the layers in the order in which they usually run."""
        self._cached, self._uploader = cached, uploader
        layers = [layer for layer in cached if layer.layouts]
        self._next = dict(pairwise(layers))
        self._kinds = {layer: layer.row_kinds() for layer in layers}
        self._group_sizes, self._buffer_bytes = dict[Layer, int](), 0
        for layer, kinds in self._kinds.items():
            rows = [math.prod(shape) * dtype.itemsize for shape, dtype in kinds.values()]
            count = self._group_sizes[layer] = min(max(1, group_bytes // sum(rows)), layer.count)
            size = _aligned(4 * layer.count) + sum(_aligned(count * row) for row in rows)
            self._buffer_bytes = max(self._buffer_bytes, size)
        self._buffers: list[tuple[Tensor, Any]] = []
        self._ahead: tuple[Layer, _Group] | None = None

    def _groups_of(self, layer: Layer) -> list[Array]:
        missing = (self._cached[layer].host_table < 0).nonzero()[0]
        return numpy.array_split(missing, -(-len(missing) // self._group_sizes[layer]))

    def _start(self, stream: Any, layer: Layer, experts: Array) -> _Group:
        runtime, copying = torch.get_device_module(layer.device), self._uploader.copying
        if not self._buffers:
            memory = torch.empty((2, self._buffer_bytes), dtype=torch.uint8, device=layer.device)
            self._buffers = [(buffer, runtime.Event()) for buffer in memory]
            copying.wait_stream(stream)  # For that memory's earlier users.
        self._buffers.reverse()
        rest, is_free = self._buffers[0]

        def take(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            nonlocal rest
            size = math.prod(shape) * dtype.itemsize
            part, rest = rest[:size], rest[_aligned(size) :]
            return part.view(dtype).view(shape)

        table, slots = take((layer.count,), torch.int32), numpy.full(layer.count, -1, numpy.int32)
        slots[experts] = numpy.arange(len(experts))
        kinds = self._kinds[layer].items()
        tensors = {name: take((len(experts), *row), dtype) for name, (row, dtype) in kinds}
        with runtime.stream(copying):  # Every conversion waits for this stream too.
            copying.wait_event(is_free)
            copy_to_gpu(table, slots)
        moves = [Move(layer, expert, row) for row, expert in enumerate(experts.tolist())]
        uploaded = self._uploader.upload(tensors, moves)
        return _Group(layer.on_gpu(tensors), table, uploaded, is_free)

    def run(self, stream: Any, layer: Layer, add: Callable[[Experts, Tensor], None]) -> None:
        """Calls `add` with each group and its table. `stream` is the current one."""
        first, *others = self._groups_of(layer)
        ahead, self._ahead = self._ahead, None
        group = ahead[1] if ahead and ahead[0] is layer else self._start(stream, layer, first)
        for experts in (*others, None):
            stream.wait_event(group.uploaded)
            add(group.experts, group.table)
            group.is_free.record(stream)
            if experts is not None:
                group = self._start(stream, layer, experts)
        if (following := self._next.get(layer)) is None:
            self.release(stream)
        else:
            self._ahead = following, self._start(stream, following, self._groups_of(following)[0])

    def release(self, stream: Any) -> None:
        """Also call it before the cache changes."""
        if self._buffers:
            stream.wait_stream(self._uploader.copying)
            stream.wait_stream(self._uploader.converting)
        self._buffers, self._ahead = [], None
