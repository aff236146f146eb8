"""Finds a packed model's weights by the names that the stock model has for them."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from turnout._checkpoint.projection import Projection
from turnout._generation.modules import stock_class
from turnout._layers.moe import Experts, PackedModule, formats_in
from turnout._model.packing import PackedLinear, RoutedExperts, StagedExperts, TiedEmbedding
from turnout._model.sites import Expert, Site, find_sites
from turnout._weights.formats import FLOAT_FORMATS
from turnout._weights.packed import Layout, fill_at_once, unpack
from turnout._weights.quantized import Spec, Weight, as_stack, format_table, quantize


@dataclass(frozen=True)
class Slot:
    """One expert's row of a packed buffer, or a linear layer's only one."""

    module: PackedModule
    buffer: str
    roles: tuple[str, ...]  # Of the projections in it.
    row: int

    @property
    def layout(self) -> Layout:
        return self.module._layouts[self.buffer]

    @property
    def data(self) -> Tensor:
        return self.module._packed(self.buffer)[self.row : self.row + 1]

    def spec(self, role: str) -> Spec:
        return self.layout.specs[self.roles.index(role)]

    def extra(self, role: str, kind: str) -> Tensor | None:
        """A view of the role's "bias", "order" or "input_scale"."""
        if isinstance(self.module, Experts):
            names = {"bias": f"{role}_bias", "input_scale": f"{self.roles[0]}_static_scales"}
            kind = names.get(kind, kind)
        rows = self.module._buffers.get(kind)
        return None if rows is None else rows[self.row]

    def read(self) -> Expert:
        """Copies of the weights, on their device."""
        projections = {}
        for role, stack in zip(self.roles, unpack(self.data, self.layout), strict=True):
            bias, order, scale = (self.extra(role, k) for k in ("bias", "order", "input_scale"))
            projections[role] = Projection(stack[0], bias, order, self.layout.compute, scale)
        return projections

    def write(self, weights: Mapping[str, Weight]) -> None:
        """In place. A role that is left out keeps its weight."""
        kept = {} if len(weights) == len(self.roles) else self.read()
        stacks = [as_stack(r, weights[r] if r in weights else kept[r].weight) for r in self.roles]
        fill_at_once(self.data, self.layout, stacks)


def rounding_type(spec: Spec, weight: Tensor) -> torch.dtype:
    """`quantize` gives grouped scales the type of the weight."""
    return spec.scale_type if spec.group_size else weight.dtype


def as_held(slot: Slot, role: str, weight: Tensor) -> Weight:
    """In the format, groups and column order that the slot has."""
    spec, weight = slot.spec(role), weight.to(slot.data.device)
    if spec.format in FLOAT_FORMATS:
        return weight
    if (order := slot.extra(role, "order")) is not None:
        weight = weight.index_select(1, order)
    weight = weight.to(rounding_type(spec, weight))
    result = quantize(
        weight, spec.format, spec.group_size, not spec.has_zeros, per_tensor=spec.per_tensor
    )
    return replace(result, scales=result.scales.to(spec.scale_type))


def linear_slot(linear: PackedLinear) -> Slot:
    return Slot(linear, "_weight", ("weight",), 0)


def slots_of(routed: RoutedExperts) -> dict[int, list[Slot]]:
    """By id, for the experts that this process holds whole."""
    found: dict[int, list[Slot]] = {}
    for place, part in enumerate(routed.parts):
        if isinstance(part, Experts):
            slots = [Slot(part, name, roles, 0) for name, roles in part._projections.items()]
        elif isinstance(part, StagedExperts):
            roles = [role for role in ("gate", "up", "down") if getattr(part, role) is not None]
            slots = [Slot(getattr(part, role), "_weight", (role,), 0) for role in roles]
        else:
            break
        table = routed.local_ids
        for index, row in enumerate(
            range(part.num_experts) if table is None else table[place].tolist()
        ):
            if row >= 0:
                found[index] = [replace(slot, row=row) for slot in slots]
    return found


def stock_model(model: Any, dtype: torch.dtype | None = None) -> Any:
    """The model as transformers builds it, on the meta device."""
    with torch.device("meta"):
        options = {"attn_implementation": "eager", "experts_implementation": "eager"}
        return stock_class(model)._from_config(copy.deepcopy(model.config), dtype=dtype, **options)


class Inventory:
    """`stock` is the model as transformers builds it, on the meta device."""

    def __init__(self, model: Any, action: str) -> None:
        """`action` is what the caller does, for messages."""
        self.model, self._action = model, action
        if blocks := sorted(name for name in formats_in(model) if format_table()[name].gguf_type):
            raise RuntimeError(
                f"{action} cannot write GGUF's formats, and the model has {blocks[0]}; use "
                "state_dict or torch.save, which keep them, or load the model with quantize and "
                "quantize_dense"
            )
        # Where the embedding is packed, the first parameter may be one that stays in float32.
        types = (module.dtype for module in model.modules() if isinstance(module, PackedLinear))
        self.dtype: torch.dtype = next(types, None) or model.dtype
        self.stock = stock_model(model, self.dtype)
        paths = dict(model.named_modules(remove_duplicate=False))
        for path, module in paths.items():
            if type(module).__name__ == "AbsentTower":
                self.stock.set_submodule(path, module)
        self.sites = [
            site
            for site in find_sites(self.stock)
            if isinstance(paths.get(site.path), RoutedExperts)
        ]
        keys = self.stock.state_dict().keys()
        # By the key of the weight.
        self.linears = {
            key: module
            for key in keys
            if isinstance(module := paths.get(key.removesuffix(".weight")), PackedLinear)
        }
        self.tables = {
            key: module
            for key in keys
            if isinstance(module := paths.get(key.removesuffix(".weight")), TiedEmbedding)
        }
        known = {site.path for site in self.sites}
        for path, module in paths.items():
            is_known = path in known or f"{path}.weight" in keys
            if isinstance(module, RoutedExperts | PackedLinear) and not is_known:
                raise RuntimeError(
                    f"{action} needs the modules that the config describes, but {path} is not "
                    "among them; use state_dict and load_state_dict with Turnout's own names"
                )
        self._slots = {site.path: self._find_slots(site) for site in self.sites}

    def _find_slots(self, site: Site) -> list[list[Slot]]:
        found = slots_of(self.model.get_submodule(site.path))
        if len(found) != site.count:
            raise RuntimeError(
                f"{self._action} needs all the experts, but this rank has only its share of "
                f"{site.path}; load the model without expert_parallel"
            )
        return [found[index] for index in range(site.count)]

    def slots(self, site: Site, index: int) -> list[Slot]:
        return self._slots[site.path][index]

    def plain(self, key: str) -> Tensor:
        """The model's own tensor for a stock key that is not a packed weight's."""
        path, _, leaf = key.rpartition(".")
        tensor: Tensor = getattr(self.model.get_submodule(path), leaf)
        return tensor
