"""`experts_implementation="turnout"`: runs a stock module from a packed copy of its weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from turnout.integrations._packing import pack_experts
from turnout.integrations._sites import Site


def _weights_state(module: nn.Module) -> list[tuple[Any, ...]]:
    """Changes when a weight is replaced, moved or written to."""
    return [
        (weight.data_ptr(), weight.dtype, 0 if weight.is_inference() else weight._version)
        for weight in module.parameters()
    ]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _pack(module: nn.Module, device: torch.device) -> None:
    state = _weights_state(module)
    if vars(module).get("_turnout_state") == state:
        return
    vars(module).pop("_turnout", None)
    site = Site("", module)
    packed = pack_experts(site, site.expert, range(site.count), device)
    # Written past nn.Module's registry, so that the copy stays out of the state dict.
    vars(module).update(_turnout=packed, _turnout_state=state)


def forward(module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Any:
    if not (torch.compiler.is_compiling() and hasattr(module, "_turnout")):
        _pack(module, x.device)
    return module._turnout(x, ids, weights)
