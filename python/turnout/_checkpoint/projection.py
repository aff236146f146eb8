"""One projection: its tensors in a checkpoint, what they decode to, and its compute type."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor

from turnout._base.arguments import FLOAT_TYPES
from turnout._checkpoint.files import Tensors
from turnout._weights.quantized import QuantizedWeight, Weight, format_table

E4M3 = torch.float8_e4m3fn
BLOCK = 128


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


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def check_scales(tensors: Tensors, name: str, scales: Tensor) -> Tensor:
    """Scales of type uint8 are E8M0 exponents, in which 255 is NaN."""
    bad = scales == 255 if scales.dtype == torch.uint8 else ~scales.float().isfinite()
    if bad.any():
        place = bad.nonzero()[0].tolist()
        tensors.fail(name, f"holds a scale that is not finite, at {place}; quantize it again")
    return scales


@dataclass(frozen=True)
class Stored:
    """The tensors named `stem`.SOMETHING, which should make a matrix [outputs, inputs]."""

    tensors: Tensors
    stem: str
    outputs: int
    inputs: int

    def has(self, suffix: str) -> bool:
        return f"{self.stem}.{suffix}" in self.tensors

    def fail(self, suffix: str, problem: str) -> NoReturn:
        self.tensors.fail(f"{self.stem}.{suffix}", problem)

    def read(self, suffix: str, types: Sequence[torch.dtype], *shapes: Sequence[int]) -> Tensor:
        return self.tensors.read(f"{self.stem}.{suffix}", shapes, types)

    def scales(self, suffix: str, types: Sequence[torch.dtype], *shapes: Sequence[int]) -> Tensor:
        scales = self.read(suffix, types, *shapes)
        return check_scales(self.tensors, f"{self.stem}.{suffix}", scales)

    def positive(self, suffix: str) -> Tensor:
        """One scale for a whole matrix or its input, as a float32 scalar."""
        scale = self.scales(suffix, FLOAT_TYPES, (), (1,), (1, 1)).float().reshape(())
        if not (scale > 0 and (1 / scale).isfinite()):
            self.fail(suffix, f"is {float(scale)}, but must be positive; quantize it again")
        return scale

    def row_scales(self, suffix: str) -> Tensor:
        """[outputs, 1], or [1, 1] where the matrix has one."""
        shapes = (self.outputs, 1), (self.outputs,), (), (1,), (1, 1)
        return self.scales(suffix, FLOAT_TYPES, *shapes).reshape(-1, 1)

    def block_fp8(self, codes: Tensor, suffix: str) -> QuantizedWeight:
        grid = ceil_div(self.outputs, BLOCK), ceil_div(self.inputs, BLOCK)
        scales = self.scales(suffix, (*FLOAT_TYPES, torch.float8_e8m0fnu, torch.uint8), grid)
        if scales.dtype not in FLOAT_TYPES:
            scales = scales.view(torch.float8_e8m0fnu).float()
        return QuantizedWeight("fp8_block", codes, scales)

    def fp4(
        self, format: str, codes: str, scales: str, global_scale: Tensor | None = None
    ) -> QuantizedWeight:
        rules = format_table()[format]
        shape = rules.codes_shape(self.outputs, self.inputs)
        data = self.read(codes, (torch.uint8, torch.int8), shape).view(torch.uint8)
        (scale_type,) = rules.scale_types
        types = (scale_type, torch.float8_e8m0fnu) if rules.scale == "e8m0" else (scale_type,)
        steps = self.scales(scales, types, rules.scales_shape(self.outputs, self.inputs, 0))
        return QuantizedWeight(format, data, steps.view(scale_type), global_scales=global_scale)

    def groups(self, group_size: int) -> int:
        """A group size of -1 or 0 means a whole row."""
        return ceil_div(self.inputs, group_size) if group_size > 0 else 1

    def input_order(self, suffix: str, group_size: int) -> Tensor | None:
        """The permutation that makes groups contiguous, or None if they are."""
        index = self.read(suffix, (torch.int32, torch.int64), (self.inputs,))
        natural = torch.arange(self.inputs) // (group_size if group_size > 0 else self.inputs)
        if (index == natural).all() or (index == -1).all():
            return None
        groups, order = index.sort(stable=True)
        if (groups != natural).any():
            self.fail(suffix, f"does not put {group_size} inputs in each group; quantize it again")
        return order.int()

    def integers(
        self,
        bits: int,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        group_size: int,
        order: Tensor | None = None,
    ) -> Projection:
        """From unsigned bytes: `codes` [out, in] and `zeros` [out, group], one value in each."""
        sizes = format_table()[f"int{bits}"].group_sizes
        if scales.shape[1] == 1:
            group_size = 0
        elif group_size not in sizes:
            size = next((size for size in sizes[::-1] if group_size % size == 0), None)
            if size is None:
                suffix = "scales" if self.has("scales") else "weight_scale"
                self.fail(suffix, f"has groups of {group_size}; Turnout reads multiples of 32")
            columns = torch.arange(ceil_div(self.inputs, size)) * size // group_size
            scales, zeros = scales[:, columns], None if zeros is None else zeros[:, columns]
            group_size = size
        if order is not None:
            codes = codes.index_select(1, order)
        if bits == 4:
            codes = pack_halves(codes)
        else:
            codes, zeros = flip_sign(codes), None if zeros is None else flip_sign(zeros)
        weight = QuantizedWeight(
            f"int{bits}", codes, scales, zeros=zeros, group_size=group_size, in_features=self.inputs
        )
        return Projection(weight, order=order)


def pack_halves(values: Tensor) -> Tensor:
    """Rows of 4-bit values, two to a byte, the even one in the low half."""
    values = torch.nn.functional.pad(values, (0, values.shape[1] % 2))
    return values[:, ::2] | values[:, 1::2] << 4


def flip_sign(values: Tensor) -> Tensor:
    """Turns bytes that are offset by 128 into two's complement, or back."""
    other = torch.int8 if values.dtype == torch.uint8 else torch.uint8
    return (values.view(torch.uint8) ^ 128).view(other)


def _compute_types(weight: QuantizedWeight) -> tuple[str, ...]:
    per_channel = not weight.group_size and weight.zeros is None
    computes = weight._rules.computes.items()
    return tuple(
        name for name, each in computes if name and (per_channel or not each.needs_per_channel)
    )


def _automatic(declared: str | None, possible: tuple[str, ...], device: torch.device) -> str | None:
    """Quantizes activations per token only if the checkpoint declares it: outliers hurt."""
    if device.type != "cpu":
        return declared if declared in possible else None
    if declared == "int8" and declared in possible:
        return declared
    return "int8_group" if "int8_group" in possible else None


def with_compute(
    name: str, projection: Projection, compute: str | None, device: torch.device, dtype: torch.dtype
) -> Projection:
    """Settles "auto", and gives a float weight the model's type."""
    weight, declared = projection.weight, projection.compute
    if isinstance(weight, Tensor):
        return Projection(weight.to(dtype), projection.bias)
    possible = _compute_types(weight)
    if compute == "auto":
        compute = _automatic(declared, possible, device)
    elif compute is not None and compute not in possible:
        raise ValueError(
            f"compute is {compute!r}, but {name} is {weight!r}; use one of "
            f"{', '.join(map(repr, ('auto', None, *possible)))}"
        )
    keeps_scale = compute == declared and weight._rules.computes[compute].takes_static_scales
    scale = projection.input_scale if keeps_scale else None
    return Projection(weight, projection.bias, projection.order, compute, scale)
