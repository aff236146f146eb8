"""Where a transformers model keeps its experts and their routers, and in what form."""

import re
from collections.abc import Iterator, Mapping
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
DBRX, JETMOE, NLLB = "DbrxExperts", "JetMoeMoE", "NllbMoeExperts"
# These have the usual tensors, but in transformers 5.17 not the attributes that say so.
_UNMARKED = ("Step3p7Experts", "LongcatFlashExperts")
# The families whose experts do not follow transformers' interface, with each role's tensor.
_OWN_WEIGHTS = {
    SWITCH: {"up": "expert_{}.wi.weight", "down": "expert_{}.wo.weight"},
    NLLB: {"up": "expert_{}.fc1.weight", "down": "expert_{}.fc2.weight"},
    DBRX: {"gate": "mlp.w1", "up": "mlp.v1", "down": "mlp.w2"},
    JETMOE: {
        "gate": "input_linear.weight",
        "up": "input_linear.weight",
        "down": "output_linear.weight",
    },
}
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
        if gate is None or not hasattr(self.module, "_apply_gate"):
            function = getattr(self.module, "act_fn", self.module)
            return function(up) if gate is None else function(gate) * up
        both = torch.stack((gate, up), dim=-1 if self.interleaved else -2)
        return self.module._apply_gate(both.flatten(-2))


class Site:
    """One layer's experts in a stock model, whose weights may be on the meta device."""

    def __init__(self, path: str, module: Any) -> None:
        """`path` is the module's. JetMoE's is a whole block, whose experts go below it."""
        self.module, self.kind, self._home = module, type(module).__name__, path
        self.path = f"{path}.experts" if self.kind == JETMOE else path
        self.gated: bool = getattr(module, "has_gate", self.kind not in (SWITCH, NLLB))
        self.transposed: bool = getattr(module, "is_transposed", self.kind == LLAMA4)
        self.interleaved = not getattr(module, "is_concatenated", True)
        self.has_bias: bool = getattr(module, "has_bias", self.kind == NLLB)
        self.has_norm: bool = getattr(module, "has_post_expert_norm", False)
        # Experts after the others that return their input. gate_up_proj has unused rows for them.
        self.identities: int = getattr(module, "zero_expert_num", 0)
        self.weights_on_input = self.kind == LLAMA4
        self.roles = ("gate", "up", "down") if self.gated else ("up", "down")
        first = "gate_up_proj" if self.gated else "up_proj"
        usual = dict.fromkeys(self.roles, first) | {"down": "down_proj"}
        self._weights = _OWN_WEIGHTS.get(self.kind, usual)
        if parametrize.is_parametrized(module):
            raise ValueError(
                f"{path} has an unmerged LoRA or another parametrization, which packing would "
                "lose; merge it first, as PEFT's merge_and_unload() does"
            )
        down = module.get_parameter(self._weights["down"].format(0))
        if self.kind in (SWITCH, NLLB):
            self.count, (self.hidden, self.inner) = module.num_experts, down.shape
            function = module.expert_0.act
        elif self.kind == DBRX:
            self.count, self.hidden = module.num_experts, module.hidden_size
            self.inner, function = module.ffn_hidden_size, module.mlp.activation_fn
        else:
            self.count, self.hidden, self.inner = (down.mT if self.transposed else down).shape
            function = module.activation if self.kind == JETMOE else module
        self.activate = OwnActivation(function, self.interleaved)
        if function is module and not self.has_norm and (extra := other_tensors(module)):
            raise ValueError(
                f"{self.kind} has {extra[0]}, which Turnout's packed experts lack; load it in "
                'transformers with experts_implementation="turnout"'
            )

    def shape(self, role: str) -> tuple[int, int]:
        return (self.hidden, self.inner) if role == "down" else (self.inner, self.hidden)

    @property
    def is_stacked(self) -> bool:
        return self.kind not in (SWITCH, NLLB)

    def parameter(self, role: str) -> str:
        """The name of the stacked tensor that holds a role."""
        return self._weights[role]

    def key(self, role: str, index: int = 0) -> str:
        """In the model's state, of the tensor that holds an expert's matrix."""
        return f"{self._home}.{self._weights[role].format(index)}".lstrip(".")

    def bias_key(self, role: str, index: int = 0) -> str:
        key = self.key(role, index)
        return f"{key}_bias" if self.is_stacked else f"{key.removesuffix('weight')}bias"

    def tensor_keys(self) -> list[str]:
        """Of all the tensors that packed experts replace."""
        kinds = (self.key, self.bias_key)[: 1 + self.has_bias]
        indices = range(1 if self.is_stacked else self.count)
        return list({kind(r, i): None for i in indices for r in self.roles for kind in kinds})

    def roles_with(self, role: str) -> tuple[str, ...]:
        """The roles in the same tensor as this one, itself included."""
        return tuple(each for each in self.roles if self._weights[each] == self._weights[role])

    def is_transposed(self, role: str) -> bool:
        """Whether the model holds its matrices as [in, out]."""
        return self.transposed or (self.kind == DBRX and role == "down")

    def rows(self, role: str, interleaved: bool | None = None) -> slice:
        """A role's outputs among those of its tensor."""
        if len(self.roles_with(role)) == 1:
            return slice(None)
        half = int(role == "up")
        if self.interleaved if interleaved is None else interleaved:
            return slice(half, None, 2)
        return slice(half * self.inner, (half + 1) * self.inner)

    def _own(self, key: str) -> Tensor:
        tensor: Tensor = self.module.get_parameter(key.removeprefix(self._home).lstrip("."))
        return tensor

    def expert(self, index: int, state: Mapping[str, Tensor] | None = None) -> Expert:
        """Views of the module's own weights, or of those that `state` has by key."""
        tensor_at, result = self._own if state is None else state.__getitem__, {}
        for role in self.roles:
            weight = tensor_at(self.key(role, index))
            bias = tensor_at(self.bias_key(role, index)) if self.has_bias else None
            if self.is_stacked:
                weight = (weight.unflatten(0, (self.count, -1)) if self.kind == DBRX else weight)[
                    index
                ]
                bias = None if bias is None else bias[index, self.rows(role)]
            weight = weight.T if self.is_transposed(role) else weight
            result[role] = Projection(weight[self.rows(role)], bias)
        return result


def find_sites(model: nn.Module) -> list[Site]:
    return [
        Site(path, module)
        for path, module in model.named_modules()
        if type(module).__name__ in (LLAMA4, *_UNMARKED, *_OWN_WEIGHTS)
        or (hasattr(module, "is_concatenated") and hasattr(module, "down_proj"))
    ]


def foreign_experts(model: nn.Module) -> str | None:
    """In a model without sites, the class of a layer that still has experts of some kind."""
    names = (type(module).__name__ for module in model.modules())
    return next((name for name in names if re.search(r"(Experts|MoE)$", name)), None)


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
