"""Weights in the portable form: plain tensors, the same on every device and in every release."""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, cast

import numpy
import torch
from torch import Tensor

from turnout import _native
from turnout._base.arguments import FLOAT_TYPES, check_tensor, choose
from turnout._weights.formats import FLOAT_FORMATS, TYPE_CODES, Format, format_of

FIELDS = ("codes", "scales", "zeros", "global_scales")

# Filled on first use, since `import turnout` does not open the library. torch.compile reads a
# dictionary as a constant, but would trace through functools.cache into the library's call.
_table: dict[str, Format] = {}


def format_table() -> Mapping[str, Format]:
    """Every format by its name, the float ones too."""
    if not _table:
        rows = ast.literal_eval(_native.library.format_table())
        _table.update({row["name"]: Format.from_row(row) for row in rows})
    return _table


def quantized_formats() -> dict[str, Format]:
    """Those that `quantize` writes."""
    return {name: row for name, row in format_table().items() if row.scale not in ("none", "gguf")}


def gguf_formats() -> dict[str, Format]:
    """By GGUF's names for them."""
    return {row.gguf_type: row for row in format_table().values() if row.gguf_type}


def _formats_where(keep: Callable[[Format], bool]) -> str:
    return " or ".join(name for name, row in format_table().items() if keep(row))


