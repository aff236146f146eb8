"""Calls the public API on one back end, under each configuration that must give the same bits."""

import ctypes
import functools
import os
import re
import shutil
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import turnout
from support.checks import assert_same_bits
from support.guards import GuardedMemory
from turnout import _native

EMULATED_DIR = Path(
    os.environ.get("TURNOUT_EMULATED_DIR") or Path(__file__).parents[2] / "build/emulated"
)


class Card(NamedTuple):
    capability: int
    sm_count: int = 3
    cta_shared_kib: int = 99


# Beside Hopper, which is the emulation's own. Ada has every format, and the least shared memory.
EMULATED_CARDS = {"ada": Card(89)}

GEMM_SETTINGS = ("schedule", "warpgroups", "width", "stages", "ctas_per_sm", "swizzle_group")

# Two stages make even a short K wrap around the pipeline, a small width gives an expert several
# tiles, and small chunks spread a plan over many CTAs. Above 32, routing gets a launch of its own.
SCHEDULES = (
    {"path": "separate", "schedule": "streaming", "warpgroups": 1, "stages": 2},
    {
        "path": "separate",
        "schedule": "streaming",
        "warpgroups": 2,
        "width": 16,
        "plan_chunk_tokens": 7,
    },
    {"path": "decode", "schedule": "streaming", "warpgroups": 4},
    {"path": "separate", "schedule": "wide", "stages": 2, "plan_chunk_tokens": 32},
    {
        "path": "separate",
        "schedule": "wide",
        "width": 160,
        "swizzle_group": 3,
        "input": "pack",
        "cluster": 1,
        "plan_chunk_tokens": 40,
    },
    {"path": "separate", "schedule": "unswapped", "width": 128, "cluster": 2},
)


@contextmanager
def forced(**settings):
    """Tunes both GEMMs alike, yields the report, and asserts that each GEMM ran as it was told.

    Only some calls allow the decode kernel, the unswapped schedule or clusters, so a test that
    counts on one of those must look for it in the report.
    """
    text = " ".join(
        f"up.{name}={value} down.{name}={value}" if name in GEMM_SETTINGS else f"{name}={value}"
        for name, value in settings.items()
    )
    with _native.tuning(text), _native.kernel_report() as kernels:
        yield kernels
    for kernel in kernels:
        if kernel["kernel"] == "decode":
            assert settings.get("path") != "separate", kernel
        elif "schedule" in kernel:
            told = {n: settings[n] for n in ("schedule", "warpgroups", "stages") if n in settings}
            if told.get("schedule") == "unswapped" and kernel["schedule"] == "wide":
                del told["schedule"]
            assert told.items() <= kernel.items(), kernel
            for limit, field in (("width", "tile_tokens"), ("cluster", "cluster")):
                assert kernel[field] <= settings.get(limit, kernel[field]), kernel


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
    try:
        _native.describe("cuda")
    except RuntimeError as refusal:
        return str(refusal)
    return None


def runs_hopper():
    return _native.describe("cuda").endswith("sm_90a")


@functools.cache
def _folder_of_copies():
    return tempfile.TemporaryDirectory()


@functools.cache
def emulated_library(card=None):
    """A library asks each device once what it is, so every card takes a copy of its own."""
    path = EMULATED_DIR / _native.FILE_NAME
    if not path.is_file():
        pytest.skip(f"{EMULATED_DIR} has no emulated build; run make test-emulated")
    if card is None:
        return path
    copy = shutil.copy(path, tempfile.mkdtemp(dir=_folder_of_copies().name))
    with _native.use_library(copy):
        _native.built_with_cuda()  # Loads the copy, after the library that it links to.
    set_card = ctypes.CDLL(copy).turnout_emulation_set_card
    set_card(card.capability, card.sm_count, card.cta_shared_kib * 1024)
    return Path(copy)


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

    def __init__(self, kind, variant, guard_bytes):
        """`variant` is the CPU's instruction set, or a key of EMULATED_CARDS."""
        self.kind = kind
        self.card = EMULATED_CARDS.get(variant)
        self.device = torch.device("cuda" if kind == "gpu" else "cpu")
        self.memory = GuardedMemory(guard_bytes)
        self.base_tuning = f"cpu_isa={variant}" if kind == "cpu" and variant else ""

    @property
    def target(self):
        """A GPU's kernels, such as sm_90a."""
        return _native.describe(self.device).split()[-1]

    @property
    def scales_groups(self):
        """Whether INT4 with int8_group quantizes the activations."""
        if self.kind == "cpu":
            return True
        capability = float(re.search(r"capability ([\d.]+)", _native.describe(self.device))[1])
        return 8 < capability < 9 or capability >= 12

    @contextmanager
    def active(self):
        with ExitStack() as stack:
            if self.kind == "emulated":
                stack.enter_context(_native.use_library(emulated_library(self.card)))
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
        return [(settings, forced(**settings)) for settings in SCHEDULES]


@contextmanager
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
