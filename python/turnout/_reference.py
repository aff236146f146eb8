"""The layer in plain FP64 torch, for checking the back ends. It calls none of their code."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from turnout._weights.quantized import QuantizedWeight

# The worst row's allowed error against FP64 over the dequantized weights, by `compute`.
ROW_TOLERANCE = {None: 0.015, "int8": 0.06, "int8_group": 0.03, "fp8": 0.11}


class Plan(NamedTuple):
    counts: Tensor
    offsets: Tensor
    packed_token: Tensor
    packed_expert: Tensor
    packed_slot: Tensor
    inverse: Tensor


def _best_first(keys: Tensor) -> Tensor:
    """Column indices by falling key. Ties keep their order and NaN comes after -inf."""
    missing = keys.isnan()
    order = keys.masked_fill(missing, -torch.inf).argsort(dim=-1, descending=True, stable=True)
    return order.gather(-1, missing.gather(-1, order).byte().argsort(dim=-1, stable=True))


def _scores(logits: Tensor, scoring: str) -> Tensor:
    missing = logits.isnan()
    logits = logits.masked_fill(missing, -torch.inf)
    if scoring == "sigmoid":
        return logits.sigmoid()
    if scoring == "sqrt_softplus":
        return functional.softplus(logits).sqrt()
    largest = logits.amax(-1, keepdim=True)
    powers = torch.where(logits == largest, 1.0, (logits - largest).exp()).masked_fill(missing, 0)
    return powers / powers.sum(-1, keepdim=True).clamp_min(1)


def _in_best_groups(keys: Tensor, num_groups: int, top_groups: int, summed: int) -> Tensor:
    """Marks the experts of the groups whose `summed` best keys have the largest sums."""
    groups = keys.unflatten(-1, (num_groups, -1))
    merit = groups.gather(-1, _best_first(groups)[..., :summed]).sum(-1)
    kept = torch.zeros_like(merit, dtype=torch.bool)
    kept.scatter_(-1, _best_first(merit)[..., :top_groups], True)
    return kept.repeat_interleave(groups.shape[-1], dim=-1)


def route(
    logits: Tensor,
    top_k: int,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """int64 ids and FP64 weights. Keys are rounded to FP32, which decides what is a tie."""
    logits = logits.double()
    scores = _scores(logits, scoring)
    if scoring == "softmax" and bias is None and num_groups == 1:
        keys = logits
    else:
        keys = scores.float() if bias is None else scores.float() + bias.float()
        keys = keys.masked_fill(logits.isnan(), torch.nan)
    order = _best_first(keys)
    if num_groups > 1:
        allowed = _in_best_groups(keys, num_groups, top_groups, 1 if bias is None else 2)
        order = order.gather(-1, (~allowed).gather(-1, order).byte().argsort(dim=-1, stable=True))
    ids = order[..., :top_k]
    weights = scores.gather(-1, ids)
    if renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return ids, weights * scale


def plan(ids: Tensor, num_experts: int) -> Plan:
    """The packed order of `ids` [T, k], by a stable sort."""
    flat = ids.flatten().long()
    valid = (flat >= 0) & (flat < num_experts)
    experts, routes = torch.where(valid, flat, num_experts).sort(stable=True)
    counts = torch.bincount(experts, minlength=num_experts + 1)[:num_experts]
    used = experts < num_experts
    parts = (
        counts,
        functional.pad(counts.cumsum(0), (1, 0)),
        torch.where(used, routes // ids.shape[-1], -1),
        torch.where(used, experts, -1),
        torch.where(used, routes, -1),
        torch.where(valid, routes.argsort(), -1),
    )
    return Plan(*(part.int() for part in parts))


def _quantize_groups(x: Tensor) -> tuple[Tensor, Tensor]:
    width = x.shape[-1]
    groups = functional.pad(x.float(), (0, -width % 32)).unflatten(-1, (-1, 32))
    magnitude = groups.abs().amax(-1, keepdim=True)
    is_negative = (groups == -magnitude).any(-1, keepdim=True)
    scales = magnitude.clamp_min(2.0**-100) / torch.where(is_negative, 128, -128)
    scales = scales.masked_fill(~magnitude.isfinite(), torch.nan)
    codes = (groups * scales.reciprocal()).clamp(max=127).round().to(torch.int8)
    return codes.flatten(-2)[..., :width].contiguous(), scales.squeeze(-1)


def quantize_rows(
    x: Tensor, compute: str, block: int | None = None, static_scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """8-bit codes [rows, K] and FP32 scales [rows, blocks], as src/core/activation_scale.h says."""
    if compute == "int8_group":
        return _quantize_groups(x)
    largest = 127.0 if compute == "int8" else 448.0
    width = x.shape[-1]
    block = block or width
    blocks = functional.pad(x.float(), (0, -width % block)).unflatten(-1, (-1, block))
    magnitude = blocks.abs().amax(-1, keepdim=True)
    if static_scale is None:
        # Divided in FP64 because torch may turn an FP32 division by a constant into a multiply.
        scales = (magnitude.clamp_min(2.0**-100).double() / largest).float()
        scales = scales.masked_fill(~magnitude.isfinite(), torch.nan)
    else:
        scales = static_scale.float().expand_as(magnitude)
    codes = (blocks * scales.reciprocal()).clamp(-largest, largest).flatten(-2)[..., :width]
    codes = codes.round().to(torch.int8) if compute == "int8" else codes.to(torch.float8_e4m3fn)
    return codes.contiguous(), scales.squeeze(-1)


def dequantize_rows(codes: Tensor, scales: Tensor, block: int | None = None) -> Tensor:
    """The FP64 values of what `quantize_rows` returned."""
    width = codes.shape[-1]
    return codes.double() * scales.double().repeat_interleave(block or width, dim=-1)[..., :width]


def matrix(weight: Tensor | QuantizedWeight, expert: int) -> Tensor:
    """One expert's weights in FP64."""
    one = weight[expert]
    return (one if isinstance(one, Tensor) else one.dequantize()).double()


