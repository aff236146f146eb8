"""The short way through an eager call of a layer: one allocation, and one call of the binding.

It serves plain tensors with a contiguous `x`. For any other call, a wrong one too, `serves` says
no, or `run` returns None and has written nothing; the caller then takes the general way, through
_ops.py. Arguments are in the order that src/ffi/eager.cpp reads them. Each line is on the path of
every decoded token: benchmarks/host_time.py measures a change.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, empty_like, is_grad_enabled
from torch._C import _get_tracing_state, _len_torch_dispatch_stack
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from turnout import _native


def serves(x: Tensor, *others: Tensor | None) -> bool:
    """Whether these are plain tensors that no tracer, autograd or allocator hook must see."""
    if is_compiling() or _len_torch_dispatch_stack() or _get_tracing_state():
        return False
    with_grad = is_grad_enabled()
    for tensor in others:
        if tensor is not None and (
            type(tensor) is not Tensor or (with_grad and tensor.requires_grad)
        ):
            return False
    return (
        type(x) is Tensor
        and not (with_grad and x.requires_grad)
        and x.is_contiguous()
        and _native.allocate is _native._from_torch
    )


def run(
    function: Callable[..., int], x: Tensor, out: Tensor | None, rest: tuple[Any, ...]
) -> Tensor | None:
    """`function` is `eager_experts` or `eager_moe` of the binding."""
    result = empty_like(x) if out is None else out
    try:
        if not function(x, result, *rest):
            return None
    except (BufferError, RuntimeError):
        # Devices are checked only now, when one may have failed to cross as DLPack.
        if all(t.is_cuda or t.is_cpu for t in (x, result, *rest) if isinstance(t, Tensor)):
            raise
        return None
    if out is not None:
        increment_version(out)
    return result
