"""From logits to routes, and from routes to the packed order."""

from typing import NamedTuple

from torch import Tensor

from turnout._base.arguments import as_rows, check_optional, shaped_like
from turnout._dispatch import ops
from turnout._dispatch.registry import needs_dispatcher


def route(
    logits: Tensor,
    top_k: int,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    *,
    group_score: str | None = None,
) -> tuple[Tensor, Tensor]:
    """int32 ids and float32 weights, [..., top_k] and best first, from `logits` [..., experts].

    `scoring` is "softmax", "sigmoid" or "sqrt_softplus". `bias` [experts] moves the choice, never
    the weights. Experts come from the `top_groups` best of `num_groups` groups, which are ranked by
    `group_score`: "best" or "best_two"; by default the latter with a bias and the former without.
    """
    routing = ops.route_integers(top_k, scoring, renormalize, num_groups, top_groups, group_score)
    rows, bias = as_rows("logits", logits), check_optional("bias", bias)
    call = ops.route_op if needs_dispatcher(rows, bias) else ops.route
    ids, weights = call(rows, bias, routing, scale)
    return shaped_like(ids, logits), shaped_like(weights, logits)


class Plan(NamedTuple):
    """int32 tensors. Route t * k + j is slot j of token t; a row is a place in the packed order.

    The three `packed_` tensors hold -1 from row `offsets[-1]` on.
    """

    counts: Tensor  # [experts]
    offsets: Tensor  # [experts + 1]
    packed_token: Tensor  # row -> token
    packed_expert: Tensor  # row -> expert
    packed_slot: Tensor  # row -> route
    inverse: Tensor  # route -> row, or -1 for an id outside [0, experts)


def plan(ids: Tensor, num_experts: int) -> Plan:
    """Packs the routes of `ids` [..., k] by expert, keeping their order and dropping none."""
    rows = as_rows("ids", ids)
    call = ops.plan_op if needs_dispatcher(rows) else ops.plan
    return Plan(*call(rows, num_experts))
