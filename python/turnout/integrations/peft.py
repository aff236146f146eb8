"""PEFT's LoRA on a packed model, under the names and in the layouts of the stock one.

`import turnout` hooks this in. Files from `torch.save` name its classes here.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer, check_adapters_to_merge
from torch import Tensor, nn
from transformers import PreTrainedModel

from turnout._layers.moe import formats_in
from turnout._model import merging
from turnout._model.adapting import check_adaptable, for_decoding, with_loras
from turnout._model.inventory import linear_slot, slots_of, stock_model
from turnout._model.packing import PackedLinear, RoutedExperts
from turnout._model.sites import Site, find_sites
from turnout._training.native import Lora

if not hasattr(lora.ParamWrapper, "get_delta_factors"):
    raise ImportError("LoRA on a packed model needs a newer PEFT; install peft>=0.22")

__all__ = ["Linear", "ParamWrapper", "StockTensor"]

_PARAMETERS = ("gate_up_proj", "up_proj", "down_proj")


class StockTensor(NamedTuple):
    """A stacked weight of the stock experts."""

    shape: tuple[int, ...]
    is_transposed: bool  # It is [experts, in, out].
    rows: dict[str, slice]  # Of each role in it.


def _check_finite(layer: Any, names: Sequence[str]) -> None:
    for name in names:
        factors = *layer.lora_A[name].parameters(), *layer.lora_B[name].parameters()
        if not all(factor.isfinite().all() for factor in factors):
            raise ValueError(f"the adapter {name} has values that are not finite; it is not merged")


class ParamWrapper(lora.ParamWrapper):  # PEFT knows it by this name.
    """LoRA on one stacked weight of packed experts. Two such wrappers nest, and run as one."""

    def __init__(self, base_layer: Any, adapter_name: str, **options: Any) -> None:
        routed = base_layer.get_base_layer() if hasattr(base_layer, "base_layer") else base_layer
        check_adaptable(options["target_name"], routed)
        self.stock = routed._stock_tensors[options["parameter_name"]]
        super().__init__(base_layer, adapter_name, **options)

    @property
    def routed(self) -> Any:
        return self.get_base_layer()

    def get_param(self) -> Tensor:
        """A stand-in. Once the adapter is in place, PEFT asks only for its type and device."""
        like = self.routed._parameters.get(self.parameter_name)
        return next(self.lora_A.parameters()) if like is None else like

    def _loras(self, names: Sequence[str]) -> dict[str, Lora]:
        """By role. Several adapters are one of their summed rank."""
        pairs = []
        for name in (name for name in names if name in self.lora_A):
            left, right, scaling = self.get_delta_factors(name)
            a, b = (left.mT, right.mT) if self.stock.is_transposed else (right, left)
            pairs.append((a, b * scaling))
        if not pairs:
            return {}
        a, b = pairs[0]
        if len(pairs) > 1:
            a, b = torch.cat([a for a, _ in pairs], 1), torch.cat([b for _, b in pairs], 2)
        return {role: Lora(a, b[:, rows]) for role, rows in self.stock.rows.items()}

    def active_loras(self) -> dict[str, Lora]:
        """Those of the nested wrapper too."""
        inner = self.base_layer.active_loras() if isinstance(self.base_layer, ParamWrapper) else {}
        if self.disable_adapters and self.merged:
            self.unmerge()
        is_off = self.disable_adapters or self.merged
        return inner | ({} if is_off else self._loras(self.active_adapters))

    def block_for_decoding(self, block: nn.Module, dtype: torch.dtype, pack: bool) -> Any:
        return for_decoding(block, self.routed, self.active_loras(), dtype, pack)

    def forward(self, x: Tensor, *arguments: Any, **named: Any) -> Any:
        self._check_forward_args(x, *arguments, **named)
        named.pop("adapter_names", None)
        routed, loras = self.routed, self.active_loras()
        return (with_loras(routed, loras) if loras else routed)(x, *arguments, **named)

    @torch.no_grad()
    def _add(self, names: Sequence[str], sign: int) -> None:
        slots = slots_of(self.routed)
        merging.check_mergeable([slot for own in slots.values() for slot in own], undoes=sign < 0)
        loras = self._loras(names)
        for index, own in slots.items():

            def change(role: str, values: Tensor, index: int = index) -> Tensor:
                a, b = (factor[index].float() for factor in loras[role])
                return torch.addmm(values, b, a, alpha=sign)

            for slot in own:
                merging.rewrite(slot, list(loras), change)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """Quantizes the sums again."""
        names = [n for n in check_adapters_to_merge(self, adapter_names) if n in self.lora_A]
        _check_finite(self, names)
        self._add(names, 1)
        self.merged_adapters += names

    def unmerge(self) -> None:
        if self.merged:
            self._add(self.merged_adapters, -1)
            self.merged_adapters.clear()


class Linear(lora.Linear):
    """LoRA on a packed linear layer. Only merging differs from PEFT's."""

    @contextmanager
    def _in_floats(self, undoes: bool) -> Iterator[None]:
        """PEFT changes a dequantized copy, which is then packed in the weight's place."""
        packed: Any = self.base_layer
        slot = linear_slot(packed)
        merging.check_mergeable([slot], undoes)
        plain = nn.Linear(packed.in_features, packed.out_features, False, device="meta")
        plain.weight = nn.Parameter(merging.values_in(slot, "weight"), requires_grad=False)
        if packed.bias is not None:
            plain.bias = nn.Parameter(packed.bias, requires_grad=False)  # Changed in place.
        self.base_layer = plain
        try:
            yield
        finally:
            self.base_layer = packed
        merging.rewrite(slot, ["weight"], lambda *_: plain.weight)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """Quantizes the sums again."""
        names = [n for n in check_adapters_to_merge(self, adapter_names) if n in self.lora_A]
        _check_finite(self, names)
        if names:
            with self._in_floats(undoes=False):
                super().merge(safe_merge, names)

    def unmerge(self) -> None:
        if self.merged:
            with self._in_floats(undoes=True):
                super().unmerge()


