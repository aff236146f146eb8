"""Runs the cases that were asked for, sharing weights and inputs among them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from turnout import _reference
from turnout._bench import baseline, catalog, peers, roofline, timing
from turnout._bench.catalog import Case
from turnout._bench.weights import FloatWeights, random_weights
from turnout._bench.workload import Layer, Workload, expected_rows, make_workload
from turnout._layers.moe import Experts, MoE
from turnout._weights.quantized import quantize

# Lack of memory, a refused argument or a device fault fails its case, and the run goes on.
_FAILURES = (RuntimeError, ValueError, TypeError, MemoryError)


class FormatWeights:
    """The weights in one format, with as many prepacked copies as a cold cache needs."""

    def __init__(self, source: FloatWeights, format: str) -> None:
        self.shape = source.shape
        self.parts = {
            name: weight if format == "bf16" else quantize(weight, format)
            for name, weight in source.projections().items()
        }
        self.expert_bytes = sum(part.nbytes for part in self.parts.values()) // self.shape.experts
        # The timed calls are given their logits, so the router's values are never read.
        self._router = source.down.new_zeros(self.shape.experts, self.shape.hidden)
        self._compute = ""
        self._copies: list[Layer] = []

    def reference(self) -> _reference.Experts:
        up, down = self.parts["up"], self.parts["down"]
        if self.shape.gated:
            return _reference.Experts(up, down, self.parts["gate"])
        return _reference.Experts(up, down, activation=torch.relu)

    def calls(self, compute: str, workload: Workload) -> list[timing.Call]:
        if compute != self._compute:
            self._compute, self._copies = compute, []
        return workload.calls(self._copies, lambda: self.prepack(compute), self.expert_bytes)

    def prepack(self, compute: str) -> MoE:
        experts = Experts(
            self.parts["up"],
            self.parts["down"],
            self.parts.get("gate"),
            activation="silu" if self.shape.gated else "relu",
            compute=None if compute == "bf16" else compute,
        )
        return MoE(self._router, experts, self.shape.top_k)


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
    def case_count(self) -> int:
        rows = self.baseline + sum(1 + len(self.peers_of(pair)) for pair in self.pairs)
        return len(self.models) * rows * len(self.tokens) * len(self.routings)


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


def _peer_calls(
    name: str, copies: list[Layer], weights: FormatWeights, compute: str, workload: Workload
) -> list[timing.Call]:
    padded, make = peers.prepare(name, weights.shape, weights.parts, compute, workload.x)
    return replace(workload, x=padded).calls(copies, make, weights.expert_bytes)


class _ModelRun:
    """One model's cases. Whatever they share is made when the first of them needs it."""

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

    def cases(self) -> Iterator[Case]:
        if self._request.baseline:
            yield from self._row(("bf16", "bf16"), baseline.NAME, self._baseline_calls)
        for pair in self._request.pairs:
            yield from self._row(pair, "turnout", FormatWeights.calls)
            for name in self._request.peers_of(pair):
                yield from self._row(pair, name, functools.partial(_peer_calls, name, []))
        self._prepare.cache_clear()
        del self._prepare  # It refers back to this object, which would keep the weights alive.

    def _baseline_calls(self, _: FormatWeights, __: str, workload: Workload) -> list[timing.Call]:
        return baseline.calls(self._source, workload)

    def _row(self, pair: tuple[str, str], impl: str, make_calls: _MakeCalls) -> Iterator[Case]:
        device = device_name(self._request.device)
        failures = _FAILURES if impl == "turnout" else Exception  # A peer may raise anything.
        for index, (routing, tokens) in enumerate(self._batches):
            case = Case(device, self._model, *pair, tokens, routing, impl)
            try:
                case = self._run(case, index, make_calls)
            except failures as failure:
                case = replace(case, error=reason(failure))
            yield case

    def _run(self, case: Case, index: int, make_calls: _MakeCalls) -> Case:
        weights, expected = self._prepare(case.format)
        workload = self._workloads[index]
        self._announce(f"{case.model} {case.format}/{case.compute} {case.tokens}: {case.impl}")
        roofline_us = roofline.time_us(self._shape, workload, weights.expert_bytes, case.compute)
        calls = make_calls(weights, case.compute, workload)
        us, outputs = measure(calls, workload, weights.expert_bytes)
        errors = _reference.row_errors(workload.checked_outputs(outputs), expected[index])
        worst = errors.max().item()
        case = replace(case, us=round(us, 2), floor_us=round(roofline_us, 2))
        if math.isfinite(worst):
            case = replace(case, rel_err=float(f"{worst:.3g}"))
        allowed = _reference.ROW_TOLERANCE[None if case.compute == "bf16" else case.compute]
        if worst > allowed:
            return replace(case, error=f"a row is off by {worst:.2%}; {allowed:.1%} is allowed")
        return case


def run(request: Request, announce: Callable[[str], None]) -> Iterator[Case]:
    """Yields each case as it ends. One that fails says why in `error`, and the rest still run."""
    for model in request.models:
        yield from _ModelRun(request, model, announce).cases()
