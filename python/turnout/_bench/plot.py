"""Draws cases against batch size: real layers over their roofline, and others in microseconds."""

from __future__ import annotations

import io
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from turnout._base.saving import save_file
from turnout._bench import summary
from turnout._bench.catalog import MODEL_ROUTING, Case


def file_types() -> list[str]:
    return sorted(FigureCanvasBase.get_supported_filetypes())


def save_figure(figure: Figure, path: Path, dpi: int) -> None:
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:] or None, dpi=dpi)
    save_file(path, image.getvalue())


def _draw_panel(axes: Axes, cases: Sequence[Case]) -> None:
    lines: dict[str, list[Case]] = defaultdict(list)
    for case in sorted(cases, key=lambda case: case.tokens):
        lines[f"{case.impl} {case.format}/{case.compute}"].append(case)
    for label, line in lines.items():
        tokens = [case.tokens for case in line]
        (drawn,) = axes.loglog(tokens, [case.us or 0 for case in line], marker="o", label=label)
        if line[0].impl == "turnout":
            rooflines = [case.floor_us or 0 for case in line]
            axes.loglog(tokens, rooflines, ":", marker="_", color=drawn.get_color())
    ticks = sorted({case.tokens for case in cases})
    axes.set_xticks(ticks, [str(tick) for tick in ticks])
    axes.set_xticks([], minor=True)
    axes.set(xlabel="tokens", ylabel="µs per layer (dotted: roofline)")
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")


def _draw_ratios(axes: Axes, results: Sequence[summary.Result]) -> None:
    """A geometric mean is drawn only where every layer has a figure, so that the lines compare."""
    sizes = sorted({result.case.tokens for result in results})
    layers = len({result.case.model for result in results})
    for label, color in (("best peer", "tab:orange"), ("Turnout", "tab:blue")):
        ratios: dict[int, list[float]] = defaultdict(list)
        for result in results:
            if factor := 1.0 if label == "Turnout" else result.speedup:
                ratios[sizes.index(result.case.tokens)].append(factor * result.over_roofline)
        means = {x: geometric_mean(ys) for x, ys in sorted(ratios.items()) if len(ys) == layers}
        if means:
            axes.plot(list(means), list(means.values()), marker="o", color=color, label=label)
    axes.axhline(1, color="grey", linestyle=":", label="roofline")
    axes.set_xticks(range(len(sizes)), [f"{size:,}" for size in sizes])
    axes.set_ylim(bottom=0)
    axes.grid(axis="y", alpha=0.3)


def _save_real_layers(results: Sequence[summary.Result], path: Path) -> None:
    names = list(dict.fromkeys(result.case.model for result in results))
    rows = math.ceil(len(names) / 5)
    figure = Figure(figsize=(11, 3.6 + 1.9 * rows), layout="constrained")
    columns = min(len(names), 5)
    grid = figure.add_gridspec(1 + rows, columns, height_ratios=[3.6] + [1.9] * rows)
    axes = figure.add_subplot(grid[0, :], xlabel="tokens", ylabel="time over roofline")
    axes.set_title(f"{results[0].case.device}: geometric mean of the layers below; lower is better")
    _draw_ratios(axes, results)
    axes.legend()
    for index, name in enumerate(names):
        axes = figure.add_subplot(grid[1 + index // columns, index % columns])
        _draw_ratios(axes, [result for result in results if result.case.model == name])
        axes.set_title(name, fontsize="medium")
        axes.tick_params(labelsize="x-small")
        axes.tick_params(axis="x", labelrotation=45)
    save_figure(figure, path, dpi=100)


def save(cases: Sequence[Case], path: Path) -> None:
    """`cases` is not empty, and none of them failed."""
    if real := [r for r in summary.results(cases) if r.case.routing == MODEL_ROUTING]:
        _save_real_layers(real, path)
        return
    panels: dict[str, list[Case]] = defaultdict(list)
    for case in cases:
        panels[f"{case.model}, {case.routing} routing"].append(case)
    columns = min(len(panels), 2)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(6.5 * columns, 4.5 * rows), layout="constrained")
    figure.suptitle(cases[0].device)
    for index, (title, panel) in enumerate(panels.items()):
        _draw_panel(figure.add_subplot(rows, columns, index + 1, title=title), panel)
    save_figure(figure, path, dpi=110)
