"""The modules that replace a model's experts and quantized linear layers, and how they are filled.

Projections are packed one at a time, so that a layer is never held in any other form.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from turnout._base.pickling import in_saved_models
from turnout._checkpoint.projection import Projection
from turnout._dispatch import autocast, ops
from turnout._dispatch.registry import CONTIGUOUS, access_to
from turnout._layers.activation import NAMED, Activation
from turnout._layers.linear import grouped_linear, linear
from turnout._layers.moe import Experts, PackedModule
from turnout._layers.routing import plan
from turnout._layers.state import InferenceModule, check_state
from turnout._model.lazy import lazy_weight
from turnout._model.sites import DBRX, JETMOE, LLAMA4, NLLB, SWITCH, Expert, Site, run_in_float32
from turnout._weights.packed import (
    Layout,
    PackedWeight,
    fill_at_once,
    layout_of,
    look_up_rows,
    unpack,
)
from turnout._weights.quantized import QuantizedWeight, as_stack, format_table, named_tensors

in_saved_models(check_state)


class Replacement(InferenceModule):
    """A module in the place of a stock one, under tensor names that no loader reads."""


@in_saved_models
def refuse_to_save(*_: object, **__: object) -> NoReturn:
    """Models that release 0.1 pickled hold this in the place of their `save_pretrained`."""
    raise RuntimeError(
        "this model was pickled with a save_pretrained that refuses; call "
        "type(model).save_pretrained(model, folder), or write a checkpoint with `turnout quantize`"
    )


def mark_packed(model: nn.Module) -> None:
    """Makes `load_state_dict` apply all or nothing."""
    model.register_load_state_dict_pre_hook(check_state)


@in_saved_models
class PackedProjection(PackedModule):
    """One projection of some experts. Each extra tensor is None or has a row for each expert."""

    bias: Tensor | None
    order: Tensor | None
    input_scale: Tensor | None

    def __init__(self, data: Tensor, layout: Layout, extras: dict[str, Tensor | None]) -> None:
        super().__init__()
        self._projections["_weight"] = ("weight",)
        self._set_packed("_weight", data, layout)
        for name, tensor in extras.items():
            self._add_tensor(name, tensor, data.device)

    def packed(self) -> PackedWeight:
        return PackedWeight(self._packed("_weight"), self._layouts["_weight"], True, False)

    def grouped(self, rows: Tensor, offsets: Tensor, row_experts: Tensor) -> Tensor:
        if self.order is not None:
            rows = rows.gather(1, self.order[row_experts].long())
        packed = self.packed()
        return grouped_linear(rows, packed, offsets, self.bias, static_scales=self.input_scale)

    def extra_repr(self) -> str:
        return repr(self.packed()) + ("" if self.order is None else ", act-order")


_integers = functools.cache(Layout.integers)


@in_saved_models
class PackedLinear(Replacement, PackedProjection):
    """Takes the place of an nn.Linear whose weight is quantized."""

    dtype = torch.bfloat16

    @property
    def weight(self) -> Tensor:
        """Read-only. It is dequantized only when its values are used, not for its type or shape."""
        return lazy_weight(self.packed(), self.order, self.dtype)

    @property
    def bias(self) -> Tensor | None:  # type: ignore[override]
        """[out], as an nn.Linear has it. The buffer is [1, out]."""
        if "bias" not in self._buffers:
            raise AttributeError("bias")
        return None if (bias := self._buffers["bias"]) is None else bias[0]

    @property
    def in_features(self) -> int:
        return self._layouts["_weight"].specs[0].in_features

    @property
    def out_features(self) -> int:
        return self._layouts["_weight"].specs[0].out_features

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> PackedLinear:
        super()._apply(fn, recurse)
        self.dtype = fn(self.get_buffer("_weight").new_empty(0, dtype=self.dtype)).dtype
        return self

    def forward(self, x: Tensor) -> Tensor:
        # This runs several times a layer for each token, so the usual call skips `linear`'s steps
        # and nn.Module's attribute lookup.
        buffers = self._buffers
        order, bias, scale = buffers["order"], buffers["bias"], buffers["input_scale"]
        if order is not None:
            x = x.index_select(-1, order[0])
        if autocast.is_on() or access_to((x, bias, scale)) != CONTIGUOUS or x.dim() != 3:
            return linear(x, self.packed(), bias, static_scales=scale)
        batch, tokens, inputs = x.shape
        data, layout = self._packed("_weight"), _integers(self._layouts["_weight"])
        y = ops.linear(
            x.view(batch * tokens, inputs), x.dtype, data, layout, None, bias, None, scale
        )
        return y.view(batch, tokens, layout[2])


# A tied head is also the embedding, which suffers more from 4 bits than any other weight. With
# grouped scales every back end packs each panel of its rows apart, so one can be read alone.
TIED_FORMAT = "int8", 128
_PANEL_ROWS = 64
_PANELS_AT_ONCE = 64


@in_saved_models
class TiedEmbedding(Replacement):
    """Takes its rows from a packed head, so that the table is held once."""

    head: PackedLinear

    def __init__(self, embedding: nn.Embedding, head: PackedLinear) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = embedding.weight.shape
        self.padding_idx = embedding.padding_idx
        vars(self)["head"] = head  # Not a child, or a state would hold it twice.

    @property
    def weight(self) -> Tensor:
        return self.head.weight

    def _rows(self, ids: Tensor) -> Tensor:
        data, layout = self.head._packed("_weight"), self.head._layouts["_weight"]
        if data.is_cuda and format_table()[layout.specs[0].format].gguf_type:
            return look_up_rows(data, layout, ids, self.head.dtype)
        panels = data.view(-(-self.num_embeddings // _PANEL_ROWS), -1)
        chosen = panels.index_select(0, ids // _PANEL_ROWS)
        (stack,) = unpack(chosen, layout.changed(out_features=_PANEL_ROWS))
        assert isinstance(stack, QuantizedWeight)
        rows = torch.arange(len(ids), device=ids.device), ids % _PANEL_ROWS
        return stack._map(lambda tensor: tensor[rows]).dequantize().to(self.head.dtype)

    def forward(self, ids: Tensor) -> Tensor:
        flat = ids.flatten()
        if not len(flat):
            return ids.new_empty((*ids.shape, self.embedding_dim), dtype=self.head.dtype)
        # The last panel has rows of padding, which index_select would not refuse.
        flat = flat.masked_fill(flat >= self.num_embeddings, -1)
        look_up = torch.compiler.disable(self._rows) if is_compiling() else self._rows
        rows = torch.cat([look_up(part) for part in flat.split(_PANELS_AT_ONCE)])
        return rows.view(*ids.shape, self.embedding_dim)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, from the head"


@in_saved_models
class PackedEmbedding(TiedEmbedding):
    """A packed table that no head shares."""

    def __init__(self, embedding: nn.Embedding, table: PackedLinear) -> None:
        super().__init__(embedding, table)
        self.head = vars(self).pop("head")

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"


def share_head(model: Any, tables: dict[str, nn.Embedding], head: PackedLinear) -> None:
    for path, table in tables.items():
        model.set_submodule(path, TiedEmbedding(table, head))
    # transformers would tie them again by assigning parameters, which neither has any more.
    for module in model.modules():
        if hasattr(module, "all_tied_weights_keys"):
            module._tied_weights_keys, module.all_tied_weights_keys = None, {}


# Takes packed rows, each expert's first row and each row's expert, and gives the rows' outputs.
GroupedExperts = Callable[[Tensor, Tensor, Tensor], Tensor]


def run_staged(
    experts: GroupedExperts,
    count: int,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    weights_on_input: bool = False,
) -> Tensor:
    routes = plan(ids, count)
    # Rows past the last expert's are never multiplied, so any valid index serves for them.
    if x.requires_grad:  # The gradient of a repeated index is summed by atomics.
        rows = x.repeat_interleave(ids.shape[1], 0)[routes.packed_slot.clamp(min=0)]
    else:
        rows = x[routes.packed_token.clamp(min=0)]
    if weights_on_input:
        rows = (rows * weights.flatten()[routes.packed_slot.clamp(min=0), None]).to(x.dtype)
    rows = experts(rows, routes.offsets, routes.packed_expert.clamp(0, count - 1))

    inverse = routes.inverse.view(ids.shape)
    results = rows[inverse.clamp(min=0)].float()  # [token, slot, hidden]
    if not weights_on_input:
        results = results * weights[..., None]
    return results.masked_fill(inverse[..., None] < 0, 0).sum(1).to(x.dtype)


@in_saved_models
class StagedExperts(InferenceModule):
    """Experts as separate grouped GEMMs, with the model's own activation between them.

    This runs what the fused layer cannot: act-order, a gate whose format or input scale is not that
    of its up projection, and any activation.
    """

    def __init__(
        self,
        projections: dict[str, PackedProjection],
        activate: Callable[[Tensor | None, Tensor], Tensor],
        weights_on_input: bool,
    ) -> None:
        super().__init__()
        self.gate, self.up = projections.get("gate"), projections["up"]
        self.down = projections["down"]
        self.activate = activate
        self.weights_on_input = weights_on_input
        self.num_experts = self.up.packed().shape[0]

    def _grouped(self, rows: Tensor, offsets: Tensor, experts: Tensor) -> Tensor:
        gate = None if self.gate is None else self.gate.grouped(rows, offsets, experts)
        inner = self.activate(gate, self.up.grouped(rows, offsets, experts))
        return self.down.grouped(inner, offsets, experts)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return run_staged(self._grouped, self.num_experts, x, ids, weights, self.weights_on_input)


@in_saved_models
class RoutedExperts(Replacement):
    """A layer's experts, with transformers' signature. Experts of one format share a part."""

    local_ids: Tensor | None

    def __init__(self, parts: Sequence[nn.Module], local_ids: Tensor | None) -> None:
        """`local_ids` [part, expert] is each expert's index in a part, or -1.

        Its last column is -1, for ids out of range.
        """
        super().__init__()
        self.parts = nn.ModuleList(parts)
        self.register_buffer("local_ids", local_ids, persistent=False)

    def _placement(self) -> dict[str, Tensor]:
        return {} if self.local_ids is None else {"local_ids": self.local_ids}

    def expert_ids(self, top_k_index: Tensor) -> Tensor:
        return top_k_index

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """The result has the type of `hidden_states`, under autocast too, as transformers' has."""
        ids = self.expert_ids(top_k_index)
        if self.local_ids is None:
            result: Tensor = self.parts[0](hidden_states, ids, top_k_weights)
            return result.to(hidden_states.dtype)
        ids = ids.clamp(-1, self.local_ids.shape[1] - 1)
        outputs = [
            part(hidden_states, self.local_ids[index][ids], top_k_weights).float()
            for index, part in enumerate(self.parts)
        ]
        return torch.stack(outputs).sum(0).to(hidden_states.dtype)


