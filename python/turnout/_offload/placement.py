"""Divides a model's experts between the GPU and system memory, from their sizes alone."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

# A long prompt's two buffers each take at most this, and this part of the GPU's room.
_LARGEST_GROUP_BYTES = 1 << 30
_GROUP_SHARE = 1 / 8


class Size(NamedTuple):
    """Of one layer's experts."""

    host: int
    gpu: int | None  # None if the GPU lacks their format.
    can_cache: bool  # Otherwise the layer is wholly on one side.


class Room(NamedTuple):
    """In bytes."""

    gpu: int  # What the model's other weights leave.
    host: int
    activations: int  # What a long prompt needs on the GPU, with its keys and values.
    uploads: int  # What the GPU needs to take experts from the host, besides a prompt's buffers.


class Placement(NamedTuple):
    on_gpu: frozenset[int]  # Layers that are only there. All others are in system memory.
    cached_share: float
    group_bytes: int
    summary: str


def gb(size: float) -> str:
    return f"{size / 1e9:,.2f} GB"


def free_gpu_bytes(device: torch.device) -> int:
    """Within any cap from `torch.cuda.set_per_process_memory_fraction`."""
    free, total = torch.cuda.mem_get_info(device)
    cap = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), cap) - torch.cuda.memory_allocated(device)


def free_host_bytes() -> int:
    """Within a container's limit, since locked pages cannot be swapped."""
    available = re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())
    size = int(available[0]) * 1024
    limit = Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and (text := limit.read_text().strip()).isdigit():
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        size = min(size, int(text) - resident)
    return size


def place(sizes: Sequence[Size], room: Room, share: float | str, caches: bool) -> Placement:
    """`share` is that of the CPU, or "auto". Raises torch.OutOfMemoryError if they do not fit."""
    movable = {index: size.gpu for index, size in enumerate(sizes) if size.gpu is not None}
    total, host = sum(movable.values()), sum(size.host for size in sizes)
    group_bytes = min(
        int(room.gpu * _GROUP_SHARE), _LARGEST_GROUP_BYTES, max(movable.values(), default=0)
    )
    if not isinstance(share, str):
        budget = (1 - share) * total
    elif total <= (budget := room.gpu - room.activations):
        budget = total
    else:
        budget = max(0, budget - room.uploads - 2 * group_bytes)

    def refuse(problem: str, remedy: str) -> torch.OutOfMemoryError:
        return torch.OutOfMemoryError(
            f"the model does not fit with offload_experts={share!r}: its experts take "
            f"{gb(sum(size.host for size in sizes))}, {problem}; {remedy}"
        )

    if room.gpu < 0:
        problem = f"and its other weights alone are {gb(-room.gpu)} too large for the GPU"
        raise refuse(problem, 'pass quantize_dense="int8" or "int4", or use the CPU')
    usable = room.gpu - (room.uploads if budget < total else 0)
    if budget > usable:
        problem = f"of which {gb(budget)} would go to the GPU, which has room for {gb(usable)}"
        raise refuse(problem, 'pass a larger share or "auto", or quantize_dense="int8"')
    group_bytes = min(group_bytes, int(usable - budget) // 4)

    # A cache holds copies. So whole layers go to the GPU only where no cache can serve, or system
    # memory is short. Spread evenly, they give a prompt's uploads time to catch up.
    on_gpu, left, owed = set[int](), budget, 0.0
    for index, size in reversed(movable.items()):
        is_fixed = not (caches and sizes[index].can_cache) or budget == total
        owed += is_fixed * size * budget / total
        if size <= left + 0.5 and (host > room.host or (is_fixed and size <= owed + 0.5)):
            on_gpu.add(index)
            left, owed, host = left - size, owed - is_fixed * size, host - sizes[index].host
    if host > room.host:
        problem = (
            f"of which the GPU takes {gb(budget - left)}; system memory has room for "
            f"{gb(room.host)} of the other {gb(host)}"
        )
        raise refuse(problem, 'free some memory, or pass quantize="int4" or a smaller model')

    cacheable = sum(n for i, n in movable.items() if i not in on_gpu and sizes[i].can_cache)
    cached_share = min(1, left / cacheable) if caches and cacheable else 0.0
    summary = (
        f"{len(sizes) - len(on_gpu)} of {len(sizes)} layers have their experts in system memory "
        f"({gb(host)}); the GPU has {gb(budget - left)} of whole layers, a cache of "
        f"{cached_share:.0%} ({gb(cached_share * cacheable)}), and "
        f"{gb(room.gpu - budget + left - cached_share * cacheable)} for prompts, keys and values"
    )
    if lacking := len(sizes) - len(movable):
        summary += f"; it lacks the format of {lacking} layers, which only the CPU runs"
    return Placement(frozenset(on_gpu), cached_share, group_bytes, summary)
