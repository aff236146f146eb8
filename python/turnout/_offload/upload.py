"""Brings experts to the GPU in the background, and changes their layout there.

One stream copies the CPU's packed bytes into a ring of buffers, and so keeps the link busy. Another
unpacks each buffer, and packs it for the GPU.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from turnout import _native
from turnout._weights.packed import CHUNK_BYTES, Layout, fill_at_once
from turnout._weights.quantized import weight_view

_RING = 4  # A conversion may have to wait for a GEMM that fills the GPU.
BUFFER_BYTES = (_RING + 2) * CHUNK_BYTES  # With the portable form, and the packed one.


class Layer(Protocol):
    """Each table is by the name of a buffer of `Experts`."""

    tensors: dict[str, Tensor]
    layouts: dict[str, Layout]
    descriptions: dict[str, Tensor]


class Move(NamedTuple):
    layer: Layer
    expert: int
    row: int  # Of the targets.


def _runs(keys: Sequence[tuple[object, int]]) -> Iterator[tuple[int, int]]:
    """The start and end of each stretch that has one owner and consecutive numbers."""
    start = 0
    for end in range(1, len(keys) + 1):
        if end == len(keys) or keys[end] != (keys[end - 1][0], keys[end - 1][1] + 1):
            yield start, end
            start = end


def _gather(target: Tensor, name: str, moves: Sequence[Move]) -> None:
    for start, end in _runs([(move.layer, move.expert) for move in moves]):
        layer, first, _ = moves[start]
        target[start:end].copy_(layer.tensors[name][first : first + end - start], non_blocking=True)


def convert(target: Tensor, raw: Tensor, layer: Layer, name: str) -> None:
    """From the CPU's layout of one of the layer's buffers to the GPU's, on the GPU."""
    layout = layer.layouts[name].changed(experts=len(raw), per_tensor=False)
    stacks = [spec.empty(raw.device) for spec in layout.specs]
    views = [tensor for stack in stacks for tensor in weight_view(stack)]
    _native.library.unpack_host_layout(raw, layer.descriptions[name], *layout.integers(), *views, 0)
    fill_at_once(target, layout, stacks)


class Uploader:
    def __init__(self, layers: Sequence[Layer], device: torch.device) -> None:
        self._runtime: Any = torch.get_device_module(device)
        tensors = [tensor for layer in layers for tensor in layer.tensors.values()]
        size = max((min(max(CHUNK_BYTES, t[0].nbytes), t.nbytes) for t in tensors), default=0)
        place = {"device": device} if device.type == "cuda" else {}
        self.copying = self._runtime.Stream(**place)
        self.converting = self._runtime.Stream(**place, priority=-1)
        # Each buffer has an event that follows its last reader.
        self._ring = deque(
            (torch.empty(size, dtype=torch.uint8, device=device), self._runtime.Event())
            for _ in range(_RING)
        )
        self.copying.wait_stream(self._runtime.current_stream(device))  # For their earlier users.

    def upload(self, targets: Mapping[str, Tensor], moves: Sequence[Move]) -> Any:
        """The layers are of one kind. Returns an event that follows the last write.

        The caller makes the stream `converting` wait until the targets' rows are free.
        """
        for name, target in targets.items():
            step = len(self._ring[0][0]) // moves[0].layer.tensors[name][0].nbytes
            for start in range(0, len(moves), step):
                self._upload_chunk(target, name, moves[start : start + step])
        (uploaded := self._runtime.Event()).record(self.converting)
        return uploaded

    def _upload_chunk(self, target: Tensor, name: str, moves: Sequence[Move]) -> None:
        self._ring.rotate()
        (buffer, is_free), layer = self._ring[0], moves[0].layer
        like = layer.tensors[name]
        raw = buffer[: len(moves) * like[0].nbytes].view(like.dtype).view(-1, *like.shape[1:])
        with self._runtime.stream(self.copying):
            self.copying.wait_event(is_free)
            _gather(raw, name, moves)
        runs = list(_runs([(None, move.row) for move in moves]))
        parts = [target[moves[start].row : moves[end - 1].row + 1] for start, end in runs]
        with self._runtime.stream(self.converting):
            self.converting.wait_stream(self.copying)
            rows = raw
            if name in layer.layouts:
                rows = parts[0] if len(parts) == 1 else target.new_empty(len(raw), target.shape[1])
                convert(rows, raw, layer, name)
            if rows is not parts[0]:
                for part, (start, end) in zip(parts, runs, strict=True):
                    part.copy_(rows[start:end])
            is_free.record(self.converting)
