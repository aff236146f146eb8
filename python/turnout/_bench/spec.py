"""What describes a layer: its shape, routing, format and other traits."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch


class Shape(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inner: int
    gated: bool = True

    @property
    def expert_weights(self) -> int:
        return (3 if self.gated else 2) * self.hidden * self.inner


class Routing(NamedTuple):
    """Options of `route`. Sigmoid scoring comes with a selection bias, as it does in models."""

    scoring: str = "softmax"
    num_groups: int = 1
    top_groups: int = 1
    scale: float = 1.0


_SOFTMAX = Routing()


@dataclass(frozen=True)
class LayerSpec:
    """All that decides the work of one layer."""

    name: str
    shape: Shape
    format: str
    compute: str = "bf16"  # "bf16" means that the activations stay in `dtype`.
    dtype: torch.dtype = torch.bfloat16
    group_size: int | None = None
    zero_points: bool = False
    routing: Routing = _SOFTMAX
    shared: bool = False  # One more expert of the same size and format, for every token.
    shared_gate: bool = False
    oai: bool = False  # As in gpt-oss: a bias on every projection, and clamped SwiGLU.
    from_logits: bool = False  # The call is given logits, and runs no router GEMM.

    @property
    def pair(self) -> tuple[str, str]:
        return self.format, self.compute

    @property
    def compute_argument(self) -> str | None:
        """As `Experts` takes it."""
        return None if self.compute == "bf16" else self.compute

    @property
    def compute_name(self) -> str:
        return "fp16" if (self.compute, self.dtype) == ("bf16", torch.float16) else self.compute

    def unquantized(self) -> LayerSpec:
        return replace(self, format="bf16", compute="bf16", dtype=torch.bfloat16)
