"""`turnout.vulkan.plan`: opens a device, compiles plan.slang, and records its three passes."""

from __future__ import annotations

import ctypes
import functools
import importlib
import math
import operator
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import torch
from torch import Tensor

from turnout._base.arguments import check_tensor
from turnout._layers.routing import Plan

if TYPE_CHECKING:
    from slangpy import Buffer, CommandEncoder, Device

# The size of VkPhysicalDeviceProperties, and the place of maxPerStageDescriptorStorageBuffers.
_PROPERTIES_BYTES, _STORAGE_BUFFERS_OFFSET = 824, 372

# As in plan.slang.
MAX_EXPERTS = 4096
_SCAN_EXPERTS = 8
_THREADS = 256
_STORAGE_BUFFERS = 8

# Chosen by timing top-8 of 256 experts on an H100.
_CHUNK_ROUTES = 256
_MAX_CHUNKS = 256

# Vulkan promises bindings of only 2^27 bytes, and an id may take 8.
_MAX_ROUTES = 1 << 24
_MAX_TOP_K = 64
_ID_WORDS = {torch.int32: 1, torch.int64: 2}


def import_slangpy() -> Any:
    try:
        return importlib.import_module("slangpy")
    except ImportError as failure:
        remedy = "run: pip install 'turnout[vulkan]'"
        if not isinstance(failure, ModuleNotFoundError):
            remedy = "on Debian and Ubuntu it needs the packages libx11-6 and libatomic1"
        raise ImportError(
            f"turnout.vulkan cannot import slangpy ({failure}); {remedy}"
        ) from failure


def open_device() -> Device:
    slangpy = import_slangpy()
    try:
        return slangpy.Device(
            type=slangpy.DeviceType.vulkan,
            enable_hot_reload=False,
            # With NVIDIA's driver, these can keep CUDA kernels in this process from having all
            # of an SM's shared memory, which ours need.
            enable_ray_tracing=False,
            enable_cuda_launch_from_gfx=False,
        )
    except RuntimeError as failure:
        raise RuntimeError(
            "no Vulkan device could be opened; install the Vulkan loader (libvulkan1) and your "
            "GPU's driver, or mesa-vulkan-drivers to run on the CPU. Debian 12's own Mesa is too "
            "old for slangpy: take it from bookworm-backports"
        ) from failure


default_device = functools.cache(open_device)


def _most_storage_buffers(device: Device) -> int:
    """slangpy does not report this limit, so the Vulkan loader is asked."""
    slangpy = import_slangpy()
    handles = {handle.type: handle.value for handle in device.native_handles}
    physical = ctypes.c_void_p(handles[slangpy.NativeHandleType.VkPhysicalDevice])
    properties = ctypes.create_string_buffer(_PROPERTIES_BYTES)
    ctypes.CDLL("libvulkan.so.1").vkGetPhysicalDeviceProperties(physical, properties)
    return int(struct.unpack_from("I", properties, _STORAGE_BUFFERS_OFFSET)[0])


def check_limits(device: Device, threads: int, storage_buffers: int) -> None:
    """Vulkan 1.3 promises only 128 threads in a workgroup, and 4 storage buffers in a stage."""
    slangpy = import_slangpy()
    limits = device.info.limits
    most = min(limits.max_compute_threads_per_group, limits.max_compute_thread_group_size.x)
    needs = [("threads in a workgroup", threads, most)]
    if device.info.type == slangpy.DeviceType.vulkan:
        needs.append(("storage buffers", storage_buffers, _most_storage_buffers(device)))
    for name, needed, allowed in needs:
        if allowed < needed:
            raise RuntimeError(
                f"{device.info.adapter_name} allows {allowed} {name}, and the plan's shader needs "
                f"{needed}; use another device, or turnout.plan"
            )


def int32_buffer(device: Device, length: int) -> Buffer:
    """Vulkan has no empty buffer, so one of length 0 gets an element that nothing touches."""
    slangpy = import_slangpy()
    usage = slangpy.BufferUsage.shader_resource | slangpy.BufferUsage.unordered_access
    return device.create_buffer(size=4 * max(length, 1), usage=usage)


class BufferPlan(NamedTuple):
    """A `turnout.Plan` in slangpy buffers of int32."""

    counts: Buffer
    offsets: Buffer
    packed_token: Buffer
    packed_expert: Buffer
    packed_slot: Buffer
    inverse: Buffer


class Sizes(NamedTuple):
    routes: int
    top_k: int
    experts: int
    id_words: int

    @property
    def lengths(self) -> tuple[int, ...]:
        """Of the six results."""
        return (self.experts, self.experts + 1, *[self.routes] * 4)


def shader_path() -> Path:
    """The shader's Slang source, for engines that compile and dispatch it themselves."""
    return Path(__file__).with_name("plan.slang")


def chunk_count(sizes: Sizes) -> int:
    """A chunk costs a counter for each expert, so it gets about as many routes."""
    return min(max(-(-sizes.routes // max(_CHUNK_ROUTES, sizes.experts)), 1), _MAX_CHUNKS)


class _Passes:
    def __init__(self, device: Device) -> None:
        check_limits(device, _THREADS, _STORAGE_BUFFERS)
        module = device.load_module_from_source("turnout_plan", shader_path().read_text())
        self._pipelines = {
            name: device.create_compute_pipeline(
                device.link_program([module], [module.entry_point(name)])
            )
            for name in ("count", "scan", "place")
        }
        # All plans can share it: a slangpy device has one queue, with barriers between its users.
        self._workspace = int32_buffer(device, _MAX_CHUNKS * MAX_EXPERTS)

    def record(
        self, encoder: CommandEncoder, out: BufferPlan, ids: Buffer, sizes: Sizes, chunks: int
    ) -> None:
        slangpy = import_slangpy()
        groups = {"count": chunks, "scan": -(-sizes.experts // _SCAN_EXPERTS), "place": chunks}
        bindings = out._asdict() | {"ids": ids, "workspace": self._workspace}
        constants = {"sizes": sizes._asdict() | {"chunks": chunks}}
        with encoder.begin_compute_pass() as compute:
            for name, pipeline in self._pipelines.items():
                cursor = slangpy.ShaderCursor(compute.bind_pipeline(pipeline))
                cursor.write(bindings)
                cursor.find_entry_point(0).write(constants)
                compute.dispatch_compute([groups[name], 1, 1])


_compiled: dict[Device, _Passes] = {}


def passes_for(device: Device) -> _Passes:
    """Compiled once for each device, and dropped when the device is closed."""
    if device not in _compiled:
        _compiled[device] = _Passes(device)
        device.register_device_close_callback(_compiled.__delitem__)
    return _compiled[device]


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
    passes_for(device).record(commands, out, ids, sizes, chunk_count(sizes))
    if encoder is None:
        device.submit_command_buffer(commands.finish())
    return out


def _plan_tensor(ids: Tensor, num_experts: int, device: Device | None) -> Plan:
    slangpy = import_slangpy()
    sizes = _check_sizes(ids.shape, ids.dtype, num_experts)
    if not isinstance(device, slangpy.Device | None):
        raise TypeError(f"device is {device!r}; pass a slangpy.Device, or leave it out")
    buffer = int32_buffer(device or default_device(), sizes.routes * sizes.id_words)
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
    experts = _integer("num_experts", num_experts, 1, MAX_EXPERTS)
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
