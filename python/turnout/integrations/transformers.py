"""Turnout in a transformers model that is already loaded.

The names besides `replace_experts` are what such a model, or one from `from_pretrained`, holds.
Files from `torch.save` name them here.
"""

from typing import Any, TypeVar

from torch import nn

from turnout._base.arguments import check_tensor
from turnout._base.pickling import saved_names
from turnout._generation import fusing  # noqa: F401  It adds to `saved_names`.
from turnout._model import dense  # noqa: F401  It does too.
from turnout._model.packing import activation_of, install, mark_packed, pack_experts, refuse_to_save
from turnout._model.sites import find_sites

__all__ = sorted({"AbsentTower", "Llama4Block", "replace_experts", *saved_names})

M = TypeVar("M", bound=nn.Module)


def __getattr__(name: str) -> Any:
    if name == "Llama4Block":  # Importing it imports transformers' Llama 4, which is slow.
        from turnout._model.llama4 import Llama4Block

        return Llama4Block
    if name == "AbsentTower":  # So does this.
        from turnout._model.skeleton import AbsentTower

        return AbsentTower
    if name == "_refuse_to_save":  # Its name in the files of release 0.1.
        return refuse_to_save
    if name in saved_names:
        return saved_names[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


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
    mark_packed(model)
    while sites:
        site = sites.pop()  # The last reference to the layer's original weights.
        device = next(site.module.parameters()).device
        experts = pack_experts(site, activation_of(site), site.expert, range(site.count), device)
        install(model, site, experts)
    return model
