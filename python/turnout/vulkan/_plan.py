"""`turnout.vulkan.plan`: checks its arguments, and moves tensors to the device and back."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, overload

import torch
from torch import Tensor

from turnout._base.arguments import check_tensor
from turnout._layers.routing import Plan
from turnout.vulkan import _passes
from turnout.vulkan._passes import BufferPlan, Sizes, import_slangpy, int32_buffer

if TYPE_CHECKING:
    from slangpy import Buffer, CommandEncoder, Device

# Vulkan promises bindings of only 2^27 bytes, and an id may take 8.
_MAX_ROUTES = 1 << 24
_MAX_TOP_K = 64
_ID_WORDS = {torch.int32: 1, torch.int64: 2}


@overload
def plan(ids: Tensor, num_experts: int, *, device: Device | None = None) -> Plan: ...


@overload
def plan(
    ids: Buffer,
    num_experts: int,
    *,
    shape: Sequence[int],
    dtype: torch.dtype = ...,
    out: BufferPlan | None = None,
    encoder: CommandEncoder | None = None,
) -> BufferPlan: ...


def plan(
    ids: Tensor | Buffer,
    num_experts: int,
    *,
    device: Device | None = None,
    shape: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
    out: BufferPlan | None = None,
    encoder: CommandEncoder | None = None,
) -> Plan | BufferPlan:
    """Packs the routes of `ids` [..., k] by expert, exactly as `turnout.plan` does.

    A tensor is copied to `device`, a slangpy device, and its plan is copied back.

    A slangpy buffer needs its `shape`, and its `dtype` if that is not int32. Its plan stays on its
    device, in `out` if given, and the call does not wait. With an `encoder` the passes are only
    recorded, for the caller to submit.
    """
    slangpy = import_slangpy()
    if isinstance(ids, Tensor):
        _refuse("a tensor", shape=shape, dtype=dtype, out=out, encoder=encoder)
        return _plan_tensor(check_tensor("ids", ids), num_experts, device)
    if not isinstance(ids, slangpy.Buffer):
        raise TypeError(
            f"ids is of type {type(ids).__name__}; pass a torch.Tensor or a slangpy.Buffer"
        )
    _refuse("a buffer", device=device)
    if shape is None:
        raise TypeError("ids is a buffer, which has no shape; pass shape=(tokens, top_k)")
    sizes = _check_sizes(shape, dtype or torch.int32, num_experts)
    _check_buffer("ids", ids, sizes.routes * sizes.id_words, "shader_resource", ids.device)
    if out is not None:
        out = _check_out(out, ids, sizes)
    if encoder is not None:
        _check_child("encoder", encoder, slangpy.CommandEncoder, ids.device)
    return _plan_buffer(ids, sizes, out, encoder)


def _plan_buffer(
    ids: Buffer, sizes: Sizes, out: BufferPlan | None = None, encoder: CommandEncoder | None = None
) -> BufferPlan:
    device = ids.device
    out = out or BufferPlan(*(int32_buffer(device, length) for length in sizes.lengths))
    commands = encoder or device.create_command_encoder()
    _passes.passes_for(device).record(commands, out, ids, sizes, _passes.chunk_count(sizes))
    if encoder is None:
        device.submit_command_buffer(commands.finish())
    return out


def _plan_tensor(ids: Tensor, num_experts: int, device: Device | None) -> Plan:
    slangpy = import_slangpy()
    sizes = _check_sizes(ids.shape, ids.dtype, num_experts)
    if not isinstance(device, slangpy.Device | None):
        raise TypeError(f"device is {device!r}; pass a slangpy.Device, or leave it out")
    buffer = int32_buffer(device or _passes.default_device(), sizes.routes * sizes.id_words)
    if sizes.routes:
        buffer.copy_from_numpy(ids.cpu().contiguous().numpy())
    parts = (torch.tensor(part.to_numpy().view("int32")) for part in _plan_buffer(buffer, sizes))
    return Plan(*(part[:n].to(ids.device) for part, n in zip(parts, sizes.lengths, strict=True)))


def _refuse(kind: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise TypeError(f"{name} does not apply when ids is {kind}; leave it out")


def _integer(name: str, value: int, least: int, most: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; pass an integer") from None
    if not least <= number <= most:
        raise ValueError(f"{name} is {number}; use {least} to {most}")
    return number


def _check_sizes(shape: Sequence[int], dtype: torch.dtype, num_experts: int) -> Sizes:
    if dtype not in _ID_WORDS:
        raise TypeError(f"ids has type {dtype}; use torch.int32 or torch.int64")
    if not isinstance(shape, Sequence) or not shape:
        raise ValueError(f"ids has shape {shape}; it must be [..., top_k]")
    top_k = _integer("top_k, the last dimension of ids,", shape[-1], 1, _MAX_TOP_K)
    tokens = math.prod(_integer("a dimension of ids", n, 0, _MAX_ROUTES) for n in shape[:-1])
    if tokens * top_k > _MAX_ROUTES:
        raise ValueError(
            f"ids has {tokens * top_k} routes, and Vulkan takes {_MAX_ROUTES}; split the batch"
        )
    experts = _integer("num_experts", num_experts, 1, _passes.MAX_EXPERTS)
    return Sizes(tokens * top_k, top_k, experts, _ID_WORDS[dtype])


def _check_child(
    name: str, value: object, kind: type[Buffer] | type[CommandEncoder], device: Device
) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} is of type {type(value).__name__}; pass a slangpy.{kind.__name__}")
    if value.device != device:
        raise ValueError(f"{name} belongs to another device than ids; create it on ids.device")


def _check_buffer(name: str, buffer: Buffer, words: int, usage: str, device: Device) -> None:
    slangpy = import_slangpy()
    _check_child(name, buffer, slangpy.Buffer, device)
    if buffer.size < 4 * words:
        raise ValueError(f"{name} has {buffer.size} bytes; this plan needs {4 * words}")
    if not buffer.desc.usage & getattr(slangpy.BufferUsage, usage):
        raise ValueError(f"{name} cannot be bound; create it with usage BufferUsage.{usage}")


def _check_out(out: BufferPlan, ids: Buffer, sizes: Sizes) -> BufferPlan:
    if not isinstance(out, BufferPlan):
        raise TypeError(f"out is of type {type(out).__name__}; pass a turnout.vulkan.BufferPlan")
    for name, buffer, length in zip(out._fields, out, sizes.lengths, strict=True):
        _check_buffer(f"out.{name}", buffer, length, "unordered_access", ids.device)
    if len({ids, *out}) <= len(out):
        raise ValueError("out holds ids, or one buffer twice; give each result a buffer of its own")
    return out
