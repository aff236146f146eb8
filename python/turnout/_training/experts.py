"""The backward pass of one set of experts, with or without LoRA.

For a route with weight w, pre-activations p and inner values h = activation(p), and with g the
gradient of its token's output:

    u = g @ down        dw = u . h        dp = w * u * activation'(p)        dx = dp @ up

So the down product is never needed again, and p is recomputed unless the forward pass kept it.
"""

from collections.abc import Collection

import torch
from torch import Tensor

from turnout import _native
from turnout._dispatch import ops
from turnout._training import adapted
from turnout._training.native import (
    Groups,
    Rows,
    add_low_rank,
    call,
    layout_for,
    new_rows,
    outer,
    padded,
)
from turnout._training.parts import LORAS, ExpertsParts


class Backward:
    """`x` and `gradient` are [tokens, hidden], and `ids` and `weights` [tokens, top_k]."""

    def __init__(
        self, experts: ExpertsParts, x: Tensor, ids: Tensor, weights: Tensor, gradient: Tensor
    ) -> None:
        self._experts, self._ids, self._kept = experts, ids, experts.tensors
        _, offsets, tokens, row_experts, slots, inverse = ops.plan(ids, len(experts.up.data))
        self._groups, self._inverse = Groups(offsets, row_experts), inverse.view(ids.shape)
        self._weights = weights.flatten().float().index_select(0, slots.clamp(min=0))
        self._x = Rows(padded(x), tokens)
        dtype = gradient.dtype if layout_for(x.device).is_wide else x.dtype
        self._gradient = Rows(padded(gradient, dtype), tokens)
        self._found: dict[str, Tensor] = {}

    def _up_product(self, bias: Tensor | None) -> Tensor:
        scales = self._experts.tensors.get("up_static_scales")
        return self._experts.up.product(self._x.copied(), self._groups, bias, scales)

    def _unweighted(self) -> Tensor:
        """What a route's weight multiplies, if that is the input."""
        product = self._up_product(None)
        if lora := self._experts.lora("up"):
            add_low_rank(product, self._x, lora, self._groups)
        return product

    def _pre(self, unweighted: Tensor | None) -> Tensor:
        if (kept := self._kept.get("pre")) is not None:
            return padded(kept)[:, : self._experts.up.columns]
        bias = self._experts.pre_bias()
        if unweighted is None:
            return self._up_product(bias)
        pre = unweighted * self._weights[:, None]
        return padded(pre if bias is None else pre + bias[self._groups[1]], unweighted.dtype)

    def _thin(self, name: str, rank: int) -> Tensor:
        return padded(self._kept[name])[:, :rank]

    def _through_down(self, pre: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient of `pre`, and that of each row's weight less the down bias's share."""
        experts, groups, lora = self._experts, self._groups, self._experts.lora("down")
        inner_gradient = experts.down.transposed_product(self._gradient, groups.offsets)
        inner = None
        if lora:
            thin = add_low_rank(inner_gradient, self._gradient, lora.transposed(), groups)
            inner = new_rows(pre, *inner_gradient.shape)
        by_row = _native.allocate(weights.shape, torch.float32, pre.device, "output")
        rows = inner, by_row, pre, inner_gradient, weights, groups.offsets
        settings = int(experts.up.is_gated), ops.encoded(experts.activation)
        pre_gradient = call("activation_gradient", new_rows(pre, *pre.shape), *rows, *settings)
        if inner is not None:
            self._found["down_a"] = outer(thin, Rows(inner), groups)
            torch.mul(self._thin("down_thin", thin.shape[1]), weights[:, None], out=thin)
            self._found["down_b"] = outer(thin, self._gradient, groups).mT
        return pre_gradient, by_row

    def _through_up(self, pre_gradient: Tensor, wants_x: bool) -> None:
        experts, groups, given = self._experts, self._groups, Rows(pre_gradient)
        x, lora = self._x.values, experts.lora("up")
        if wants_x:
            rows = experts.up.transposed_product(given, groups.offsets)
        if lora:
            if not wants_x:  # Only the thin rows count, so the update gets a single output.
                rows, lora = (
                    new_rows(pre_gradient, given.total, 1),
                    lora._replace(a=lora.a[..., :1]),
                )
            thin = add_low_rank(rows, given, lora.transposed(), groups)
            self._found["up_a"] = outer(thin, self._x, groups)
            self._found["up_b"] = outer(self._thin("up_thin", thin.shape[1]), given, groups).mT
        if wants_x:
            out = _native.allocate(x.shape, rows.dtype, x.device, "output")
            self._found["x"] = call("sum_routes", out, rows, self._inverse)

    def _by_route(self, by_row: Tensor) -> Tensor:
        return by_row[self._inverse.clamp(min=0)].masked_fill_(self._inverse < 0, 0)

    def _weights_gradient(self, by_row: Tensor) -> Tensor:
        experts, ids, gradient = self._experts, self._ids, self._gradient.values
        if experts.down.quantizes_inputs:
            # A route's weight multiplied the product of rounded values, which is some percent from
            # that of h. So each route runs again, as a token of its own with the weight 1.
            x, routes = self._x.values.repeat_interleave(ids.shape[1], 0), ids.reshape(-1, 1)
            ones = torch.ones_like(routes, dtype=torch.float32)
            if "pre" in self._kept:
                outputs = adapted.Forward(experts)(x, routes, ones)
            else:
                tensors = tuple(map(experts.tensors.get, ops.EXPERTS))
                outputs = ops.layer(x, tensors, (experts.settings,), (), routes, ones)
            return (outputs.view(*ids.shape, -1).float() * gradient[:, None]).sum(2)
        if (bias := experts.tensors.get("down_bias")) is not None:
            shares = gradient.float() @ bias.float().T
            by_row = by_row + shares[self._x.gather, self._groups.row_experts]
        return self._by_route(by_row)

    def run(self, wanted: Collection[str]) -> dict[str, Tensor]:
        """At least those of "x", "weights" and `LORAS` that are wanted, in any float type."""
        if self._experts.weights_on_input:
            unweighted = self._unweighted()
            pre, ones = self._pre(unweighted), torch.ones_like(self._weights)
            pre_gradient, _ = self._through_down(pre, ones)
            self._found["weights"] = self._by_route((pre_gradient.float() * unweighted).sum(1))
            pre_gradient.mul_(self._weights[:, None])
        else:
            pre_gradient, by_row = self._through_down(self._pre(None), self._weights)
            if "weights" in wanted:
                self._found["weights"] = self._weights_gradient(by_row)
        self._through_up(pre_gradient, "x" in wanted)
        return self._found


def experts_gradients(
    experts: ExpertsParts,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gradient: Tensor,
    wanted: Collection[str],
) -> dict[str, Tensor]:
    if ids.numel():
        return Backward(experts, x, ids, weights, gradient).run(wanted)
    loras = {name: experts.tensors[name] for name in LORAS if name in experts.tensors}
    return {name: torch.zeros_like(t) for name, t in {"x": x, "weights": weights, **loras}.items()}
