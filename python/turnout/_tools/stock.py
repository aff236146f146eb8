"""Asks transformers where it would put an expert's matrix that a checkpoint holds by itself."""

from __future__ import annotations

import copy
from enum import Enum, auto
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from turnout._model.sites import Site


class Place(Enum):
    LINEAR = auto()  # A module of its own, for which compressed-tensors decodes any format.
    STACK = auto()  # One slice of the layer's tensor, for which transformers decodes some.
    NOWHERE = auto()  # It is skipped, and the layer keeps its random initial weights.


class Stock:
    def __init__(self, model: Any, sites: list[Site]) -> None:
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._prefix, self._tensors = model.base_model_prefix, model.state_dict()
        for site in sites:
            patch: Any = MODULES_TO_PATCH_FOR_QUANTIZATION.get(site.kind)
            if patch and "compressed-tensors" in patch["quantization_methods"]:
                with torch.device("meta"):
                    module = patch["module_name"](model.config.get_text_config())
                self._tensors |= module.state_dict(prefix=f"{site.path}.")

    def place(self, name: str) -> Place:
        """`name` is a float tensor's, in a file."""
        key, converter = rename_source_key(
            name, self._renamings, self._converters, self._prefix, self._tensors
        )
        if key not in self._tensors:
            return Place.NOWHERE
        if converter is not None:
            return Place.STACK
        return Place.LINEAR if self._tensors[key].dim() < 3 else Place.NOWHERE


def needs_plain_weights(model: Any, site: Site) -> bool:
    """Whether loading fails on experts that are linear layers with `weight_packed` for `weight`."""
    linears = [name for name, m in site.module.named_modules() if isinstance(m, nn.Linear)]
    if not linears:
        return False
    expert = copy.deepcopy(site.module.get_submodule(linears[0].rpartition(".")[0]))
    for module in expert.modules():
        if isinstance(module, nn.Linear):
            del module.weight
    try:
        model._init_weights(expert)  # transformers calls it for loaded modules too.
    except AttributeError:
        return True
    return False
