"""Our weights in the plain layout from which every peer starts."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from turnout._weights.quantized import QuantizedWeight

# Takes x, logits and top-k.
Layer = Callable[[Tensor, Tensor, int], Tensor]

BLOCK = 128


class Matrices(NamedTuple):
    format: str
    codes: Tensor  # [expert, output, input], two inputs to a byte in the 4-bit formats
    scales: Tensor  # As in a QuantizedWeight; empty for bf16.
    inputs: int


def padded_size(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def _padded(tensor: Tensor, rows: int, columns: int, fill: int) -> Tensor:
    result = tensor.new_full((len(tensor), rows, columns), fill)
    result[:, : tensor.shape[1], : tensor.shape[2]] = tensor
    return result


def _pad(weight: Tensor | QuantizedWeight) -> Matrices:
    """Peers take quantized weights only in whole blocks, so the rest is filled with zeros."""
    if isinstance(weight, Tensor):
        return Matrices("bf16", weight, weight.new_empty(len(weight), 0), weight.shape[-1])
    outputs, inputs = map(padded_size, weight.shape[1:])
    code_columns, zero, scale_rows, scale_columns, one = {
        "int4": (inputs // 2, 0x88, outputs, inputs // BLOCK, 1),
        "mxfp4": (inputs // 2, 0, outputs, inputs // 32, 127),
        "fp8_block": (inputs, 0, outputs // BLOCK, inputs // BLOCK, 1),
        "fp8": (inputs, 0, outputs, 1, 1),
        "int8": (inputs, 0, outputs, 1, 1),
    }[weight.format]
    codes = _padded(weight.codes, outputs, code_columns, zero)
    scales = _padded(weight.scales, scale_rows, scale_columns, one)
    return Matrices(weight.format, codes, scales, inputs)


def stack(*weights: Tensor | QuantizedWeight) -> Matrices:
    """A new copy of the weights, with the outputs of each after those of the one before."""
    parts = [_pad(weight) for weight in weights]
    return parts[0]._replace(
        codes=torch.cat([part.codes for part in parts], dim=1),
        scales=torch.cat([part.scales for part in parts], dim=1),
    )
