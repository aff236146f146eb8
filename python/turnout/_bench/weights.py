"""A model's random weights."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from turnout._bench.catalog import Shape

_WINDOW_STEP = 4099  # A prime, so that no expert's row lines up with another expert's.


@dataclass(frozen=True)
class FloatWeights:
    """bfloat16 weights, laid out as transformers has them."""

    shape: Shape
    gate_up: Tensor  # [expert, gate then up, hidden], or only up without a gate
    down: Tensor  # [expert, hidden, inner]

    def projections(self) -> dict[str, Tensor]:
        inner = self.shape.inner
        gate = {"gate": self.gate_up[:, :inner]} if self.shape.gated else {}
        return {"up": self.gate_up[:, -inner:], "down": self.down, **gate}


def _random_matrices(experts: int, rows: int, columns: int, generator: torch.Generator) -> Tensor:
    # Experts are copies of shifted windows on one draw, since a CPU draws 100 M numbers a second.
    size = rows * columns + experts * _WINDOW_STEP
    draw = torch.empty(size, dtype=torch.bfloat16, device=generator.device)
    draw.normal_(std=columns**-0.5, generator=generator)
    return draw.as_strided((experts, rows, columns), (_WINDOW_STEP, columns, 1)).contiguous()


def random_weights(shape: Shape, device: torch.device) -> FloatWeights:
    generator = torch.Generator(device).manual_seed(0)
    up_rows = shape.inner * (2 if shape.gated else 1)
    return FloatWeights(
        shape,
        _random_matrices(shape.experts, up_rows, shape.hidden, generator),
        _random_matrices(shape.experts, shape.hidden, shape.inner, generator),
    )
