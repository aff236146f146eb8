"""Experts with LoRA. The factors multiply the routed rows, so no full update is ever formed."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from turnout._base.arguments import as_rows, as_rows_of
from turnout._dispatch import autocast, ops
from turnout._dispatch.registry import needs_dispatcher
from turnout._layers.moe import Experts, MoE
from turnout._training.adapted import Forward, adapted_layer
from turnout._training.native import Lora, layout_for
from turnout._training.parts import LayerParts

# By role: "gate", "up" and "down". A gate comes with up, and has the same `a`.
Loras = Mapping[str, Lora]


def _present(named: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in named.items() if tensor is not None}


class AdaptedExperts:
    """Is called as `experts` is. Gradients reach the tensors of `loras`."""

    def __init__(self, experts: Experts, loras: Loras) -> None:
        self._experts, self._loras = experts, loras
        self._factors: dict[torch.dtype, dict[str, Tensor]] = {}

    def _marshalled(self, dtype: torch.dtype) -> tuple[dict[str, Tensor], str]:
        """The factors are copied once into the kernels' form, so keep `self` only briefly."""
        if dtype not in self._factors:
            loras = dict(self._loras)
            factors: dict[str, Tensor] = {}
            if gate := loras.pop("gate", None):
                both = layout_for(gate.b.device).interleaved(gate.b, loras["up"].b, 1)
                loras["up"] = Lora(gate.a, both)
            for role, lora in loras.items():
                a, b = Lora(lora.a.to(dtype), lora.b.to(dtype)).with_padded_rank().dense()
                factors |= {f"{role}_a": a, f"{role}_b": b}
            self._factors[dtype] = factors
        tensors, settings = self._experts._marshalled()
        named = _present(dict(zip(ops.EXPERTS, tensors, strict=True)))
        return named | self._factors[dtype], " ".join(settings)

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        rows = as_rows("x", x)
        if wanted := autocast.is_on() and autocast.type_for(x):
            rows = rows.to(self._experts._required_type() or wanted)
        named, settings = self._marshalled(rows.dtype)
        named |= {"ids": as_rows_of("ids", ids, x), "weights": as_rows_of("weights", weights, x)}
        y = adapted_layer(rows, named, settings).view(x.shape)
        return y.to(wanted) if wanted else y

    def within(self, layer: MoE, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        """`layer` with these experts, for one generation's inputs of `dtype`."""
        named, settings = self._marshalled(dtype)
        own = {"bias": "bias", "router_bias": "router_bias", "router": "_router"}
        named |= _present({name: layer._buffers[buffer] for name, buffer in own.items()})
        settings = " ".join((settings, layer._settings["options"], layer._settings["_router"]))
        parts, shared = LayerParts(named, settings), layer._modules.get("shared")
        forward, router = Forward(parts.experts, parts.routing, named.get("bias")), parts.router
        assert router is not None

        def run(x: Tensor) -> Tensor:
            rows, addend = x.flatten(0, -2), None if shared is None else layer._addend(shared, x)
            if needs_dispatcher():
                given = named if addend is None else {**named, "addend": addend}
                return adapted_layer(rows, given, settings).view(x.shape)
            logits = router.logits(rows, named.get("router_bias"))
            return forward(rows, logits=logits, addend=addend).view(x.shape)

        return run