def compute_numbers() -> dict[str | None, int]:
    """The values of turnout::Compute, by the names that `compute` takes."""
    rows = format_table().values()
    return {name: compute.number for row in rows for name, compute in row.computes.items()}


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight:
    """One matrix [N, K], or a stack of experts [E, N, K]. docs/api.md lists each format's tensors.

    `group_size` is 32, 64 or 128 for grouped int4 and int8, and otherwise 0. `in_features` is
    needed only where 4-bit rows have an odd length. In GGUF's formats the codes hold their scales,
    and `scales` has no columns: see `from_gguf`.
    """

    format: str
    codes: Tensor
    scales: Tensor
    _: KW_ONLY
    zeros: Tensor | None = None
    global_scales: Tensor | None = None
    group_size: int = 0
    in_features: int = 0

    def __post_init__(self) -> None:
        formats = {name: row for name, row in format_table().items() if row.scale != "none"}
        rules = choose("format", self.format, formats)
        self._check_type("codes", (rules.code_type,))
        if self.codes.dim() not in (2, 3):
            raise ValueError(
                f"codes has shape {list(self.codes.shape)}; it must be [out, in] or "
                "[experts, out, in]"
            )
        in_features = self.in_features or rules.inputs_in(self.codes.shape[-1])
        if rules.gguf_type and in_features % rules.block_inputs:
            raise ValueError(f"in_features is {in_features}; leave it out for {self.format}")
        group_size = rules.check_group_size(self.group_size, in_features)
        object.__setattr__(self, "in_features", in_features)
        object.__setattr__(self, "group_size", group_size)
        *experts, out_features, _ = self.shape
        self._check_shape("codes", (*experts, *rules.codes_shape(out_features, in_features)))

        self._check_type("scales", rules.scale_types)
        shapes = [(*experts, *rules.scales_shape(out_features, in_features, group_size))]
        if not (rules.block_inputs or group_size):
            shapes.append((*experts, 1, 1))
        self._check_shape("scales", *shapes)

        if self.zeros is not None:
            if not rules.has_zero_point:
                raise ValueError(f"zeros was given, but {self.format} has none; leave it out")
            self._check_type("zeros", (rules.code_type,))
            self._check_shape("zeros", self.scales.shape)
        if rules.has_global_scale:
            self._check_type("global_scales", (torch.float32,))
            self._check_shape("global_scales", experts)
        elif self.global_scales is not None:
            raise ValueError(f"global_scales was given, but {self.format} has none; leave it out")
        if rules.codes_per_byte == 2 and not rules.gguf_type and not self.codes.is_meta:
            self._check_halves()

    def _check_type(self, name: str, types: Sequence[torch.dtype]) -> None:
        tensor = getattr(self, name)
        found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        if found not in types:
            raise TypeError(
                f"{name} has type {found}; for {self.format} it must be a tensor of "
                f"{' or '.join(map(str, types))}"
            )
        if tensor.device != self.device:
            raise ValueError(f"{name} is on {tensor.device}; move it to {self.device}, with codes")
        if not tensor.is_meta:
            check_tensor(name, tensor)

    def _check_shape(self, name: str, *shapes: Sequence[int]) -> None:
        found = list(getattr(self, name).shape)
        if found not in map(list, shapes):
            raise ValueError(
                f"{name} has shape {found}; {self.format} weights of shape {list(self.shape)} with "
                f"group_size {self.group_size} need {' or '.join(str(list(s)) for s in shapes)}"
            )

    def _check_halves(self) -> None:
        """Prepacking keeps four bits of each code and zero point, so there must be no more."""
        if self.zeros is not None and (self.zeros > 15).any():
            raise ValueError(f"zeros holds {int(self.zeros.max())}; int4 zero points are 0 to 15")
        if self.in_features % 2 and (self.codes[..., -1] > 15).any():
            raise ValueError(
                f"codes has bits past input {self.in_features - 1}; with an odd in_features, clear "
                "the high half of each row's last byte"
            )

    @classmethod
    def from_machete(
        cls,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        *,
        group_size: int | None = None,
    ) -> QuantizedWeight:
        """int4 weights from int32 `codes` [..., K/8, N] and `scales` [..., groups, N].

        `zeros` is shaped as `scales`: integer zero points, or the floats `-zero * scale` that
        Machete's kernel takes. `group_size` is needed only if the last group is partial.
        """
        if check_tensor("codes", codes).dtype != torch.int32:
            raise TypeError(f"codes has type {codes.dtype}; Machete's words are torch.int32")
        if check_tensor("scales", scales).dtype not in FLOAT_TYPES:
            raise TypeError(f"scales has type {scales.dtype}; use float32, bfloat16 or float16")
        if (
            codes.dim() not in (2, 3)
            or scales.dim() != codes.dim()
            or scales.shape[-1] != codes.shape[-1]
            or 0 in scales.shape
        ):
            raise ValueError(
                f"codes has shape {list(codes.shape)} and scales {list(scales.shape)}; they "
                "must be [K/8, N] and [groups, N], with or without a leading dimension of experts"
            )
        in_features, groups = codes.shape[-2] * 8, scales.shape[-2]
        if group_size is None:
            if in_features % groups:
                raise ValueError(
                    f"scales has {groups} groups, which do not divide {in_features} inputs; "
                    "pass group_size"
                )
            group_size = in_features // groups
        # A word's first code is in its lowest bits, so its little-endian bytes are in order.
        rows = codes.mT.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        points = None if zeros is None else _machete_zero_points(zeros, scales).mT.contiguous()
        return cls("int4", rows, scales.mT.contiguous(), zeros=points, group_size=group_size)

    @classmethod
    def from_gguf(cls, blocks: Tensor | numpy.ndarray[Any, Any], type: Any) -> QuantizedWeight:
        """From uint8 `blocks` [..., N, bytes of a row], as the gguf package reads them.

        `type` is a name such as "Q4_K", or a `gguf.GGMLQuantizationType`. A tensor is shared, and
        an array is copied.
        """
        name = getattr(type, "name", type)
        rules = choose("type", name.upper() if isinstance(name, str) else name, gguf_formats())
        if isinstance(blocks, numpy.ndarray):
            blocks = torch.from_numpy(numpy.array(blocks))
        scales = check_tensor("blocks", blocks).new_empty(
            (*blocks.shape[:-1], 0), dtype=torch.float32
        )
        return cls(rules.name, blocks, scales)

    @property
    def _rules(self) -> Format:
        return format_table()[self.format]

    @property
    def shape(self) -> torch.Size:
        """Of the dequantized weight."""
        return torch.Size((*self.codes.shape[:-1], self.in_features))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors().values())

    def dequantize(self) -> Tensor:
        """The weight's values in float32."""
        rules = self._rules
        if rules.gguf_type:
            return rules.decode_blocks(self.codes)
        values = rules.decode_codes(self.codes, self.in_features)
        if rules.has_zero_point:
            values -= rules.default_zero if self.zeros is None else self._spread(self.zeros.float())
        values *= self._spread(rules.decode_scales(self.scales))
        if self.global_scales is not None:
            values *= self.global_scales[..., None, None]
        return values

    def _spread(self, grid: Tensor) -> Tensor:
        """Repeats a value for each group or block so that it broadcasts over the weight."""
        rules = self._rules
        if inputs := rules.block_inputs or self.group_size:
            grid = grid.repeat_interleave(inputs, dim=-1)[..., : self.in_features]
        if rules.block_outputs > 1:
            grid = grid.repeat_interleave(rules.block_outputs, dim=-2)[..., : self.shape[-2], :]
        return grid

    def to(self, device: torch.device | str | int) -> QuantizedWeight:
        if isinstance(device, torch.dtype):
            raise TypeError(f"device is {device}; to convert the values, use dequantize()")
        return self._map(lambda tensor: tensor.to(device))

    def __getitem__(self, experts: int | slice | list[int] | Tensor) -> QuantizedWeight:
        """One expert, or a stack of several. An int or a slice shares memory with this weight."""
        if self.codes.dim() != 3:
            raise IndexError(f"a weight of shape {list(self.shape)} has no experts to index")
        if (
            experts is None
            or isinstance(experts, tuple | bool)
            or (isinstance(experts, Tensor) and experts.dim() > 1)
        ):
            raise IndexError(f"index is {experts!r}; select experts with an int, slice or list")
        return self._map(lambda tensor: tensor[experts])

    def __repr__(self) -> str:
        group = f", group_size={self.group_size}" if self.group_size else ""
        zeros = "" if self.zeros is None else ", with zeros"
        return f"QuantizedWeight({self.format}, {list(self.shape)}{group}{zeros}, {self.device})"

    def _tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in FIELDS if getattr(self, name) is not None}

    def _map(self, change: Callable[[Tensor], Tensor]) -> QuantizedWeight:
        """For changes that keep a weight valid. Checking again could wait for the device."""
        result = copy.copy(self)
        vars(result).update({name: change(tensor) for name, tensor in self._tensors().items()})
        return result


