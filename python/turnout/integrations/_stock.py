"""`experts_implementation="turnout"`: runs a stock module on its own weights, where they lie."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor

from turnout._base.arguments import check_input
from turnout._dispatch import autocast, ops
from turnout._dispatch.registry import needs_dispatcher
from turnout._layers.activation import Activation
from turnout._model.packing import find_activation, run_staged
from turnout._model.sites import OwnActivation, other_tensors

# A call can take a float weight [experts, out, in], with any strides, instead of packed data. These
# say where it has the gate of its up projection, and are numbered as in src/ffi/reader.cpp.
NO_GATE, GATE_FIRST, GATE_ALTERNATES = 0, 1, 2


def in_place_integers(out_features: int = 0, gate: int = NO_GATE) -> tuple[int, ...]:
    """In the place of `Layout.integers()`. The binding takes the rest from the tensor."""
    return 0, 0, out_features, 0, 0, 0, 0, 0, gate


def up_and_gate(both: Tensor, gate: int) -> list[Tensor]:
    """Views of the two biases in `both` [experts, out]."""
    if gate == GATE_ALTERNATES:
        return [both[:, 1::2], both[:, ::2]]
    return list(both.chunk(2, 1))[::-1]


class _Probed:
    """A module's marshalled settings, or None if it cannot be fused, and what they follow from."""

    def __init__(self, settings: str | None, attributes: list[tuple[str, Any]]) -> None:
        self.settings, self.attributes = settings, attributes

    def __reduce__(self) -> tuple[Any, ...]:
        """No file holds the settings, whose form is private."""
        return tuple, ()

    def __deepcopy__(self, memo: dict[int, Any]) -> _Probed:
        return _Probed(self.settings, copy.deepcopy(self.attributes, memo))


def _gate_place(module: Any) -> int:
    if not module.has_gate:
        return NO_GATE
    return GATE_FIRST if module.is_concatenated else GATE_ALTERNATES


def _settings(module: Any, activation: Activation) -> str:
    """Those of a turnout::Experts. The zeros say that no GPU has packed the weights."""
    up, down = in_place_integers(gate=_gate_place(module)), in_place_integers()
    return ops.marshal(0, *up, 0, *down, *activation._numbers(), False)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _probe(module: Any) -> str | None:
    vars(module).pop("_turnout", None)  # A file of format 1 has a packed copy here.
    activation = None
    if not (other_tensors(module) or getattr(module, "has_post_expert_norm", False)):
        with torch.autocast("cpu", enabled=False):
            own = OwnActivation(module, not module.is_concatenated)
            activation = find_activation(module, own, module.has_gate)
    settings = None if activation is None else _settings(module, activation)
    names = [name for name, value in vars(module).items() if type(value) in (int, float)]
    names += ["act_fn"] if hasattr(module, "act_fn") else []
    attributes = [(name, getattr(module, name)) for name in names]
    vars(module)["_turnout_probed"] = _Probed(settings, attributes)
    return settings


def _fused_settings(module: Any) -> str | None:
    """None if the module does something between or after its GEMMs that no kernel fuses."""
    probed = getattr(module, "_turnout_probed", None)
    if not isinstance(probed, _Probed):
        return _probe(module)  # type: ignore[no-any-return]
    for name, value in probed.attributes:
        if getattr(module, name) != value:
            return _probe(module)  # type: ignore[no-any-return]
    return probed.settings


def _common_type(x: Tensor, weight: Tensor) -> tuple[torch.dtype, torch.dtype]:
    """The types in which `x` and the weights meet. Only autocast can change the weights'."""
    if weight.dtype != torch.float32:
        return x.dtype if x.is_cpu and x.dtype == torch.float32 else weight.dtype, weight.dtype
    wanted = autocast.type_for(x) if x.is_cuda else None
    return wanted or x.dtype, wanted or weight.dtype


def _gemm(rows: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor) -> Tensor:
    call = ops.linear_op if needs_dispatcher(rows, weight, bias) else ops.linear
    layout = in_place_integers(weight.shape[1])
    return call(rows, rows.dtype, weight, layout, offsets, bias)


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
    if module.is_transposed:
        up, down = up.mT, down.mT

    def own_steps(rows: Tensor, offsets: Tensor, row_experts: Tensor) -> Tensor:
        inner = _gemm(rows, up, up_bias, offsets)
        inner = module._apply_gate(inner) if module.has_gate else module.act_fn(inner)
        rows = _gemm(inner.to(rows.dtype), down, down_bias, offsets)
        if getattr(module, "has_post_expert_norm", False):
            rows = module._apply_post_expert_norm(rows, row_experts.long())
        return rows

    if (settings := _fused_settings(module)) is None:
        result = run_staged(own_steps, len(up), x, ids, weights)
    else:
        if up_bias is not None and module.has_gate:
            up_bias, gate_bias = up_and_gate(up_bias, _gate_place(module))
        tensors = up, down, up_bias, gate_bias, down_bias
        result = ops.layer(x, tensors, (settings,), unpacked=tensors, ids=ids, weights=weights)
    return result if result.dtype == given else result.to(given)
