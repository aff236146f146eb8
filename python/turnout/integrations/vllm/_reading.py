"""Turns the tensors of a checkpoint's experts into one rank's packed share of them.

Experts whose tensors look alike are cut while they are still in the file's format, copied to the
device, and decoded there as one tall matrix. The others are decoded whole, one at a time.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from turnout._checkpoint import CheckpointError, methods
from turnout._checkpoint.files import Tensors
from turnout._checkpoint.projection import Projection, Stored, with_compute
from turnout._layers.activation import Activation
from turnout._layers.moe import Experts, PackedModule
from turnout._model.packing import pack_experts
from turnout._model.sites import Expert, Site
from turnout._parallel.split import input_step, output_step, split_down, take_outputs
from turnout._weights.quantized import QuantizedWeight, Weight, quantize
from turnout.integrations.vllm._declared import Declared

Raw = dict[str, dict[str, Tensor]]  # An expert as its file has it: by role, then by suffix.
Batch = tuple[nn.Module, list[int]]  # Packed experts, and the layer's index of each.

# Experts are decoded this many bytes at a time. Unpacking AWQ takes a few times as much.
BATCH_BYTES = 128 << 20
# Smaller tensors are gathered on the host, since each copy to a GPU has a fixed cost.
_SMALL_BYTES = 64 << 10

_ORDERS = ("g_idx", "weight_g_idx")
_GLOBAL_SCALES = ("weight_global_scale", "weight_scale_2")
_STATIC_SCALES = ("input_scale", "activation_scale")
_OF_WHOLE_MATRIX = (*_GLOBAL_SCALES, *methods._OF_ACTIVATIONS)
# Files may have these although they say nothing that the config does not.
OPTIONAL = {"weight_shape", "weight_zero_point", "qzeros", *_ORDERS, *methods._OF_ACTIVATIONS}
# Every suffix that a projection's tensors have in some format, but for its bias.
SUFFIXES = (
    *methods._SIGNS,
    *("weight", "weight_shape", "weight_zero_point"),
    *_ORDERS,
    *_OF_WHOLE_MATRIX,
)


@dataclass
class _Pattern:
    """What decoding one expert whole has shown about all those whose tensors look like its own."""

    channels: range  # This rank's.
    formats: dict[str, tuple[str, int] | None]  # By role, with the group size. None for floats.
    groups: dict[tuple[str, str], Tensor]  # Its `g_idx` tensors, which reorder nothing.


@dataclass
class Source:
    """What the plugin knows of the checkpoint."""

    model: Path
    method_name: str | None
    method: methods.Method | None
    only_experts: bool = False  # The files are known to quantize nothing else.
    patterns: dict[Hashable, _Pattern | None] = field(default_factory=dict, repr=False)


class Shapes(Site):
    """What packing needs to know of a layer, before it is cut."""

    def __init__(
        self,
        count: int,
        hidden: int,
        inner: int,
        activation: Activation,
        activate: Callable[[Tensor | None, Tensor], Tensor],
        *,
        gated: bool = True,
        has_bias: bool = False,
        weights_on_input: bool = False,
    ) -> None:
        self.count, self.hidden, self.inner = count, hidden, inner
        self.activation, vars(self)["activate"] = activation, activate
        self.gated, self.has_bias, self.weights_on_input = gated, has_bias, weights_on_input
        self.roles = ("gate", "up", "down") if gated else ("up", "down")


def output_axis(tensors: Mapping[str, Tensor], suffix: str) -> int:
    """GPTQ, AWQ and Quark's 4 bits have their matrices as [in, out]."""
    codes = tensors.get("weight")
    is_input_major = "qweight" in tensors or (codes is not None and codes.dtype == torch.int32)
    return int(is_input_major and tensors[suffix].dim() == 2)


def _narrowed(tensor: Tensor, axis: int, channels: range, inner: int) -> Tensor:
    """Along an axis that has an element for each channel, or for each group or word of them."""
    if axis >= tensor.dim() or (length := tensor.shape[axis]) == 1 or len(channels) == inner:
        return tensor
    start, stop = (round(end * length / inner) for end in (channels.start, channels.stop))
    return tensor.narrow(axis, start, stop - start)


