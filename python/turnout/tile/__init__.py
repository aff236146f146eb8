"""Compiles kernels written on the tile layer with NVRTC, and launches them on torch tensors."""

from turnout.tile._compile import compile
from turnout.tile._kernel import Kernel
from turnout.tile._nvrtc import CompileError

__all__ = ["CompileError", "Kernel", "compile"]
