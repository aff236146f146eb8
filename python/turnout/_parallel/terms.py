"""What the ranks settle once, when the layer is built."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from turnout._layers.moe import Experts


class Offer(NamedTuple):
    """One rank's side. All ranks must give the same `settings`."""

    serial: int  # Tells this layer from the others that the rank has built.
    experts: int
    settings: Mapping[str, object]
    is_fused: bool
    quantization: tuple[str, int] | None  # The compute type, and the inputs that share a scale.
    float_type: torch.dtype | None  # Of the rank's weights that are not quantized, if it has any.


def quantization_of(experts: nn.Module) -> tuple[str, int] | None:
    """None where rows travel as they are, and their expert's rank quantizes them if it must.

    Static scales differ by expert, so routes could not share codes; and the kernels take no codes
    with a scale for each group.
    """
    if not isinstance(experts, Experts) or experts.compute is None:
        return None
    quantization = experts._layouts["_up"].activation_quantization
    if not quantization.takes_given_scales or experts._buffers["up_static_scales"] is not None:
        return None
    return experts.compute, quantization.group or experts.hidden_size


def check_options(num_experts: int, capacity: int | None, shared: nn.Module | None) -> None:
    if not isinstance(num_experts, int):
        raise TypeError(f"num_experts is {num_experts!r}; pass an int")
    if capacity is not None and not isinstance(capacity, int):
        raise TypeError(f"capacity is {capacity!r}; pass an int, or None for exact sizes")
    if capacity is not None and capacity < 1:
        raise ValueError(
            f"capacity is {capacity}; pass the most tokens that one rank has in a call"
        )
    if shared is not None and not isinstance(shared, nn.Module):
        raise TypeError(f"shared is of type {type(shared).__name__}; pass an nn.Module")


def check_offers(offers: Sequence[Offer], num_experts: int) -> None:
    for rank, offer in enumerate(offers):
        for name, value in offer.settings.items():
            if value != (first := offers[0].settings[name]):
                raise ValueError(
                    f"{name} is {value!r} on rank {rank}, but {first!r} on rank 0; every rank must "
                    "give the same"
                )
    counts = [offer.experts for offer in offers]
    if sum(counts) != num_experts:
        raise ValueError(
            f"the ranks hold {counts} experts, but num_experts is {num_experts}; give each rank "
            "only its own, such as those of turnout.expert_range"
        )
