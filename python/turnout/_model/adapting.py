"""A layer's packed experts with LoRA, in whatever parts they are."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from turnout._generation import blocks
from turnout._generation.modules import Call, shadow
from turnout._layers.adapted import AdaptedExperts, Loras
from turnout._layers.moe import Experts, MoE
from turnout._model.packing import PackedProjection, RoutedExperts, StagedExperts
from turnout._training.adapted import update_op
from turnout._training.native import Lora


def check_adaptable(path: str, routed: RoutedExperts) -> None:
    for part in routed.parts:
        if type(part) not in (Experts, StagedExperts):
            raise ValueError(
                f"{path} runs as {type(part).__name__}, which takes no LoRA; load the model with "
                "all its experts on one device, or leave them out of the targets"
            )


def _grouped(
    projection: PackedProjection, lora: Lora, rows: Tensor, offsets: Tensor, experts: Tensor
) -> Tensor:
    y = projection.grouped(rows, offsets, experts)
    a, b = (factor.to(y.dtype) for factor in lora.with_padded_rank())
    return y + update_op(rows.to(y.dtype), a, b, offsets, experts)[0]  # type: ignore[no-any-return]


def _adapted_part(part: Any, loras: Loras) -> nn.Module:
    if isinstance(part, Experts):
        return Call(AdaptedExperts(part, loras))
    projections = {
        role: shadow(own := getattr(part, role), grouped=partial(_grouped, own, lora))
        for role, lora in loras.items()
    }
    return shadow(part, **projections)  # type: ignore[no-any-return]


def with_loras(routed: RoutedExperts, loras: Loras) -> nn.Module:
    """A shadow of `routed`. It keeps copies of the factors, so it serves until they change."""
    parts = []
    for index, part in enumerate(routed.parts):
        own = loras
        if routed.local_ids is not None:  # A part has its experts in the order of their ids.
            is_absent = (routed.local_ids[index] < 0).byte()
            ids = is_absent.argsort(stable=True)[: part.num_experts]
            own = {role: Lora(lora.a[ids], lora.b[ids]) for role, lora in loras.items()}
        parts.append(_adapted_part(part, own))
    return shadow(routed, parts=nn.ModuleList(parts))  # type: ignore[no-any-return]


def for_decoding(
    block: nn.Module, routed: RoutedExperts, loras: Loras, dtype: torch.dtype, pack: bool
) -> Any:
    """As `blocks.for_decoding`, for a block whose experts are `routed` with `loras`."""
    plain = shadow(block, experts=routed)
    if not loras:
        return blocks.for_decoding(plain, dtype, pack) or plain
    form, part = blocks.form_of(plain), routed.parts[0]
    if form is None or not isinstance(part, Experts) or not blocks._has_type_of(dtype, plain, form):
        return shadow(block, experts=with_loras(routed, loras))
    layer = MoE(experts=part, **blocks._arguments(plain, form), **form.routing)
    return blocks._AsBlock(AdaptedExperts(part, loras).within(layer, dtype), form)
