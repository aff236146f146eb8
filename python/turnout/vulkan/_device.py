"""Finds slangpy and a Vulkan device, or says what to install."""

from __future__ import annotations

import ctypes
import functools
import struct
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from slangpy import Buffer, Device

# The size of VkPhysicalDeviceProperties, and the place of maxPerStageDescriptorStorageBuffers.
_PROPERTIES_BYTES, _STORAGE_BUFFERS_OFFSET = 824, 372


def require_slangpy() -> None:
    try:
        import slangpy  # noqa: F401
    except ImportError as failure:
        remedy = "run: pip install 'turnout[vulkan]'"
        if not isinstance(failure, ModuleNotFoundError):
            remedy = "on Debian and Ubuntu it needs the packages libx11-6 and libatomic1"
        raise ImportError(
            f"turnout.vulkan cannot import slangpy ({failure}); {remedy}"
        ) from failure


def open_device() -> Device:
    require_slangpy()
    import slangpy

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
    import slangpy

    handles = {handle.type: handle.value for handle in device.native_handles}
    physical = ctypes.c_void_p(handles[slangpy.NativeHandleType.VkPhysicalDevice])
    properties = ctypes.create_string_buffer(_PROPERTIES_BYTES)
    ctypes.CDLL("libvulkan.so.1").vkGetPhysicalDeviceProperties(physical, properties)
    return int(struct.unpack_from("I", properties, _STORAGE_BUFFERS_OFFSET)[0])


def check_limits(device: Device, threads: int, storage_buffers: int) -> None:
    """Vulkan 1.3 promises only 128 threads in a workgroup, and 4 storage buffers in a stage."""
    import slangpy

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
    import slangpy

    usage = slangpy.BufferUsage.shader_resource | slangpy.BufferUsage.unordered_access
    return device.create_buffer(size=4 * max(length, 1), usage=usage)
