"""Registers the calls as torch ops, for tracing and autograd. Plain eager calls go around them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _get_tracing_state,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from turnout._base.arguments import (
    as_rows,
    check_input,
    check_memory,
    check_storage,
    is_readable,
    refuse_derivative,
    shaped_like,
)
from turnout._dispatch import calls as _calls

_library = torch.library.Library("turnout", "DEF")


def _named_tensors(
    names: Sequence[str], arguments: Sequence[Any], options: Mapping[str, Any]
) -> Iterator[tuple[str, Tensor]]:
    for name, value in (*zip(names, arguments, strict=False), *options.items()):
        if isinstance(value, Tensor):
            yield name, value
        elif isinstance(value, list | tuple):
            yield from ((name, each) for each in value if isinstance(each, Tensor))


def _define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema)
    op = getattr(torch.ops.turnout, name).default
    names = [argument.name for argument in op._schema.arguments]

    def checked(*arguments: Any, **options: Any) -> Any:
        """The dispatcher has applied lazy negation and opened wrappers, but trusts any storage."""
        for pair in _named_tensors(names, arguments, options):
            check_memory(*pair)
        return real(*arguments, **options)

    _library.impl(name, checked, "CompositeExplicitAutograd")
    torch.library.register_fake(f"turnout::{name}", fake, lib=_library)
    return op


def _refuse_backward(gradient: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    raise RuntimeError(
        "Turnout is for inference and has no backward pass; detach its output, or train with "
        "ordinary torch layers and pack their weights afterwards"
    )


# The refusal is an op because torch.compile traces a backward pass that may never be run.
_no_backward = _define(
    "_no_backward(Tensor gradient, SymInt[] shape, ScalarType dtype) -> Tensor",
    _refuse_backward,
    lambda gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype),
)


class _WithoutBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Callable[[], Any], *inputs: Tensor) -> Any:
        ctx.kinds = [(tensor.shape, tensor.dtype) for tensor in inputs]
        return call()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        return None, *(_no_backward(gradients[-1], *kind) for kind in ctx.kinds)


def _without_backward(op: Any) -> Any:
    """Makes every derivative through `op` raise. `register_autograd` would drop tangents."""
    names = [argument.name for argument in op._schema.arguments]

    def refusing(keys: Any, *arguments: Any, **options: Any) -> Any:
        def call() -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return op.redispatch(keys & torch._C._after_autograd_keyset, *arguments, **options)

        trained = []
        for name, tensor in _named_tensors(names, arguments, options):
            refuse_derivative(name, tensor)
            if tensor.requires_grad and torch.is_grad_enabled():
                trained.append(tensor)
        return _WithoutBackward.apply(call, *trained) if trained else call()

    _library.impl(op, refusing, "Autograd", with_keyset=True)
    return op


def _fake_route(logits: Tensor, bias: Any, routing: Sequence[int], scale: float) -> Any:
    shape = logits.shape[0], routing[0]
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


def _fake_plan(ids: Tensor, num_experts: int) -> Any:
    lengths = (num_experts, num_experts + 1, *[ids.numel()] * 4)
    return tuple(ids.new_empty((length,), dtype=torch.int32) for length in lengths)


def _fake_linear(x: Tensor, dtype: torch.dtype, data: Tensor, layout: Any, *_: Any) -> Tensor:
    return x.new_empty((x.shape[0], layout[2] if layout else data.shape[0]), dtype=dtype)


def _fake_layer(x: Tensor, dtype: torch.dtype, *_: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


_PRODUCT = "Tensor x, ScalarType out_dtype, Tensor data, int[] layout"

route = _define(
    "_route(Tensor logits, Tensor? bias, int[] routing, float scale) -> (Tensor, Tensor)",
    _calls.route,
    _fake_route,
)
plan = _define(
    "_plan(Tensor ids, int num_experts) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _calls.plan,
    _fake_plan,
)
linear = _define(
    f"_linear({_PRODUCT}, Tensor? offsets, Tensor? bias, Tensor? x_scales, Tensor? static_scales)"
    " -> Tensor",
    _calls.linear,
    _fake_linear,
)
int8_linear = _define(
    f"_int8_linear({_PRODUCT}, float alpha) -> Tensor", _calls.int8_linear, _fake_linear
)
layer = _define(
    "_layer(Tensor x, ScalarType out_dtype, Tensor? ids, Tensor weights, Tensor? bias, "
    "int[] routing, float scale, Tensor? expert_map, Tensor? addend, Tensor? x_scales, "
    "Tensor up, Tensor down, Tensor? up_bias, Tensor? gate_bias, Tensor? down_bias, "
    "Tensor? up_static_scales, Tensor? down_static_scales, int[] layouts, float[] activation)"
    " -> Tensor",
    _calls.layer,
    _fake_layer,
)
for _op in (route, linear, layer):
    _without_backward(_op)


def is_tracing() -> bool:
    """Whether a tracer, a transform of torch.func or forward-mode AD is at work."""
    return bool(
        is_compiling()
        or _len_torch_dispatch_stack()
        or _get_tracing_state()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def is_watched(*inputs: Tensor | None) -> bool:
    """Whether a call on these, which are all its tensors, must go through the dispatcher.

    It must for a tracer, for autograd, and for a tensor that a kernel would misread. Otherwise the
    dispatcher only costs time.
    """
    if is_tracing():
        return True
    with_grad = torch.is_grad_enabled()
    for tensor in inputs:
        if tensor is not None and (
            type(tensor) not in (Tensor, torch.nn.Parameter)
            or (with_grad and tensor.requires_grad)
            or not is_readable(tensor)
        ):
            return True
    return False


def run(
    op: Any,
    call: Callable[..., Tensor],
    arguments: tuple[Any, ...],
    watched: bool,
    x: Tensor,
    out: Tensor | None,
    **buffers: Tensor | None,
) -> Tensor:
    """Runs an op whose result has the leading shape of `x`, into `out` if that is given.

    Where a call is watched, torch plans the memory: the result is copied to `out`, and `buffers` go
    unused.
    """
    if out is None:
        return shaped_like(op(*arguments) if watched else call(*arguments, **buffers), x)
    if check_input("out", out).dim() != x.dim() or out.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"out has shape {list(out.shape)}; all but its last dimension must be "
            f"{list(x.shape[:-1])}, as in the input"
        )
    if not watched and (out.dim() <= 2 or out.is_contiguous()):
        call(*arguments, out=as_rows("out", out), **buffers)
        torch.autograd.graph.increment_version(out)
        return out
    result = shaped_like(op(*arguments) if watched else call(*arguments, **buffers), x)
    if (out.shape, out.device) != (result.shape, result.device):
        raise ValueError(
            f"out has shape {list(out.shape)} on {out.device}; it must be {list(result.shape)} on "
            f"{result.device}"
        )
    return check_storage("out", out).copy_(result)
