"""vLLM's `fused_experts`, and its activations as Turnout's."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from turnout._base.arguments import check_tensor, choose
from turnout._base.devices import has_fp8
from turnout._layers.activation import NAMED, Activation
from turnout._layers.moe import Experts
from turnout._parallel.split import output_step, take_outputs
from turnout._weights.quantized import QuantizedWeight, Weight, as_stack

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
    if name == "swiglustep":
        return replace(activation, output_limit=limit, up_limit=limit)
    return activation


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


def _weight(codes: Weight, scales: Tensor | None, zeros: Tensor | None, config: Any) -> Weight:
    """From the tensors that vLLM's own function takes."""
    if scales is None or not isinstance(codes, Tensor):
        return codes
    block = config.block_shape
    if config.use_int4_w4a16:
        if zeros is not None:  # Two outputs to a byte.
            zeros = torch.stack((zeros & 15, zeros >> 4), dim=2).flatten(1, 2)
        return QuantizedWeight(
            "int4", codes, scales, zeros=zeros, group_size=block[1] if block else 0
        )
    format = {torch.int8: "int8", torch.float8_e4m3fn: "fp8"}.get(codes.dtype)
    if format == "fp8" and block == [128, 128]:
        return QuantizedWeight("fp8_block", codes, scales)
    if format is None or block is not None or zeros is not None:
        raise ValueError(
            f"quant_config has {config.weight_quant_dtype} weights in blocks of {block}, which "
            "fused_experts does not read; pass w1 and w2 as turnout.QuantizedWeight"
        )
    return QuantizedWeight(format, codes, scales.reshape(len(codes), -1, 1))


def _rows(name: str, weight: Weight, rows: slice) -> Weight:
    chosen = range(weight.shape[-2])[rows]
    if chosen.step == 1 and chosen.start % output_step(weight) == 0:
        return take_outputs(weight, chosen)
    if output_step(weight) > 1:
        raise ValueError(
            f"{name} has blocks of scales that span both gate and up; build turnout.Experts from "
            "separate weights"
        )
    return take_outputs(weight, torch.tensor(chosen, device=weight.device))


def split_roles(activation: str, w1: Weight, bias: Tensor | None) -> dict[str, Any]:
    """The arguments of `Experts` that a stacked `w1` and its bias hold."""
    parts: dict[str, Any] = {}
    for role, rows in halves(activation, w1.shape[-2]).items():
        parts[role] = _rows("w1", w1, rows)
        parts[f"{role}_bias"] = None if bias is None else bias[..., rows]
    return parts


def _arguments(w1: Weight, w2: Weight, name: str, config: Any) -> dict[str, Any]:
    if config is None:
        parts = split_roles(name, as_stack("w1", w1), None)
        return parts | {"down": w2, "activation": translate(name)}
    computes = {None: None, torch.int8: "int8", torch.float8_e4m3fn: "fp8"}
    if config.quant_dtype not in computes:
        raise ValueError(
            f"quant_config quantizes activations to {config.quant_dtype}; use int8, FP8 or none"
        )
    w1 = as_stack("w1", _weight(w1, config.w1_scale, config.w1_zp, config))
    clamps = config.gemm1_clamp_limit, config.gemm1_alpha, config.gemm1_beta
    arguments = split_roles(name, w1, config.w1_bias) | {
        "down": _weight(w2, config.w2_scale, config.w2_zp, config),
        "down_bias": config.w2_bias,
        "activation": translate(name, *clamps),
    }
    compute = computes[config.quant_dtype]
    if compute == "fp8" and not has_fp8(w1.device):
        return arguments
    arguments["compute"] = compute
    for role, scale in (("up", config.a1_scale), ("down", config.a2_scale)):
        if scale is not None:
            arguments[f"{role}_static_scales"] = scale.float().flatten().expand(w1.shape[0])
    return arguments


def fused_experts(
    hidden_states: Tensor,
    w1: Weight,
    w2: Weight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: Any = "silu",
    apply_router_weight_on_input: bool = False,
    global_num_experts: int = -1,
    expert_map: Tensor | None = None,
    quant_config: Any = None,
) -> Tensor:
    """As vLLM's: `w1` is [experts, gate then up, hidden], and weights come before ids.

    It packs `w1` and `w2` at every call, so build `turnout.Experts` for weights used twice.
    """
    entries = None if expert_map is None else len(check_tensor("expert_map", expert_map))
    if entries is not None and global_num_experts not in (-1, entries):
        raise ValueError(
            f"global_num_experts is {global_num_experts}, but expert_map has {entries} "
            "entries; give one for each global expert"
        )
    arguments = _arguments(w1, w2, name_of(activation), quant_config)
    experts = Experts(**arguments, weights_on_input=apply_router_weight_on_input)
    result: Tensor = experts(hidden_states, topk_ids, topk_weights, expert_map)
    return result
