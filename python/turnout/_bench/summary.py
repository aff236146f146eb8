"""Turnout's cases beside the roofline and the best peer, and their geometric means."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from turnout._bench.catalog import LAYER_SETS, MODEL_ROUTING, Case


class Result(NamedTuple):
    """A case that Turnout got right."""

    case: Case
    over_roofline: float
    peer: Case | None  # The fastest that was right on the same weights and inputs.
    speedup: float | None


def _key(case: Case) -> tuple[object, ...]:
    return case.device, case.model, case.format, case.compute, case.tokens, case.routing


def results(cases: Sequence[Case]) -> list[Result]:
    right = [case for case in cases if not case.error]
    slowest_first = sorted(right, key=lambda case: -(case.us or 0))
    best = {_key(case): case for case in slowest_first if case.impl != "turnout"}
    found = []
    for case in right:
        if case.impl == "turnout" and case.us and case.floor_us:
            peer = best.get(_key(case))
            speedup = peer.us / case.us if peer and peer.us else None
            found.append(Result(case, case.us / case.floor_us, peer, speedup))
    return found


def _mean(values: Iterable[float | None], cases: int) -> str:
    """A mean over fewer than all `cases` says so, since it does not compare with a full one."""
    known = [value for value in values if value]
    if not known:
        return "-"
    return f"{geometric_mean(known):.2f}" + f" ({len(known)}/{cases})" * (len(known) < cases)


def _set_of(case: Case) -> str:
    if case.routing != MODEL_ROUTING:
        return "cases from logits"
    names = (name for name, layers in LAYER_SETS.items() if case.model in layers)
    return f"{next(names, 'other')} layers"


def tables(cases: Sequence[Case]) -> list[list[list[str]]]:
    """For each set of layers, rows of text: a heading, and the two means by token count."""
    found = []
    for name in dict.fromkeys(map(_set_of, cases)):
        members = [case for case in cases if _set_of(case) == name]
        columns = [
            [
                f"Geometric mean of {name}, by tokens",
                "time over roofline",
                "speed-up over the best peer",
            ]
        ]
        for tokens in sorted({case.tokens for case in members}):
            batch = [case for case in members if case.tokens == tokens]
            ours, right = sum(case.impl == "turnout" for case in batch), results(batch)
            over_roofline = _mean((result.over_roofline for result in right), ours)
            columns.append([str(tokens), over_roofline, _mean((r.speedup for r in right), ours)])
        found.append([list(row) for row in zip(*columns, strict=True)])
    return found
