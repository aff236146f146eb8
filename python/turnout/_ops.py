"""Registers the calls as torch ops, for tracing and autograd. Plain eager calls go around them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _get_tracing_state, _len_torch_dispatch_stack
from torch.compiler import is_compiling

from turnout import _calls
from turnout._arguments import as_rows, check_tensor, shaped_like

_library = torch.library.Library("turnout", "DEF")


def _define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema)
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"turnout::{name}", fake, lib=_library)
    return getattr(torch.ops.turnout, name).default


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


def _without_backward(op: Any) -> Any:
    def remember(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.kinds = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in inputs]
        # An empty list stands for a list of tensors, whose gradient is a list too.
        ctx.blanks = [[] if isinstance(x, list | tuple) and not x else None for x in inputs]

    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        return tuple(
            _no_backward(gradients[-1], *kind) if kind and needed else blank
            for kind, blank, needed in zip(ctx.kinds, ctx.blanks, ctx.needs_input_grad, strict=True)
        )

    torch.library.register_autograd(op, backward, setup_context=remember, lib=_library)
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


def is_watched(*inputs: Tensor | None) -> bool:
    """Whether a tracer or autograd must see a call. If not, the dispatcher only costs time."""
    if is_compiling() or _len_torch_dispatch_stack() or _get_tracing_state():
        return True
    with_grad = torch.is_grad_enabled()
    for tensor in inputs:
        if tensor is not None and (
            type(tensor) not in (Tensor, torch.nn.Parameter) or (with_grad and tensor.requires_grad)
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
    if check_tensor("out", out).dim() != x.dim() or out.shape[:-1] != x.shape[:-1]:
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
    return out.copy_(result)
