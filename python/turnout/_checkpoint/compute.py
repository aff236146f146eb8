"""Chooses how a checkpoint's quantized layers take their activations."""

from __future__ import annotations

import torch
from torch import Tensor

from turnout._model.projection import Projection
from turnout._weights.quantized import QuantizedWeight


def _compute_types(weight: QuantizedWeight) -> tuple[str, ...]:
    per_channel = not weight.group_size and weight.zeros is None
    computes = weight._rules.computes.items()
    return tuple(
        name for name, each in computes if name and (per_channel or not each.needs_per_channel)
    )


def _automatic(declared: str | None, possible: tuple[str, ...], device: torch.device) -> str | None:
    """One scale for a whole row is safe only for a checkpoint that was made for it."""
    if device.type != "cpu":
        return declared if declared in possible else None
    if declared == "int8" and declared in possible:
        return declared
    return "int8_group" if "int8_group" in possible else None


def with_compute(
    name: str, projection: Projection, compute: str | None, device: torch.device, dtype: torch.dtype
) -> Projection:
    """Settles "auto", and gives a float weight the model's type."""
    weight, declared = projection.weight, projection.compute
    if isinstance(weight, Tensor):
        return Projection(weight.to(dtype), projection.bias)
    possible = _compute_types(weight)
    if compute == "auto":
        compute = _automatic(declared, possible, device)
    elif compute is not None and compute not in possible:
        raise ValueError(
            f"compute is {compute!r}, but {name} is {weight!r}; use one of "
            f"{', '.join(map(repr, ('auto', None, *possible)))}"
        )
    keeps_scale = compute == declared and weight._rules.computes[compute].takes_static_scales
    scale = projection.input_scale if keeps_scale else None
    return Projection(weight, projection.bias, projection.order, compute, scale)