def _stacked(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    first = tensors[0]
    place = first.device if first.nbytes < _SMALL_BYTES else device
    stack = torch.empty((len(tensors), *first.shape), dtype=first.dtype, device=place)
    for row, tensor in zip(stack, tensors, strict=True):
        row.copy_(tensor)
    return stack.to(device)


def _format_of(weight: Weight) -> tuple[str, int] | None:
    return None if isinstance(weight, Tensor) else (weight.format, weight.group_size)


def _values(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.dequantize()


def _are_usable(scales: Tensor) -> bool:
    return bool(((scales > 0) & scales.isfinite() & (1 / scales).isfinite()).all())


class _NotAlike(CheckpointError):
    """The experts cannot be decoded together."""


@dataclass
class Reader:
    """Reads one layer for rank `rank` of the `size` that divide its inner channels."""

    source: Source
    shapes: Shapes
    stem: Callable[[int, str], str]  # Of an expert's projection, for patterns and for messages.
    rank: int
    size: int
    device: torch.device
    dtype: torch.dtype
    scale_type: torch.dtype | None = None  # If given, float scales are converted to it.

    def _decode(
        self, stem: str, tensors: Mapping[str, Tensor], shape: tuple[int, int]
    ) -> Projection:
        named = {f"{stem}.{suffix}": tensor.to(self.device) for suffix, tensor in tensors.items()}
        held = Tensors.held(self.source.model, named)
        stored = Stored(held, stem, *shape)
        with self.device:
            projection = methods.read_projection(self.source.method, stored)
        if stored.has("bias"):
            projection.bias = stored.read("bias", (), shape[:1])
        for name in sorted(held.unread):
            held.fail(name, "has no place in the format that the config describes; correct it")
        return projection

    def settled(self, stem: str, projection: Projection) -> Projection:
        """With the compute type for the device."""
        weight = projection.weight
        if isinstance(weight, QuantizedWeight) and self.scale_type in weight._rules.scale_types:
            projection.weight = replace(weight, scales=weight.scales.to(self.scale_type))
        return with_compute(stem, projection, "auto", self.device, self.dtype)

    def keep_share(self, expert: Expert) -> range:
        """Cuts a decoded expert between its groups, and gives the channels that are left."""
        down = expert["down"]
        step = max(output_step(expert[role].weight) for role in expert if role != "down")
        channels, down.weight = split_down(down.weight, step, self.rank, self.size)
        rows: range | Tensor = channels
        if down.order is not None:  # The rank makes just the channels that its groups multiply.
            rows, down.order = down.order[channels.start : channels.stop].long(), None
        if self.rank:
            down.bias = None
        for role in expert.keys() - {"down"}:
            projection = expert[role]
            projection.weight = take_outputs(projection.weight, rows)
            if projection.bias is not None:
                projection.bias = projection.bias[torch.as_tensor(rows)]
        return channels

    def _whole(self, index: int, raw: Raw) -> Expert:
        expert = {}
        for role in self.shapes.roles:
            stem = self.stem(index, role)
            projection = self._decode(stem, raw.get(role, {}), self.shapes.shape(role))
            expert[role] = self.settled(stem, projection)
        return expert

    def pack_apart(self, read: Callable[[int], Expert], ids: Sequence[int]) -> list[Batch]:
        """`read` gives a whole expert."""

        def share(index: int) -> Expert:
            expert = read(index)
            self.keep_share(expert)
            return expert

        packed = pack_experts(self.shapes, self.shapes.activation, share, ids, self.device)
        if packed.local_ids is None:
            return [(packed.parts[0], list(ids))]
        rows = zip(packed.parts, packed.local_ids.tolist(), strict=True)
        return [(part, [index for index in ids if row[index] >= 0]) for part, row in rows]

    def stand_in(self, declared: Declared, spread: float) -> nn.Module:
        """One packed expert in that format, with random weights of up to `spread`."""
        generator, expert = torch.Generator(self.device).manual_seed(0), {}
        for role in self.shapes.roles:
            values = torch.empty(self.shapes.shape(role), dtype=self.dtype, device=self.device)
            projection = Projection(values.uniform_(-spread, spread, generator=generator))
            if declared.format is not None:
                # As in the readers, a row of just one group has none.
                size = declared.group_size * (declared.group_size < values.shape[1])
                projection.weight = quantize(values, declared.format, size, not declared.has_zeros)
            if self.shapes.has_bias:
                projection.bias = values[:, 0].clone()
            if declared.is_static:
                projection.input_scale = values.new_ones((), dtype=torch.float32)
            expert[role] = self.settled(role, replace(projection, compute=declared.compute))
        return self.pack_apart(lambda _: expert, [0])[0][0]

    def _tall(
        self, stem: str, role: str, experts: Sequence[Mapping[str, Tensor]], pattern: _Pattern
    ) -> Projection:
        """This rank's part of one projection of the experts, each tensor with a row for each."""
        first, count, channels = experts[0], len(experts), pattern.channels
        is_down, whole = role == "down", self.shapes.shape(role)
        outputs, inputs = (whole[0], len(channels)) if is_down else (len(channels), whole[1])
        tensors, numbers = {}, {}
        for suffix, example in first.items():
            parts = [each[suffix] for each in experts]
            if suffix == "weight_shape":
                if any(part.tolist() != list(whole) for part in parts):
                    raise _NotAlike
            elif suffix in _ORDERS:
                groups = pattern.groups[role, suffix]
                if not all(part.cpu().equal(groups) for part in parts):
                    raise _NotAlike
                tensors[suffix] = groups[:inputs]
            elif suffix in _OF_WHOLE_MATRIX:
                tensors[suffix], numbers[suffix] = example, parts
            elif example.numel() == 1:  # A matrix's only scale becomes one for each row.
                stack = _stacked(parts, self.device).view(count, 1, 1)
                tensors[suffix] = stack.expand(-1, outputs, 1).flatten(0, 1)
            else:
                axis = output_axis(first, suffix)
                cut = (1 - axis if is_down else axis) * (2 if example.dim() == 4 else 1)
                parts = [_narrowed(part, cut, channels, self.shapes.inner) for part in parts]
                stack = _stacked(parts, self.device)
                tensors[suffix] = stack.movedim(0, axis).flatten(axis, axis + 1)
        tall = self._decode(stem, tensors, (count * outputs, inputs))

        def by_expert(tensor: Tensor) -> Tensor:
            return torch.unflatten(tensor, 0, (count, -1))

        def gathered(suffixes: Sequence[str]) -> tuple[str, Tensor]:
            suffix = next(suffix for suffix in suffixes if suffix in numbers)
            values = _stacked(numbers[suffix], self.device).float().view(count)
            if not _are_usable(values):
                raise _NotAlike
            return suffix, values

        weight, like = tall.weight, pattern.formats[role]
        if isinstance(weight, Tensor):
            tall.weight = by_expert(weight)
        elif like is None or like[0] != weight.format or outputs % output_step(weight):
            raise _NotAlike
        else:
            fields = {k: by_expert(t) for k, t in weight._tensors().items() if t.dim()}
            if weight.global_scales is not None:
                suffix, values = gathered(_GLOBAL_SCALES)
                fields["global_scales"] = 1 / values if suffix == "weight_global_scale" else values
            # A share of just one group looks like a row without groups.
            tall.weight = replace(weight, group_size=like[1], **fields)  # type: ignore[arg-type]
        tall.bias = None if tall.bias is None or (is_down and self.rank) else by_expert(tall.bias)
        if tall.compute and numbers.keys() & _STATIC_SCALES:
            scales = gathered(_STATIC_SCALES)[1]  # Raises if only some experts were calibrated.
            tall.input_scale = None if tall.input_scale is None else scales
        return self.settled(stem, tall)

    def _together(self, index: int, experts: Sequence[Raw], pattern: _Pattern) -> Expert:
        stacks = {
            role: self._tall(self.stem(index, role), role, [e[role] for e in experts], pattern)
            for role in self.shapes.roles
        }
        up, gate = stacks["up"].input_scale, stacks.get("gate", stacks["up"]).input_scale
        if up is not gate and (up is None or gate is None or not up.equal(gate)):
            raise _NotAlike
        return stacks

    def _fused(self, stacks: Expert) -> Experts:
        up, gate, down = stacks["up"], stacks.get("gate"), stacks["down"]
        return Experts(
            up.weight,
            down.weight,
            gate.weight if gate else None,
            self.shapes.activation,
            up.compute,
            self.device,
            up.bias,
            gate.bias if gate else None,
            down.bias,
            weights_on_input=self.shapes.weights_on_input,
            up_static_scales=up.input_scale,
            down_static_scales=down.input_scale,
        )

    def _find_pattern(self, index: int, raw: Raw) -> _Pattern | None:
        """None unless cutting first and decoding together give this expert's own values."""
        expert = self._whole(index, raw)
        step = math.lcm(input_step(expert["down"].weight), output_step(expert["up"].weight))
        if any(each.order is not None for each in expert.values()):
            return None
        if self.size > 1 and self.shapes.inner % step:
            return None
        packed = pack_experts(
            self.shapes, self.shapes.activation, lambda _: expert, [0], self.device
        )
        if not isinstance(packed.parts[0], Experts):
            return None
        pattern = _Pattern(
            self.keep_share(expert),
            {role: _format_of(each.weight) for role, each in expert.items()},
            {
                (r, s): t.to("cpu", copy=True)
                for r in raw
                for s, t in raw[r].items()
                if s in _ORDERS
            },
        )
        try:
            stacks = self._together(index, [raw, raw], pattern)
        except CheckpointError:
            return None
        for role, own in expert.items():
            found = stacks[role]
            if found.compute != own.compute or not _values(found.weight[1]).equal(
                _values(own.weight)
            ):
                return None
        return pattern

    def pack(self, arrived: Mapping[int, Raw]) -> Iterator[Batch]:
        alike: dict[Hashable, list[int]] = defaultdict(list)
        for index, raw in sorted(arrived.items()):
            looks: Hashable = frozenset(
                (r, s, t.shape, t.dtype) for r in raw for s, t in raw[r].items()
            )
            alike[looks].append(index)
        apart, patterns = [], self.source.patterns
        for looks, ids in alike.items():
            example = arrived[ids[0]]
            key = looks, self.shapes.hidden, self.shapes.inner, self.rank, self.size
            if key not in patterns:
                patterns[key] = self._find_pattern(ids[0], example)
            if (pattern := patterns[key]) is None:
                apart += ids
                continue
            step = max(1, BATCH_BYTES * self.size // bytes_of(example))
            for batch in (ids[start : start + step] for start in range(0, len(ids), step)):
                try:
                    stacks = self._together(batch[0], [arrived[i] for i in batch], pattern)
                except CheckpointError:  # Apart, they load, or the message names the right one.
                    apart += batch
                else:
                    yield self._fused(stacks), batch
        if apart:
            yield from self.pack_apart(lambda i: self._whole(i, arrived[i]), sorted(apart))


def bytes_of(raw: Raw) -> int:
    return sum(tensor.nbytes for tensors in raw.values() for tensor in tensors.values())


def packed_in(part: nn.Module) -> list[PackedModule]:
    return [module for module in part.modules() if isinstance(module, PackedModule)]


def kind_of(part: nn.Module) -> Hashable:
    """Experts can be rows of the same tensors if this is equal."""
    layouts = (layout for module in packed_in(part) for layout in module._layouts.values())
    shapes = ((name, buffer.shape[1:]) for name, buffer in part.named_buffers())
    return *(layout.changed(experts=1).integers() for layout in layouts), *shapes
