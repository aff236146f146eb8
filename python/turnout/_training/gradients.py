"""Gives each op its backward pass. Importing this registers them."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from turnout._base.arguments import as_rows
from turnout._dispatch import ops
from turnout._dispatch.derivatives import Derivative, set_derivative
from turnout._training import adapted
from turnout._training.experts import experts_gradients
from turnout._training.native import (
    Groups,
    Lora,
    Rows,
    add_low_rank,
    between_type,
    new_rows,
    outer,
    padded,
)
from turnout._training.parts import KEPT, LORAS, LayerParts, Matrices, Named, Routing

Gradients = dict[str, Tensor]

_SHARED_ROUTING = Routing(ops.route_integers(1, "sigmoid", False), 1.0)


def _through_routing(logits: Tensor, ids: Tensor, routing: Routing, gradient: Tensor) -> Tensor:
    """The logits' gradient, from that of the weights. The choice of `ids` has none."""
    _top_k, scoring, renormalizes, *_ = routing.integers
    logits, ids = logits.float().nan_to_num(-torch.inf), ids.long()
    chosen = logits.gather(1, ids)
    if scoring == ops.SCORINGS["softmax"]:
        shares = logits.softmax(1)
        scores = slopes = shares.gather(1, ids)
    elif scoring == ops.SCORINGS["sigmoid"]:
        scores = chosen.sigmoid()
        slopes = scores * (-chosen).sigmoid()
    else:
        scores = softplus(chosen).sqrt()
        slopes = chosen.sigmoid() / (2 * scores).clamp(min=1e-30)
    gradient = gradient.float() * routing.scale
    if renormalizes:
        total = scores.sum(1, keepdim=True) + 1e-20
        gradient = (gradient - (gradient * (scores / total)).sum(1, keepdim=True)) / total
    own = gradient * slopes
    result = torch.zeros_like(logits).scatter_(1, ids, own)
    if scoring == ops.SCORINGS["softmax"] and not renormalizes:
        result -= shares * own.sum(1, keepdim=True)
    return result


def _route(named: Named, settings: str, gradient: Tensor, _: Collection[str]) -> Gradients:
    routing, logits = Routing.read(iter(settings.split())), named["logits"]
    ids = ops.route(logits, named.get("bias"), *routing)[0]
    return {"logits": _through_routing(logits, ids, routing, gradient)} | _selection_bias(named)


def _selection_bias(named: Named) -> Gradients:
    """It moves only the choice, so its gradient is exactly zero."""
    return {"bias": torch.zeros_like(named["bias"])} if "bias" in named else {}


def _through_dense(weight: Matrices, gradient: Tensor, x: Tensor) -> Tensor:
    return weight.transposed_product(Rows(padded(gradient, between_type(x))))


def _linear(named: Named, settings: str, gradient: Tensor, wanted: Collection[str]) -> Gradients:
    x, weight = named["x"], Matrices(named["data"], tuple(map(int, settings.split())))
    if (offsets := named.get("offsets")) is None:
        found = {"bias": gradient.sum(0, dtype=torch.float32)} if "bias" in wanted else {}
        return found | ({"x": _through_dense(weight, gradient, x)} if "x" in wanted else {})
    offsets = offsets.clamp(0, len(x)).cummax(0).values.int()  # As the forward pass reads them.
    rows, found = torch.arange(len(x), device=x.device), {}
    is_unowned = ((rows < offsets[0]) | (rows >= offsets[-1]))[:, None]
    if "x" in wanted:
        product = weight.transposed_product(Rows(padded(gradient, between_type(x))), offsets)
        found["x"] = product.masked_fill_(is_unowned, 0)
    if "bias" in wanted:
        owners = (rows >= offsets[:-1, None]) & (rows < offsets[1:, None])
        found["bias"] = owners.float() @ gradient.float().masked_fill(is_unowned, 0)
    return found


