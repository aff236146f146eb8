"""The portable form of each quantized format: its tensors' shapes and types, and their values."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from turnout._base.arguments import FLOAT_TYPES

GROUP_SIZES = (32, 64, 128)
FIELDS = ("codes", "scales", "zeros", "global_scales")


@dataclass(frozen=True)
class Format:
    code_type: torch.dtype
    scale_types: tuple[torch.dtype, ...] = FLOAT_TYPES
    codes_per_byte: int = 1
    zero: int | None = None  # Integer formats: the zero point when none is stored.
    block_inputs: int = 0  # The inputs that share a scale, where the format fixes that.
    block_outputs: int = 1

    def codes_shape(self, out_features: int, in_features: int) -> tuple[int, int]:
        return out_features, -(-in_features // self.codes_per_byte)

    def scales_shape(self, out_features: int, in_features: int, group_size: int) -> tuple[int, int]:
        inputs = self.block_inputs or group_size
        return -(-out_features // self.block_outputs), -(-in_features // inputs) if inputs else 1


FORMATS = {
    "int4": Format(torch.uint8, codes_per_byte=2, zero=8),
    "int8": Format(torch.int8, zero=0),
    "fp8": Format(torch.float8_e4m3fn),
    "fp8_block": Format(torch.float8_e4m3fn, block_inputs=128, block_outputs=128),
    "mxfp4": Format(torch.uint8, (torch.uint8,), codes_per_byte=2, block_inputs=32),
    "nvfp4": Format(torch.uint8, (torch.float8_e4m3fn,), codes_per_byte=2, block_inputs=16),
}


def check_group_size(format: str, group_size: int, in_features: int) -> int:
    """The group size as the C++ API spells it: 0 for a whole row, or where the format fixes it."""
    rules = FORMATS[format]
    if not isinstance(group_size, int):
        raise TypeError(f"group_size is {group_size!r}; pass an int")
    if rules.zero is not None and group_size in GROUP_SIZES:
        return group_size
    if group_size in ((0, rules.block_inputs) if rules.block_inputs else (0, -1, in_features)):
        return 0
    if rules.zero is not None:
        remedy = "use 32, 64, 128, or 0 for a whole row"
    elif rules.block_inputs:
        remedy = f"it always has {rules.block_inputs}, so leave group_size out"
    else:
        remedy = "its scales cover whole rows, so leave group_size out or use 'fp8_block'"
    raise ValueError(f"group_size {group_size} is not supported for {format}; {remedy}")


def decode_codes(format: str, codes: Tensor, in_features: int) -> Tensor:
    """float32 [..., in_features], before zero points and scales."""
    if FORMATS[format].codes_per_byte == 1:
        return codes.float()
    halves = torch.stack((codes & 15, codes >> 4), dim=-1).flatten(-2)[..., :in_features]
    if format == "int4":
        return halves.float()
    magnitudes = torch.tensor(
        [0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32, device=codes.device
    )
    return torch.cat((magnitudes, -magnitudes))[halves.int()]


def decode_scales(format: str, scales: Tensor) -> Tensor:
    return (scales.view(torch.float8_e8m0fnu) if format == "mxfp4" else scales).float()
