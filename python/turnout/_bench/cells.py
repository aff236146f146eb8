"""Runs the cells that were asked for, sharing weights and inputs among them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace

import torch
from torch import Tensor

from turnout import _reference
from turnout._bench import baseline, catalog, ceilings, peers, timing
from turnout._bench.weights import FloatWeights, FormatWeights, random_weights
from turnout._bench.workload import Workload, expected_rows, make_workload

# Out of memory, a refused argument or a fault on the device: each spoils only its own cells.
_FAILURES = (RuntimeError, ValueError, TypeError, MemoryError)

_MakeCalls = Callable[[FormatWeights, str, Workload], list[timing.Call]]


@dataclass(frozen=True)
class Request:
    device: torch.device
    models: Sequence[str]
    pairs: Sequence[tuple[str, str]]  # (format, compute)
    tokens: Sequence[int]
    routings: Sequence[str]
    baseline: bool
    peers: Sequence[str] = ()  # Keys of `peers.PEERS`, already loaded.

    def peers_of(self, pair: tuple[str, str]) -> list[str]:
        return [name for name in self.peers if pair in peers.PEERS[name].pairs]

    @property
    def cell_count(self) -> int:
        rows = self.baseline + sum(1 + len(self.peers_of(pair)) for pair in self.pairs)
        return len(self.models) * rows * len(self.tokens) * len(self.routings)


@dataclass(frozen=True)
class Cell:
    device: str
    model: str
    format: str
    compute: str
    tokens: int
    routing: str
    impl: str
    us: float | None = None
    floor_us: float | None = None
    rel_err: float | None = None
    error: str | None = None

    @property
    def untested(self) -> bool:
        """A peer that could not be run. It says nothing about the peer, so it has no record."""
        return self.impl != "turnout" and self.us is None

    def record(self) -> dict[str, object]:
        return {key: v for key, v in asdict(self).items() if key != "error" or v is not None}


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def measure(
    calls: Sequence[timing.Call], workload: Workload, expert_bytes: int
) -> tuple[float, list[Tensor]]:
    """The microseconds of one layer with a cold cache, and every layer's output."""
    device = workload.x.device
    flush = timing.needs_flush(device, len(calls) * workload.experts_hit * expert_bytes)
    return timing.time_calls(calls, device, flush)


def reason(failure: BaseException) -> str:
    lines = str(failure).strip().splitlines()
    return lines[0] if lines else type(failure).__name__


class _ModelRun:
    """One model's cells. Whatever they share is made when the first of them needs it."""

    def __init__(self, request: Request, model: str, announce: Callable[[str], None]) -> None:
        self._request, self._model, self._announce = request, model, announce
        self._shape = catalog.find_shape(model)
        self._batches = list(itertools.product(request.routings, request.tokens))
        self._prepare = functools.lru_cache(maxsize=1)(self._prepare_format)

    @functools.cached_property
    def _source(self) -> FloatWeights:
        self._announce(f"{self._model}: drawing weights")
        return random_weights(self._shape, self._request.device)

    @functools.cached_property
    def _workloads(self) -> list[Workload]:
        device = self._request.device
        return [make_workload(self._shape, t, routing, device) for routing, t in self._batches]

    def _prepare_format(self, format: str) -> tuple[FormatWeights, list[Tensor]]:
        self._prepare.cache_clear()  # Frees the last format's copies before this one's are made.
        source = self._source
        self._announce(f"{self._model} {format}: quantizing, FP64 reference")
        weights = FormatWeights(source, format)
        return weights, expected_rows(weights.reference(), self._shape.top_k, self._workloads)

    def cells(self) -> Iterator[Cell]:
        if self._request.baseline:
            yield from self._row(("bf16", "bf16"), baseline.name(self._shape), self._baseline_calls)
        for pair in self._request.pairs:
            yield from self._row(pair, "turnout", FormatWeights.calls)
            for name in self._request.peers_of(pair):
                yield from self._row(pair, peers.impl_name(name), peers.Copies(name).calls)
        self._prepare.cache_clear()
        del self._prepare  # It refers back to this object, which would keep the weights alive.

    def _baseline_calls(self, _: FormatWeights, __: str, workload: Workload) -> list[timing.Call]:
        return baseline.calls(self._source, workload)

    def _row(self, pair: tuple[str, str], impl: str, make_calls: _MakeCalls) -> Iterator[Cell]:
        device = device_name(self._request.device)
        failures = _FAILURES if impl == "turnout" else Exception  # A peer may raise anything.
        for index, (routing, tokens) in enumerate(self._batches):
            cell = Cell(device, self._model, *pair, tokens, routing, impl)
            try:
                cell = self._run(cell, index, make_calls)
            except failures as failure:
                cell = replace(cell, error=reason(failure))
            yield cell

    def _run(self, cell: Cell, index: int, make_calls: _MakeCalls) -> Cell:
        weights, expected = self._prepare(cell.format)
        workload = self._workloads[index]
        self._announce(f"{cell.model} {cell.format}/{cell.compute} {cell.tokens}: {cell.impl}")
        floor_us = ceilings.floor_us(self._shape, workload, weights.expert_bytes, cell.compute)
        calls = make_calls(weights, cell.compute, workload)
        us, outputs = measure(calls, workload, weights.expert_bytes)
        errors = _reference.row_errors(workload.checked_outputs(outputs), expected[index])
        worst = errors.max().item()
        cell = replace(cell, us=round(us, 2), floor_us=round(floor_us, 2))
        if math.isfinite(worst):
            cell = replace(cell, rel_err=float(f"{worst:.3g}"))
        allowed = _reference.ROW_TOLERANCE[None if cell.compute == "bf16" else cell.compute]
        if worst > allowed:
            return replace(cell, error=f"a row is off by {worst:.2%}; {allowed:.1%} is allowed")
        return cell


def run(request: Request, announce: Callable[[str], None]) -> Iterator[Cell]:
    """Yields each cell as it ends. One that fails says why in `error`, and the rest still run."""
    for model in request.models:
        yield from _ModelRun(request, model, announce).cells()