Weight = Tensor | QuantizedWeight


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
        return format_table()[self.format].number, *sizes, scale_type, int(self.has_zeros)

    def tensors(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and type of each tensor of the portable form."""
        experts, outputs, inputs = self.experts, self.out_features, self.in_features
        if self.format in FLOAT_FORMATS:
            return {"weight": ((experts, outputs, inputs), FLOAT_FORMATS[self.format])}
        rules = format_table()[self.format]
        grid = (1, 1) if self.per_tensor else rules.scales_shape(outputs, inputs, self.group_size)
        tensors: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
            "codes": ((experts, *rules.codes_shape(outputs, inputs)), rules.code_type),
            "scales": ((experts, *grid), self.scale_type),
        }
        if self.has_zeros:
            tensors["zeros"] = ((experts, *grid), rules.code_type)
        if rules.has_global_scale:
            tensors["global_scales"] = ((experts,), torch.float32)
        return tensors

    def empty(self, device: torch.device) -> Weight:
        tensors = {
            name: _native.allocate(shape, dtype, device, "output")
            for name, (shape, dtype) in self.tensors().items()
        }
        if self.format in FLOAT_FORMATS:
            return tensors["weight"]
        result = object.__new__(QuantizedWeight)  # Unchecked, since Turnout itself will fill it.
        vars(result).update(
            tensors, format=self.format, group_size=self.group_size, in_features=self.in_features
        )
        return result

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


def spec_of(stack: Weight) -> Spec:
    experts, outputs, inputs = stack.shape
    if isinstance(stack, Tensor):
        return Spec(format_of(stack.dtype), experts, outputs, inputs)
    per_tensor = stack._rules.block_outputs == 1 and stack.scales.shape[1] != outputs
    scales = stack.group_size, stack.scales.dtype, stack.zeros is not None, per_tensor
    return Spec(stack.format, experts, outputs, inputs, *scales)


def named_tensors(weight: Weight) -> dict[str, Tensor]:
    return {"weight": weight} if isinstance(weight, Tensor) else weight._tensors()


def weight_view(stack: Weight) -> tuple[Tensor | None, ...]:
    """The four tensors of a turnout::WeightView."""
    if isinstance(stack, Tensor):
        return stack, None, None, None
    if stack._rules.gguf_type:
        return stack.codes, None, None, None
    tensors = stack._tensors()
    if spec_of(stack).per_tensor:
        for name in tensors.keys() & {"scales", "zeros"}:
            tensors[name] = tensors[name].expand(-1, stack.shape[1], -1)
    return tuple(tensors.get(name) for name in FIELDS)


def quantize(
    w: Tensor,
    format: str,
    group_size: int | None = None,
    symmetric: bool = True,
    *,
    per_tensor: bool = False,
) -> QuantizedWeight:
    """Rounds `w`, [out, in] or [experts, out, in], to the nearest codes of `format`, on its device.

    `format` is "int4", "int8", "fp8", "fp8_block", "mxfp4" or "nvfp4". For int4 and int8,
    `group_size` is 32, 64, 128, or 0 for a whole row; the defaults are 128 and 0. They alone take
    `symmetric=False`, which adds zero points. `per_tensor` gives int8 and fp8 one scale a matrix.
    """
    rules = choose("format", format, quantized_formats())
    if check_tensor("w", w).dtype not in FLOAT_TYPES:
        raise TypeError(f"w has type {w.dtype}; convert it to float32, bfloat16 or float16")
    source = as_stack("w", w)
    experts, outputs, inputs = source.shape
    if group_size is None:
        group_size = 128 if format == "int4" else 0
    group_size = rules.check_group_size(group_size, inputs)
    if not symmetric and not rules.has_zero_point:
        others = _formats_where(lambda row: row.has_zero_point)
        raise ValueError(f"symmetric is False, but {format} has no zero points; use {others}")
    if per_tensor and (not rules.quantizes_per_tensor or group_size or not symmetric):
        others = _formats_where(lambda row: row.quantizes_per_tensor)
        raise ValueError(
            f"per_tensor is True for {format} with group_size {group_size} and symmetric "
            f"{symmetric}; it needs symmetric {others} without groups"
        )
    scale_type = w.dtype if group_size else rules.scale_types[0]
    spec = Spec(format, experts, outputs, inputs, group_size, scale_type, not symmetric, per_tensor)

    _native.library.check_spec(*spec.integers())
    result = cast(QuantizedWeight, spec.empty(w.device))
    threads = torch.get_num_threads()
    _native.library.quantize(*spec.integers(), *weight_view(result), source, threads)
    return result if w.dim() == 3 else result[0]


def with_global_scale(weight: QuantizedWeight, scale: Tensor) -> QuantizedWeight | None:
    """GGUF's NVFP4 as our own, which has a place for that scale. None for its other formats."""
    if weight.format != "gguf_nvfp4":
        return None
    blocks = weight.codes.unflatten(-1, (-1, weight._rules.block_bytes))
    scales = blocks[..., :4].flatten(-2)  # GGUF ignores their signs, and reads 0x7F as zero.
    if (scales == 0xFF).any():  # That is 480 there, which E4M3 lacks.
        return None
    scales = (scales & 0x7F).masked_fill(scales == 0x7F, 0).view(torch.float8_e4m3fn)
    groups = blocks[..., 4:].unflatten(-1, (4, 8))
    codes = torch.cat((groups & 15, groups >> 4), -1).flatten(-3)
    pairs = codes[..., ::2] | codes[..., 1::2] << 4
    return QuantizedWeight("nvfp4", pairs, scales, global_scales=scale)


def _machete_zero_points(zeros: Tensor, scales: Tensor) -> Tensor:
    if check_tensor("zeros", zeros).shape != scales.shape:
        raise ValueError(
            f"zeros has shape {list(zeros.shape)}; it must be {list(scales.shape)}, as scales is"
        )
    points = zeros.float()
    if zeros.is_floating_point():
        # A group whose scale is zero is all zeros, whatever its zero point.
        points = torch.where(zeros == 0, 0.0, -points / scales.float())
    rounded = points.round()
    # Rounding 15 * scale to bfloat16 moves the quotient by up to 15 / 256.
    valid = ((points - rounded).abs() <= 1 / 16) & (rounded >= 0) & (rounded <= 15)
    if not valid.all():
        raise ValueError(
            f"zeros implies a zero point of {float(points[~valid][0]):g}; pass whole numbers from "
            "0 to 15 in an integer tensor, or -zero * scale in a float tensor"
        )
    return rounded.to(torch.uint8)
