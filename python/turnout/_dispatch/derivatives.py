"""Ties an op to its backward pass, and makes every other derivative through it raise.

A backward pass is one opaque op, so that tracers keep it whole. `register_autograd` does not serve,
because it would drop tangents.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from turnout._base.arguments import refuse_derivative
from turnout._dispatch import autocast
from turnout._dispatch.registry import define, library, named_tensors


class Derivative(NamedTuple):
    # Takes the named tensors, the settings, the output's gradient and the wanted names. It gives at
    # least those gradients, with the right elements in any shape and float type.
    backward: Callable[[Mapping[str, Tensor], str, Tensor, Collection[str]], dict[str, Tensor]]
    inputs: tuple[str, ...]  # Those that it has.
    settings: Callable[[dict[str, Any]], str]  # From the op's arguments, by name.
    # None for the output that has a gradient. The others that have a name are saved under it.
    outputs: tuple[str | None, ...] = (None,)


_derivatives: dict[str, Derivative] = {}


def _raise(gradient: Tensor, shape: Sequence[int], dtype: torch.dtype, why: str) -> Tensor:
    raise RuntimeError(f"Turnout has no backward pass {why}")


# The refusal is an op because torch.compile traces a backward pass that may never be run.
_no_backward = define(
    "_no_backward(Tensor gradient, SymInt[] shape, ScalarType dtype, str why) -> Tensor",
    _raise,
    lambda gradient, shape, dtype, why: gradient.new_empty(shape, dtype=dtype),
)


class _WithoutBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Callable[[], Any], why: str, *inputs: Tensor) -> Any:
        ctx.kinds = [(tensor.shape, tensor.dtype, why) for tensor in inputs]
        return call()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        return None, None, *(_no_backward(gradients[-1], *kind) for kind in ctx.kinds)


def _gradients(
    gradient: Tensor, tensors: list[Tensor], names: str, op: str, wanted: str, settings: str
) -> list[Tensor]:
    named, keys = dict(zip(names.split(), tensors, strict=True)), wanted.split()
    with torch.no_grad(), autocast.off(gradient):
        found = _derivatives[op].backward(named, settings, gradient, keys)
        form = {"memory_format": torch.contiguous_format}
        typed = (found[key].to(named[key].dtype, **form).contiguous() for key in keys)  # type: ignore[call-overload]
        return [each.view(named[key].shape) for each, key in zip(typed, keys, strict=True)]


def _fake_gradients(
    gradient: Tensor, tensors: list[Tensor], names: str, op: str, wanted: str, settings: str
) -> list[Tensor]:
    named = dict(zip(names.split(), tensors, strict=True))
    return [named[key].new_empty(named[key].shape) for key in wanted.split()]


_gradients_op = define(
    "_gradients(Tensor gradient, Tensor[] tensors, str names, str op, str wanted, str settings) "
    "-> Tensor[]",
    _gradients,
    _fake_gradients,
)


class _WithBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: Callable[[], Any], op: str, settings: str, names: Any, *tensors: Tensor
    ) -> Any:
        result, roles = call(), _derivatives[op].outputs
        outputs = list(zip(roles, (result,) if len(roles) == 1 else result, strict=True))
        kept = {role: output for role, output in outputs if role}
        ctx.mark_non_differentiable(*(output for role, output in outputs if role is not None))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, *kept.values())
        ctx.op, ctx.settings, ctx.names, ctx.all_names = op, settings, names, [*names, *kept]
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
        gradient = gradients[_derivatives[ctx.op].outputs.index(None)]
        needs = zip(ctx.names, ctx.needs_input_grad[4:], strict=True)
        wanted, found = [name for name, is_needed in needs if is_needed], {}
        if gradient is not None:
            texts = " ".join(ctx.all_names), ctx.op, " ".join(wanted), ctx.settings
            results = _gradients_op(gradient, list(ctx.saved_tensors), *texts)
            found = dict(zip(wanted, results, strict=True))
        return None, None, None, None, *map(found.get, ctx.names)


def _why_not(
    derivative: Derivative | None, trained: Collection[str], names: Collection[str]
) -> str:
    """Empty if the op has all those gradients."""
    if derivative is None:
        return "of second order; leave create_graph out, or detach the gradients"
    if "x_scales" in names:
        return "for an x that is already quantized; pass it in floating point, without x_scales"
    for name in trained:
        if name not in derivative.inputs:
            return (
                f"to {name}, since its weights are frozen; call requires_grad_(False) on them, and "
                "train a LoRA on a model from turnout.from_pretrained"
            )
    return ""


def set_derivative(op: Any, derivative: Derivative | None) -> None:
    names, key = [argument.name for argument in op._schema.arguments], op.name()
    if derivative is not None:
        _derivatives[key] = derivative

    def recording(keys: Any, *arguments: Any, **options: Any) -> Any:
        def call() -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                result = op.redispatch(
                    keys & torch._C._after_autograd_keyset, *arguments, **options
                )
            return tuple(result) if isinstance(result, list) else result

        named = dict(named_tensors(names, arguments, options))
        for pair in named.items():
            refuse_derivative(*pair)
        trained = {name: t for name, t in named.items() if t.requires_grad and is_grad_enabled()}
        if not trained:
            return call()
        why = _why_not(derivative, trained, named)
        if why or derivative is None:
            return _WithoutBackward.apply(call, why, *trained.values())
        settings = derivative.settings(dict(zip(names, arguments, strict=False), **options))
        return _WithBackward.apply(call, key, settings, list(named), *named.values())

    library.impl(op, recording, "Autograd", with_keyset=True)


set_derivative(_gradients_op, None)
