"""Prints, as Markdown, how the cases of `turnout bench --json` stand against the best peers.

    python benchmarks/gpu/compare.py bench.json [more.json] [--summary] [--plot FILE]

The best peer of a case is the fastest one in those files that gave the right answer.
If the files hold real layers, only those are compared, and --plot draws each of them.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

from turnout._bench import summary
from turnout._bench.catalog import MODEL_ROUTING, Case

NOISE = 1.05  # Differences under 5% do not repeat from run to run.


class Key(NamedTuple):
    model: str
    pair: str
    tokens: int


class Match(NamedTuple):
    key: Key
    us: float
    roofline_us: float
    peer_us: float
    peer: str

    @property
    def speedup(self) -> float:
        return self.peer_us / self.us


def key_of(row: dict[str, Any]) -> Key:
    return Key(row["model"], f"{row['format']}/{row['compute']}", int(row["tokens"]))


def read_cases(path: Path) -> list[dict[str, Any]]:
    try:
        return list(json.loads(path.read_bytes()))
    except (OSError, ValueError) as failure:
        sys.exit(f"error: cannot read {path}: {failure}; write it with turnout bench --json")


def fastest_peers(cases: Iterable[dict[str, Any]]) -> dict[Key, tuple[float, str]]:
    """The microseconds and the name, for each case."""
    timed: dict[Key, list[tuple[float, str]]] = {}
    for case in cases:
        if case["impl"] != "turnout" and "error" not in case:
            timed.setdefault(key_of(case), []).append((float(case["us"]), case["impl"]))
    return {key: min(times) for key, times in timed.items()}


def print_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print()


def mean_speedup(matches: Iterable[Match]) -> str:
    speedups = [match.speedup for match in matches]
    return f"{geometric_mean(speedups):.2f}" if speedups else "-"


def print_cases(matches: list[Match], sizes: list[int]) -> None:
    print("Microseconds per layer, and in brackets the speed-up over the best peer:\n")
    texts = {match.key: f"{match.us:,.1f} ({match.speedup:.2f})" for match in matches}
    lines = dict.fromkeys(match.key[:2] for match in matches)
    print_table(
        ["model", "format/compute", *sizes],
        ([*line, *(texts.get(Key(*line, size), "-") for size in sizes)] for line in lines),
    )


def print_means(matches: list[Match], sizes: list[int], peers: Iterable[Key]) -> None:
    print("Speed-up over the best peer, as a geometric mean:\n")
    pairs = list(dict.fromkeys(key.pair for key in peers))
    groups = {"all": pairs, "bf16/bf16 and int4/bf16": ["bf16/bf16", "int4/bf16"]}
    rows = []
    for name, members in (groups | {pair: [pair] for pair in pairs}).items():
        chosen = [match for match in matches if match.key.pair in members]
        count = f"{len(chosen)} of {sum(key.pair in members for key in peers)}"
        by_size = (mean_speedup(m for m in chosen if m.key.tokens == size) for size in sizes)
        rows.append([name, count, mean_speedup(chosen), *by_size])
    print_table(["format/compute", "cases", "every size", *sizes], rows)
    over_peer = geometric_mean(1 / match.speedup for match in matches)
    over_roofline = geometric_mean(match.us / match.roofline_us for match in matches)
    print(f"Our time is {over_peer:.3f} times the best peer's,", end=" ")
    print(f"and {over_roofline:.2f} times the roofline.\n")


def print_losses(matches: list[Match]) -> None:
    lost = sorted((m for m in matches if m.us > NOISE * m.peer_us), key=lambda m: m.speedup)
    print(f"{len(lost)} of {len(matches)} cases are more than 5% slower than the best peer.\n")
    if lost:
        print_table(
            ["model", "format/compute", "tokens", "µs", "peer µs", "ratio", "peer"],
            ([*m.key, m.us, m.peer_us, f"{1 / m.speedup:.2f}", m.peer] for m in lost),
        )


def save_plot(matches: list[Match], sizes: list[int], path: Path) -> None:
    """Time over roofline for each format, as a geometric mean over the models."""
    from matplotlib.figure import Figure

    from turnout._bench.plot import save_figure

    pairs = list(dict.fromkeys(match.key.pair for match in matches))
    figure = Figure(figsize=(1 + 1.8 * len(pairs), 3.2), layout="constrained")
    panels = figure.subplots(1, len(pairs), sharey=True, squeeze=False)[0]
    for axes, pair in zip(panels, pairs, strict=True):
        cases = {n: [m for m in matches if m.key[1:] == (pair, n)] for n in sizes}
        cases = {size: case for size, case in cases.items() if case}
        for label, field in (("best peer", "peer_us"), ("Turnout", "us")):
            ratios = [
                geometric_mean(getattr(m, field) / m.roofline_us for m in case)
                for case in cases.values()
            ]
            axes.plot(list(map(str, cases)), ratios, marker="o", label=label)
        axes.axhline(1, color="grey", linestyle=":", label="roofline")
        axes.set(title=pair, xlabel="tokens")
        axes.tick_params(axis="x", labelrotation=60)
    panels[0].set_ylabel("time over roofline")
    panels[0].legend()
    save_figure(figure, path, dpi=90)


def print_real_layers(cases: list[Case], only_means: bool) -> None:
    for case in cases:
        if case.error:
            print(f"Failed, and left out: {case.impl} {case.model} {case.tokens}: {case.error}\n")
    for header, *rows in summary.tables(cases):
        print_table(header, rows)
    if only_means:
        return
    found = {(r.case.model, r.case.tokens): r for r in summary.results(cases)}
    names, sizes = dict.fromkeys(name for name, _ in found), sorted({size for _, size in found})
    times = {key: f"{r.case.us:,.1f} ({r.over_roofline:.2f})" for key, r in found.items()}
    gains = {key: f"{r.speedup:.2f} ({r.peer.impl})" for key, r in found.items() if r.peer}
    for title, texts in (("µs (over roofline)", times), ("speed-up (best peer)", gains)):
        if texts:
            lines = ([name, *(texts.get((name, size), "-") for size in sizes)] for name in names)
            print_table([title, *sizes], lines)


def compare_real_layers(records: list[dict[str, Any]], options: argparse.Namespace) -> None:
    cases = list({(key_of(record), record["impl"]): Case(**record) for record in records}.values())
    print_real_layers(cases, options.summary)
    if options.plot:
        from turnout._bench import plot

        if not summary.results(cases):
            sys.exit("error: none of Turnout's cases passed, so there is nothing to plot")
        try:
            plot.save([case for case in cases if not case.error], options.plot)
        except (OSError, ValueError) as failure:
            sys.exit(f"error: {failure}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare with the best peers.")
    parser.add_argument("files", type=Path, nargs="+", help="a later file's cases replace others")
    parser.add_argument("--summary", action="store_true", help="print only the means")
    parser.add_argument("--plot", type=Path, help="draw time over roofline in this image")
    options = parser.parse_args()
    cases = [case for path in options.files for case in read_cases(path)]
    if real := [case for case in cases if case["routing"] == MODEL_ROUTING]:
        compare_real_layers(real, options)
        return
    cases = [case for case in cases if case["routing"] == "uniform"]
    peers = fastest_peers(cases)
    ours = {key_of(c): c for c in cases if c["impl"] == "turnout" and key_of(c) in peers}
    failed = {key: case["error"] for key, case in ours.items() if "error" in case}
    for key, error in failed.items():
        print(f"Failed, and left out: {key.model} {key.pair} {key.tokens}: {error}\n")
    matches = [
        Match(key, ours[key]["us"], ours[key]["floor_us"], *peer)
        for key, peer in peers.items()
        if key in ours and key not in failed
    ]
    if not matches:
        sys.exit("error: no case was measured with a peer; run turnout bench --all beside vLLM")
    sizes = sorted({match.key.tokens for match in matches})
    print_means(matches, sizes, peers)
    if not options.summary:
        print_cases(matches, sizes)
        print_losses(matches)
    if options.plot:
        try:
            save_plot(matches, sizes, options.plot)
        except (OSError, ValueError) as failure:
            sys.exit(f"error: {failure}")


if __name__ == "__main__":
    main()
