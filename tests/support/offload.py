"""Experts in system memory beside a GPU, which may be the emulated one."""

import functools
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

import turnout
from support.blocks import random_gguf
from support.checks import assert_same_bits
from support.weights import INT4, integer_weight
from turnout import _native
from turnout._offload import layer, worker
from turnout._offload.experts import OffloadedExperts
from turnout._offload.schedule import Schedule
from turnout._weights.packed import layout_of, pack, slices_of
from turnout._weights.quantized import weight_view

CPU = torch.device("cpu")


def on_host(function):
    """The emulated library takes CPU tensors for its own, so the real one does the CPU's work."""

    @functools.wraps(function)
    def call(*arguments, **options):
        with _native.use_library(_native._default_path()):
            return function(*arguments, **options)

    return call


@contextmanager
def with_real_host(*more):
    """`more` has further pairs of an owner and the name of its function."""
    with ExitStack() as stack:
        own = (layer, "_host_description"), (layer, "_pinned"), (worker.Worker, "__init__")
        for owner, name in (*own, *more):
            stack.enter_context(mock.patch.object(owner, name, on_host(getattr(owner, name))))
        yield


def offloaded(hosts, device, cached_share=0.0, group_bytes=1 << 30, compute=None):
    """A module for each of the CPU's Experts, and their schedule, which never streams."""
    device = torch.empty(0, device=device).device
    with with_real_host():
        layers = [layer.Layer(host, device, compute) for host in hosts]
        schedule = Schedule(layers, cached_share, group_bytes)
    schedule.streaming_rows = float("inf")
    return [OffloadedExperts(each, schedule, torch.bfloat16) for each in layers], schedule


def assert_unpacks(backend, stacks, compute):
    """The GPU reads from the CPU's layout the very weights that went into it."""
    layout = layout_of(stacks, compute)
    raw = backend.put(on_host(pack)(layout, slices_of(stacks), CPU))
    found = [spec.empty(raw.device) for spec in layout.specs]
    views = [tensor for stack in found for tensor in weight_view(stack)]
    description = on_host(layer._host_description)(layout)
    _native.library.unpack_host_layout(raw, description, *layout.integers(), *views, 0)
    assert_same_bits(tuple(each.to(CPU) for each in found), tuple(stacks))


def every_kernel(backend):
    """On integers so small that no sum rounds."""
    assert_unpacks(backend, [integer_weight(INT4, (2, 40, 160))], None)
    assert_unpacks(backend, [random_gguf("Q4_0", (2, 40, 160))], None)
    up, down = (integer_weight(INT4, (3, *shape), largest=1) for shape in ((32, 64), (64, 32)))
    host = on_host(turnout.Experts)(up, down, activation="relu")
    inputs = (
        torch.randint(-1, 2, (5, 64)).bfloat16(),
        torch.randint(-1, 3, (5, 2)),
        torch.ones(5, 2),
    )
    expected = on_host(host)(*inputs)
    (module,), _ = offloaded([host], backend.device)
    y = backend.once(module, *inputs)
    assert_same_bits(y, expected)
    return y
