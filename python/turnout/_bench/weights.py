"""A model's random weights, and the layers made of them."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

import turnout
from turnout import _reference
from turnout._bench import timing
from turnout._bench.catalog import Shape
from turnout._bench.workload import Workload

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


class FormatWeights:
    """The weights in one format, with as many prepacked copies as a cold cache needs."""

    def __init__(self, source: FloatWeights, format: str) -> None:
        self.shape = source.shape
        self.parts = {
            name: weight if format == "bf16" else turnout.quantize(weight, format)
            for name, weight in source.projections().items()
        }
        self.expert_bytes = sum(part.nbytes for part in self.parts.values()) // self.shape.experts
        # The timed calls are given their logits, so the router's values are never read.
        self._router = source.down.new_zeros(self.shape.experts, self.shape.hidden)
        self._compute = ""
        self._copies: list[turnout.MoE] = []

    def reference(self) -> _reference.Experts:
        up, down = self.parts["up"], self.parts["down"]
        if self.shape.gated:
            return _reference.Experts(up, down, self.parts["gate"])
        return _reference.Experts(up, down, activation=torch.relu)

    def calls(self, compute: str, workload: Workload) -> list[timing.Call]:
        """One call for each of the workload's routings, taking the copies in turn."""
        if compute != self._compute:
            self._compute, self._copies = compute, []
        count = timing.copies_for_cold_cache(
            workload.x.device, workload.experts_hit * self.expert_bytes, len(workload.logits)
        )
        self._copies += [self.prepack(compute) for _ in range(count - len(self._copies))]
        return [
            functools.partial(self._copies[index % count], workload.x, logits=logits)
            for index, logits in enumerate(workload.logits)
        ]

    def prepack(self, compute: str) -> turnout.MoE:
        experts = turnout.Experts(
            self.parts["up"],
            self.parts["down"],
            self.parts.get("gate"),
            activation="silu" if self.shape.gated else "relu",
            compute=None if compute == "bf16" else compute,
        )
        return turnout.MoE(self._router, experts, self.shape.top_k)
