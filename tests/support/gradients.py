"""Gradients from a back end, and from FP64 autograd on the dequantized weights."""

import torch

import turnout
from support.layers import ACTIVATIONS
from turnout import _reference
from turnout._layers.adapted import AdaptedExperts
from turnout._training.native import Lora

TOLERANCE = 0.02


def gradients(function, gradient, **inputs):
    """Of `function(**inputs)`, with its output under "y"."""
    with torch.enable_grad():
        inputs = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
        y = function(**inputs)
        found = torch.autograd.grad(y, list(inputs.values()), gradient.to(y.dtype))
    return dict(zip(inputs, found, strict=True), y=y.detach())


def exact_gradients(function, gradient, **inputs):
    return gradients(function, gradient, **{name: t.double() for name, t in inputs.items()})


def random_factors(layer, rank, dtype, roles=("up", "down")):
    """By the names that `adapted` and `exact_experts` take."""
    sizes = {"up": (layer.inner, layer.hidden), "down": (layer.hidden, layer.inner)}
    factors = {}
    for role in roles:
        outputs, inputs = sizes[role]
        factors[f"{role}_a"] = torch.randn(layer.experts, rank, inputs) * inputs**-0.5
        for name in (role, "gate") if role == "up" and "gate" in layer.parts else (role,):
            factors[f"{name}_b"] = torch.randn(layer.experts, outputs, rank) * (2 * rank) ** -0.5
    return {name: factor.to(dtype) for name, factor in factors.items()}


def _loras(factors):
    roles = (name.removesuffix("_b") for name in factors if name.endswith("_b"))
    return {r: Lora(factors[f"{r.replace('gate', 'up')}_a"], factors[f"{r}_b"]) for r in roles}


def adapted(experts: turnout.Experts, factors):
    return AdaptedExperts(experts, _loras(factors)) if factors else experts


def exact_experts(layer, x, ids, weights, rounds=True, **factors):
    """In FP64. Rounding to 8 bits passes its gradient straight through."""
    parts, loras, compute = layer.parts, _loras(factors), layer.format.compute
    on_input = parts.get("weights_on_input", False)

    def project(role, expert, rows, weight=1):
        rounded = rows
        if compute and rounds and len(rows):
            scales = parts.get(f"{role.replace('gate', 'up')}_static_scales")
            block = 32 if compute == "int8_group" else layer.format.block
            source = rows.detach().to(torch.bfloat16 if role == "down" else torch.float32)
            scale = None if scales is None else scales[expert]
            codes = _reference.quantize_rows(source, compute, block, scale)
            rounded = rows + (_reference.dequantize_rows(*codes, block) - rows).detach()
        y = rounded @ _reference.matrix(parts[role], expert).T
        if role in loras:
            y = y + rows @ loras[role].a[expert].T @ loras[role].b[expert].T
        bias = parts.get(f"{role}_bias")
        return y * weight + (0 if bias is None else bias[expert].double())

    y, roles = torch.zeros_like(x), [role for role in ("gate", "up") if role in parts]
    for expert in range(layer.experts):
        tokens, slots = (ids == expert).nonzero().T
        weight = weights[tokens, slots, None]
        pre = (project(role, expert, x[tokens], weight if on_input else 1) for role in roles)
        out = project("down", expert, ACTIVATIONS[layer.activation](*pre))
        y = y.index_add(0, tokens, out if on_input else out * weight)
    return y
