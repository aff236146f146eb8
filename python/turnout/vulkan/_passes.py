"""Compiles plan.slang for a device, and records its three passes. Checks no argument."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from turnout.vulkan._device import check_limits, int32_buffer

if TYPE_CHECKING:
    from slangpy import Buffer, CommandEncoder, Device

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
        import slangpy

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
        device.register_device_close_callback(_forget)
    return _compiled[device]


def _forget(device: Device) -> None:
    del _compiled[device]
