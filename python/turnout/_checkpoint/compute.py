"""Chooses how a checkpoint's quantized layers take their activations."""

from __future__ import annotations

import torch
from torch import Tensor

from turnout._model.projection import Projection
from turnout._weights.quantized import QuantizedWeight


def _compute_types(weight: QuantizedWeight) -> tuple[str, ...]:
    if weight.format == "int8":
        by_row = not weight.group_size and weight.zeros is None
        return ("int8", "int8_group") if by_row else ("int8_group",)
    if weight.format == "int4":
        return "int8", "int8_group", "fp8"
    return ("fp8",) if weight.format in ("fp8", "fp8_block") else ()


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
    keeps_scale = compute == declared and weight.format != "fp8_block"
    scale = projection.input_scale if keeps_scale else None
    return Projection(weight, projection.bias, projection.order, compute, scale)
