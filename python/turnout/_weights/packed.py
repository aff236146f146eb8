"""Weights as the kernels read them: packed in a back end's private layout, or in place."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from turnout import _native
from turnout._base.arguments import check_device, check_tensor, choose
from turnout._weights.formats import FLOAT_FORMATS, Compute
from turnout._weights.quantized import (
    QuantizedWeight,
    Spec,
    Weight,
    as_stack,
    compute_numbers,
    format_table,
    spec_of,
    weight_view,
)

# Weights change device or type this many bytes at a time, or an expert at a time if that is more.
CHUNK_BYTES = 32 << 20

# Gives the chosen experts of each projection.
Source = Callable[[slice], Sequence[Weight]]


class Layout(NamedTuple):
    """Describes packed data: a uint8 tensor [experts, bytes of one expert]."""

    # One projection, or up and gate. They differ at most in `per_tensor`, or in GGUF's format.
    specs: tuple[Spec, ...]
    compute: str | None

    def integers(self) -> tuple[int, ...]:
        """A turnout::PackedWeight, less its memory."""
        up, gate = self.specs[0], self.specs[-1]
        gated = len(self.specs) - 1 if gate.format == up.format else gate.integers()[0]
        return *up.integers(), compute_numbers()[self.compute], gated

    @property
    def activation_quantization(self) -> Compute:
        """For a layout that `expert_bytes` has accepted."""
        return format_table()[self.specs[0].format].computes[self.compute]

    def changed(self, **fields: object) -> Layout:
        specs = (spec._replace(**fields) for spec in self.specs)  # type: ignore[arg-type]
        return Layout(tuple(specs), self.compute)

    def expert_bytes(self, device: torch.device, name: str = "weight") -> int:
        """Raises if the device cannot take such a weight."""
        place = device.type, device.index or 0
        return int(_native.library.packed_expert_bytes(name, *self.integers(), *place))

    def empty(self, device: torch.device) -> Tensor:
        shape = self.specs[0].experts, self.expert_bytes(device)
        return _native.allocate(shape, torch.uint8, device, "packed")

    def placed(self, device: torch.device) -> Tensor:
        """As `empty`, with the experts shared among a CPU's NUMA nodes."""
        data = self.empty(device)
        _native.library.place_experts(data, *self.integers())
        return data


def layout_of(stacks: Sequence[Weight], compute: str | None) -> Layout:
    choose("compute", compute, compute_numbers())
    specs = tuple(spec_of(stack) for stack in stacks)
    free = "format" if all(format_table()[s.format].gguf_type for s in specs) else "per_tensor"
    for field, up, gate in zip(Spec._fields, specs[0], specs[-1], strict=True):
        if up != gate and field != free:
            raise ValueError(
                f"gate has {field} {gate}, but up has {up}; they are packed together, so give them "
                "the same shape and format"
            )
    return Layout(specs, compute)


def _chunks(data: Tensor) -> Iterator[slice]:
    experts, expert_bytes = data.shape
    step = max(1, CHUNK_BYTES // expert_bytes)
    return (slice(start, start + step) for start in range(0, experts, step))


def fill_at_once(data: Tensor, layout: Layout, stacks: Sequence[Weight]) -> None:
    dtype = FLOAT_FORMATS.get(layout.specs[0].format)
    moved = [
        stack.to(data.device, dtype) if isinstance(stack, Tensor) else stack.to(data.device)
        for stack in stacks
    ]
    views = [tensor for stack in moved for tensor in weight_view(stack)]
    integers = layout.changed(experts=len(data)).integers()
    _native.library.prepack(data, *integers, *views, torch.get_num_threads())


def fill(data: Tensor, layout: Layout, source: Source) -> None:
    """Packs into `data`, holding only a few experts in any other form at once."""
    for experts in _chunks(data):
        fill_at_once(data[experts], layout, source(experts))


def slices_of(stacks: Sequence[Weight]) -> Source:
    return lambda experts: [stack[experts] for stack in stacks]


def pack(layout: Layout, source: Source, device: torch.device) -> Tensor:
    # A tensor made in inference mode could not be loaded into or traced outside it.
    with torch.inference_mode(False):
        data = layout.placed(device)
    fill(data, layout, source)
    return data


def _first_scales(stack: Weight) -> Weight:
    """Takes back the repetition of one scale for every row."""
    assert isinstance(stack, QuantizedWeight)
    for name in stack._tensors().keys() & {"scales", "zeros"}:
        vars(stack)[name] = getattr(stack, name)[:, :1].clone()
    return stack


def unpack(data: Tensor, layout: Layout) -> list[Weight]:
    """The projections in `data`, which may be a slice of the layout's experts."""
    by_rows = layout.changed(experts=len(data), per_tensor=False)
    stacks = [spec.empty(data.device) for spec in by_rows.specs]
    views = [tensor for stack in stacks for tensor in weight_view(stack)]
    _native.library.unpack(data, *by_rows.integers(), *views, torch.get_num_threads())
    return [
        _first_scales(stack) if spec.per_tensor else stack
        for spec, stack in zip(layout.specs, stacks, strict=True)
    ]


def repack(data: Tensor, layout: Layout, target: Layout, device: torch.device) -> Tensor:
    return pack(target, lambda experts: unpack(data[experts], layout), device)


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
        (stack,) = unpack(self._data, self._layout)
        if self._bare_codes and isinstance(stack, QuantizedWeight):
            stack = stack.codes
        return stack if self._stacked else stack[0]

    def to(self, device: torch.device | str | int) -> PackedWeight:
        """Repacks for another device."""
        device = check_device(device)
        if device == self.device:
            return self
        return self._with(repack(self._data, self._layout, self._layout, device))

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
    layout = layout_of(stacks, compute)
    device = weight.device if device is None else check_device(device)
    data = pack(layout, slices_of(stacks), device)
    return PackedWeight(data, layout, len(weight.shape) == 3, bare_codes)


def look_up_rows(data: Tensor, layout: Layout, ids: Tensor, dtype: torch.dtype) -> Tensor:
    """The values of some rows of a matrix in one of GGUF's formats, on a GPU."""
    out = _native.allocate((len(ids), layout.specs[0].in_features), dtype, data.device, "output")
    _native.library.look_up(out, ids, data, *layout.integers(), torch.get_num_threads())
    return out
