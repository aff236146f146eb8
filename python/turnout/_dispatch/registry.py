"""Makes a function a torch op, and says when a call has to go through torch's dispatcher."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _get_tracing_state, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn import Parameter

from turnout._base.arguments import check_memory, is_readable

library = torch.library.Library("turnout", "DEF")

# How the tensors of a call reach the binding.
CONTIGUOUS, STRIDED, DISPATCHED = range(3)


def access_to(tensors: Iterable[Any]) -> int:
    """For all the tensors of a call, of which any may be None.

    A call must be DISPATCHED, through its op, for a tracer, a transform of torch.func, autograd, or
    a tensor that a kernel would misread. Otherwise the dispatcher only costs time. This runs for
    every decoded token, so measure a change with benchmarks/host_time.py.
    """
    if (
        is_compiling()
        or _len_torch_dispatch_stack()
        or _get_tracing_state()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    ):
        return DISPATCHED
    access, with_grad = CONTIGUOUS, is_grad_enabled()
    try:
        for tensor in tensors:
            if tensor is None:
                continue
            if (
                (type(tensor) is not Tensor and type(tensor) is not Parameter)
                or (with_grad and tensor.requires_grad)
                or tensor.is_neg()
            ):
                return DISPATCHED
            if not tensor.is_contiguous():
                access = STRIDED
            elif not tensor.storage_offset() and tensor.nbytes <= tensor.untyped_storage().nbytes():
                continue  # The usual case of `is_readable`, which would cost a call.
            if not is_readable(tensor):
                return DISPATCHED
    except RuntimeError:  # A sparse tensor has no storage.
        return DISPATCHED
    return access


def needs_dispatcher(*tensors: Any) -> bool:
    return access_to(tensors) == DISPATCHED


def named_tensors(
    names: Sequence[str], arguments: Sequence[Any], options: Mapping[str, Any]
) -> Iterator[tuple[str, Tensor]]:
    """An op with a list of `tensors` has their `names` in one string."""
    given = dict(zip(names, arguments, strict=False), **options)
    given.update(zip(given.get("names", "").split(), given.get("tensors", ()), strict=True))
    return ((name, value) for name, value in given.items() if isinstance(value, Tensor))


def define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = library.define(schema)
    op = getattr(torch.ops.turnout, name).default
    names = [argument.name for argument in op._schema.arguments]

    def checked(*arguments: Any, **options: Any) -> Any:
        """The dispatcher has applied lazy negation and opened wrappers, but trusts any storage."""
        for pair in named_tensors(names, arguments, options):
            check_memory(*pair)
        return kernel(*arguments, **options)

    library.impl(name, checked, "CompositeExplicitAutograd")
    torch.library.register_fake(f"turnout::{name}", fake, lib=library)
    return op
