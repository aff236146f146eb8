"""Finds slangpy and a Vulkan device, or says what to install."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from slangpy import Buffer, Device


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


def int32_buffer(device: Device, length: int) -> Buffer:
    """Vulkan has no empty buffer, so one of length 0 gets an element that nothing touches."""
    import slangpy

    usage = slangpy.BufferUsage.shader_resource | slangpy.BufferUsage.unordered_access
    return device.create_buffer(size=4 * max(length, 1), usage=usage)
