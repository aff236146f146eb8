"""One projection: its tensors in a checkpoint, what they decode to, and its compute type."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import NoReturn

import torch
from torch import Tensor

from turnout._base.arguments import FLOAT_TYPES
from turnout._base.devices import has_fp8
from turnout._checkpoint.files import Tensors
from turnout._weights.quantized import QuantizedWeight, Weight, format_table

E4M3 = torch.float8_e4m3fn
E8M0 = (torch.uint8, torch.float8_e8m0fnu)  # The types in which files hold such scales.
BLOCK = 128
_SCALARS = (), (1,), (1, 1)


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
        return values if self.order is None else values[:, self.order.argsort().to(values.device)]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _is_in_rows(weight: QuantizedWeight, rows: Tensor) -> bool:
    """Whether the chosen rows make whole blocks of scales, but for the last."""
    size = weight._rules.block_outputs
    return rows.div(size, rounding_mode="floor").equal(
        (rows[::size] // size).repeat_interleave(size)[: len(rows)]
    )


def take_rows(projection: Projection, chosen: slice | Tensor) -> Projection:
    """Some of the outputs. A cut through FP8's blocks has no packed form, so it gives floats."""
    weight, bias = projection.weight, projection.bias
    result = replace(projection, bias=None if bias is None else bias[chosen])
    if isinstance(weight, Tensor):
        return replace(result, weight=weight[chosen])
    rows, size = torch.arange(weight.shape[0])[chosen], weight._rules.block_outputs
    if not _is_in_rows(weight, rows):
        return Projection(projection.dequantize()[chosen], result.bias)
    grid = chosen if size == 1 else rows[::size] // size
    if len(weight.scales) == 1:
        grid = slice(None) if size == 1 else grid
    zeros = None if weight.zeros is None else weight.zeros[grid]
    codes, scales = weight.codes[chosen], weight.scales[grid]
    return replace(result, weight=replace(weight, codes=codes, scales=scales, zeros=zeros))


def _joining_key(projection: Projection) -> object:
    """Quantized projections can be joined if this is equal."""
    weight = projection.weight
    if isinstance(weight, Tensor) or weight.shape[0] % weight._rules.block_outputs:
        return object()
    shared = (
        None if each is None else each.tolist() for each in (weight.global_scales, projection.order)
    )
    return weight.format, weight.group_size, weight.scales.dtype, weight.zeros is None, *shared


