"""One projection, as it comes from a model or a file, and as a module that runs it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from turnout._base.pickling import in_saved_models
from turnout._layers.linear import grouped_linear, linear
from turnout._layers.moe import PackedModule
from turnout._model.saving import Replacement
from turnout._weights.packed import Layout, PackedWeight
from turnout._weights.quantized import Weight


@dataclass
class Projection:
    weight: Weight  # [out, in]
    bias: Tensor | None = None
    order: Tensor | None = None  # Act-order: column j of the weight multiplies input order[j].
    compute: str | None = None
    input_scale: Tensor | None = None  # The static scale of 8-bit inputs: one float32.

    def dequantize(self) -> Tensor:
        """float32 [out, in], with columns in the order of the inputs."""
        weight = self.weight
        values = weight.float() if isinstance(weight, Tensor) else weight.dequantize()
        return values if self.order is None else values[:, self.order.argsort()]


@in_saved_models
class PackedProjection(PackedModule):
    """One projection of some experts. Each extra tensor is None or has a row for each expert."""

    bias: Tensor | None
    order: Tensor | None
    input_scale: Tensor | None

    def __init__(self, data: Tensor, layout: Layout, extras: dict[str, Tensor | None]) -> None:
        super().__init__()
        self._projections["_weight"] = ("weight",)
        self._set_packed("_weight", data, layout)
        for name, tensor in extras.items():
            self._add_tensor(name, tensor, data.device)

    def packed(self) -> PackedWeight:
        return PackedWeight(self._packed("_weight"), self._layouts["_weight"], True, False)

    def grouped(self, rows: Tensor, offsets: Tensor, row_experts: Tensor) -> Tensor:
        if self.order is not None:
            rows = rows.gather(1, self.order[row_experts].long())
        packed = self.packed()
        return grouped_linear(rows, packed, offsets, self.bias, static_scales=self.input_scale)

    def extra_repr(self) -> str:
        return repr(self.packed()) + ("" if self.order is None else ", act-order")


@in_saved_models
class PackedLinear(Replacement, PackedProjection):
    """Takes the place of an nn.Linear whose weight is quantized."""

    dtype = torch.bfloat16

    @property
    def weight(self) -> Tensor:
        """Empty. Models ask their layers' weights for a device or a type."""
        return self.get_buffer("_weight").new_empty(0, dtype=self.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> PackedLinear:
        super()._apply(fn, recurse)
        self.dtype = fn(self.weight).dtype
        return self

    def forward(self, x: Tensor) -> Tensor:
        if self.order is not None:
            x = x.index_select(-1, self.order[0])
        return linear(x, self.packed(), self.bias, static_scales=self.input_scale)
