"""The checks that only Python can make: kinds of object, names and leading shapes.

Everything else is checked once, in the C++ API.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
K = TypeVar("K")

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def choose(name: str, value: K, choices: Mapping[K, T]) -> T:
    if isinstance(value, str | None) and value in choices:
        return choices[value]
    raise ValueError(f"{name} is {value!r}; use one of {', '.join(map(repr, choices))}")


def check_tensor(name: str, value: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is of type {type(value).__name__}; pass a torch.Tensor")
    if not (value.is_cuda or value.is_cpu):
        raise ValueError(f"{name} is on {value.device}; move it to the CPU or a CUDA device")
    return value


def check_optional(name: str, value: Tensor | None) -> Tensor | None:
    return None if value is None else check_tensor(name, value)


def check_device(device: torch.device | str | int) -> torch.device:
    """The device, with the index that a tensor placed there would report."""
    device = torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(f"device is {device}; use the CPU or a CUDA device")
    if not torch.cuda.is_available():
        raise ValueError(f"device is {device}, but torch finds no GPU; use 'cpu'")
    index = torch.cuda.current_device() if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise ValueError(f"device is {device}; use an index below {torch.cuda.device_count()}")
    return torch.device("cuda", index)


def as_rows(name: str, value: Tensor) -> Tensor:
    """[..., n] as [rows, n]."""
    rank = check_tensor(name, value).dim()
    if rank == 2:
        return value
    if rank == 0:
        raise ValueError(f"{name} has shape []; it needs at least one dimension")
    return value.unsqueeze(0) if rank == 1 else value.flatten(0, -2)


def as_rows_of(name: str, value: Tensor, x: Tensor) -> Tensor:
    """As `as_rows`, for a tensor that has the leading shape of `x` or is already flat."""
    if check_tensor(name, value).dim() == 2:
        return value
    if value.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"{name} has shape {list(value.shape)}; all but its last dimension must be "
            f"{list(x.shape[:-1])}, as in the input, or be flattened into one"
        )
    return as_rows(name, value)


def optional_rows_of(name: str, value: Tensor | None, x: Tensor) -> Tensor | None:
    return None if value is None else as_rows_of(name, value, x)


def shaped_like(rows: Tensor, x: Tensor) -> Tensor:
    """Gives `rows` the leading shape of `x`."""
    return rows if x.dim() == 2 else rows.view(*x.shape[:-1], rows.shape[1])


def output_type(x: Tensor, out: Tensor | None, out_dtype: torch.dtype | None) -> torch.dtype:
    """What was asked for; else the type of `x`, or bfloat16 if `x` is quantized."""
    if out_dtype is None:
        if out is not None:
            return check_tensor("out", out).dtype
        dtype = x.dtype
        return dtype if dtype in FLOAT_TYPES else torch.bfloat16
    if not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"out_dtype is {out_dtype!r}; pass a torch.dtype")
    if out is not None and check_tensor("out", out).dtype != out_dtype:
        raise TypeError(f"out has type {out.dtype}, but out_dtype is {out_dtype}; make them agree")
    return out_dtype
