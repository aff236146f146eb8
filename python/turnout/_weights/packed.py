"""Weights in the layout that the kernels read."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor

from turnout._base.arguments import check_device, check_tensor
from turnout._weights import layout as _layout
from turnout._weights.layout import Layout
from turnout._weights.quantized import QuantizedWeight
from turnout._weights.spec import Weight, as_stack


class PackedWeight:
    """What `prepack` returns. The layout is private: copies on disk hold the unpacked weight."""

    def __init__(self, data: Tensor, layout: Layout, stacked: bool, bare_codes: bool) -> None:
        self._data = data
        self._layout = layout
        self._integers = layout.integers()
        self._stacked = stacked
        self._bare_codes = bare_codes

    @property
    def format(self) -> str:
        """The quantized format, or "float32", "bfloat16" or "float16"."""
        return self._layout.specs[0].format

    @property
    def compute(self) -> str | None:
        return self._layout.compute

    @property
    def shape(self) -> torch.Size:
        """Of the weight that went in."""
        spec = self._layout.specs[0]
        matrix = spec.out_features, spec.in_features
        return torch.Size((spec.experts, *matrix) if self._stacked else matrix)

    @property
    def device(self) -> torch.device:
        return self._data.device

    @property
    def nbytes(self) -> int:
        return self._data.nbytes

    def unpack(self) -> Tensor | QuantizedWeight:
        """What went in, bit for bit, on this weight's device."""
        (stack,) = _layout.unpack(self._data, self._layout)
        if self._bare_codes and isinstance(stack, QuantizedWeight):
            stack = stack.codes
        return stack if self._stacked else stack[0]

    def to(self, device: torch.device | str | int) -> PackedWeight:
        """Repacks for another device."""
        device = check_device(device)
        if device == self.device:
            return self
        return self._with(_layout.repack(self._data, self._layout, self._layout, device))

    def _with(self, data: Tensor) -> PackedWeight:
        return PackedWeight(data, self._layout, self._stacked, self._bare_codes)

    def __deepcopy__(self, memo: dict[int, Any]) -> PackedWeight:
        return self._with(copy.deepcopy(self._data, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return prepack, (self.unpack(), self.compute)

    def __repr__(self) -> str:
        return (
            f"PackedWeight({self.format}, {list(self.shape)}, compute={self.compute!r}, "
            f"{self.device})"
        )


def with_unit_scales(name: str, codes: Tensor) -> QuantizedWeight:
    if check_tensor(name, codes).dim() not in (2, 3):
        raise ValueError(
            f"{name} has shape {list(codes.shape)}; it must be [out, in] or [experts, out, in]"
        )
    scales = codes.new_ones((*codes.shape[:-2], 1, 1), dtype=torch.float32)
    return QuantizedWeight("int8", codes, scales)


def prepack(
    weight: Weight, compute: str | None = None, device: torch.device | str | int | None = None
) -> PackedWeight:
    """Packs a float tensor or a QuantizedWeight, [out, in] or [experts, out, in].

    `compute` is the type that activations are quantized to: None (not at all), "int8",
    "int8_group" or "fp8". `device` defaults to the weight's. A plain int8 tensor is packed for
    `int8_linear`.
    """
    bare_codes = False
    if isinstance(weight, Tensor) and weight.dtype == torch.int8:
        weight, compute, bare_codes = with_unit_scales("weight", weight), compute or "int8", True
    stacks = [as_stack("weight", weight)]
    layout = _layout.layout_of(stacks, compute)
    device = weight.device if device is None else check_device(device)
    data = _layout.pack(layout, _layout.slices_of(stacks), device)
    return PackedWeight(data, layout, len(weight.shape) == 3, bare_codes)