@in_saved_models
class SwitchExperts(RoutedExperts):
    def expert_ids(self, top_k_index: Tensor) -> Tensor:
        """Switch's router gives one-hot rows, which are all zero for a token over capacity."""
        chosen, ids = top_k_index.max(-1)
        return ids.masked_fill(chosen == 0, -1)


@in_saved_models
class DbrxExperts(RoutedExperts):
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        result = super().forward(hidden_states.flatten(0, -2), top_k_index, top_k_weights)
        return result.view(hidden_states.shape)


@in_saved_models
class NormedExperts(RoutedExperts):
    """Each route's output passes the stock module's norm before it is weighted."""

    def __init__(self, experts: RoutedExperts, site: Site) -> None:
        super().__init__(list(experts.parts), experts.local_ids)
        self.stock_class, self.num_experts = type(site.module), site.count
        for name, child in site.module.named_children():
            self.add_module(name, child)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        ids = top_k_index.reshape(-1, 1)
        rows = hidden_states.repeat_interleave(top_k_index.shape[1], 0)
        rows = super().forward(rows, ids, torch.ones_like(ids, dtype=torch.float32))
        inside = ids.clamp(0, self.num_experts - 1)
        rows = self.stock_class._apply_post_expert_norm(self, rows, inside[:, 0])
        rows = (rows.float() * top_k_weights.reshape(-1, 1)).masked_fill(inside != ids, 0)
        routes = rows.view(*top_k_index.shape, hidden_states.shape[1])
        return torch.sum(routes, 1).to(hidden_states.dtype)


