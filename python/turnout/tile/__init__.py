"""Compiles kernels written on the tile layer with NVRTC, and launches them on torch tensors."""

from turnout.tile._compile import compile
from turnout.tile._diagnostics import CompileError
from turnout.tile._kernel import Kernel

__all__ = ["CompileError", "Kernel", "compile"]
