"""Moves weights into and out of a back end's private layout."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from turnout import _native
from turnout._base.arguments import choose
from turnout._weights.quantized import QuantizedWeight
from turnout._weights.spec import COMPUTE_CODES, FLOAT_FORMATS, Spec, Weight, spec_of, weight_view

# Weights change device or type this many bytes at a time, or an expert at a time if that is more.
CHUNK_BYTES = 32 << 20

# Gives the chosen experts of each projection.
Source = Callable[[slice], Sequence[Weight]]


class Layout(NamedTuple):
    """Describes packed data: a uint8 tensor [experts, bytes of one expert]."""

    specs: tuple[Spec, ...]  # One projection, or up and gate. They differ at most in `per_tensor`.
    compute: str | None

    def integers(self) -> tuple[int, ...]:
        """A turnout::PackedWeight, less its memory."""
        return *self.specs[0].integers(), COMPUTE_CODES[self.compute], len(self.specs) - 1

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


def layout_of(stacks: Sequence[Weight], compute: str | None) -> Layout:
    choose("compute", compute, COMPUTE_CODES)
    specs = tuple(spec_of(stack) for stack in stacks)
    for field, up, gate in zip(Spec._fields, specs[0], specs[-1], strict=True):
        if up != gate and field != "per_tensor":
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
        data = layout.empty(device)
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
