"""Turnout in a transformers model that is already loaded."""

from __future__ import annotations

from typing import NoReturn, TypeVar

from torch import nn

from turnout.integrations._packing import pack_experts
from turnout.integrations._sites import find_sites

__all__ = ["replace_experts"]

M = TypeVar("M", bound=nn.Module)


def _refuse_to_save(*_: object, **__: object) -> NoReturn:
    raise RuntimeError(
        "save_pretrained would write Turnout's tensor names, which no loader reads; write a "
        "checkpoint with `turnout quantize MODEL OUT`"
    )


def _mark_packed(model: nn.Module) -> None:
    vars(model)["save_pretrained"] = _refuse_to_save


def replace_experts(model: M) -> M:
    """Replaces the model's experts, Llama 4's and Switch's included, by packed ones, in place."""
    sites = find_sites(model)
    if not sites:
        raise ValueError(
            f"{type(model).__name__} has no experts that Turnout can replace; pass a stock MoE "
            "model whose weights are not quantized"
        )
    while sites:
        site = sites.pop()  # The last reference to the layer's original weights.
        device = next(site.module.parameters()).device
        site.install(model, pack_experts(site, site.expert, range(site.count), device))
    _mark_packed(model)
    return model
