"""Everything about a weight but its values, and how a weight is handed to the binding."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from turnout import _native
from turnout._base.arguments import check_tensor
from turnout._weights.formats import FIELDS, FORMATS
from turnout._weights.quantized import QuantizedWeight

Weight = Tensor | QuantizedWeight

FLOAT_FORMATS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

# The values of the enums in include/turnout/.
FORMAT_CODES = {name: code for code, name in enumerate((*FLOAT_FORMATS, *FORMATS))}
TYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
COMPUTE_CODES = {None: 0, "int8": 1, "fp8": 2, "int8_group": 3}


class Spec(NamedTuple):
    """A stack of experts. The fields are those of turnout::WeightSpec, and `per_tensor`."""

    format: str
    experts: int
    out_features: int
    in_features: int
    group_size: int = 0
    scale_type: torch.dtype = torch.float32
    has_zeros: bool = False
    per_tensor: bool = False  # One scale a matrix. Kernels see it repeated for every row.

    def integers(self) -> tuple[int, ...]:
        sizes = self.experts, self.out_features, self.in_features, self.group_size
        scale_type = TYPE_CODES.get(self.scale_type, 0)
        return FORMAT_CODES[self.format], *sizes, scale_type, int(self.has_zeros)

    def tensors(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and type of each tensor of the portable form."""
        experts, outputs, inputs = self.experts, self.out_features, self.in_features
        if self.format in FLOAT_FORMATS:
            return {"weight": ((experts, outputs, inputs), FLOAT_FORMATS[self.format])}
        rules = FORMATS[self.format]
        grid = (1, 1) if self.per_tensor else rules.scales_shape(outputs, inputs, self.group_size)
        tensors: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
            "codes": ((experts, *rules.codes_shape(outputs, inputs)), rules.code_type),
            "scales": ((experts, *grid), self.scale_type),
        }
        if self.has_zeros:
            tensors["zeros"] = ((experts, *grid), rules.code_type)
        if self.format == "nvfp4":
            tensors["global_scales"] = ((experts,), torch.float32)
        return tensors

    def empty(self, device: torch.device) -> Weight:
        tensors = {
            name: _native.allocate(shape, dtype, device, "output")
            for name, (shape, dtype) in self.tensors().items()
        }
        if self.format in FLOAT_FORMATS:
            return tensors["weight"]
        return QuantizedWeight._unchecked(
            format=self.format, group_size=self.group_size, in_features=self.in_features, **tensors
        )

    def weight(self, tensors: Mapping[str, Tensor]) -> Weight:
        """A checked weight from tensors that are named as in `tensors()`."""
        if self.format in FLOAT_FORMATS:
            return tensors["weight"]
        return QuantizedWeight(
            self.format, group_size=self.group_size, in_features=self.in_features, **tensors
        )


def as_stack(name: str, weight: Weight) -> Weight:
    """Checks a caller's weight, and makes one matrix a stack of one expert."""
    if isinstance(weight, QuantizedWeight):
        check_tensor(name, weight.codes)
        return weight if len(weight.shape) == 3 else weight._map(lambda tensor: tensor[None])
    if not isinstance(weight, Tensor):
        raise TypeError(
            f"{name} is of type {type(weight).__name__}; pass a torch.Tensor or a QuantizedWeight"
        )
    if check_tensor(name, weight).dtype not in TYPE_CODES:
        raise TypeError(
            f"{name} has type {weight.dtype}; use float32, bfloat16 or float16, or put codes and "
            "their scales in a QuantizedWeight"
        )
    if weight.dim() not in (2, 3):
        raise ValueError(
            f"{name} has shape {list(weight.shape)}; it must be [out, in] or [experts, out, in]"
        )
    return weight.detach() if weight.dim() == 3 else weight.detach()[None]


def format_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def spec_of(stack: Weight) -> Spec:
    experts, outputs, inputs = stack.shape
    if isinstance(stack, Tensor):
        return Spec(format_of(stack.dtype), experts, outputs, inputs)
    per_tensor = FORMATS[stack.format].block_outputs == 1 and stack.scales.shape[1] != outputs
    scales = stack.group_size, stack.scales.dtype, stack.zeros is not None, per_tensor
    return Spec(stack.format, experts, outputs, inputs, *scales)


def named_tensors(weight: Weight) -> dict[str, Tensor]:
    return {"weight": weight} if isinstance(weight, Tensor) else weight._tensors()


def weight_view(stack: Weight) -> tuple[Tensor | None, ...]:
    """The four tensors of a turnout::WeightView."""
    if isinstance(stack, Tensor):
        return stack, None, None, None
    tensors = stack._tensors()
    if spec_of(stack).per_tensor:
        for name in tensors.keys() & {"scales", "zeros"}:
            tensors[name] = tensors[name].expand(-1, stack.shape[1], -1)
    return tuple(tensors.get(name) for name in FIELDS)
