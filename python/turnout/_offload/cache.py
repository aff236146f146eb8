"""Copies of the most used experts on the GPU.

Kernels find an expert's slot in a table, which changes only on the model's own stream, between
forward passes. A slot leaves the table before its upload starts, and returns one pass later.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy
import torch

from turnout._offload.layer import Cached, Layer, copy_to_gpu
from turnout._offload.policy import Array, Policy
from turnout._offload.upload import Move, Uploader


class Cache:
    """For layers of one kind. Each has `slots` of its own. Call `reload` before any use."""

    def __init__(self, layers: Sequence[Layer], slots: int, uploader: Uploader) -> None:
        self._layers, self._slots, self._uploader = layers, slots, uploader
        first, shape = layers[0], (len(layers), layers[0].count)
        self._policy = Policy(*shape, slots)
        self._pool = {
            name: torch.empty((len(layers) * slots, *row), dtype=dtype, device=first.device)
            for name, (row, dtype) in first.row_kinds().items()
        }
        self._table = torch.empty(shape, dtype=torch.int32, device=first.device)
        self._host_table = numpy.full(shape, -1, numpy.int32)
        self._counters = [layer.uses.numpy() for layer in layers]
        self._seen = self._uses()
        self._uploaded: Any = None  # The event of an upload whose slots are not yet in the table.
        self.uploads = 0

    def _uses(self) -> Array:
        uses: Array = numpy.stack(self._counters).sum(1)
        return uses

    def parts(self) -> dict[Layer, Cached]:
        parts = {}
        for index, layer in enumerate(self._layers):
            rows = slice(index * self._slots, (index + 1) * self._slots)
            experts = layer.on_gpu({name: pool[rows] for name, pool in self._pool.items()})
            parts[layer] = Cached(experts, self._table[index], self._host_table[index])
        return parts

    def _replace(self, stream: Any, layers: Array, slots: Array) -> None:
        """Takes these slots out of the table and starts their upload. All others enter it."""
        residents = self._policy.residents
        if self._uploaded is not None:
            stream.wait_event(self._uploaded)
        self._host_table.fill(-1)
        numpy.put_along_axis(self._host_table, residents, numpy.arange(self._slots), 1)
        experts = residents[layers, slots]
        self._host_table[layers, experts] = -1
        copy_to_gpu(self._table, self._host_table)
        self._uploaded = None
        if len(layers):
            rows = layers * self._slots + slots
            triples = zip(layers.tolist(), experts.tolist(), rows.tolist(), strict=True)
            moves = [Move(self._layers[layer], expert, row) for layer, expert, row in triples]
            self._uploader.converting.wait_stream(stream)
            self._uploaded = self._uploader.upload(self._pool, moves)

    def refill(self, stream: Any) -> None:
        """Between two passes on `stream`, which is the current one."""
        uses = self._uses()
        layers, slots = self._policy.update(uses - self._seen)
        self._seen, self.uploads = uses, self.uploads + len(layers)
        if len(layers) or self._uploaded is not None:
            self._replace(stream, layers, slots)

    def reload(self, stream: Any) -> None:
        """Uploads every slot anew, whatever state it was left in."""
        layers, slots = numpy.indices(self._policy.residents.shape).reshape(2, -1)
        self._replace(stream, layers, slots)
        self._replace(stream, layers[:0], slots[:0])
