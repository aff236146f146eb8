"""Divides a layer among ranks: by whole experts, or along every expert's inner dimension."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from turnout._base.arguments import check_tensor
from turnout._layers.moe import Experts, _check_shapes
from turnout._weights.packed import layout_of
from turnout._weights.quantized import Weight, as_stack

# Where no group forces a boundary, this keeps 4-bit pairs together and rows aligned.
_LEAST_STEP = 16


def _share(count: int, rank: int, world_size: int) -> range:
    for name, value in (("rank", rank), ("world_size", world_size)):
        if not isinstance(value, int):
            raise TypeError(f"{name} is {value!r}; pass an int")
    if not 0 <= rank < world_size:
        raise ValueError(f"rank is {rank}; it must be at least 0 and below world_size {world_size}")
    each, rest = divmod(count, world_size)
    start = rank * each + min(rank, rest)
    return range(start, start + each + (rank < rest))


def expert_range(num_experts: int, rank: int, world_size: int) -> range:
    """A rank's consecutive experts. The first ranks take one more if they do not divide evenly."""
    share = _share(num_experts, rank, world_size)
    if num_experts < world_size:
        raise ValueError(
            f"num_experts is {num_experts}, too few for {world_size} ranks; use a smaller group, "
            "or divide each expert with split_experts"
        )
    return share


def input_step(weight: Weight) -> int:
    """The weight can be cut at multiples of this many inputs without changing a value."""
    if isinstance(weight, Tensor):
        return 1
    rules = weight._rules
    return rules.block_inputs or weight.group_size or rules.codes_per_byte


def output_step(weight: Weight) -> int:
    return 1 if isinstance(weight, Tensor) else weight._rules.block_outputs


def _coarser(part: range, step: int) -> slice:
    return slice(part.start // step, -(-part.stop // step))


def take_outputs(weight: Weight, part: range | Tensor) -> Weight:
    """A range starts at a multiple of `output_step`. Indices need a step of 1."""
    rows = part if isinstance(part, Tensor) else _coarser(part, 1)
    if isinstance(weight, Tensor):
        return weight[..., rows, :]
    step, scales, zeros = output_step(weight), weight.scales, weight.zeros
    if step > 1 or scales.shape[-2] > 1:
        grid = part if isinstance(part, Tensor) else _coarser(part, step)
        scales, zeros = scales[..., grid, :], None if zeros is None else zeros[..., grid, :]
    return replace(weight, codes=weight.codes[..., rows, :], scales=scales, zeros=zeros)


def take_inputs(weight: Weight, part: range) -> Weight:
    """Both ends of `part` are multiples of `input_step`, or the weight's own end."""
    if isinstance(weight, Tensor):
        return weight[..., part.start : part.stop]
    rules, scales, zeros = weight._rules, weight.scales, weight.zeros
    if group := rules.block_inputs or weight.group_size:
        grid = _coarser(part, group)
        scales, zeros = scales[..., grid], None if zeros is None else zeros[..., grid]
    start, stop = (rules.codes_shape(0, end)[1] for end in (part.start, part.stop))
    codes = weight.codes[..., start:stop]
    return replace(weight, codes=codes, scales=scales, zeros=zeros, in_features=len(part))


def _zeroed(weight: Weight) -> Weight:
    if isinstance(weight, Tensor):
        return torch.zeros_like(weight)
    if not weight._rules.has_zero_point:
        return replace(weight, codes=torch.zeros_like(weight.codes))
    return replace(weight, scales=torch.zeros_like(weight.scales))


def split_down(down: Weight, up_step: int, rank: int, world_size: int) -> tuple[range, Weight]:
    """A rank's inner channels, and its part of `down`. `up_step` is the `output_step` of up."""
    inner, step = down.shape[-1], math.lcm(_LEAST_STEP, input_step(down), up_step)
    steps = _share(-(-inner // step), rank, world_size)
    if not steps:  # More ranks than groups: this one gets padding, which adds zero.
        channels = range(min(step, inner))
        return channels, _zeroed(take_inputs(down, channels))
    channels = range(steps.start * step, min(steps.stop * step, inner))
    return channels, take_inputs(down, channels)


def split_experts(
    up: Weight,
    down: Weight,
    gate: Weight | None = None,
    *,
    rank: int,
    world_size: int,
    **options: Any,
) -> Experts:
    """One rank's part of `Experts(up, down, gate, **options)`. The parts' outputs sum to the whole.

    Cuts fall between quantization groups, so parts may be unequal and no weight changes.
    `down_bias` goes to rank 0 alone.
    """
    stacks = [as_stack("up", up), *([] if gate is None else [as_stack("gate", gate)])]
    _check_shapes(stacks[0], as_stack("down", down))
    layout_of(stacks, options.get("compute"))  # Checks gate against up before they are cut.
    channels, down = split_down(down, output_step(up), rank, world_size)
    for name in ("up_bias", "gate_bias"):
        if (bias := options.get(name)) is not None:
            if check_tensor(name, bias).shape[-1:] != up.shape[-2:-1]:
                raise ValueError(
                    f"{name} has shape {list(bias.shape)}; it must be {list(up.shape[:-1])}, for "
                    "the whole layer"
                )
            options[name] = bias[..., channels.start : channels.stop]
    if rank:
        options.pop("down_bias", None)
    gate = None if gate is None else take_outputs(gate, channels)
    return Experts(take_outputs(up, channels), down, gate, **options)
