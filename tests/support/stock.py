"""Experts in each layout that transformers has, behind `experts_implementation="turnout"`."""

from dataclasses import dataclass

import torch
from torch import nn

import turnout
from turnout.integrations import _stock


@dataclass(frozen=True)
class StockLayout:
    gated: bool = True
    transposed: bool = False
    interleaved: bool = False

    def __str__(self):
        return "_".join(name for name, value in vars(self).items() if value) or "plain"


LAYOUTS = (
    StockLayout(),
    StockLayout(transposed=True),
    StockLayout(transposed=True, interleaved=True),
    StockLayout(interleaved=True),
    StockLayout(gated=False),
    StockLayout(gated=False, transposed=True),
)


def stacked(layout, parts):
    """transformers' tensors, from the arguments of `turnout.Experts`."""

    def join(suffix):
        if not layout.gated:
            return parts["up" + suffix]
        both = [parts["gate" + suffix], parts["up" + suffix]]
        return torch.stack(both, 2 if layout.interleaved else 1).flatten(1, 2)

    name = "gate_up_proj" if layout.gated else "up_proj"
    tensors = {name: join(""), "down_proj": parts["down"]}
    if layout.transposed:
        tensors = {key: tensor.mT.contiguous() for key, tensor in tensors.items()}
    if "down_bias" in parts:
        tensors |= {f"{name}_bias": join("_bias"), "down_proj_bias": parts["down_bias"]}
    return tensors


class StockExperts(nn.Module):
    """Has what transformers' `use_experts_implementation` gives a class."""

    def __init__(self, layout, tensors, act_fn=nn.functional.silu):
        super().__init__()
        self.has_gate, self.is_transposed = layout.gated, layout.transposed
        self.is_concatenated, self.has_bias = not layout.interleaved, "down_proj_bias" in tensors
        self.act_fn = act_fn
        for name, tensor in tensors.items():
            self.register_parameter(name, nn.Parameter(tensor, requires_grad=False))

    def _apply_gate(self, both):
        gate, up = both.chunk(2, -1) if self.is_concatenated else (both[..., ::2], both[..., 1::2])
        return self.act_fn(gate) * up

    forward = _stock.forward


class FusedStockExperts(StockExperts):
    """Is told its activation: finding it takes the CPU back end, which the emulation replaces."""

    def __init__(self, layout, tensors, kind="silu"):
        super().__init__(layout, tensors)
        self._turnout_probed = _stock._Probed(_stock._settings(self, turnout.Activation(kind)), [])
