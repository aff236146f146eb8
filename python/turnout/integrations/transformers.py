"""Turnout in a transformers model that is already loaded."""

from __future__ import annotations

from typing import TypeVar

from torch import nn

from turnout._arguments import check_tensor
from turnout._state import check_state
from turnout.integrations import _saving
from turnout.integrations._packing import pack_experts
from turnout.integrations._sites import find_sites

__all__ = ["replace_experts"]

M = TypeVar("M", bound=nn.Module)

# Models that were saved with torch.save name it here.
_refuse_to_save = _saving.refuse_to_save


def _mark_packed(model: nn.Module) -> None:
    """From now on it cannot be saved as a checkpoint, and takes a state whole or not at all."""
    _saving.guard_saving()
    model.register_load_state_dict_pre_hook(check_state)


def replace_experts(model: M) -> M:
    """Replaces the model's experts, Llama 4's and Switch's included, by packed ones, in place."""
    sites = find_sites(model)
    if not sites:
        raise ValueError(
            f"{type(model).__name__} has no experts that Turnout can replace; pass a stock MoE "
            "model whose weights are not quantized"
        )
    for site in sites:  # Refuses offloaded and sharded weights before any layer is replaced.
        for name, weight in site.module.named_parameters(site.path):
            check_tensor(name, weight)
    _mark_packed(model)
    while sites:
        site = sites.pop()  # The last reference to the layer's original weights.
        device = next(site.module.parameters()).device
        site.install(model, pack_experts(site, site.expert, range(site.count), device))
    return model
