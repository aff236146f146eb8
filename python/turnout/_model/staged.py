"""Experts as separate grouped products, for what the fused layer cannot run."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from turnout._layers.routing import plan

# Takes packed rows, each expert's first row and each row's expert, and gives the rows' outputs.
GroupedExperts = Callable[[Tensor, Tensor, Tensor], Tensor]


def run_staged(
    experts: GroupedExperts,
    count: int,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    weights_on_input: bool = False,
) -> Tensor:
    routes = plan(ids, count)
    # Rows past the last expert's are never multiplied, so any valid index serves for them.
    rows = x[routes.packed_token.clamp(min=0)]
    if weights_on_input:
        rows = (rows * weights.flatten()[routes.packed_slot.clamp(min=0), None]).to(x.dtype)
    rows = experts(rows, routes.offsets, routes.packed_expert.clamp(0, count - 1))

    inverse = routes.inverse.view(ids.shape)
    results = rows[inverse.clamp(min=0)].float()  # [token, slot, hidden]
    if not weights_on_input:
        results = results * weights[..., None]
    return results.masked_fill(inverse[..., None] < 0, 0).sum(1).to(x.dtype)
