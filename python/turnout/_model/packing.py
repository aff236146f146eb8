"""Packs projections one at a time, so that a layer is never held in any other form."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor, nn

from turnout._layers.moe import Experts
from turnout._model.modules import RoutedExperts, StagedExperts
from turnout._model.projection import PackedLinear, PackedProjection, Projection
from turnout._model.sites import Expert, Site
from turnout._weights.packed import Layout, fill_at_once, layout_of
from turnout._weights.quantized import as_stack, spec_of

EXTRAS = ("bias", "order", "input_scale")


def _signature(projection: Projection) -> Hashable:
    """Projections can share a packed stack if this is equal."""
    spec = spec_of(as_stack("weight", projection.weight))
    return spec, projection.compute, *(getattr(projection, name) is None for name in EXTRAS)


class _Stack:
    """Packed data that grows by an expert at a time: one projection, or up with its gate."""

    def __init__(self, first: Sequence[Projection], capacity: int, device: torch.device) -> None:
        stacks = [as_stack("weight", projection.weight) for projection in first]
        self.layout = layout_of(stacks, first[0].compute).changed(experts=capacity)
        self.data = self.layout.empty(device)
        self.extras: list[list[dict[str, Tensor | None]]] = []  # [expert][projection]

    def append(self, projections: Sequence[Projection]) -> None:
        stacks = [as_stack("weight", projection.weight) for projection in projections]
        fill_at_once(self.data[len(self.extras)][None], self.layout, stacks)
        self.extras.append([{name: getattr(p, name) for name in EXTRAS} for p in projections])

    def finish(self) -> tuple[Tensor, Layout]:
        count = len(self.extras)
        data = self.data if count == len(self.data) else self.data[:count].clone()
        return data, self.layout.changed(experts=count)

    def stacked_extras(self, projection: int = 0) -> dict[str, Tensor | None]:
        result = {}
        for name in EXTRAS:
            rows = [row for each in self.extras if (row := each[projection][name]) is not None]
            result[name] = torch.stack(rows) if rows else None
        return result


def _fuses(site: Site, expert: Expert) -> bool:
    up, gate = expert["up"], expert.get("gate", expert["up"])
    return (
        site.activation is not None
        and all(projection.order is None for projection in expert.values())
        and up.compute == expert["down"].compute
        and _signature(up) == _signature(gate)
        and (up.input_scale is None or bool(up.input_scale == gate.input_scale))
    )


class _Part:
    """The experts of a layer that share formats."""

    def __init__(self, site: Site, first: Expert, capacity: int, device: torch.device) -> None:
        self.site, self.ids = site, list[int]()
        self.fused: Experts | None = None
        self.groups: list[tuple[str, ...]] = [(role,) for role in site.roles]
        if _fuses(site, first) and site.activation is not None:
            self.groups = [("up", "gate") if site.gated else ("up",), ("down",)]
            self.fused = Experts(
                first["up"].weight,
                first["down"].weight,
                first["gate"].weight if site.gated else None,
                site.activation,
                first["up"].compute,
                device,
                weights_on_input=site.weights_on_input,
            )
        self.stacks = [
            _Stack([first[role] for role in roles], capacity, device) for roles in self.groups
        ]

    def append(self, index: int, expert: Expert) -> None:
        self.ids.append(index)
        for roles, stack in zip(self.groups, self.stacks, strict=True):
            stack.append([expert[role] for role in roles])

    def finish(self) -> nn.Module:
        pairs = list(zip(self.groups, self.stacks, strict=True))
        if self.fused is None:
            projections = {
                role: PackedProjection(*stack.finish(), stack.stacked_extras())
                for (role,), stack in pairs
            }
            return StagedExperts(projections, self.site.activate, self.site.weights_on_input)
        for roles, stack in pairs:
            device, scales = stack.data.device, stack.stacked_extras()["input_scale"]
            self.fused._set_packed(f"_{roles[0]}", *stack.finish())
            self.fused._add_tensor(f"{roles[0]}_static_scales", scales, device)
            for place, role in enumerate(roles):
                self.fused._add_tensor(f"{role}_bias", stack.stacked_extras(place)["bias"], device)
        return self.fused


@torch.inference_mode(False)
@torch.no_grad()
def pack_experts(
    site: Site, read: Callable[[int], Expert], ids: Sequence[int], device: torch.device
) -> RoutedExperts:
    """Reads only the experts in `ids`. Routes to the others add zero."""
    parts: dict[Hashable, _Part] = {}
    for done, index in enumerate(ids):
        expert = read(index)
        key = _fuses(site, expert), *(_signature(expert[role]) for role in site.roles)
        if key not in parts:
            parts[key] = _Part(site, expert, len(ids) - done, device)
        parts[key].append(index, expert)
    local_ids = None
    if [part.ids for part in parts.values()] != [list(range(site.count))]:
        local_ids = torch.full((len(parts), site.count + 1), -1, dtype=torch.int32, device=device)
        for row, part in zip(local_ids, parts.values(), strict=True):
            row[part.ids] = torch.arange(len(part.ids), dtype=torch.int32, device=device)
    return RoutedExperts([part.finish() for part in parts.values()], local_ids)


def pack_linear(projection: Projection, dtype: torch.dtype, device: torch.device) -> PackedLinear:
    stack = _Stack([projection], 1, device)
    stack.append([projection])
    module = PackedLinear(*stack.finish(), stack.stacked_extras())
    module.dtype = dtype
    return module
