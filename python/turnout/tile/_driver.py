"""The calls to CUDA's driver: contexts, modules, descriptors and launches."""

import ctypes
import functools
import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

_BOX = (128, 64, 1, 1)  # Bytes and rows, as in turnout/tile/tma.h.
_MAP_BYTES = 128


@functools.cache
def _library() -> Any:
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        raise ImportError(f"{error}; run `pip install 'turnout[tile]'`") from error


def call(function: str, *arguments: object) -> Any:
    status, *results = getattr(_library(), function)(*arguments)
    if status != 0:
        raise RuntimeError(f"{function} failed with {status.name}")
    return results[0] if results else None


@functools.cache
def primary_context(index: int) -> int:
    """The context that torch starts in. Raises RuntimeError unless the GPU is a Hopper."""
    call("cuInit", 0)
    context = int(call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", index)))
    with current(context):
        major, minor = torch.cuda.get_device_capability(index)
    if (major, minor) != (9, 0):
        raise RuntimeError(
            f"device cuda:{index} is of compute capability {major}.{minor}; the kernels need 9.0, "
            "so use a Hopper GPU (H100, H200)"
        )
    return context


def context_of(index: int, stream: int) -> int:
    """Where torch's own work on `stream` goes: each context has a default stream, and torch takes
    that of whichever context another library has left current."""
    primary, found = primary_context(index), int(call("cuCtxGetCurrent"))
    if stream == 0 and found not in (0, primary) and int(call("cuCtxGetDevice")) == index:
        return found
    return primary


@contextmanager
def current(context: int) -> Iterator[None]:
    """A new thread has no context, and tinygrad leaves its own."""
    call("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


class Function:
    """A kernel in the current context. It is never unloaded, since a CUDA graph may hold it."""

    def __init__(self, cubin: bytes, symbol: str) -> None:
        self._handle = call("cuModuleGetFunction", call("cuModuleLoadData", cubin), symbol.encode())
        names = _library().CUfunction_attribute
        self.most_threads: int = call(
            "cuFuncGetAttribute", names.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, self._handle
        )
        static = call("cuFuncGetAttribute", names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, self._handle)
        self.most_shared_bytes: int = 227 * 1024 - static
        self._allowed_bytes = 0

    def launch(
        self,
        grid: Sequence[int],
        threads: int,
        shared_bytes: int,
        packed: Sequence[bytes],
        stream: int,
    ) -> None:
        if shared_bytes > self._allowed_bytes:
            limit = _library().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call("cuFuncSetAttribute", self._handle, limit, shared_bytes)
            self._allowed_bytes = shared_bytes
        pointers = (ctypes.c_char_p * len(packed))(*packed)
        address = ctypes.addressof(pointers) if packed else 0
        call("cuLaunchKernel", self._handle, *grid, threads, 1, 1, shared_bytes, stream, address, 0)


@functools.cache
def load(cubin: bytes, symbol: str, context: int) -> Function:
    with current(context):
        return Function(cubin, symbol)


def encode(address: int, extents: Sequence[int], strides: Sequence[int]) -> bytes:
    """As `describe` in turnout/tile/describe.h."""
    cuda = _library()
    description = call(
        "cuTensorMapEncodeTiled",
        cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
        len(_BOX),
        address,
        [cuda.cuuint64_t(n) for n in reversed(extents)],
        [cuda.cuuint64_t(n) for n in reversed(strides)],
        [cuda.cuuint32_t(n) for n in _BOX],
        [cuda.cuuint32_t(1)] * len(_BOX),
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(description.getPtr(), _MAP_BYTES)