@in_saved_models
class ExpertsWithIdentities(RoutedExperts):
    """A route to an id past the last expert's adds its weighted input, as in LongCat."""

    def __init__(self, experts: RoutedExperts, site: Site) -> None:
        super().__init__(list(experts.parts), experts.local_ids)
        self.num_experts = site.count

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        share = top_k_weights.masked_fill(top_k_index < self.num_experts, 0).sum(1, keepdim=True)
        result = super().forward(hidden_states, top_k_index, top_k_weights)
        return (result + share * hidden_states).to(hidden_states.dtype)


@in_saved_models
class NllbExperts(RoutedExperts):
    """NLLB's own loop takes masks and not ids, so it is kept, and calls one expert at a time."""

    def __init__(self, experts: RoutedExperts, site: Site) -> None:
        super().__init__(list(experts.parts), experts.local_ids)
        self.stock_class, self.num_experts = type(site.module), site.count
        self.moe_token_dropout = site.module.moe_token_dropout
        self.token_dropout = site.module.token_dropout

    def __getitem__(self, name: str) -> Callable[[Tensor], Tensor]:
        return functools.partial(self._one, int(name.removeprefix("expert_")))

    def _one(self, index: int, x: Tensor) -> Tensor:
        ids = torch.full((len(x), 1), index, device=x.device)
        return super().forward(x, ids, torch.ones_like(ids, dtype=torch.float32))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        return self.stock_class.forward(self, hidden_states, top_k_index, top_k_weights)


