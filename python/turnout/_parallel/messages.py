"""What travels for a token: its values, quantized where that changes no bit, and its routes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_CODES = {"int8": (torch.int8, 127.0), "fp8": (torch.float8_e4m3fn, 448.0)}
_ALIGNMENT = 16  # The GPU kernels read rows in place only at this alignment.


class Tokens(NamedTuple):
    x: Tensor  # [token, hidden]
    scales: Tensor  # [token, block], with no blocks if x is not quantized
    ids: Tensor  # [token, slot], local to the receiver, or -1
    weights: Tensor  # [token, slot]


def quantize_rows(x: Tensor, compute: str, block: int) -> tuple[Tensor, Tensor]:
    """The codes and scales of src/core/activation_scale.h, for each `block` inputs."""
    dtype, largest = _CODES[compute]
    tokens, hidden = x.shape
    count = -(-hidden // block)
    values = torch.nn.functional.pad(x.float(), (0, count * block - hidden))
    values = values.reshape(tokens, count, block)
    magnitudes = values.abs().amax(-1, keepdim=True)
    # On a GPU, torch would multiply by the reciprocal of a plain number, which rounds differently.
    scales = magnitudes.clamp(min=2.0**-100) / torch.full_like(magnitudes, largest)
    scales = scales.masked_fill(~magnitudes.isfinite(), torch.nan)
    codes = (values * scales.reciprocal()).nan_to_num(0.0).clamp(-largest, largest)
    codes = codes.round() if compute == "int8" else codes
    return codes.flatten(1)[:, :hidden].to(dtype), scales[..., 0]


class MessageLayout:
    """Puts a token's fields side by side in one row of bytes, so one collective moves them all."""

    def __init__(self, example: Sequence[Tensor]) -> None:
        self._fields: list[tuple[slice, torch.dtype]] = []
        end = 0
        for field in example:
            start = end + -end % field.element_size()
            end = start + field.shape[1] * field.element_size()
            self._fields.append((slice(start, end), field.dtype))
        self.row_bytes = end + -end % _ALIGNMENT

    def view(self, rows: Tensor) -> Tokens:
        """Shares memory with `rows`, which is uint8 [message, row_bytes]."""
        return Tokens(*(rows[:, place].view(dtype) for place, dtype in self._fields))

    def write(self, tokens: Tokens) -> Tensor:
        rows = tokens.x.new_zeros((len(tokens.x), self.row_bytes), dtype=torch.uint8)
        for target, field in zip(self.view(rows), tokens, strict=True):
            target.copy_(field)
        return rows