@dataclass(frozen=True)
class Experts:
    """Experts over dequantized weights. Activations stay in FP64 unless `compute` is given."""

    up: Tensor | QuantizedWeight
    down: Tensor | QuantizedWeight
    gate: Tensor | QuantizedWeight | None = None
    # Takes (gate, up), or (up) alone without a gate.
    activation: Callable[..., Tensor] = lambda gate, up=1.0: functional.silu(gate) * up
    up_bias: Tensor | None = None
    gate_bias: Tensor | None = None
    down_bias: Tensor | None = None
    weights_on_input: bool = False
    compute: str | None = None
    block: int | None = None
    up_static_scales: Tensor | None = None
    down_static_scales: Tensor | None = None

    def __call__(
        self, x: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None = None
    ) -> Tensor:
        """The FP64 output for `x` [T, H]. Only one expert is dequantized at a time."""
        ids = ids.long()
        if expert_map is not None:
            known = (ids >= 0) & (ids < len(expert_map))
            ids = torch.where(known, expert_map.long()[ids * known], -1)
        packed = plan(ids, self.up.shape[0])
        offsets = packed.offsets.tolist()
        route_weights = weights.double().reshape(-1, 1)
        y = torch.zeros(x.shape, dtype=torch.float64, device=x.device)
        for expert in packed.counts.nonzero().flatten().tolist():
            rows = slice(offsets[expert], offsets[expert + 1])
            tokens = packed.packed_token[rows].long()
            weight = route_weights[packed.packed_slot[rows].long()]
            y.index_add_(0, tokens, self._one_expert(expert, x[tokens].double(), weight))
        return y

    def _one_expert(self, expert: int, x: Tensor, route_weight: Tensor) -> Tensor:
        def project(rows: Tensor, weight: Tensor | QuantizedWeight, bias: Tensor | None) -> Tensor:
            result = rows @ matrix(weight, expert).T
            return result if bias is None else result + bias[expert].double()

        x = self._as_operand(x, self.up_static_scales, expert)
        if self.weights_on_input:
            x = x * route_weight
        up = project(x, self.up, self.up_bias)
        if self.gate is None:
            inner = self.activation(up)
        else:
            inner = self.activation(project(x, self.gate, self.gate_bias), up)
        if self.compute is not None:
            inner = inner.float() if self.compute == "int8_group" else inner.bfloat16()
            inner = self._as_operand(inner, self.down_static_scales, expert)
        y = project(inner, self.down, self.down_bias)
        return y if self.weights_on_input else y * route_weight

    def _as_operand(self, rows: Tensor, static_scales: Tensor | None, expert: int) -> Tensor:
        if self.compute is None:
            return rows
        static_scale = None if static_scales is None else static_scales[expert]
        codes, scales = quantize_rows(rows, self.compute, self.block, static_scale)
        return dequantize_rows(codes, scales, self.block)


def row_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """|actual - expected| / |expected| per row: infinite for NaN, or for a missed row of zeros."""
    distance = (actual.double() - expected).norm(dim=-1)
    errors = torch.where(distance == 0, 0.0, distance / expected.norm(dim=-1))
    return errors.nan_to_num(nan=torch.inf, posinf=torch.inf)


def sample_rows(rows: int, count: int, seed: int = 0) -> Tensor:
    """At most `count` distinct indices in rising order: the first, the last and random ones."""
    if rows <= count:
        return torch.arange(rows)
    inner = torch.randperm(rows - 2, generator=torch.Generator().manual_seed(seed))[: count - 2]
    return torch.cat([torch.tensor([0, rows - 1]), inner + 1]).sort().values