def _update(named: Named, _settings: str, gradient: Tensor, _: Collection[str]) -> Gradients:
    rows, groups = named["rows"], Groups(named["offsets"], named["row_experts"])
    given = Rows(padded(gradient))
    out = new_rows(rows, *rows.shape, dtype=between_type(rows)).zero_()
    thin = add_low_rank(out, given, Lora(named["a"], named["b"]).transposed(), groups)
    a, b = outer(thin, Rows(padded(rows)), groups), outer(padded(named["thin"]), given, groups).mT
    return {"rows": out, "a": a, "b": b}


def _local(ids: Tensor, expert_map: Tensor | None) -> Tensor:
    if expert_map is None:
        return ids
    inside = ids.clamp(0, len(expert_map) - 1)
    return expert_map[inside].masked_fill_(inside != ids, -1)


def _to_one_expert(x: Tensor) -> tuple[Tensor, Tensor]:
    ids = x.new_zeros(len(x), 1, dtype=torch.int32)
    return ids, torch.ones_like(ids, dtype=torch.float32)


def _through_shared(parts: LayerParts, x: Tensor, gradient: Tensor) -> list[Tensor]:
    """Its terms of the gradient of `x`."""
    if parts.shared is None:
        return []
    if parts.shared_gate is None:
        return [experts_gradients(parts.shared, x, *_to_one_expert(x), gradient, ("x",))["x"]]
    logits = parts.shared_gate.logits(x, None)
    ids, weights = ops.route(logits, None, *_SHARED_ROUTING)
    found = experts_gradients(parts.shared, x, ids, weights, gradient, ("x", "weights"))
    of_logits = _through_routing(logits, ids, _SHARED_ROUTING, found["weights"])
    return [found["x"], _through_dense(parts.shared_gate, of_logits, x)]


def _layer(named: Named, settings: str, gradient: Tensor, wanted: Collection[str]) -> Gradients:
    def rows(name: str) -> Tensor:
        return as_rows(name, named[name])

    parts, x, gradient = LayerParts(named, settings), rows("x"), gradient.reshape(rows("x").shape)
    router, routing, logits = parts.router, parts.routing, None
    if "ids" in named:
        ids, weights = rows("ids"), rows("weights")
    elif routing is None:
        ids, weights = _to_one_expert(x)
    else:
        logits = rows("logits") if router is None else router.logits(x, named.get("router_bias"))
        ids, weights = ops.route(logits, named.get("bias"), *routing)
    needed = {*wanted, *(() if logits is None else ("weights",))}
    local = _local(ids, named.get("expert_map"))
    found = experts_gradients(parts.experts, x, local, weights, gradient, needed)
    terms = _through_shared(parts, x, gradient) if "x" in wanted else []
    if logits is not None and routing is not None:
        of_logits = found["logits"] = _through_routing(logits, ids, routing, found["weights"])
        if "router_bias" in wanted:
            found["router_bias"] = of_logits.sum(0)
        if "router" in wanted:  # It is read in place.
            found["router"] = of_logits.T @ x.float()
        if "x" in wanted and router is not None:
            terms.append(_through_dense(router, of_logits, x))
    if terms:
        found["x"] = sum(terms, found["x"].float())
    if "addend" in wanted:
        found["addend"] = gradient.clone()
    return found | _selection_bias(named)


def _settings(arguments: dict[str, Any]) -> str:
    return str(arguments["settings"])


_OF_LAYER = "x", "weights", "logits", "addend", "bias", "router", "router_bias"

set_derivative(ops.layer_op, Derivative(_layer, _OF_LAYER, _settings))
set_derivative(
    adapted.adapted_op, Derivative(_layer, _OF_LAYER + LORAS, _settings, outputs=(None, *KEPT))
)
set_derivative(
    adapted.update_op, Derivative(_update, ("rows", "a", "b"), lambda _: "", (None, "thin"))
)
set_derivative(
    ops.linear_op, Derivative(_linear, ("x", "bias"), lambda given: ops.marshal(*given["layout"]))
)
set_derivative(
    ops.route_op,
    Derivative(
        _route,
        ("logits", "bias"),
        lambda given: ops.marshal(*given["routing"], given["scale"]),
        outputs=("", None),
    ),
)
