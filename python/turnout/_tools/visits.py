"""Runs a layer's experts one at a time in float32, and shows what each of them reads."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from turnout._checkpoint.projection import Projection
from turnout._model.sites import Expert, Site


@dataclass
class Visit:
    """One expert, and the tokens that were routed to it."""

    expert: Expert
    x: Tensor  # [token, hidden]
    inner: Tensor  # [token, inner]: the input of down.
    weights: Tensor  # [token, 1]: what the expert's output is multiplied by.


def _project(projection: Projection, rows: Tensor) -> Tensor:
    bias = None if projection.bias is None else projection.bias.to(rows)
    return nn.functional.linear(rows, projection.dequantize().to(rows.device), bias)


def visit_experts(
    site: Site, read: Callable[[int], Expert], x: Tensor, ids: Tensor, weights: Tensor, y: Tensor
) -> Iterator[Visit]:
    """Runs each expert on its tokens, and adds its weighted outputs to `y`."""
    for index in range(site.count):
        expert, (tokens, slots) = read(index), (ids == index).nonzero().T
        rows, factors = x[tokens], weights[tokens, slots, None].float()
        if site.weights_on_input:
            rows, factors = rows * factors, torch.ones_like(factors)
        gate = _project(expert["gate"], rows) if site.gated else None
        inner = site.activate(gate, _project(expert["up"], rows))
        y.index_add_(0, tokens, _project(expert["down"], inner).mul_(factors))
        yield Visit(expert, rows, inner, factors)
