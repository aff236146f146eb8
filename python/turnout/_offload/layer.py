"""One layer's experts in system memory, and the form that copies of them take on the GPU."""

from __future__ import annotations

import mmap
import os
import weakref
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import numpy
import torch
from torch import Tensor

from turnout import _native
from turnout._offload.policy import Array
from turnout._weights.packed import Layout

Experts: TypeAlias = Any  # A `turnout.Experts`.
_DESCRIPTION_BYTES = 256


def at_end_of(owner: object, device: torch.device, action: Callable[[], object]) -> None:
    """Runs `action` when `owner` is gone and the GPU has finished, but not in a forked child."""
    process = os.getpid()

    def end() -> None:
        if os.getpid() == process:
            torch.get_device_module(device).synchronize(device)
            action()

    weakref.finalize(owner, end)


def _pinned(tensor: Tensor, layout: Layout | None, device: torch.device) -> Tensor:
    """A copy that the GPU can read. torch's own would round its size up to a power of two."""
    pages = mmap.mmap(-1, tensor.nbytes, mmap.MAP_PRIVATE)
    with torch.inference_mode(False):
        result = torch.frombuffer(pages, dtype=tensor.dtype).view(tensor.shape)
        _native._ask_for_huge_pages(result)
        if layout is not None:
            _native.library.place_experts(result, *layout.integers())
        result.copy_(tensor)
    if device.type == "cuda":
        pages.madvise(mmap.MADV_DONTFORK)  # Linux would copy locked pages for each child.
        runtime, address = torch.cuda.cudart(), result.data_ptr()
        with torch.cuda.device(device):
            status = runtime.cudaHostRegister(address, result.nbytes, 0)
        if status != runtime.cudaError.success:
            with suppress(RuntimeError):  # The next kernel would report the failure as its own.
                torch.ones(1, device=device)
            raise torch.OutOfMemoryError(
                f"the driver could not lock another {result.nbytes / 1e6:,.0f} MB of system memory "
                f"({runtime.cudaGetErrorString(status)}); quantize the experts, or offload fewer"
            )
        at_end_of(result, device, lambda: (runtime.cudaHostUnregister(address), pages))
    return result


def runs_on(device: torch.device, layout: Layout) -> bool:
    try:
        layout.expert_bytes(device)
    except (ValueError, TypeError):
        return False
    return True


def _host_description(layout: Layout) -> Tensor:
    description = torch.zeros(_DESCRIPTION_BYTES, dtype=torch.uint8, device="cpu")
    _native.library.describe_host_layout(description, *layout.integers())
    return description


class Layer:
    """`host` is packed for the CPU. If the GPU lacks its format, `layouts` is empty."""

    def __init__(self, host: Experts, device: torch.device, compute: str | None) -> None:
        """`compute` is the GPU's."""
        self.host, self.device, self.count = host, device, host.num_experts
        layouts = {name: each._replace(compute=compute) for name, each in host._layouts.items()}
        self.layouts = layouts if all(runs_on(device, each) for each in layouts.values()) else {}
        self.descriptions = {name: _host_description(host._layouts[name]) for name in self.layouts}
        # Each has a row for each expert: the packed weights, and any biases and static scales.
        self.tensors: dict[str, Tensor] = {}
        for name, tensor in host._buffers.items():
            if tensor is not None and self.layouts:
                self.tensors[name] = _pinned(tensor, host._layouts.get(name), device)
        host._buffers.update(self.tensors)
        self.uses = torch.zeros((2, self.count), dtype=torch.int64, device="cpu")  # On CPU, on GPU.

    def row_kinds(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and type of one expert's row of each tensor, on the GPU."""
        kinds = {name: (tuple(each.shape[1:]), each.dtype) for name, each in self.tensors.items()}
        for name, layout in self.layouts.items():
            kinds[name] = (layout.expert_bytes(self.device),), torch.uint8
        return kinds

    def kind(self) -> Hashable:
        """Layers can share the GPU's buffers if this is equal."""
        return *self.row_kinds().items(), *self.host._layouts.values(), *self.layouts.values()

    def on_gpu(self, tensors: Mapping[str, Tensor]) -> Experts:
        """Experts that read `tensors`, whose rows may hold any of this layer's."""
        result, state = object.__new__(type(self.host)), self.host._packed_state()
        vars(result).update({n: v.copy() if type(v) is dict else v for n, v in state.items()})
        result._buffers.update(tensors)
        for name, layout in self.layouts.items():
            result._set_packed(name, tensors[name], layout.changed(experts=len(tensors[name])))
        return result


class Cached(NamedTuple):
    """One layer's part of a cache. The tables have each expert's slot, or -1."""

    experts: Experts | None
    table: Tensor
    host_table: Array


def nothing_cached(layer: Layer) -> Cached:
    table = torch.full((layer.count,), -1, dtype=torch.int32, device=layer.device)
    return Cached(None, table, numpy.full(layer.count, -1))


def copy_to_gpu(target: Tensor, values: Array) -> None:
    """On the current stream, without waiting for it. `values` may change afterwards."""
    source = torch.from_numpy(values)
    target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)
