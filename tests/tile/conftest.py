"""Runs a kernel by name: compiled by NVRTC on a GPU, or from the emulated build."""

import ctypes
import functools
from pathlib import Path

import pytest
import torch
from support.backend import EMULATED_DIR

import turnout
from turnout.tile import _kernel

ROOT = Path(__file__).parents[2]


class Emulated:
    """The functions of emulated.cu."""

    def __init__(self, path):
        self._library = ctypes.CDLL(str(path))
        self._library.signature.restype = self._library.launch.restype = ctypes.c_char_p
        self._library.refusal.restype = ctypes.c_char_p

    def refusal(self, address, columns, stride):
        return self._library.refusal(ctypes.c_void_p(address), columns, ctypes.c_int64(stride))

    def _encode(self, address, extents, strides):
        description, numbers = ctypes.create_string_buffer(128), ctypes.c_int64 * 4
        self._library.encode(
            description, ctypes.c_void_p(address), numbers(*extents), numbers(*strides)
        )
        return description.raw

    def launch_packed(self, name, packed, grid, threads):
        pointers = (ctypes.c_char_p * len(packed))(*packed)
        report = self._library.launch(name.encode(), grid, threads, pointers)
        assert report is None, report.decode()

    def launch(self, name, *arguments, grid, threads):
        signature = self._library.signature(name.encode())
        assert signature is not None, f"add {name} to emulated.cu"
        pairs = zip(_kernel.read_signature(name, signature.decode()), arguments, strict=True)
        packed = [_kernel.pack(parameter, value, self._encode) for parameter, value in pairs]
        self.launch_packed(name, packed, grid, threads)


@pytest.fixture(scope="session")
def emulated():
    if not (path := EMULATED_DIR / "libturnout_tile_kernels.so").is_file():
        pytest.skip(f"{EMULATED_DIR} has no {path.name}; run make test-emulated")
    return Emulated(path)


@pytest.fixture(scope="session")
def compiled():
    """Takes a path within the repository and a kernel's name."""
    pytest.importorskip("cuda.bindings.nvrtc")
    return functools.cache(
        lambda file, name: turnout.tile.compile(ROOT / file, name, cache_dir=ROOT / "build/tile")
    )


def span(tensor):
    """All bytes from a tensor's first element to its last, with the gaps."""
    size = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((size,), (1,)).view(torch.uint8)


@pytest.fixture
def launch(backend, request):
    """Runs a kernel on guarded copies of CPU tensors, and copies back whatever it changed."""

    def run(file, name, *arguments, grid=1, threads=128):
        if backend.kind == "gpu":
            kernel = request.getfixturevalue("compiled")(file, name)
        else:
            kernel = functools.partial(request.getfixturevalue("emulated").launch, name)
        copies = backend.put(arguments)
        kernel(*copies, grid=grid, threads=threads)
        for original, copy in zip(arguments, copies, strict=True):
            if isinstance(original, torch.Tensor) and original.numel() > 0:
                span(original).copy_(span(copy))
        backend.memory.check()

    return run