@in_saved_models
class JetMoeBlock(nn.Module):
    """JetMoE's feed-forward block, whose stock form sorts the tokens itself."""

    def __init__(self, block: Any, experts: RoutedExperts) -> None:
        super().__init__()
        self.bias, self.router, self.experts = block.bias, block.router, experts

    def forward(self, layer_input: Tensor) -> Tensor:
        x = layer_input.flatten(0, -2)
        *_, logits = self.router(x)
        scores, ids = logits.topk(self.router.top_k, dim=1)
        result: Tensor = self.experts(x, ids, scores.softmax(1)) + self.bias
        return result.view(layer_input.shape)


EXTRAS = ("bias", "order", "input_scale")


def _signature(projection: Projection) -> Hashable:
    """Projections can share a packed stack if this is equal."""
    weight, absent = projection.weight, (getattr(projection, name) is None for name in EXTRAS)
    tensors = ((name, each.shape, each.dtype) for name, each in named_tensors(weight).items())
    kind = () if isinstance(weight, Tensor) else (weight.format, weight.group_size)
    return kind, weight.shape, projection.compute, *tensors, *absent


class _Stack:
    """Packed data that grows by an expert at a time: one projection, or up with its gate."""

    def __init__(self, first: Sequence[Projection], capacity: int, device: torch.device) -> None:
        stacks = [as_stack("weight", projection.weight) for projection in first]
        self.layout = layout_of(stacks, first[0].compute).changed(experts=capacity)
        self.data = self.layout.placed(device)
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


def _pack_together(up: Projection, gate: Projection, device: torch.device) -> bool:
    """The CPU also takes two of GGUF's formats as one weight."""
    weights = [each.weight for each in (up, gate) if isinstance(each.weight, QuantizedWeight)]
    are_gguf = len(weights) == 2 and all(weight._rules.gguf_type for weight in weights)
    may_differ = are_gguf and device.type == "cpu" and up.compute == gate.compute
    return may_differ or _signature(up) == _signature(gate)


def _fuses(expert: Expert, device: torch.device) -> bool:
    up, gate = expert["up"], expert.get("gate", expert["up"])
    return (
        all(projection.order is None for projection in expert.values())
        and up.compute == expert["down"].compute
        and _pack_together(up, gate, device)
        and (up.input_scale is None or bool(up.input_scale == gate.input_scale))
    )


class _Part:
    """The experts of a layer that share formats. Without a fused `activation` they run staged."""

    def __init__(
        self,
        site: Site,
        activation: Activation | None,
        first: Expert,
        capacity: int,
        device: torch.device,
    ) -> None:
        self.site, self.ids = site, list[int]()
        self.fused: Experts | None = None
        self.groups: list[tuple[str, ...]] = [(role,) for role in site.roles]
        if activation is not None:
            self.groups = [("up", "gate") if site.gated else ("up",), ("down",)]
            self.fused = Experts(
                first["up"].weight,
                first["down"].weight,
                first["gate"].weight if site.gated else None,
                activation,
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
    site: Site,
    activation: Activation | None,
    read: Callable[[int], Expert],
    ids: Sequence[int],
    device: torch.device,
) -> RoutedExperts:
    """Reads only the experts in `ids`. Routes to the others add zero.

    `activation` is the fused one that equals the site's own, if there is one.
    """
    parts: dict[Hashable, _Part] = {}
    for done, index in enumerate(ids):
        expert = read(index)
        fused = activation if _fuses(expert, device) else None
        key = fused, *(_signature(expert[role]) for role in site.roles)
        if key not in parts:
            parts[key] = _Part(site, fused, expert, len(ids) - done, device)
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


