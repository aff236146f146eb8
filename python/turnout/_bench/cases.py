"""Runs the cases that were asked for, sharing weights and inputs among them."""

from __future__ import annotations

import functools
import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from turnout import _reference
from turnout._bench import baseline, peers, roofline, timing
from turnout._bench.catalog import Case
from turnout._bench.running import FAILURES, excess, prepack, reason, synchronize
from turnout._bench.spec import LayerSpec, Shape
from turnout._bench.weights import FloatWeights, LayerWeights, random_weights
from turnout._bench.workload import Layer, Workload, expected_rows, make_workload


@dataclass(frozen=True)
class Request:
    device: torch.device
    layers: Sequence[LayerSpec]
    tokens: Sequence[int]
    routings: Sequence[str]
    baseline: bool
    peers: Sequence[str] = ()  # Keys of `peers.PEERS`, already loaded.
    between: bool = True  # As in `timing.Timer`.

    def groups(self) -> Iterator[tuple[LayerSpec, list[str]]]:
        """Each layer with the implementations that run it. The baseline has its own weights."""
        for _, same_name in itertools.groupby(self.layers, lambda spec: spec.name):
            specs = list(same_name)
            if self.baseline:
                yield specs[0].unquantized(), [baseline.NAME]
            for spec in specs:
                yield (
                    spec,
                    ["turnout", *(p for p in self.peers if spec.pair in peers.PEERS[p].pairs)],
                )

    @property
    def case_count(self) -> int:
        return sum(len(impls) for _, impls in self.groups()) * len(self.tokens) * len(self.routings)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


class _Entry(NamedTuple):
    """An implementation that has run one case, and is ready to be timed."""

    case: Case
    timer: timing.Timer


class _Group:
    """The cases of one layer. Whatever they share is made when the first of them needs it."""

    def __init__(
        self, request: Request, spec: LayerSpec, source: Callable[[Shape], FloatWeights]
    ) -> None:
        self._request, self._spec, self._source = request, spec, source
        self._batches = list(itertools.product(request.routings, request.tokens))
        self._copies: dict[str, list[Layer]] = defaultdict(list)

    @functools.cached_property
    def _weights(self) -> LayerWeights:
        return LayerWeights(self._source(self._spec.shape), self._spec)

    @functools.cached_property
    def _workloads(self) -> list[Workload]:
        return [make_workload(self._weights, tokens, routing) for routing, tokens in self._batches]

    @functools.cached_property
    def _expected(self) -> list[Tensor]:
        return expected_rows(self._weights, self._workloads)

    def cases(self, impls: list[str], announce: Callable[[str], None]) -> Iterator[Case]:
        spec, device = self._spec, device_name(self._request.device)
        pair = spec.format, spec.compute_name
        for index, (routing, tokens) in enumerate(self._batches):
            announce(f"{spec.name} {'/'.join(pair)} {tokens}: {', '.join(impls)}")
            yield from self._batch(
                [Case(device, spec.name, *pair, tokens, routing, impl) for impl in impls], index
            )

    def _batch(self, cases: list[Case], index: int) -> list[Case]:
        done, entries = {}, []
        for case in cases:
            failures = (
                FAILURES if case.impl == "turnout" else Exception
            )  # A peer may raise anything.
            try:
                entries.append(self._best_entry(case, index))
            except failures as failure:
                self._check_device(case, failure)
                done[case.impl] = replace(case, error=reason(failure))
        for entry, us in zip(entries, timing.take_turns([e.timer for e in entries]), strict=True):
            # Checked again, because the outputs are now those of the last timed run.
            checked = entry.case if entry.case.error else self._checked(*entry, index)
            done[checked.impl] = replace(checked, us=round(us, 2))
        return [done[case.impl] for case in cases]

    def _check_device(self, case: Case, cause: Exception) -> None:
        """After a fault, CUDA refuses all work in this process, and later cases would be blamed."""
        try:
            synchronize(self._request.device)
        except RuntimeError:
            raise RuntimeError(
                f"{case.impl} faulted on {case.model} at {case.tokens} tokens, which ends CUDA in "
                f"this process: {reason(cause)}; run again without that layer or peer"
            ) from cause

    def _best_entry(self, case: Case, index: int) -> _Entry:
        """The fastest configuration that is right. One that fails is passed over, unless all do."""
        peer = peers.PEERS.get(case.impl)
        configs = peer.configs(self._spec, case.tokens) if peer else []
        if not configs:
            return self._entry(case, index)
        best: _Entry | None = None
        best_us, failures = math.inf, []
        for config in configs:
            try:
                entry = self._entry(replace(case, config=config), index)
            except Exception as failure:
                synchronize(self._request.device)  # After a fault this raises, and ends the search.
                failures.append(reason(failure))
                continue
            us = math.inf if entry.case.error else statistics.median(entry.timer.turn())
            if best is None or us < best_us:
                best, best_us = entry, us
        if best is None:
            raise RuntimeError(failures[0])
        return best

    def _entry(self, case: Case, index: int) -> _Entry:
        weights, workload, copies = self._weights, self._workloads[index], self._copies[case.impl]
        floor_us = roofline.time_us(self._spec, workload)
        if case.impl == "turnout":
            calls = workload.calls(copies, lambda: prepack(weights))
        elif case.impl == baseline.NAME:
            calls = workload.calls(copies, lambda: baseline.make_layer(weights))
        else:
            calls = peers.calls(case.impl, case.config, weights, workload, copies)
        timer = timing.Timer(calls, workload.x.device, workload.needs_flush, self._request.between)
        between_us = timer.between_us and round(timer.between_us, 2)
        case = replace(case, floor_us=round(floor_us, 2), between_us=between_us)
        return _Entry(self._checked(case, timer, index), timer)

    def _checked(self, case: Case, timer: timing.Timer, index: int) -> Case:
        found = self._workloads[index].checked_outputs(timer.outputs)
        worst = _reference.row_errors(found, self._expected[index]).max().item()
        rel_err = float(f"{worst:.3g}") if math.isfinite(worst) else None
        return replace(case, rel_err=rel_err, error=excess(worst, self._spec))


def run(request: Request, announce: Callable[[str], None]) -> Iterator[Case]:
    """Yields each case as it ends. One that fails says why in `error`, and the rest still run."""

    @functools.lru_cache(maxsize=1)
    def source(shape: Shape) -> FloatWeights:
        source.cache_clear()  # Frees the last shape's weights before these are drawn.
        return random_weights(shape, request.device)

    try:
        for spec, impls in request.groups():
            yield from _Group(request, spec, source).cases(impls, announce)
    finally:
        source.cache_clear()
