"""Prints, as Markdown, how the cells of `turnout bench --json` stand against the best peers.

    python benchmarks/gpu/compare.py bench.json [more.json] [--same-run] [--summary] [--plot FILE]

peers-h100.csv holds the fastest of six libraries in each cell, on an H100 SXM 80 GB.
`--same-run` takes the fastest peer from the files instead.
"""

from __future__ import annotations

import argparse
import csv
import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

NOISE = 1.05  # Differences under 5% do not repeat from run to run.


class Key(NamedTuple):
    model: str
    pair: str
    tokens: int


class Match(NamedTuple):
    key: Key
    us: float
    floor_us: float
    peer_us: float
    peer: str

    @property
    def speedup(self) -> float:
        return self.peer_us / self.us


def key_of(row: dict[str, Any]) -> Key:
    return Key(row["model"], f"{row['format']}/{row['compute']}", int(row["tokens"]))


def read_cells(path: Path) -> list[dict[str, Any]]:
    try:
        return list(json.loads(path.read_bytes()))
    except (OSError, ValueError) as failure:
        sys.exit(f"error: cannot read {path}: {failure}; write it with turnout bench --json")


def read_peers() -> dict[Key, dict[str, str]]:
    with Path(__file__).with_name("peers-h100.csv").open() as file:
        return {key_of(row): row for row in csv.DictReader(file)}


def fastest_peers(cells: Iterable[dict[str, Any]]) -> dict[Key, dict[str, str]]:
    """As `read_peers`, from the peers among `cells` that gave the right answer."""
    timed: dict[Key, dict[str, float]] = {}
    for cell in cells:
        if cell["impl"] != "turnout" and "error" not in cell:
            timed.setdefault(key_of(cell), {})[cell["impl"]] = cell["us"]
    return {
        key: {"best_peer_us": str(min(times.values())), "peer": min(times, key=times.__getitem__)}
        for key, times in timed.items()
    }


def print_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print()


def mean_speedup(matches: Iterable[Match]) -> str:
    speedups = [match.speedup for match in matches]
    return f"{geometric_mean(speedups):.2f}" if speedups else "-"


def print_cells(matches: list[Match], sizes: list[int]) -> None:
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
    print_table(["format/compute", "cells", "every size", *sizes], rows)
    over_peer = geometric_mean(1 / match.speedup for match in matches)
    over_floor = geometric_mean(match.us / match.floor_us for match in matches)
    print(
        f"Our time is {over_peer:.3f} times the best peer's and {over_floor:.2f} times the floor.\n"
    )


def print_losses(matches: list[Match]) -> None:
    lost = sorted((m for m in matches if m.us > NOISE * m.peer_us), key=lambda m: m.speedup)
    print(f"{len(lost)} of {len(matches)} cells are more than 5% slower than the best peer.\n")
    if lost:
        print_table(
            ["model", "format/compute", "tokens", "µs", "peer µs", "ratio", "peer"],
            ([*m.key, m.us, m.peer_us, f"{1 / m.speedup:.2f}", m.peer or "-"] for m in lost),
        )


def save_plot(matches: list[Match], sizes: list[int], path: Path) -> None:
    """Time over floor for each format, as a geometric mean over the models."""
    from matplotlib.figure import Figure

    from turnout._bench.plot import save_figure

    pairs = list(dict.fromkeys(match.key.pair for match in matches))
    figure = Figure(figsize=(1 + 1.8 * len(pairs), 3.2), layout="constrained")
    panels = figure.subplots(1, len(pairs), sharey=True, squeeze=False)[0]
    for axes, pair in zip(panels, pairs, strict=True):
        cells = {n: [m for m in matches if m.key[1:] == (pair, n)] for n in sizes}
        cells = {size: cell for size, cell in cells.items() if cell}
        for label, field in (("best peer", "peer_us"), ("Turnout", "us")):
            ratios = [
                geometric_mean(getattr(m, field) / m.floor_us for m in cell)
                for cell in cells.values()
            ]
            axes.plot(list(map(str, cells)), ratios, marker="o", label=label)
        axes.axhline(1, color="grey", linestyle=":", label="floor")
        axes.set(title=pair, xlabel="tokens")
        axes.tick_params(axis="x", labelrotation=60)
    panels[0].set_ylabel("time over floor")
    panels[0].legend()
    save_figure(figure, path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare with the best peers on an H100.")
    parser.add_argument("files", type=Path, nargs="+", help="a later file's cells replace others")
    parser.add_argument("--same-run", action="store_true", help="use the peers in the files")
    parser.add_argument("--summary", action="store_true", help="print only the means")
    parser.add_argument("--plot", type=Path, help="draw time over floor in this image")
    options = parser.parse_args()
    cells = [cell for path in options.files for cell in read_cells(path)]
    cells = [cell for cell in cells if cell["routing"] == "uniform"]
    peers = fastest_peers(cells) if options.same_run else read_peers()
    ours = {key_of(c): c for c in cells if c["impl"] == "turnout" and key_of(c) in peers}
    failed = {key: cell["error"] for key, cell in ours.items() if "error" in cell}
    for key, error in failed.items():
        print(f"Failed, and left out: {key.model} {key.pair} {key.tokens}: {error}\n")
    matches = [
        Match(key, ours[key]["us"], ours[key]["floor_us"], float(row["best_peer_us"]), row["peer"])
        for key, row in peers.items()
        if key in ours and key not in failed
    ]
    if not matches:
        source = "a peer in these files" if options.same_run else "a peer in peers-h100.csv"
        sys.exit(f"error: no measured cell has {source}; run turnout bench --all")
    others = {cell["device"] for cell in ours.values() if "H100" not in cell["device"]}
    for device in () if options.same_run else others:
        print(f"Measured on {device}, not on an H100: the times cannot be compared.\n")
    sizes = sorted({match.key.tokens for match in matches})
    print_means(matches, sizes, peers)
    if not options.summary:
        print_cells(matches, sizes)
        print_losses(matches)
    if options.plot:
        try:
            save_plot(matches, sizes, options.plot)
        except (OSError, ValueError) as failure:
            sys.exit(f"error: {failure}")


if __name__ == "__main__":
    main()
