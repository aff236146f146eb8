"""Where a transformers model keeps its experts and their routers, and in what form."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from turnout._base.pickling import in_saved_models
from turnout._checkpoint.projection import Projection

Expert = dict[str, Projection]  # By role: "gate" if there is one, "up" and "down".

ROLE_NAMES = {
    "gate": ("gate_proj", "w1"),
    "up": ("up_proj", "w3", "wi"),
    "down": ("down_proj", "w2", "wo"),
}
LLAMA4, SWITCH = "Llama4TextExperts", "SwitchTransformersExperts"
_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")


def other_tensors(module: nn.Module) -> list[str]:
    """The names of what a stock module holds besides its experts' weights and biases."""
    known = {name + suffix for name in _WEIGHTS for suffix in ("", "_bias")}
    # A parametrization, such as an unmerged LoRA, only computes one of the known ones.
    names = (name for name in module.state_dict() if not name.startswith("parametrizations."))
    return sorted(set(names) - known)


@in_saved_models
class OwnActivation:
    """The model's function of gate and up, from a copy of its module that holds no weights."""

    def __init__(self, module: Any, interleaved: bool) -> None:
        self.module: Any = object.__new__(type(module))
        vars(self.module).update(vars(module), _parameters={})
        self.interleaved = interleaved

    def __call__(self, gate: Tensor | None, up: Tensor) -> Any:
        if gate is None:
            return self.module.act_fn(up) if hasattr(self.module, "act_fn") else self.module(up)
        if not hasattr(self.module, "_apply_gate"):
            return self.module.act_fn(gate) * up
        both = torch.stack((gate, up), dim=-1 if self.interleaved else -2)
        return self.module._apply_gate(both.flatten(-2))


class Site:
    """One layer's experts in a stock model, whose weights may be on the meta device."""

    def __init__(self, path: str, module: Any) -> None:
        self.path, self.module, self.kind = path, module, type(module).__name__
        self.gated: bool = getattr(module, "has_gate", self.kind == LLAMA4)
        self.transposed: bool = getattr(module, "is_transposed", self.kind == LLAMA4)
        self.interleaved = not getattr(module, "is_concatenated", True)
        self.has_bias: bool = getattr(module, "has_bias", False)
        self.weights_on_input = self.kind == LLAMA4
        self.roles = ("gate", "up", "down") if self.gated else ("up", "down")
        if self.kind == SWITCH:
            self.count, (self.hidden, self.inner) = len(module), module.expert_0.wo.weight.shape
            self.activate = OwnActivation(module.expert_0.act, False)
            return
        if parametrize.is_parametrized(module):
            raise ValueError(
                f"{path} has an unmerged LoRA or another parametrization, which packing would "
                "lose; merge it first, as PEFT's merge_and_unload() does"
            )
        extra = other_tensors(module)
        if extra or getattr(module, "has_post_expert_norm", False):
            raise ValueError(
                f"{self.kind} has {extra[0] if extra else 'a norm after each expert'}, which "
                "Turnout's packed experts lack; load it in transformers with "
                'experts_implementation="turnout"'
            )
        down = module.down_proj.mT if self.transposed else module.down_proj
        self.count, self.hidden, self.inner = down.shape
        self.activate = OwnActivation(module, self.interleaved)

    def shape(self, role: str) -> tuple[int, int]:
        return (self.hidden, self.inner) if role == "down" else (self.inner, self.hidden)

    def parameter(self, role: str) -> str:
        """The name of the stacked tensor that holds a role."""
        return "down_proj" if role == "down" else "gate_up_proj" if self.gated else "up_proj"

    def rows(self, role: str) -> slice:
        """A role's rows in that tensor."""
        if role == "down" or not self.gated:
            return slice(None)
        half = int(role == "up")
        if self.interleaved:
            return slice(half, None, 2)
        return slice(half * self.inner, (half + 1) * self.inner)

    def expert(self, index: int) -> Expert:
        """From the module's own weights."""
        if self.kind == SWITCH:
            dense = self.module[f"expert_{index}"]
            return {"up": Projection(dense.wi.weight), "down": Projection(dense.wo.weight)}
        result = {}
        for role in self.roles:
            name, rows = self.parameter(role), self.rows(role)
            weight = getattr(self.module, name)[index]
            bias = getattr(self.module, f"{name}_bias")[index, rows] if self.has_bias else None
            result[role] = Projection((weight.T if self.transposed else weight)[rows], bias)
        return result


def find_sites(model: nn.Module) -> list[Site]:
    return [
        Site(path, module)
        for path, module in model.named_modules()
        if type(module).__name__ in (LLAMA4, SWITCH)
        or (hasattr(module, "is_concatenated") and hasattr(module, "down_proj"))
    ]


def _is_selection_bias(key: str) -> bool:
    """Such as `e_score_correction_bias`, which is added to the scores only to rank them."""
    leaf = key.rpartition(".")[2]
    return "bias" in leaf and leaf != "bias"


def routing_tensors(model: nn.Module, sites: list[Site]) -> Iterator[tuple[str, str | None]]:
    """Each routing tensor's key, with its router's path, or None for a selection bias.

    They stay in float32 where a checkpoint has them so. Rounding them to 16 bits merges scores that
    are close, and so sends tokens to other experts.
    """
    for site in sites:
        parent = site.path.rpartition(".")[0]
        block, start = model.get_submodule(parent), f"{parent}." if parent else ""
        for name, _ in (*block.named_parameters(), *block.named_buffers()):
            child, dot, _ = name.partition(".")
            is_routers = bool(dot) and child in ("gate", "router")
            if _is_selection_bias(name) and (is_routers or not dot):
                yield start + name, None
            elif is_routers:
                yield start + name, start + child


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value


@in_saved_models
def forward_in_own_type(router: nn.Module, x: Tensor, *arguments: Any, **named: Any) -> Any:
    dtype = next(router.parameters()).dtype
    result = type(router).forward(router, x.to(dtype), *arguments, **named)
    if not isinstance(result, tuple):
        return result
    # Results after the logits, weights and ids feed other layers, so they get the model's type.
    return *result[:3], *(_cast(value, x.dtype) for value in result[3:])


def run_in_float32(router: nn.Module) -> None:
    """Also converts the router's input, because torch refuses a GEMM of mixed types."""
    router.float()
    vars(router)["forward"] = partial(forward_in_own_type, router)
