"""Keeps routers and routing biases in float32 where a checkpoint has them so.

Rounding them to 16 bits merges scores that are close, and so sends tokens to other experts.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from turnout._base.pickling import in_saved_models
from turnout._model.sites import Site


def _is_selection_bias(key: str) -> bool:
    """Such as `e_score_correction_bias`, which is added to the scores only to rank them."""
    leaf = key.rpartition(".")[2]
    return "bias" in leaf and leaf != "bias"


def routing_tensors(model: nn.Module, sites: list[Site]) -> Iterator[tuple[str, str | None]]:
    """Each routing tensor's key, with its router's path, or None for a selection bias."""
    for site in sites:
        parent = site.path.rpartition(".")[0]
        block, start = model.get_submodule(parent), f"{parent}." if parent else ""
        for name, _ in (*block.named_parameters(), *block.named_buffers()):
            child, dot, _ = name.partition(".")
            is_routers = bool(dot) and child in ("gate", "router")
            if _is_selection_bias(name) and (is_routers or not dot):
                yield start + name, None
            elif is_routers:
                yield start + name, start + child


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value


@in_saved_models
def forward_in_own_type(router: nn.Module, x: Tensor, *arguments: Any, **named: Any) -> Any:
    dtype = next(router.parameters()).dtype
    result = type(router).forward(router, x.to(dtype), *arguments, **named)
    if not isinstance(result, tuple):
        return result
    # Results after the logits, weights and ids feed other layers, so they get the model's type.
    return *result[:3], *(_cast(value, x.dtype) for value in result[3:])


def run_in_float32(router: nn.Module) -> None:
    """Also converts the router's input, because torch refuses a GEMM of mixed types."""
    router.float()
    vars(router)["forward"] = partial(forward_in_own_type, router)
