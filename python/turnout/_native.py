"""Loads the binding, and holds the hooks that tests and the command line use. Private."""

import ctypes
import json
import mmap
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

FILE_NAME = "libturnout_ffi.so"
_libc = ctypes.CDLL(None)

# Takes a shape, a type, a device and a role: "output", "workspace", "packed", or "copy" for a
# weight that is packed for one call.
Allocator = Callable[[Sequence[int], torch.dtype, torch.device, str], Tensor]


def _import_tvm_ffi() -> ModuleType:
    # Unless told not to, tvm_ffi asks whether CUDA is available as it is imported, and from then on
    # a forked child cannot use CUDA. The step that asks only serves torch before 2.10.
    switch = "TVM_FFI_DISABLE_TORCH_C_DLPACK"
    ours = switch not in os.environ
    if ours:
        os.environ[switch] = "1"
    try:
        import tvm_ffi
    finally:
        if ours:
            os.environ.pop(switch, None)
    tvm_ffi.register_error("turnout.OutOfMemory", torch.OutOfMemoryError)
    return tvm_ffi


def _default_path() -> Path:
    chosen = os.environ.get("TURNOUT_LIBRARY_DIR")
    # An editable install has two folders: the sources and the binary.
    folders = [chosen] if chosen else list(sys.modules["turnout"].__path__)
    for folder in folders:
        if (path := Path(folder, FILE_NAME)).is_file():
            return path
    raise ImportError(
        f"{FILE_NAME} is not in {' or '.join(folders)}; Turnout's compiled part must be built: "
        "run `pip install .` in the checkout"
    )


class _Library:
    """The functions of src/ffi/binding.cpp, as attributes. The file is opened on first use."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._module: Any = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if self._module is None:
            self._module = _import_tvm_ffi().load_module(str(self._path or _default_path()))
        function = self._module.get_function(name)
        setattr(self, name, function)
        return function


def _ask_for_huge_pages(data: Tensor) -> None:
    """`prepack` asks too, but may see only one expert at a time, which is less than a page."""
    page = 2 << 20
    first, end = -(-data.data_ptr() // page) * page, (data.data_ptr() + data.nbytes) // page * page
    if first < end:  # It is only advice, so may fail.
        _libc.madvise(ctypes.c_void_p(first), ctypes.c_size_t(end - first), mmap.MADV_HUGEPAGE)


def _from_torch(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, role: str
) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if role == "packed" and tensor.is_cpu:
        _ask_for_huge_pages(tensor)
    return tensor


# Read these as attributes of the module at each call: the hooks below replace them.
library = _Library()
allocate: Allocator = _from_torch
empty_like: Callable[[Tensor], Tensor] = torch.empty_like  # An output, sooner than by `allocate`.
allocator_hook: Callable[[int, int, str], Tensor] | None = None  # See src/ffi/reader.h.

_library_at = cache(_Library)


@contextmanager
def use_library(path: str | os.PathLike[str]) -> Iterator[None]:
    """Sends every thread's calls to another build of the binding: the file, or its folder.

    Weights must be used with the build that packed them.
    """
    global library
    file = Path(path).resolve()
    previous, library = library, _library_at(file / FILE_NAME if file.is_dir() else file)
    try:
        yield
    finally:
        library = previous


@contextmanager
def use_allocator(allocator: Allocator) -> Iterator[None]:
    """Takes every output, workspace and packed weight from `allocator`, in every thread.

    Its tensors must be contiguous, and packed weights and copies aligned to 64 bytes.
    """

    def like(x: Tensor) -> Tensor:
        return allocator(x.shape, x.dtype, x.device, "output")

    def hook(size: int, gpu: int, role: str) -> Tensor:
        device = torch.device("cpu") if gpu < 0 else torch.device("cuda", gpu)
        return allocator((size,), torch.uint8, device, role)

    global allocate, empty_like, allocator_hook
    previous = allocate, empty_like, allocator_hook
    allocate, empty_like, allocator_hook = allocator, like, hook
    try:
        yield
    finally:
        allocate, empty_like, allocator_hook = previous


@contextmanager
def tuning(text: str) -> Iterator[None]:
    """Overrides the back ends' choices in this thread and library. See src/core/tuning.h."""
    set_tuning = library.set_tuning
    previous = set_tuning(text)
    try:
        yield
    finally:
        set_tuning(previous)


@contextmanager
def kernel_report() -> Iterator[list[dict[str, Any]]]:
    """On exit, the list holds the kernels that this thread's calls chose. See src/core/report.h."""
    switch_report = library.switch_report
    kernels: list[dict[str, Any]] = []
    earlier = len(switch_report(1))
    try:
        yield kernels
    finally:
        kernels += map(json.loads, str(switch_report(0))[earlier:].splitlines())


def _device_arguments(device: torch.device | str) -> tuple[str, int]:
    device = torch.device(device)
    index = device.index
    if index is None:
        index = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return device.type, index if device.type == "cuda" else 0


def describe(device: torch.device | str) -> str:
    """One line on a device and the instructions in use. Raises RuntimeError if it is unusable."""
    return str(library.describe(*_device_arguments(device)))


def has_fp8(device: torch.device | str) -> bool:
    """Whether the device's kernels take compute="fp8". Raises as `describe` does."""
    return bool(library.has_fp8(*_device_arguments(device)))


def built_with_cuda() -> bool:
    return bool(library.built_with_cuda())
