"""A layer's parts, from the named tensors and the marshalled settings that its op takes."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from turnout import _native
from turnout._dispatch import ops
from turnout._training.native import (
    Groups,
    Lora,
    Rows,
    between_type,
    call,
    layout_for,
    new_rows,
    padded,
)

Named = Mapping[str, Tensor]

# What a GPU dequantizes at once. Each part takes a GEMM of its own, whose last wave is not full.
SCRATCH_BYTES = 256 << 20
# Where a weight that is read in place has its gate, as in src/ffi/reader.cpp.
_GATE_FIRST = 1


class Matrices(NamedTuple):
    """A weight as the ops take it: packed bytes, or floats [experts, out, in] where they lie."""

    data: Tensor
    integers: Sequence[int]

    @property
    def is_packed(self) -> bool:
        return self.data.dtype == torch.uint8

    @property
    def is_gated(self) -> bool:
        return bool(self.integers[8])

    @property
    def quantizes_inputs(self) -> bool:
        return self.is_packed and bool(self.integers[7])

    @property
    def channels(self) -> int:
        return self.integers[2] if self.is_packed else self.data.shape[1] // (1 + self.is_gated)

    @property
    def inputs(self) -> int:
        return self.integers[3] if self.is_packed else self.data.shape[2]

    @property
    def columns(self) -> int:
        """Of its products. With a gate, they are in the order of `Layout.interleaved`."""
        if not self.is_gated:
            return self.channels
        return 2 * (self.channels + -self.channels % layout_for(self.data.device).run)

    def _halves(self, both: Tensor) -> Sequence[Tensor]:
        is_first = self.integers[8] == _GATE_FIRST
        return both.chunk(2, 1) if is_first else (both[:, ::2], both[:, 1::2])

    def _in_place(self, rows: Tensor, data: Tensor, offsets: Tensor | None) -> Tensor:
        integers = 0, 0, data.shape[1], *[0] * 6
        return ops.linear(rows, between_type(rows), data, integers, offsets)

    def product(
        self, rows: Tensor, groups: Groups, bias: Tensor | None, static_scales: Tensor | None
    ) -> Tensor:
        if self.is_packed:
            out = new_rows(rows, len(rows), self.columns, dtype=between_type(rows))
            options = groups.offsets, bias, static_scales
            return call("ungated_linear", out, rows, self.data, *self.integers, *options)
        out = self._in_place(rows, self.data, groups.offsets)
        if self.is_gated:
            gate, up = self._halves(out)
            out = layout_for(rows.device).interleaved(gate, up, 1)
        return padded(out if bias is None else out.add_(bias[groups.row_experts]))

    def transposed_product(self, rows: Rows, offsets: Tensor | None = None) -> Tensor:
        """`rows @ weight`. Rows of no expert are not written."""
        values = rows.values
        if self.is_packed:
            out = new_rows(values, rows.total, self.inputs, dtype=between_type(values))
            weight = self.data, *self.integers
            return call("transposed_linear", out, *rows, *weight, offsets, SCRATCH_BYTES)
        values = rows.copied()
        if self.is_gated:
            parts = layout_for(values.device).separated(values, self.channels)
            values = values.new_empty(len(values), 2 * self.channels)
            for half, part in zip(self._halves(values), parts, strict=True):
                half.copy_(part)
        return padded(self._in_place(values, self.data.mT, offsets))

    def logits(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Of a router, with the bits that the layer computes."""
        out = _native.allocate((len(x), self.channels), torch.float32, x.device, "output")
        options = None, None if bias is None else bias[None], None
        return call("router_logits", out, x, self.data, *self.integers, *options)


class Routing(NamedTuple):
    integers: tuple[int, ...]
    scale: float

    @classmethod
    def read(cls, numbers: Iterator[str]) -> "Routing":
        return cls(tuple(map(int, islice(numbers, 6))), float(next(numbers)))


class ExpertsParts(NamedTuple):
    up: Matrices
    down: Matrices
    activation: str  # Marshalled, as is the next.
    settings: str
    weights_on_input: bool
    tensors: Named  # By the names in `ops.EXPERTS` and `LORAS`.

    def lora(self, projection: str) -> Lora | None:
        if (a := self.tensors.get(f"{projection}_a")) is None:
            return None
        return Lora(a, self.tensors[f"{projection}_b"])

    def pre_bias(self) -> Tensor | None:
        """The biases of gate and up, in the order of pre-activations."""
        up, gate = self.tensors.get("up_bias"), self.tensors.get("gate_bias")
        if not self.up.is_gated or (given := up if up is not None else gate) is None:
            return up
        gate, up = (torch.zeros_like(given) if each is None else each for each in (gate, up))
        return layout_for(given.device).interleaved(gate, up, 1)


LORAS = ("up_a", "up_b", "down_a", "down_b")
KEPT = ("pre", "up_thin", "down_thin")


def _matrices(data: Tensor, numbers: Iterator[str]) -> Matrices:
    _packed_on_gpu, *integers = map(int, islice(numbers, 10))
    return Matrices(data, integers)


def _experts(named: Named, prefix: str, numbers: Iterator[str]) -> ExpertsParts:
    own = list(islice(numbers, 29))
    names = (name for name in (*ops.EXPERTS, *LORAS, *KEPT) if prefix + name in named)
    tensors, rest = {name: named[prefix + name] for name in names}, iter(own)
    up, down = _matrices(tensors["up"], rest), _matrices(tensors["down"], rest)
    return ExpertsParts(up, down, " ".join(own[20:28]), " ".join(own), own[28] != "0", tensors)


class LayerParts:
    """Reads the settings in the order of `Reader::layer`."""

    def __init__(self, named: Named, settings: str) -> None:
        words = settings.split()
        numbers = iter(words)
        self.experts = _experts(named, "", numbers)
        # Without settings, one expert takes every token.
        self.routing = Routing.read(numbers) if len(words) > 29 else None
        self.router = _matrices(named["router"], numbers) if "router" in named else None
        self.shared = _experts(named, "shared.", numbers) if "shared.up" in named else None
        gate = named.get("shared_gate")
        self.shared_gate = None if gate is None else _matrices(gate, numbers)
