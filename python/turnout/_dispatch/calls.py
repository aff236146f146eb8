"""Each op on real tensors: take the output and workspace from the allocator, and call the binding.

Inputs are flat, [rows, n]. Arguments are in the order that src/ffi/binding.cpp reads them. Sizes
are asked for first, because that refuses a problem over the limits before anything is allocated.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, get_num_threads

from turnout import _native
from turnout._weights.formats import TYPE_CODES
from turnout._weights.packed import (
    fill_at_once,
    in_place_integers,
    layout_of,
    readable,
    with_unit_scales,
)
from turnout._weights.quantized import as_stack


def _workspace(size: int, device: torch.device) -> Tensor | None:
    return _native.allocate((size,), torch.uint8, device, "workspace") if size else None


def route(
    logits: Tensor, bias: Tensor | None, routing: Sequence[int], scale: float
) -> tuple[Tensor, Tensor]:
    _native.library.check_route(logits, bias, *routing, scale)
    shape, device = (len(logits), routing[0]), logits.device
    ids = _native.allocate(shape, torch.int32, device, "output")
    weights = _native.allocate(shape, torch.float32, device, "output")
    _native.library.route(ids, weights, logits, bias, *routing, scale, get_num_threads())
    return ids, weights


def plan(ids: Tensor, num_experts: int) -> tuple[Tensor, ...]:
    size = _native.library.plan_workspace_bytes(ids, num_experts)
    device = ids.device
    lengths = (num_experts, num_experts + 1, *[ids.numel()] * 4)
    outputs = tuple(_native.allocate((n,), torch.int32, device, "output") for n in lengths)
    _native.library.plan(*outputs, ids, num_experts, _workspace(size, device), get_num_threads())
    return outputs


def _linear_buffers(
    x: Tensor,
    data: Tensor,
    layout: Sequence[int],
    out: Tensor | None,
    out_dtype: torch.dtype,
) -> tuple[Tensor, Tensor | None]:
    size = _native.library.linear_workspace_bytes(x, data, *layout)
    if out is None:
        out = _native.allocate((len(x), layout[2]), out_dtype, x.device, "output")
    return out, _workspace(size, x.device)


def linear(
    x: Tensor,
    out_dtype: torch.dtype,
    data: Tensor,
    layout: Sequence[int],
    offsets: Tensor | None,
    bias: Tensor | None,
    x_scales: Tensor | None,
    static_scales: Tensor | None,
    out: Tensor | None = None,
) -> Tensor:
    data, layout = readable(data, layout)
    out, workspace = _linear_buffers(x, data, layout, out, out_dtype)
    options = offsets, bias, x_scales, static_scales
    _native.library.linear(out, x, data, *layout, *options, workspace, get_num_threads())
    return out


def int8_linear(
    x: Tensor,
    out_dtype: torch.dtype,
    data: Tensor,
    layout: Sequence[int],
    alpha: float,
    out: Tensor | None = None,
) -> Tensor:
    """With an empty `layout`, `data` is a plain int8 matrix."""
    if not layout:
        stacks = [as_stack("w", with_unit_scales("w", data))]
        packed = layout_of(stacks, "int8")
        data, layout = packed.empty(data.device), packed.integers()
        fill_at_once(data, packed, stacks)
    out, workspace = _linear_buffers(x, data, layout, out, out_dtype)
    _native.library.int8_linear(out, x, data, *layout, alpha, workspace, get_num_threads())
    return out


def flat_experts(experts: Sequence[Any]) -> tuple[Any, ...]:
    """The arguments of a turnout::Experts, from seven tensors, a list of ints and one of floats."""
    integers, count = experts[7], len(in_place_integers())
    up, up_layout = readable(experts[0], integers[:count])
    down, down_layout = readable(experts[1], integers[count : 2 * count])
    return up, down, *experts[2:7], *up_layout, *down_layout, *integers[2 * count :], *experts[8]


def experts_workspace_bytes(
    flat: Sequence[Any], tokens: int, top_k: int, dtype: torch.dtype
) -> int:
    code = TYPE_CODES.get(dtype)
    if code is None:
        raise TypeError(f"out has type {dtype}; it must be bfloat16, float16 or float32")
    size: int = _native.library.experts_workspace_bytes(*flat, tokens, top_k, code)
    return size


def layer(
    x: Tensor,
    out_dtype: torch.dtype,
    ids: Tensor | None,
    weights: Tensor,
    bias: Tensor | None,
    routing: Sequence[int],
    scale: float,
    expert_map: Tensor | None,
    addend: Tensor | None,
    x_scales: Tensor | None,
    *experts: Any,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """`run_experts`; or without `ids`, `run_moe`, for which `weights` holds the logits."""
    library, flat, shape, device = _native.library, flat_experts(experts), x.shape, x.device
    top_k = routing[0] if ids is None else ids.shape[1]
    size = experts_workspace_bytes(flat, shape[0], top_k, out_dtype)
    if out is None:
        out = _native.allocate(shape, out_dtype, device, "output")
    if workspace is None:
        workspace = _workspace(size, device)
    rest = expert_map, addend, x_scales, workspace, get_num_threads()
    if ids is None:
        library.run_moe(x, out, weights, bias, *routing, scale, *flat, *rest)
    else:
        library.run_experts(x, out, ids, weights, *flat, *rest)
    return out
