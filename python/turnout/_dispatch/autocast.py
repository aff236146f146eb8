"""The types that a call takes and gives under torch.autocast."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled as is_on

from turnout._base.arguments import FLOAT_TYPES, check_input, check_storage

__all__ = ["is_on", "off", "required_type", "type_for"]

_HALF_FORMATS = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def type_for(x: Tensor) -> torch.dtype | None:
    """The type that autocast would give a GEMM with `x`, or None if it leaves `x` alone."""
    device = "cuda" if check_input("x", x).is_cuda else "cpu"
    if x.dtype not in FLOAT_TYPES or not torch.is_autocast_enabled(device):
        return None
    check_storage("x", x)
    return torch.get_autocast_dtype(device)


def off(x: Tensor) -> AbstractContextManager[object]:
    return torch.autocast(x.device.type, enabled=False) if is_on() else nullcontext()


def required_type(formats: Iterable[str]) -> torch.dtype | None:
    """Packed weights are never converted, so 16-bit ones take `x` in their own type."""
    return next((_HALF_FORMATS[format] for format in formats if format in _HALF_FORMATS), None)