def join_rows(parts: Sequence[Projection]) -> Projection:
    """All the outputs, without biases. Parts that no one packed form holds give floats."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if any(_joining_key(part) != _joining_key(first) for part in parts):
        return Projection(torch.cat([part.dequantize() for part in parts]))
    weights = [part.weight for part in parts if isinstance(part.weight, QuantizedWeight)]
    size, fields = weights[0]._rules.block_outputs, {}
    for name in weights[0]._tensors().keys() - {"global_scales"}:
        step = 1 if name == "codes" else size
        fields[name] = torch.cat([getattr(w, name).expand(w.shape[0] // step, -1) for w in weights])
    same_scale = len({float(part.input_scale or 0) for part in parts}) == 1
    scale = first.input_scale if same_scale else None
    return replace(first, weight=replace(weights[0], **fields), input_scale=scale)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Stored:
    """The tensors named `stem`.SOMETHING, which should make a matrix [outputs, inputs].

    A method names them by their suffixes and shapes for one matrix, whether or not the file stacks
    or transposes them.
    """

    tensors: Tensors
    stem: str
    outputs: int
    inputs: int
    _: KW_ONLY
    bare: bool = False  # `stem` names a parameter, not a module with a `weight`.
    experts: int = 0  # The number of matrices in each tensor, if they are stacked.
    expert: int = 0
    transposed: bool = False

    def name(self, suffix: str) -> str:
        stem, usual = self.stem, f"{self.stem}.{suffix}"
        if not self.bare:
            if suffix != "weight_scale" or usual in self.tensors or not self.has_bytes("weight"):
                return usual
            names = [usual, f"{stem}.scale"]  # Beside a float weight, that is the model's own.
        else:
            short = [suffix.removeprefix("weight")] if suffix.startswith("weight") else []
            short += {"weight_packed": ["_blocks"], "weight_scale": ["_scales"]}.get(suffix, [])
            names = [*(stem + end for end in short), f"{stem}_{suffix}", usual]
        return next((name for name in names if name in self.tensors), names[0])

    def has(self, suffix: str) -> bool:
        return self.name(suffix) in self.tensors

    def first(self, *suffixes: str) -> str:
        """The spelling that the file uses, or else the first."""
        return next(filter(self.has, suffixes), suffixes[0])

    def dtype(self, suffix: str) -> torch.dtype | None:
        return self.tensors.dtype(self.name(suffix))

    def has_bytes(self, suffix: str) -> bool:
        return self.dtype(suffix) in (E4M3, torch.int8, torch.uint8)

    def fail(self, suffix: str, problem: str) -> NoReturn:
        self.tensors.fail(self.name(suffix), problem)

    def skip(self, *suffixes: str) -> None:
        """For tensors that cannot change the result."""
        self.tensors.unread.difference_update(map(self.name, suffixes))

    def _forms(self, shapes: Sequence[Sequence[int]]) -> dict[tuple[int, ...], int | slice | None]:
        """The shapes that the file may have for these, each with this matrix's index in it."""
        forms: dict[tuple[int, ...], int | slice | None] = {}
        count, index = self.experts, self.expert
        for shape in shapes:
            shape = (*shape[::-1],) if self.transposed and len(shape) == 2 else (*shape,)
            forms.setdefault((count, *shape) if count else shape, index if count else None)
        for shape in list(forms) if count else ():
            if len(shape) == 3:  # The stack may be flattened into one tall matrix.
                rows = slice(index * shape[1], (index + 1) * shape[1])
                forms.setdefault((count * shape[1], shape[2]), rows)
            if shape[1:] in _SCALARS:  # All the experts may share one number.
                forms.setdefault(shape[1:], None)
        return forms

    def fits(self, suffix: str, *shapes: Sequence[int]) -> bool:
        return self.has(suffix) and self.tensors.shape(self.name(suffix)) in self._forms(shapes)

    def read(self, suffix: str, types: Sequence[torch.dtype], *shapes: Sequence[int]) -> Tensor:
        name, forms = self.name(suffix), self._forms(shapes)
        index = forms.get(self.tensors.shape(name))
        tensor = self.tensors.read(name, list(forms), types, index)
        return tensor.T if self.transposed and tensor.dim() == 2 else tensor

    def scales(self, suffix: str, types: Sequence[torch.dtype], *shapes: Sequence[int]) -> Tensor:
        """Scales of type uint8 are E8M0 exponents, in which 255 is NaN."""
        scales = self.read(suffix, types, *shapes)
        if scales.dtype in FLOAT_TYPES and math.isfinite(scales.sum(dtype=torch.float32)):
            return scales
        bad = scales == 255 if scales.dtype == torch.uint8 else ~scales.float().isfinite()
        if bad.any():
            place = bad.nonzero()[0].tolist()
            self.fail(suffix, f"holds a scale that is not finite, at {place}; quantize it again")
        return scales

    def positive(self, suffix: str) -> Tensor:
        """One scale for a whole matrix, as a float32 scalar."""
        scale = self.scales(suffix, FLOAT_TYPES, *_SCALARS).float().reshape(())
        if not (scale > 0 and (1 / scale).isfinite()):
            self.fail(suffix, f"is {float(scale)}, but must be positive; quantize it again")
        return scale

    def input_scale(self) -> Tensor | None:
        """None where calibration never reached the matrix, which then gets dynamic scales."""
        suffix = self.first("input_scale", "activation_scale")
        scale = self.read(suffix, FLOAT_TYPES, *_SCALARS).float().reshape(())
        return scale if scale > 0 and scale.isfinite() and (1 / scale).isfinite() else None

    @property
    def row_shapes(self) -> tuple[tuple[int, ...], ...]:
        return (self.outputs, 1), (self.outputs,), *_SCALARS

    def row_scales(self, suffix: str) -> Tensor:
        """[outputs, 1], or [1, 1] where the matrix has one."""
        return self.scales(suffix, FLOAT_TYPES, *self.row_shapes).reshape(-1, 1)

    def fp8(self, suffix: str, block: Sequence[int] | None) -> Weight:
        """`block` is the [outputs, inputs] that share a scale, or None for a row or the matrix."""
        codes = self.read("weight", (E4M3,), (self.outputs, self.inputs))
        if block is None:
            return QuantizedWeight("fp8", codes, self.row_scales(suffix))
        rows, columns = ceil_div(self.outputs, block[0]), ceil_div(self.inputs, block[1])
        shapes = (rows, columns), (rows, 1, columns, 1)
        scales = self.scales(suffix, (*FLOAT_TYPES, *E8M0), *shapes).reshape(rows, columns)
        if scales.dtype in E8M0:
            scales = scales.view(torch.float8_e8m0fnu).float()
        if list(block) == [BLOCK, BLOCK]:
            return QuantizedWeight("fp8_block", codes, scales)
        # MXFP8. No packed format has such blocks, but bfloat16 holds each product exactly.
        if (scales.float().frexp().mantissa % 0.5).any():
            self.fail(suffix, f"has blocks of {list(block)}, which Turnout reads only as MXFP8")
        scales = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
        return (codes.float() * scales[: self.outputs, : self.inputs]).bfloat16()

    def fp4(self, format: str, codes: str, scales: str) -> QuantizedWeight:
        rules, overall = format_table()[format], None
        if rules.has_global_scale:
            suffix = "weight_global_scale" if codes == "weight_packed" else "weight_scale_2"
            suffix = self.first(suffix, "weight_global_scale", "weight_scale_2")
            overall = self.positive(suffix)
            overall = 1 / overall if suffix == "weight_global_scale" else overall
        shape = rules.codes_shape(self.outputs, self.inputs)
        in_blocks = self.outputs, ceil_div(self.inputs, 32), 16  # As gpt-oss has them.
        data = self.read(codes, (torch.uint8, torch.int8), shape, in_blocks).view(torch.uint8)
        (scale_type,) = rules.scale_types
        types = E8M0 if rules.scale == "e8m0" else (scale_type,)
        steps = self.scales(scales, types, rules.scales_shape(self.outputs, self.inputs, 0))
        data, steps = data.flatten(1)[:, : shape[1]], steps.view(scale_type)
        return QuantizedWeight(format, data, steps, global_scales=overall)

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
        """From unsigned bytes: `codes` [out, in] and `zeros` [out, group], one value in each.

        `codes` may also be rows of int32 words. Narrower codes move to the middle of the range of
        int4 or int8, which keeps their values.
        """
        in_words = codes.dtype == torch.int32
        is_packed = in_words and bits == 4 and order is None and self.inputs % 8 == 0
        if in_words:  # Words of 4-bit fields have just the bytes of int4.
            codes = unpack_words(
                codes, *((8, self.inputs // 2) if is_packed else (bits, self.inputs))
            )
        if bits not in (4, 8):
            wider = 4 if bits < 4 else 8
            shift, bits = 2 ** (wider - 1) - 2 ** (bits - 1), wider
            codes, zeros = codes + shift, None if zeros is None else zeros + shift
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
            codes = codes if is_packed else pack_halves(codes)
        else:
            codes, zeros = flip_sign(codes), None if zeros is None else flip_sign(zeros)
        weight = QuantizedWeight(
            f"int{bits}", codes, scales, zeros=zeros, group_size=group_size, in_features=self.inputs
        )
        return Projection(weight, order=order)


def unpack_words(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` fields of each row of int32 words, lowest first, as bytes.

    A row is one stream of bits, so a field may lie in two words.
    """
    data = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    if bits == 8:
        return data[:, :count]
    if bits == 4:
        return torch.stack((data & 15, data >> 4), dim=-1).flatten(1)[:, :count]
    starts, data = bits * torch.arange(count), torch.nn.functional.pad(data, (0, 1))
    pairs = data[:, starts // 8].short() | data[:, starts // 8 + 1].short() << 8
    return (pairs >> (starts % 8).short() & (1 << bits) - 1).byte()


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
    if declared == "fp8" and not has_fp8(device):
        return None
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
