"""Calls the public API on one back end, under each configuration that must give the same bits."""

import functools
import os
import re
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch

import turnout
from support.checks import assert_same_bits
from support.guards import GuardedMemory
from turnout import _native

EMULATED_DIR = Path(
    os.environ.get("TURNOUT_EMULATED_DIR") or Path(__file__).parents[2] / "build/emulated"
)


def both_products(**settings):
    return " ".join(f"{side}.{k}={v}" for side in ("up", "down") for k, v in settings.items())


# Two stages make even a short K turn the ring, a small width gives an expert several tiles, and
# small chunks spread a plan over many blocks. A few routes run both in a chain and in one launch.
SCHEDULES = (
    both_products(schedule=1, warpgroups=1, stages=2) + " launches=1",
    both_products(schedule=1, warpgroups=2, width=16) + " plan_chunk_tokens=7 launches=1",
    both_products(schedule=1, warpgroups=4) + " launches=2",
    both_products(schedule=2, stages=2) + " plan_chunk_tokens=32 launches=1",
    both_products(schedule=2, width=160, band=3) + " input=2 pairs=1",
    both_products(schedule=3, width=128) + " pairs=2",
)


@functools.cache
def cpu_instruction_sets():
    listed = re.search(r"available: ([\w, ]+)", _native.describe("cpu"))
    return re.findall(r"\w+", listed[1])


@functools.cache
def why_no_gpu():
    if not torch.cuda.is_available():
        return "torch sees no GPU"
    if not _native.built_with_cuda():
        return "Turnout was built without CUDA"
    if torch.cuda.get_device_capability() != (9, 0):
        return f"{torch.cuda.get_device_name()} is not a Hopper GPU"
    return None


def map_tensors(change, value):
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, turnout.QuantizedWeight):
        return value._map(change)
    if isinstance(value, dict):
        return {key: map_tensors(change, item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map_tensors(change, item) for item in value)
    return value


class Backend:
    """Takes and returns CPU tensors, so that a test reads the same for every back end."""

    def __init__(self, kind, isa, guard_bytes):
        self.kind = kind
        self.device = torch.device("cuda" if kind == "gpu" else "cpu")
        self.memory = GuardedMemory(guard_bytes)
        self.base_tuning = f"cpu_isa={isa}" if isa else ""

    @contextmanager
    def active(self):
        with ExitStack() as stack:
            if self.kind == "emulated":
                if not (EMULATED_DIR / _native.FILE_NAME).is_file():
                    pytest.skip(f"{EMULATED_DIR} has no emulated build; run make test-emulated")
                stack.enter_context(_native.use_library(EMULATED_DIR))
            stack.enter_context(_native.use_allocator(self.memory.allocate))
            stack.enter_context(_native.tuning(self.base_tuning))
            yield self
            self.memory.check()

    def put(self, value):
        return map_tensors(lambda tensor: self.memory.copy(tensor, self.device), value)

    def once(self, function, *arguments, **options):
        """`function` with the back end's own choice of configuration."""
        result = function(*self.put(arguments), **self.put(options))
        self.memory.check()
        return map_tensors(torch.Tensor.cpu, result)

    def run(self, function, *arguments, **options):
        """As `once`, and again in every other configuration, which must give the same bits."""
        result = self.once(function, *arguments, **options)
        for name, configuration in self.configurations():
            with configuration:
                other = self.once(function, *arguments, **options)
            assert_same_bits(other, result, f"with {name}")
        return result

    def configurations(self):
        if self.kind == "cpu":
            return [("one thread", one_thread())]
        return [(text, _native.tuning(text)) for text in SCHEDULES]


@contextmanager
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
