"""vLLM's activations as Turnout's."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from turnout._base.arguments import choose
from turnout._layers.activation import NAMED, Activation

_PLAIN = {name: NAMED[name] for name in ("silu", "gelu", "gelu_tanh", "relu2")}
_KNOWN = (
    _PLAIN
    | {f"{name}_no_mul": activation for name, activation in _PLAIN.items()}
    | {"swigluoai": NAMED["oai"], "swigluoai_uninterleave": NAMED["oai"]}
    | {"swiglustep": NAMED["step"], "situ": NAMED["situ"]}
)
# A cap this far out leaves every value as it is, to within rounding.
_NO_SOFTCAP = 2.0**40


def name_of(activation: Any) -> str:
    """From a `MoEActivation` or its value."""
    name = getattr(activation, "value", activation)
    choose("activation", name, _KNOWN)
    return str(name)


def is_gated(name: str) -> bool:
    return not name.endswith("_no_mul")


def halves(name: str, rows: int) -> dict[str, slice]:
    """Where a stacked `w1` has each role."""
    if not is_gated(name):
        return {"up": slice(None)}
    if name == "swigluoai":
        return {"gate": slice(0, None, 2), "up": slice(1, None, 2)}
    return {"gate": slice(rows // 2), "up": slice(rows // 2, None)}


def translate(
    name: str,
    limit: float | None = None,
    alpha: float | None = None,
    beta: float | None = None,
    softcaps: tuple[float | None, float | None] = (None, None),
) -> Activation:
    """Each parameter counts only where it does in vLLM's `apply_moe_activation`."""
    activation = _KNOWN[name]
    if name == "situ":
        gate, up = softcaps
        if gate is None:
            raise ValueError(
                "activation 'situ' needs activation_situ_beta; use a layer that has it"
            )
        return replace(
            activation, gate_softcap=gate, up_softcap=up if up and up > 0 else _NO_SOFTCAP
        )
    if name == "swigluoai_uninterleave":
        if limit is None:
            raise ValueError(f"activation {name!r} needs a clamp limit; give one")
        activation = replace(
            activation, alpha=1.0 if alpha is None else alpha, up_offset=beta or 0.0
        )
    if limit is None:
        return activation
    if name in ("silu", "swigluoai_uninterleave"):
        return replace(activation, gate_limit=limit, up_limit=limit)
    return (
        replace(activation, output_limit=limit, up_limit=limit)
        if name == "swiglustep"
        else activation
    )


def evaluate(activation: Activation, gate: Tensor | None, up: Tensor) -> Tensor:
    """The formula of `Activation` in torch, for experts that cannot run fused."""
    g, u = (up if gate is None else gate).float().clamp(max=activation.gate_limit), up.float()
    if activation.kind == "silu":
        g = g * torch.sigmoid(activation.alpha * g)
    elif activation.kind == "relu2":
        g = g.relu().square()
    elif activation.kind == "situ":
        g = activation.gate_softcap * torch.tanh(g / activation.gate_softcap) * g.sigmoid()
        u = activation.up_softcap * torch.tanh(u / activation.up_softcap)
    else:
        g = functional.gelu(g, approximate="tanh" if activation.kind == "gelu_tanh" else "none")
    if math.isfinite(activation.output_limit):
        g = g.clamp(max=activation.output_limit)
    if gate is not None:
        g = g * (u.clamp(-activation.up_limit, activation.up_limit) + activation.up_offset)
    return g.to(up.dtype)