def install(model: nn.Module, site: Site, experts: RoutedExperts) -> None:
    """Puts `experts` in the place of the site's stock module."""
    if site.kind == LLAMA4:
        from turnout._model.llama4 import Llama4Block

        block = site.path.rpartition(".")[0]
        model.set_submodule(block, Llama4Block(model.get_submodule(block), experts))
    elif site.kind == JETMOE:
        block = site.path.rpartition(".")[0]
        model.set_submodule(block, JetMoeBlock(site.module, experts))
        # Its attention has a router too. 16-bit logits merge close scores, and so change routes.
        for path, module in model.get_submodule(block.rpartition(".")[0]).named_modules():
            if path.endswith("router.layer") and isinstance(module, nn.Linear):
                run_in_float32(module)
    elif site.kind in (SWITCH, DBRX):
        kind = SwitchExperts if site.kind == SWITCH else DbrxExperts
        model.set_submodule(site.path, kind(list(experts.parts), experts.local_ids))
    elif site.identities:
        model.set_submodule(site.path, ExpertsWithIdentities(experts, site))
    elif site.kind == NLLB:
        model.set_submodule(site.path, NllbExperts(experts, site).train(site.module.training))
    else:
        model.set_submodule(site.path, NormedExperts(experts, site) if site.has_norm else experts)


def share_experts(model: Any, path: str, source: str) -> None:
    """For experts that the config ties to others, which are packed already."""
    model.set_submodule(path, model.get_submodule(source))
    ties = model.all_tied_weights_keys
    model.all_tied_weights_keys = {k: v for k, v in ties.items() if not k.startswith(f"{path}.")}


# Tells gelu from its tanh approximation, which is up to 5e-4 away.
TOLERANCE = 5e-5


def _candidates(module: nn.Module) -> Iterator[Activation]:
    """A config's `hidden_act` can be wrong, so the module's numbers only suggest what to try."""
    yield from (NAMED[kind] for kind in ("silu", "relu2", "relu", "gelu_tanh", "gelu"))
    numbers = {key: value for key, value in vars(module).items() if type(value) in (int, float)}
    alphas = [1.0, *(value for key, value in numbers.items() if "alpha" in key)]
    for limit in (value for key, value in numbers.items() if "limit" in key):
        yield Activation("silu", output_limit=limit, up_limit=limit)
        for alpha in alphas:
            for offset in (0.0, 1.0):
                yield Activation(alpha=alpha, gate_limit=limit, up_limit=limit, up_offset=offset)
    yield from NAMED.values()


def _fused(activation: Activation, pairs: Tensor, gated: bool) -> Tensor:
    """The kernel's result for rows of (gate, up), through an expert with one inner channel."""
    gate, up = torch.eye(2, dtype=torch.float32, device="cpu")[:, None]
    expert = Experts(up, gate.T, gate if gated else None, activation)
    ones = pairs.new_ones(len(pairs), 1)
    result: Tensor = expert(pairs, ones.int() - 1, ones)
    return result[:, :1]


@torch.no_grad()
def find_activation(
    module: nn.Module, activate: Callable[[Tensor | None, Tensor], Tensor], gated: bool
) -> Activation | None:
    """The fused activation that equals a model's own, if any, on inputs far beyond any clamp."""
    sizes = torch.logspace(-2, 4, 25, dtype=torch.float32, device="cpu")
    values = torch.cat((-sizes, sizes))
    pairs = torch.cartesian_prod(values, values)
    expected = activate(pairs[:, :1] if gated else None, pairs[:, 1:])
    # An error in the gate's function is multiplied by up, so the tolerance is too.
    allowed = TOLERANCE * (expected.abs() + pairs[:, 1:].abs().clamp(min=1))
    for activation in _candidates(module):
        if ((_fused(activation, pairs, gated) - expected).abs() <= allowed).all():
            return activation
    return None


def activation_of(site: Site) -> Activation | None:
    return find_activation(site.module, site.activate, site.gated)
