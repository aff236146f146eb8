"""The short way through an eager call of a layer: one allocation, and one call of the binding.

It serves plain tensors with a contiguous `x`. For any other call, a wrong one too, `serves` or
`are_plain` says no, or `run` returns None and has written nothing; the caller then takes the
general way, through _ops.py. Arguments are in the order that src/ffi/eager.cpp reads them. Each
line is on the path of every decoded token: benchmarks/host_time.py measures a change.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, empty_like, is_grad_enabled
from torch.autograd.graph import increment_version

from turnout import _native
from turnout._base.arguments import is_readable
from turnout._dispatch.ops import is_tracing


def serves(x: Tensor) -> bool:
    """Whether `x` is contiguous, and no tracer or allocator hook must see the call."""
    return (
        not is_tracing()
        and type(x) is Tensor
        and x.is_contiguous()
        and _native.allocate is _native._from_torch
    )


def are_plain(*tensors: Any) -> bool:
    """Whether a kernel can read each as it is, and autograd need not see it. They may be None."""
    try:
        for tensor in tensors:
            if tensor is None:
                continue
            if (
                type(tensor) is not Tensor
                or (tensor.requires_grad and is_grad_enabled())
                or tensor.is_neg()
            ):
                return False
            # The usual case of `is_readable`, which would cost a call.
            if tensor.storage_offset() or not tensor.is_contiguous():
                if not is_readable(tensor):
                    return False
            elif tensor.nbytes > tensor.untyped_storage().nbytes():
                return False
    except RuntimeError:
        return False
    return True


def run(
    function: Callable[..., int], x: Tensor, out: Tensor | None, rest: tuple[Any, ...]
) -> Tensor | None:
    """`function` is `eager_experts` or `eager_moe` of the binding."""
    result = empty_like(x) if out is None else out
    try:
        if not function(x, result, *rest):
            return None
    except (BufferError, RuntimeError):
        # These are checked only now, when a tensor may have failed to cross as DLPack.
        tensors = [each for each in (x, result, *rest) if isinstance(each, Tensor)]
        if all((each.is_cuda or each.is_cpu) and not each.is_nested for each in tensors):
            raise
        return None
    if out is not None:
        increment_version(out)
    return result
