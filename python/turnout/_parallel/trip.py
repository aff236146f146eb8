"""The collectives of one call: headers, messages, results, and word of how each rank ended.

A rank that fails still takes part in all of them, with blank rows. So every rank hears of the
failure, and the next call finds them all at the same point.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import NamedTuple

import torch
from torch import Tensor

from turnout._base.arguments import FLOAT_TYPES
from turnout._parallel.exchange import Exchange, gather_outcomes, in_step

# In place of a header's `top_k`.
_FAILED, _FINISHED = 0, -1


class _Header(NamedTuple):
    """What a rank tells each other at the start and at the end of a call."""

    messages: int
    results: int
    top_k: int
    dtype: int
    serial: int


class Leg(NamedTuple):
    """One all-to-all, with its rows by rank."""

    receives: list[int]
    sends: list[int]
    row_bytes: int


class Trip:
    def __init__(
        self, exchange: Exchange, device: torch.device, serial: int, legs: tuple[Leg, ...]
    ) -> None:
        """With `legs`, which an earlier trip agreed on, nothing is read on the host."""
        self._exchange, self._device, self._serial = exchange, device, serial
        self.legs, self._reads = legs, not legs
        self._started, self._is_over = 0, False
        self._wait: Callable[[], None] = lambda: None

    def agree(
        self, counts: Tensor, top_k: int, dtype: torch.dtype, row_bytes: tuple[int, int]
    ) -> None:
        """Sets `legs` from `counts` [rank, messages or results]. All ranks raise, or none."""
        with in_step(self._exchange.group):
            headers, problem = self._compare(counts, top_k, FLOAT_TYPES.index(dtype))
            messages, results = counts.T.tolist()
            self.legs = (
                Leg([header.messages for header in headers], messages, row_bytes[0]),
                Leg(results, [header.results for header in headers], row_bytes[1]),
            )
            self._is_over = problem is not None
        if problem is not None:
            raise problem

    def start(self, target: Tensor, source: Tensor) -> Callable[[], None]:
        """Starts the next leg. Returns the function that waits for `target`."""
        leg = self.legs[self._started]
        with in_step(self._exchange.group):
            self._wait = self._exchange.start(target, source, leg.receives, leg.sends)
            self._started += 1
        return self._wait

    def finish(self, output: Tensor) -> Tensor:
        """Raises if another rank failed. Without reading on the host, gives NaN instead."""
        with in_step(self._exchange.group):
            if self._reads:
                _, problem = self._compare(self._zeros(self._exchange.size, 2), _FINISHED, 0)
            else:
                serials, problem = self._swap_serials(self._serial), None
            self._is_over = True
        if problem is not None:
            raise problem
        if self._reads:
            return output
        return output.masked_fill((serials != self._serial).any(), torch.nan)

    def abandon(self, error: BaseException) -> None:
        """Completes what the other ranks wait in. If that fails too, the group is given up."""
        if self._is_over:
            return
        if isinstance(error, MemoryError | torch.OutOfMemoryError):
            traceback.clear_frames(error.__traceback__)  # Makes room for the blank rows.
        with suppress(Exception), in_step(self._exchange.group):
            self._wait()
            for leg in self.legs[self._started :]:
                target = self._zeros(sum(leg.receives), leg.row_bytes, torch.uint8)
                self.start(target, self._zeros(sum(leg.sends), leg.row_bytes, torch.uint8))()
            if self._reads:
                self._compare(self._zeros(self._exchange.size, 2), _FAILED, 0, error)
            else:
                self._swap_serials(-1)

    def _zeros(self, rows: int, columns: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.zeros((rows, columns), dtype=dtype, device=self._device)

    def _swap_serials(self, serial: int) -> Tensor:
        return self._exchange.swap(self._zeros(self._exchange.size, 1).fill_(serial))

    def _compare(
        self, counts: Tensor, top_k: int, dtype: int, error: BaseException | None = None
    ) -> tuple[list[_Header], Exception | None]:
        """Swaps headers. Where any two differ, every rank finds one that is not as its own."""
        exchange, call = self._exchange, [top_k, dtype, self._serial]
        mine = torch.cat((counts, counts.new_tensor(call).expand(exchange.size, -1)), dim=1)
        headers = [_Header(*row) for row in exchange.swap(mine).tolist()]
        if any(header.top_k == _FAILED for header in headers):
            with torch.cuda.device(self._device) if counts.is_cuda else nullcontext():
                return headers, gather_outcomes(exchange.group, None, error)[1]
        for rank, header in enumerate(headers):
            if header.serial != self._serial or (header.top_k < 0) != (top_k < 0):
                return headers, RuntimeError(
                    f"rank {rank} called another layer; every rank must call the same layers in "
                    "the same order, with zero tokens if it has none"
                )
            if list(header[2:]) != call:
                return headers, ValueError(
                    f"rank {rank} has top_k {header.top_k} and {FLOAT_TYPES[header.dtype]}, but "
                    f"rank {exchange.rank} has {top_k} and {FLOAT_TYPES[dtype]}; every rank must "
                    "have the same"
                )
        return headers, None
