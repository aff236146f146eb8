"""Round to nearest, after a search for how much of each group's range to clip."""

from dataclasses import replace

import torch
from torch import Tensor

from turnout._checkpoint.projection import pack_halves
from turnout._weights.quantized import QuantizedWeight, quantize

# The shares of a group's range that are tried. Clipping gains floating-point codes nothing.
SHARES = {"int4": (1.0, 0.95, 0.9, 0.85, 0.8, 0.7), "int8": (1.0, 0.98, 0.95)}
# Rows are searched this many weights at a time, which stay in the cache for all shares.
CHUNK = 1 << 16


def _clip(groups: Tensor, format: str, symmetric: bool) -> Tensor:
    """Clamps each row to the range whose codes, as `quantize` picks them, lose least."""
    low, high = groups.amin(1, keepdim=True).clamp(max=0), groups.amax(1, keepdim=True).clamp(min=0)
    top = 15 if format == "int4" else 255
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    step = (high - low).clamp(min=1e-30) / (254 if symmetric and format == "int8" else top)
    zero = (top + 1) // 2 if symmetric else (-low / step).round()
    steps, errors = groups / step, []
    for share in SHARES[format]:
        exact = steps / share
        codes = exact.round().clamp_(-zero, top - zero)  # type: ignore[arg-type]
        errors.append(codes.sub_(exact).norm(dim=1) * share)
    best = groups.new_tensor(SHARES[format])[torch.stack(errors, dim=1).argmin(1), None]
    return groups.clamp(low * best, high * best)


def round_weight(weight: Tensor, format: str, group_size: int, symmetric: bool) -> QuantizedWeight:
    """`weight` is [out, in]. `group_size` divides its inputs, or is 0."""
    if format not in SHARES:
        return quantize(weight, format)
    groups = weight.reshape(-1, group_size or weight.shape[1])
    chunks = groups.split(max(1, CHUNK // groups.shape[1]))
    clipped = [_clip(chunk.float(), format, symmetric).to(weight.dtype) for chunk in chunks]
    result = quantize(torch.cat(clipped).view(weight.shape), format, group_size, symmetric)
    if format == "int8" or not symmetric:
        return result
    # transformers dequantizes experts into their scales' type, so that must be the weight's.
    scales = result.scales.to(weight.dtype)
    scales = scales.masked_fill(scales == 0, 1)
    # The lowest code lies half a step outside a symmetric range, so clipped weights could miss it.
    steps = groups / scales.float().view(-1, 1)
    codes = steps.round_().add_(8).clamp_(0, 15).byte().view(weight.shape)
    return replace(result, codes=pack_halves(codes), scales=scales)


class RelativeError:
    """|result - reference| / |reference|, over any number of tensors."""

    def __init__(self) -> None:
        self.difference = self.reference = 0.0

    def add(self, result: Tensor, reference: Tensor) -> None:
        self.difference += float((result.float() - reference).square().sum())
        self.reference += float(reference.float().square().sum())

    @property
    def value(self) -> float:
        return float((self.difference / max(self.reference, 1e-60)) ** 0.5)
