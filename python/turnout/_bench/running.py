"""Builds Turnout's layer for a case, and says why a case failed."""

from typing import Any

import torch

from turnout import _reference
from turnout._bench.spec import LayerSpec
from turnout._bench.weights import LayerWeights
from turnout._layers.moe import Experts, MoE

# Lack of memory or a refused argument fails its case, and the run goes on.
FAILURES = (RuntimeError, ValueError, TypeError, MemoryError)


def reason(failure: BaseException) -> str:
    lines = str(failure).strip().splitlines()
    return lines[0] if lines else type(failure).__name__


def excess(worst: float, spec: LayerSpec) -> str | None:
    """The complaint about a worst row's error, if it is over the tolerance."""
    allowed = _reference.ROW_TOLERANCE[spec.compute_argument]
    return f"a row is off by {worst:.2%}; {allowed:.1%} is allowed" if worst > allowed else None


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def prepack(weights: LayerWeights) -> MoE:
    spec = weights.spec
    activation = "oai" if spec.oai else "silu" if spec.shape.gated else "relu"
    options: dict[str, Any] = {"activation": activation, "compute": spec.compute_argument}
    routed: dict[str, Any] = weights.routed | weights.biases
    shared: dict[str, Any] = weights.shared
    return MoE(
        weights.router,
        Experts(**routed, **options),
        spec.shape.top_k,
        Experts(**shared, **options) if shared else None,
        router_bias=weights.router_bias,
        shared_gate=weights.shared_gate,
        bias=weights.selection_bias,
        **spec.routing._asdict(),
    )
