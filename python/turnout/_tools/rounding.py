"""Chooses a weight's scales without data, and its codes for scales that are already chosen."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from turnout._checkpoint.encode import Scheme
from turnout._checkpoint.projection import E4M3, pack_halves
from turnout._weights.quantized import QuantizedWeight, format_table, quantize

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def steps_of(weight: QuantizedWeight) -> Tensor:
    """What each weight's level is multiplied by. A level is a code's value less its zero point."""
    steps = weight._spread(weight._rules.decode_scales(weight.scales))
    if weight.global_scales is not None:
        steps = steps * weight.global_scales[..., None, None]
    return steps.expand(weight.shape)


def zeros_of(weight: QuantizedWeight) -> Tensor | None:
    if weight.zeros is None:
        return None
    return weight._spread(weight.zeros.float()).expand(weight.shape)


def nearest_levels(exact: Tensor, code: str, zeros: Tensor | None) -> Tensor:
    """`exact` is in steps, and is overwritten. Only 4-bit integers may have zero points."""
    if code == "e4m3":
        return exact.clamp_(-448, 448).to(E4M3).float()
    if code == "e2m1":
        size = exact.abs().clamp_(max=6)
        spacing = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
        return size.div_(spacing).round_().mul_(spacing).copysign_(exact)
    if zeros is not None:
        return exact.round_().clamp_(-zeros, 15 - zeros)
    half = 8 if code == "uint4" else 128
    return exact.round_().clamp_(-half, half - 1)


def with_levels(weight: QuantizedWeight, levels: Tensor) -> QuantizedWeight:
    """One matrix, with the same scales and other codes."""
    rules, zeros = weight._rules, zeros_of(weight)
    if rules.code == "e2m1":
        sizes = torch.bucketize(levels.abs().contiguous(), levels.new_tensor(_E2M1))
        codes = pack_halves((sizes + 8 * (levels < 0)).byte())
    elif rules.code == "uint4":
        codes = pack_halves((levels + (8 if zeros is None else zeros)).byte())
    else:
        codes = levels.to(rules.code_type)
    return replace(weight, codes=codes.contiguous())


def round_weight(weight: Tensor, format: str, group_size: int, symmetric: bool) -> QuantizedWeight:
    """`weight` is [out, in]. `group_size` divides its inputs, or is 0."""
    result = quantize(weight, format, group_size, symmetric)
    if format != "int4" or not symmetric or result.scales.dtype == weight.dtype:
        return result
    # transformers dequantizes experts into their scales' type, so that must be the weight's.
    scales = result.scales.to(weight.dtype)
    result = replace(result, scales=scales.masked_fill(scales == 0, 1))
    return with_levels(result, nearest_levels(weight / steps_of(result), "uint4", None))


def round_together(weights: Sequence[Tensor], scheme: Scheme) -> list[QuantizedWeight]:
    """For matrices that an engine joins, as gate and up. vLLM keeps one global scale for both."""
    arguments = scheme.format, scheme.group_size, scheme.symmetric
    if not format_table()[scheme.format].has_global_scale:
        return [round_weight(weight, *arguments) for weight in weights]
    joined, rows = round_weight(torch.cat(list(weights)), *arguments), [len(w) for w in weights]
    parts = zip(joined.codes.split(rows), joined.scales.split(rows), strict=True)
    return [replace(joined, codes=codes, scales=scales) for codes, scales in parts]


class RelativeError:
    """|result - reference| / |reference|, over any number of tensors."""

    def __init__(self) -> None:
        self.difference = self.reference = 0.0

    def add(self, result: Tensor, reference: Tensor) -> None:
        self.difference += float((result.float() - reference).square_().sum())
        self.reference += float(reference.float().square().sum())

    @property
    def value(self) -> float:
        return float((self.difference / max(self.reference, 1e-60)) ** 0.5)
