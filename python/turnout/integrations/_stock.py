"""`experts_implementation="turnout"`: runs a stock module on its own weights, where they lie."""

from __future__ import annotations

from array import array
from typing import Any

import torch
from torch import Tensor, get_num_threads

from turnout import _native
from turnout._base.arguments import as_rows, as_rows_of, check_input, shaped_like
from turnout._dispatch import autocast as _autocast
from turnout._dispatch import calls as _calls
from turnout._dispatch import eager as _eager
from turnout._dispatch import ops as _ops
from turnout._layers.activation import Activation
from turnout._model.activations import find_activation
from turnout._model.sites import OwnActivation, other_tensors
from turnout._model.staged import run_staged
from turnout._weights.packed import (
    GATE_ALTERNATES,
    GATE_FIRST,
    NO_GATE,
    in_place_integers,
    up_and_gate,
)

# The integers and floats of a fused layer, and both as one `bytes`.
Numbers = tuple[tuple[int, ...], tuple[float, ...], bytes]


def _gate_place(module: Any) -> int:
    if not module.has_gate:
        return NO_GATE
    return GATE_FIRST if module.is_concatenated else GATE_ALTERNATES


def _numbers(module: Any, activation: Activation) -> Numbers:
    kind, floats = activation._arguments()
    integers = *in_place_integers(gate=_gate_place(module)), *in_place_integers(), kind, 0
    return integers, floats, array("d", integers + floats).tobytes()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _probe(module: Any) -> Numbers | None:
    """Finds the fused layer's numbers, and notes them with the attributes that they follow from."""
    vars(module).pop("_turnout", None)  # A file of format 1 has a packed copy here.
    activation = None
    if not (other_tensors(module) or getattr(module, "has_post_expert_norm", False)):
        with torch.autocast("cpu", enabled=False):
            own = OwnActivation(module, not module.is_concatenated)
            activation = find_activation(module, own, module.has_gate)
    numbers = None if activation is None else _numbers(module, activation)
    names = [name for name, value in vars(module).items() if type(value) in (int, float)]
    names += ["act_fn"] if hasattr(module, "act_fn") else []
    vars(module)["_turnout_numbers"] = [(name, getattr(module, name)) for name in names], numbers
    return numbers


def _fused_numbers(module: Any) -> Numbers | None:
    """None if the module does something between or after its products that no kernel fuses."""
    if not hasattr(module, "_turnout_numbers"):
        return _probe(module)  # type: ignore[no-any-return]
    numbers: Numbers | None
    attributes, numbers = module._turnout_numbers
    for name, value in attributes:
        if getattr(module, name) != value:
            return _probe(module)  # type: ignore[no-any-return]
    return numbers


def _common_type(x: Tensor, weight: Tensor) -> tuple[torch.dtype, torch.dtype]:
    """The types in which `x` and the weights meet. Only autocast can change the weights'."""
    if weight.dtype != torch.float32:
        return x.dtype if x.is_cpu and x.dtype == torch.float32 else weight.dtype, weight.dtype
    wanted = _autocast.type_for(x) if x.is_cuda else None
    return wanted or x.dtype, wanted or weight.dtype


def _run_fused(
    numbers: Numbers,
    watched: bool,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    tensors: tuple[Tensor | None, ...],
) -> Tensor:
    integers, floats, bundle = numbers
    if not watched and x.is_contiguous() and _native.allocate is _native._from_torch:
        rest = *tensors, None, None, bundle, None, get_num_threads(), ids, weights, None
        if (result := _eager.run(_native.library.eager_experts, x, None, rest)) is not None:
            return result
    routes = as_rows_of("ids", ids, x), as_rows_of("weights", weights, x)
    options = None, (), 1.0, None, None, None
    call = _ops.layer if watched else _calls.layer
    experts = *tensors, None, None, integers, floats
    return shaped_like(call(as_rows("x", x), x.dtype, *routes, *options, *experts), x)


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor) -> Tensor:
    call = _ops.linear if _ops.is_watched(rows, weight, bias) else _calls.linear
    layout = in_place_integers(weight.shape[1])
    return call(rows, rows.dtype, weight, layout, offsets, bias, None, None)


def forward(module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    name = "gate_up_proj" if module.has_gate else "up_proj"
    up, down = check_input(name, getattr(module, name)), check_input("down_proj", module.down_proj)
    up_bias = gate_bias = down_bias = None
    if module.has_bias:
        up_bias, down_bias = getattr(module, f"{name}_bias"), module.down_proj_bias
    given = x.dtype
    if given != up.dtype or (given == torch.float32 and x.is_cuda):
        x_type, weight_type = _common_type(x, up)
        x, up, down = x.to(x_type), up.to(weight_type), down.to(weight_type)
    watched = _ops.is_watched(x, ids, weights, up, down, up_bias, down_bias)
    if module.is_transposed:
        up, down = up.mT, down.mT

    def own_steps(rows: Tensor, offsets: Tensor, row_experts: Tensor) -> Tensor:
        inner = _product(rows, up, up_bias, offsets)
        inner = module._apply_gate(inner) if module.has_gate else module.act_fn(inner)
        rows = _product(inner.to(rows.dtype), down, down_bias, offsets)
        if getattr(module, "has_post_expert_norm", False):
            rows = module._apply_post_expert_norm(rows, row_experts.long())
        return rows

    if (numbers := _fused_numbers(module)) is None:
        result = run_staged(own_steps, len(up), x, ids, weights)
    else:
        if up_bias is not None and module.has_gate:
            up_bias, gate_bias = up_and_gate(up_bias, _gate_place(module))
        tensors = up, down, up_bias, gate_bias, down_bias
        result = _run_fused(numbers, watched, x, ids, weights, tensors)
    return result if result.dtype == given else result.to(given)
