"""Draws time against batch size, one panel for each model and routing."""

from __future__ import annotations

import io
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from turnout._base.saving import save_file
from turnout._bench.catalog import Case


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


def save(cases: Sequence[Case], path: Path) -> None:
    """`cases` is not empty, and none of them failed."""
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
