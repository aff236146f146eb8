"""Float weights that the kernels read where they lie.

A call takes such a weight, [experts, out, in] with any strides, in the place of packed data.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from turnout import _native
from turnout._weights import layout as _layout

# Where a weight has the gate of its up projection, as src/ffi/reader.cpp numbers the places.
NO_GATE, GATE_FIRST, GATE_ALTERNATES = 0, 1, 2


def integers(out_features: int = 0, gate: int = NO_GATE) -> tuple[int, ...]:
    """In the place of `Layout.integers()`. The binding takes the rest from the tensor."""
    return 0, 0, out_features, 0, 0, 0, 0, 0, gate


def up_and_gate(both: Tensor, gate: int) -> list[Tensor]:
    """Views of a weight or of its bias [experts, out]. Without a gate, there is only the first."""
    if gate == NO_GATE:
        return [both]
    if gate == GATE_ALTERNATES:
        return [both[:, 1::2], both[:, ::2]]
    return list(both.chunk(2, 1))[::-1]


def readable(data: Tensor, layout: Sequence[int]) -> tuple[Tensor, Sequence[int]]:
    """Packs, for one call, a weight whose rows a GPU cannot address. The bits are the same."""
    if data.dtype == torch.uint8 or _native.library.is_readable(data, *layout):
        return data, layout
    stacks = up_and_gate(data.detach(), layout[-1])
    packed = _layout.layout_of(stacks, None)
    return _layout.pack(packed, _layout.slices_of(stacks), data.device), packed.integers()
