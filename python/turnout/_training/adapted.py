"""The forward pass of experts with LoRA, and the ops that wrap it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from turnout import _native
from turnout._dispatch import ops
from turnout._dispatch.registry import define, needs_dispatcher
from turnout._training.native import (
    Groups,
    Lora,
    Rows,
    add_low_rank,
    between_type,
    call,
    new_rows,
    padded,
    padded_width,
)
from turnout._training.parts import ExpertsParts, LayerParts, Named, Routing


def _kept_widths(experts: ExpertsParts) -> list[int]:
    """Of the rows that `parts.KEPT` names."""
    loras = experts.lora("up"), experts.lora("down")
    return [experts.up.columns, *(0 if lora is None else lora.a.shape[1] for lora in loras)]


class Forward:
    """Marshals the experts once. With `routing`, a call takes logits and not ids and weights."""

    def __init__(
        self, experts: ExpertsParts, routing: Routing | None = None, bias: Tensor | None = None
    ) -> None:
        loras = (experts.lora(name) for name in ("up", "down"))
        self._factors = [t for lora in loras for t in (lora.laid_out() if lora else (None, None))]
        settings = () if routing is None else (ops.marshal(*routing.integers, routing.scale),)
        tensors = map({**experts.tensors, "up_bias": None, "gate_bias": None}.get, ops.EXPERTS)
        self._rest = experts.pre_bias(), ops.encoded(experts.settings, *settings), *tensors, bias

    def __call__(
        self,
        x: Tensor,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
        logits: Tensor | None = None,
        addend: Tensor | None = None,
        kept: Iterable[Tensor | None] = (None, None, None),
    ) -> Tensor:
        out = _native.allocate(x.shape, x.dtype, x.device, "output")
        inputs = padded(x), ids, weights, logits, addend
        return call("adapted_experts", out, *inputs, *self._factors, *kept, *self._rest)


def _kept_rows(x: Tensor, named: Named, parts: LayerParts, keeps: bool) -> int:
    top_k = named["ids"].shape[1] if parts.routing is None else parts.routing.integers[0]
    return x.shape[0] * top_k if keeps else 0


def _adapted(
    x: Tensor, tensors: list[Tensor], names: str, settings: str, keeps: bool
) -> tuple[Tensor, ...]:
    """The output, and then the kept rows with their padding."""
    named = dict(zip(names.split(), tensors, strict=True))
    parts = LayerParts(named, settings)
    if parts.router is not None:
        named["logits"] = parts.router.logits(x, named.get("router_bias"))
    rows, widths = _kept_rows(x, named, parts, keeps), _kept_widths(parts.experts)
    room = [new_rows(x, rows, padded_width(width), dtype=between_type(x)) for width in widths]
    kept = (each[:, :n] if keeps and n else None for each, n in zip(room, widths, strict=True))
    ids, weights, logits, addend = map(named.get, ("ids", "weights", "logits", "addend"))
    forward = Forward(parts.experts, parts.routing, named.get("bias"))
    return forward(x, ids, weights, logits, addend, kept), *room


def _fake_adapted(x: Tensor, tensors: list[Tensor], names: str, settings: str, keeps: bool) -> Any:
    named = dict(zip(names.split(), tensors, strict=True))
    parts = LayerParts(named, settings)
    rows, widths = _kept_rows(x, named, parts, keeps), _kept_widths(parts.experts)
    room = (x.new_empty(rows, padded_width(width), dtype=between_type(x)) for width in widths)
    return x.new_empty(x.shape), *room


adapted_op = define(
    "_adapted(Tensor x, Tensor[] tensors, str names, str settings, bool keeps) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _adapted,
    _fake_adapted,
)


def adapted_layer(x: Tensor, named: Named, settings: str) -> Tensor:
    """As `ops.layer`, for `x` [tokens, hidden], with `parts.LORAS` and no shared expert."""
    tensors = list(named.values())
    keeps = torch.is_grad_enabled() and any(each.requires_grad for each in (x, *tensors))
    run = adapted_op if needs_dispatcher(x, *tensors) else _adapted
    return run(x, tensors, " ".join(named), settings, keeps)[0]


def _update(
    rows: Tensor, a: Tensor, b: Tensor, offsets: Tensor, row_experts: Tensor
) -> tuple[Tensor, Tensor]:
    out = new_rows(rows, len(rows), b.shape[1], dtype=between_type(rows)).zero_()
    thin = add_low_rank(out, Rows(padded(rows)), Lora(a, b), Groups(offsets, row_experts))
    return out.to(rows.dtype).contiguous(), thin.contiguous()


# `rows @ a.T @ b.T` for each expert's rows, and `rows @ a.T`.
update_op = define(
    "_update(Tensor rows, Tensor a, Tensor b, Tensor offsets, Tensor row_experts) "
    "-> (Tensor, Tensor)",
    _update,
    lambda rows, a, b, *_: (
        rows.new_empty(rows.shape[0], b.shape[1]),
        rows.new_empty(rows.shape[0], a.shape[1], dtype=between_type(rows)),
    ),
)
