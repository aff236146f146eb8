"""Whether a tensor's address, shape and strides, all that a kernel gets, tell its values."""

from __future__ import annotations

from torch import Tensor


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
    """For a tensor that is no wrapper. This is on the path of every decoded token."""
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
