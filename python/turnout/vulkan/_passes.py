"""Opens a Vulkan device, compiles plan.slang for it, and records its three passes."""

from __future__ import annotations

import ctypes
import functools
import importlib
import struct
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from slangpy import Buffer, CommandEncoder, Device

# The size of VkPhysicalDeviceProperties, and the place of maxPerStageDescriptorStorageBuffers.
_PROPERTIES_BYTES, _STORAGE_BUFFERS_OFFSET = 824, 372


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


# As in plan.slang.
MAX_EXPERTS = 4096
_SCAN_EXPERTS = 8
_THREADS = 256
_STORAGE_BUFFERS = 8

# Chosen by timing top-8 of 256 experts on an H100.
_CHUNK_ROUTES = 256
_MAX_CHUNKS = 256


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
