"""The checks that only Python can make: kinds of object, memory, names and leading shapes.

Everything else is checked once, in the C++ API.
"""

from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _get_tracing_state, _len_torch_dispatch_stack
from torch._C._functorch import is_functorch_wrapped_tensor, is_gradtrackingtensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

T = TypeVar("T")
K = TypeVar("K")

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def choose(name: str, value: K, choices: Mapping[K, T]) -> T:
    if isinstance(value, str | None) and value in choices:
        return choices[value]
    raise ValueError(f"{name} is {value!r}; use one of {', '.join(map(repr, choices))}")


def check_input(name: str, value: Tensor) -> Tensor:
    """For an argument of a call. The torch op deals with one that a kernel would misread."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is of type {type(value).__name__}; pass a torch.Tensor")
    if not (value.is_cuda or value.is_cpu):
        raise ValueError(f"{name} is on {value.device}; move it to the CPU or a CUDA device")
    if value.is_nested:
        raise TypeError(f"{name} is a nested tensor; join its parts with torch.cat")
    if value.layout != torch.strided:
        raise TypeError(f"{name} has the layout {value.layout}; pass its to_dense()")
    if type(value) is not Tensor and hasattr(value, "device_mesh"):
        raise TypeError(
            f"{name} is a DTensor; pass its full_tensor(), or its to_local() for this rank's part"
        )
    return value


def check_tensor(name: str, value: Tensor) -> Tensor:
    """For a tensor that reaches a kernel through no op, as a weight does."""
    check_input(name, value)
    if is_compiling() or _get_tracing_state():
        return value
    refuse_derivative(name, value)
    if not is_wrapper(value):
        check_memory(name, value)
    elif not _len_torch_dispatch_stack():  # A tracer's stand-ins are wrappers too.
        raise TypeError(
            f"{name} is of type {type(value).__name__}, whose values are not in its own memory; "
            "convert it to a plain tensor"
        )
    return value


def check_storage(name: str, value: Tensor) -> Tensor:
    """For a tensor that torch will copy: it resolves lazy negation, but checks no storage."""
    if is_compiling() or _get_tracing_state():
        return value
    if not (is_wrapper(value) or is_functorch_wrapped_tensor(value) or value.is_neg()):
        check_memory(name, value)
    return value


def check_optional(name: str, value: Tensor | None) -> Tensor | None:
    return None if value is None else check_input(name, value)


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
    rank = check_input(name, value).dim()
    if rank == 2:
        return value
    if rank == 0:
        raise ValueError(f"{name} has shape []; it needs at least one dimension")
    if rank == 1:
        return value.unsqueeze(0)
    return (value if value.is_contiguous() else check_storage(name, value)).flatten(0, -2)


def as_rows_of(name: str, value: Tensor, x: Tensor) -> Tensor:
    """As `as_rows`, for a tensor that has the leading shape of `x` or is already flat."""
    if check_input(name, value).dim() == 2:
        return value
    if value.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"{name} has shape {list(value.shape)}; all but its last dimension must be "
            f"{list(x.shape[:-1])}, as in the input, or be flattened into one"
        )
    return as_rows(name, value)


def shaped_like(rows: Tensor, x: Tensor) -> Tensor:
    """Gives `rows` the leading shape of `x`."""
    return rows if x.dim() == 2 else rows.view(*x.shape[:-1], rows.shape[1])


def output_type(x: Tensor, out: Tensor | None, out_dtype: torch.dtype | None) -> torch.dtype:
    """What was asked for; else the type of `x`, or bfloat16 if `x` is quantized."""
    if out_dtype is None:
        if out is not None:
            return check_input("out", out).dtype
        dtype = x.dtype
        return dtype if dtype in FLOAT_TYPES else torch.bfloat16
    if not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"out_dtype is {out_dtype!r}; pass a torch.dtype")
    if out is not None and check_input("out", out).dtype != out_dtype:
        raise TypeError(f"out has type {out.dtype}, but out_dtype is {out_dtype}; make them agree")
    return out_dtype


def is_wrapper(tensor: Tensor) -> bool:
    """Whether this is of a subclass that keeps its values elsewhere, such as DTensor."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _bytes_needed(tensor: Tensor) -> int:
    if not tensor.numel():
        return 0
    last = tensor.storage_offset()
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        last += (size - 1) * stride
    return int(last + 1) * tensor.itemsize


def is_readable(tensor: Tensor) -> bool:
    """Whether a kernel reads this plain tensor correctly. Every decoded token runs this."""
    try:
        stored = tensor.untyped_storage().nbytes()
        if tensor.is_neg():
            return False
        if tensor.is_contiguous() and not tensor.storage_offset():
            return tensor.nbytes <= stored
    except RuntimeError:  # Sparse tensors and those of torch.func have no storage.
        return False
    return _bytes_needed(tensor) <= stored


def check_memory(name: str, tensor: Tensor) -> None:
    if is_readable(tensor):
        return
    if tensor.is_neg():
        raise ValueError(f"{name} is a view that torch negates lazily; pass its resolve_neg()")
    try:
        stored = tensor.untyped_storage().nbytes()
    except RuntimeError:
        raise TypeError(
            f"{name} has no memory of its own, as within a transform of torch.func; pass a dense "
            "tensor that was made outside it"
        ) from None
    raise ValueError(
        f"{name} needs {_bytes_needed(tensor)} bytes of its storage, which has {stored}; it was "
        "freed or resized, as offloading does, so bring it back before the call"
    )


def refuse_derivative(name: str, tensor: Tensor) -> None:
    """Raises if forward-mode AD or torch.func differentiates with respect to `tensor`."""
    has_tangent = (
        forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None
    )
    is_tracked = tensor.requires_grad and is_grad_enabled() and is_gradtrackingtensor(tensor)
    if has_tangent or is_tracked:
        raise RuntimeError(
            f"Turnout has no derivative with respect to {name} in forward mode or under "
            "torch.func; detach it, or use backward() or torch.autograd.grad"
        )
