"""Cuts the layer between the down projection and the sum, keeping each back end's rounding.

A GPU weighs a route's output and rounds it to the output type before it adds. A CPU keeps the
output in FP32, and weighs and adds it in one step.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from turnout import _native
from turnout._layers.moe import Experts
from turnout._parallel.messages import Tokens


def rounds_each_route(device: torch.device) -> bool:
    return device.type == "cuda"


def run(experts: nn.Module, tokens: Tokens, dtype: torch.dtype) -> Tensor:
    """Each token's weighted sum, in `dtype`."""
    x, scales, ids, weights = tokens
    options = {"x_scales": scales, "out_dtype": dtype} if scales.shape[1] else {}
    result: Tensor = experts(x, ids, weights, **options)
    return result


def run_unrounded(experts: Experts, routes: Tokens) -> Tensor:
    """On the CPU, the FP32 outputs that a call would add. `routes` has one slot."""
    if not experts.weights_on_input:  # The weights belong to the sum, unless they go on the input.
        routes = routes._replace(weights=torch.ones_like(routes.weights))
    x, scales, ids, weights = routes
    result: Tensor = experts(
        x, ids, weights, x_scales=scales if scales.shape[1] else None, out_dtype=torch.float32
    )
    return result


def _fused_multiply_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Rounds once to float32: an inexact float64 sum is made odd, so it cannot land on a tie."""
    product, addend = a.double() * b.double(), c.double()
    total = product + addend
    part = total - product
    error = (product - (total - part)) + (addend - part)
    nudged = (error.abs() > 0) & (total.view(torch.int64) & 1 == 0)
    return total.nextafter(error * torch.inf).where(nudged, total).float()


def add_routes(results: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
    """float32 [token, hidden]: `results[rows]` summed in slot order, with `weights` if given."""
    total = results.new_zeros((len(rows), results.shape[1]), dtype=torch.float32)
    fuses = weights is not None and "using portable" not in _native.describe("cpu")
    for slot in range(rows.shape[1]):
        values = results[rows[:, slot]]
        if weights is None:
            total += values
        elif fuses:
            total = _fused_multiply_add(values, weights[:, slot, None], total)
        else:
            total += values * weights[:, slot, None]
    return total
