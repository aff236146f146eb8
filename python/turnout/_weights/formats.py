"""A row of the format table, src/core/formats.h, and what follows from it for tensors.

The rows come from the compiled library: see `format_table` in quantized.py. Values are decoded
here in plain torch or by the gguf package, so that the FP64 reference shares no arithmetic with
the kernels.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

# The float types by their values in turnout::DType.
TYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


def import_gguf() -> Any:
    try:
        import gguf
    except ModuleNotFoundError as error:
        raise ImportError("GGUF needs the gguf package; install 'turnout[gguf]'") from error
    return gguf


def format_of(dtype: torch.dtype) -> str:
    """A float weight's format has the name of its type."""
    return str(dtype).removeprefix("torch.")


FLOAT_FORMATS = {format_of(dtype): dtype for dtype in TYPE_CODES}


@dataclass(frozen=True)
class Compute:
    """How a compute type quantizes the activations that meet one format."""

    number: int  # In turnout::Compute.
    group: int  # The inputs that share a scale, or 0 for a whole row.
    needs_per_channel: bool  # Only for weights with whole-row scales and no zero points.
    takes_given_scales: bool
    takes_static_scales: bool


@dataclass(frozen=True)
class Format:
    """turnout::FormatInfo explains the fields."""

    name: str
    number: int  # In turnout::Format.
    code: str
    code_bits: int
    code_type: torch.dtype
    scale: str
    scale_types: tuple[torch.dtype, ...]
    group_sizes: tuple[int, ...]
    block_inputs: int
    block_outputs: int
    has_zero_point: bool
    default_zero: int
    has_global_scale: bool
    runs_on_gpu: bool
    quantizes_per_tensor: bool
    gguf_type: str  # Empty for the other formats.
    block_bytes: int  # Of one of GGUF's blocks.
    float16_offsets: tuple[int, ...]  # Of the scales of that type within a block.
    computes: dict[str | None, Compute]  # None is native compute.

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> Format:
        """From an item of the list that the binding's `format_table` writes. Flags are 0 or 1."""
        scale_type, sizes = getattr(torch, row.pop("scale_type")), row["group_sizes"]
        computes = {name: Compute(**fields) for name, fields in row["computes"].items()}
        converted = {
            "code_type": getattr(torch, row["code_type"]),
            "scale_types": tuple(TYPE_CODES) if row["scale"] == "floats" else (scale_type,),
            "group_sizes": tuple(1 << i for i in range(sizes.bit_length()) if sizes >> i & 1),
            "computes": {None: computes.pop("native"), **computes},
        }
        return cls(**row | converted)

    @property
    def codes_per_byte(self) -> int:
        return 8 // self.code_bits

    def codes_shape(self, out_features: int, in_features: int) -> tuple[int, int]:
        if self.gguf_type:
            return out_features, in_features // self.block_inputs * self.block_bytes
        return out_features, -(-in_features // self.codes_per_byte)

    def inputs_in(self, columns: int) -> int:
        """Of a row of codes with that many elements."""
        if not self.gguf_type:
            return columns * self.codes_per_byte
        if columns % self.block_bytes:
            raise ValueError(
                f"a row has {columns} bytes; in {self.gguf_type} it is made of blocks of "
                f"{self.block_bytes}, so check the type"
            )
        return columns // self.block_bytes * self.block_inputs

    def scales_shape(self, out_features: int, in_features: int, group_size: int) -> tuple[int, int]:
        if self.gguf_type:
            return out_features, 0
        inputs = self.block_inputs or group_size
        return -(-out_features // self.block_outputs), -(-in_features // inputs) if inputs else 1

    def check_group_size(self, group_size: int, in_features: int) -> int:
        """The group size as C++ spells it: 0 for a whole row, or where the format fixes it."""
        if not isinstance(group_size, int):
            raise TypeError(f"group_size is {group_size!r}; pass an int")
        if group_size in self.group_sizes:
            return group_size
        if group_size in ((0, self.block_inputs) if self.block_inputs else (0, -1, in_features)):
            return 0
        if self.group_sizes:
            remedy = f"use {', '.join(map(str, self.group_sizes))}, or 0 for a whole row"
        elif self.block_inputs:
            remedy = f"it always has {self.block_inputs}, so leave group_size out"
        else:
            remedy = "its scales cover whole rows, so leave group_size out or use 'fp8_block'"
        raise ValueError(f"group_size {group_size} is not supported for {self.name}; {remedy}")

    def decode_codes(self, codes: Tensor, in_features: int) -> Tensor:
        """float32 [..., in_features], before zero points and scales."""
        if self.code_bits == 4:
            codes = torch.stack((codes & 15, codes >> 4), dim=-1).flatten(-2)[..., :in_features]
        if self.code in ("uint4", "int8", "e4m3"):
            return codes.float()
        if self.code == "e2m1":
            values = codes.new_tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32)
            return torch.cat((values, -values))[codes.int()]
        raise NotImplementedError(f"{self.name} has {self.code} codes, which have no decoder")

    def decode_blocks(self, blocks: Tensor) -> Tensor:
        """The float32 values of rows of GGUF's blocks, by the library that defines them."""
        gguf = import_gguf()
        rows = blocks.cpu().contiguous().numpy()
        with numpy.errstate(all="ignore"):  # Scales may be infinite, as in any other format.
            values = gguf.dequantize(rows, gguf.GGMLQuantizationType[self.gguf_type])
        return torch.from_numpy(values).to(blocks.device)

    def has_finite_scales(self, rows: Tensor) -> bool:
        """For rows of GGUF's blocks."""
        blocks = rows.unflatten(-1, (-1, self.block_bytes))
        if self.gguf_type == "MXFP4":
            return not (blocks[..., 0] == 0xFF).any()
        return not any((blocks[..., at + 1] & 0x7C == 0x7C).any() for at in self.float16_offsets)

    def decode_scales(self, scales: Tensor) -> Tensor:
        return (scales.view(torch.float8_e8m0fnu) if self.scale == "e8m0" else scales).float()
