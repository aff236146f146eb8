"""What the collective transport sends: rows of bytes, made by the steps of src/core/messages.h."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, get_num_threads

from turnout import _native
from turnout._dispatch import ops

_ALIGNMENT = 16  # The GPU kernels read and write rows in pieces of this size.


class Tokens(NamedTuple):
    x: Tensor  # [token, hidden]
    scales: Tensor | None  # [token, block], if x is quantized
    ids: Tensor  # [token, slot]
    weights: Tensor  # [token, slot]


class MessageLayout(NamedTuple):
    """Puts a token's fields side by side in one row of bytes, so one collective moves them all."""

    dtype: torch.dtype
    hidden: int
    blocks: int  # Of scales.
    slots: int

    @property
    def _first_word(self) -> int:
        size = self.hidden * self.dtype.itemsize
        return size + -size % _ALIGNMENT

    @property
    def row_bytes(self) -> int:
        size = self._first_word + 4 * (self.blocks + 2 * self.slots)
        return size + -size % _ALIGNMENT

    def view(self, rows: Tensor) -> Tokens:
        """Shares memory with `rows`, which is uint8 [message, row_bytes]."""
        x = rows[:, : self._first_word].view(self.dtype)[:, : self.hidden]
        words = rows[:, self._first_word :].view(torch.float32)
        sizes = [self.blocks, self.slots, self.slots]
        scales, ids, weights = words[:, : sum(sizes)].split(sizes, dim=1)
        return Tokens(x, scales if self.blocks else None, ids.view(torch.int32), weights)

    def pack(
        self, source: Tokens, tokens: Tensor, selectors: Tensor, places: Tensor | None = None
    ) -> Tensor:
        """See turnout::PackCall. The padding is zero, so no stale memory leaves the process."""
        rows = tokens.new_zeros((len(tokens), self.row_bytes), dtype=torch.uint8)
        indices = tokens, selectors, places
        _native.library.pack_messages(*self.view(rows), *source, *indices, get_num_threads())
        return rows


class Addresses(NamedTuple):
    """See turnout::AddressCall."""

    messages: Tensor
    results: Tensor
    fixed_rows: Tensor


def address(ids: Tensor, places: Tensor, by_route: bool) -> Addresses:
    addresses = Addresses(*places.new_empty((3, *ids.shape)))
    _native.library.address_routes(*addresses, ids, places, int(by_route), get_num_threads())
    return addresses


class Order(NamedTuple):
    """Slots by destination, then token, then slot. Entries past the counts are -1."""

    counts: Tensor
    offsets: Tensor
    tokens: Tensor
    destinations: Tensor
    routes: Tensor
    rows: Tensor  # [token * top_k + slot]


def in_order(destinations: Tensor, count: int) -> Order:
    return Order(*ops.plan(destinations, count))


def rounds_each_route(device: torch.device) -> bool:
    """A GPU weighs a route's output and rounds it to the output type before the sum.

    A CPU keeps the output in FP32, and weighs and adds it in one step.
    """
    return device.type == "cuda"


def combine(
    results: Tensor, rows: Tensor, weights: Tensor | None, addend: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """See turnout::CombineCall."""
    hidden = results.shape[1]
    if spare := -hidden % (_ALIGNMENT // results.itemsize):
        results = torch.nn.functional.pad(results, (0, spare))[:, :hidden]
    out = results.new_empty((len(rows), hidden), dtype=dtype)
    _native.library.combine(out, results, rows, weights, addend, get_num_threads())
    return out