class _AsLinear(PackedLinear, nn.Linear):  # type: ignore[misc, override]
    """PEFT finds and sizes linear layers by their class."""


def _stock_tensors(site: Site) -> dict[str, StockTensor]:
    tensors = {}
    for role in site.roles:
        if (name := site.parameter(role)) in _PARAMETERS:
            shape = tuple(site.module.get_parameter(name).shape)
            rows = {each: site.rows(each) for each in site.roles_with(role)}
            tensors[name] = StockTensor(shape, site.is_transposed(role), rows)
    return tensors


@contextmanager
def _with_stock_tensors(routed: Any, site: Site, dtype: torch.dtype) -> Iterator[None]:
    """PEFT finds its targets among the parameters, so the experts get some without memory."""
    tensors, nothing = _stock_tensors(site), next(routed.buffers()).new_zeros((), dtype=dtype)
    is_transposed = getattr(site.module, "is_transposed", False)
    members = {"_stock_tensors": tensors, "is_transposed": is_transposed}
    vars(routed).update(members)
    for name, _ in site.module.named_parameters(recurse=False):  # The order decides the nesting.
        if name in tensors:
            stand_in = nothing.expand(tensors[name].shape)
            routed.register_parameter(name, nn.Parameter(stand_in, requires_grad=False))
    try:
        yield
    finally:
        for name in (*members, *tensors):
            delattr(routed, name)


def _is_among(key: str, names: Any) -> bool:
    return any(f".{key}".endswith(f".{name}") for name in names or ())


def _check_experts(config: Any, site: Site) -> None:
    """PEFT passes over a target that it does not find."""
    for key in site.tensor_keys():
        path, _, leaf = key.rpartition(".")
        is_target = _is_among(key, config.target_parameters) or (
            not site.is_stacked and lora.LoraModel._check_target_module_exists(config, path) is True
        )
        if is_target and leaf not in _stock_tensors(site):
            raise ValueError(
                f"{key} is a target, but of packed experts only {', '.join(_PARAMETERS)} take "
                "LoRA; leave it out"
            )


def _check_frozen(config: Any, model: nn.Module) -> None:
    """Packed layers have no parameters, so PEFT would train nothing of them, and not say so."""
    for path, module in model.named_modules():
        if _is_among(path, config.modules_to_save) and formats_in(module):
            problem = "is in modules_to_save, but has packed weights; make it a target instead"
        elif not isinstance(module, PackedLinear):
            continue
        elif _is_among(f"{path}.weight", config.target_parameters):
            problem = "is packed, so it cannot be in target_parameters; use target_modules"
        elif config.bias != "none" and module.bias is not None:
            problem = f'is packed with its bias, but bias is {config.bias!r}; use "none"'
        else:
            continue
        raise ValueError(f"{path} {problem}")


@contextmanager
def like_stock(model: nn.Module, config: Any) -> Iterator[None]:
    """While this lasts, PEFT finds in `model` what it finds in the stock one."""
    _check_frozen(config, model)
    config._register_custom_module({RoutedExperts: ParamWrapper, PackedLinear: Linear})
    owner: Any = next((m for m in model.modules() if isinstance(m, PreTrainedModel)), None)
    linears = [module for module in model.modules() if type(module) is PackedLinear]
    with ExitStack() as stack:
        for site in find_sites(stock_model(owner)) if owner is not None else ():
            routed = owner.get_submodule(site.path)
            routed = routed.get_base_layer() if isinstance(routed, BaseTunerLayer) else routed
            if isinstance(routed, RoutedExperts) and not hasattr(routed, "_stock_tensors"):
                _check_experts(config, site)
                stack.enter_context(_with_stock_tensors(routed, site, owner.dtype))
        for linear in linears:
            stack.callback(setattr, linear, "__class__", PackedLinear)
            linear.__class__ = _AsLinear
        yield
