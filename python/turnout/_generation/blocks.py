"""Runs a model's whole MoE block, from its router to its shared expert, as one `MoE`.

The block keeps its modules and their tensors. Which routing it has is found by running it on
random routers, with stand-ins for its experts.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from turnout._base.pickling import in_saved_models
from turnout._dispatch import autocast, ops
from turnout._dispatch.registry import needs_dispatcher
from turnout._generation.modules import (
    Call,
    Mixin,
    Random,
    agree,
    fingerprint,
    has_global_hooks,
    is_recording,
    is_watched,
    probed,
    shadow,
    stock_class,
)
from turnout._layers.moe import Experts, MoE, PackedModule, shared_output
from turnout._layers.routing import route
from turnout._training.parts import Matrices
from turnout._weights.packed import PackedWeight, prepack


class _Names(NamedTuple):
    """Where a block has the arguments of `MoE`. All but `shared` are tensors."""

    router_weight: str
    router_bias: str | None
    bias: str | None
    shared_gate: str | None
    shared: str | None


class Form(NamedTuple):
    names: _Names
    routing: dict[str, Any]  # The options of `route`, less the bias.
    is_flat: bool  # The output is [tokens, hidden].
    extra_outputs: int  # Such as the router's scores, which no decoder layer reads.


def _member(block: Any, path: str | None) -> Any:
    if path is None:
        return None
    for name in path.split("."):
        block = getattr(block, name)
    return block


def _experts_of(block: nn.Module) -> Any:
    """The block's Experts, or the ExpertParallel over them. None unless they have one format."""
    routed: Any = block._modules.get("experts")
    parts: Any = getattr(routed, "parts", ())
    if len(parts) != 1 or type(routed).__name__ != "RoutedExperts":
        return None
    local = getattr(parts[0], "local_experts", parts[0])
    return parts[0] if routed.local_ids is None and isinstance(local, Experts) else None


def _shared_name(block: nn.Module) -> str | None:
    found = (name for name, child in block.named_children() if "shared" in name and child._modules)
    return next(found, None)


def _find_names(block: nn.Module, count: int, hidden: int) -> _Names | None:
    """None unless every tensor outside the experts has a role."""
    shared = _shared_name(block)
    roles: dict[str, str | None] = dict.fromkeys(_Names._fields)
    for path, tensor in (*block.named_parameters(), *block.named_buffers()):
        if path.partition(".")[0] in ("experts", shared):
            continue
        leaf = path.rpartition(".")[2]
        if "shared" in path and tensor.shape == (1, hidden):
            role = "shared_gate"
        elif leaf == "weight" and tensor.shape == (count, hidden):
            role = "router_weight"
        elif "bias" in leaf and tensor.numel() == count:
            role = "router_bias" if leaf == "bias" else "bias"
        else:
            return None
        if roles[role]:
            return None
        roles[role] = path
    roles["shared"] = shared
    return _Names(**roles) if roles["router_weight"] else None  # type: ignore[arg-type]


def _routings(twin: nn.Module, top_k: int, count: int) -> Iterator[dict[str, Any]]:
    """The modules' own numbers only suggest what to try."""
    numbers = [pair for each in twin.modules() for pair in vars(each).items()]
    scales = {1.0} | {float(n) for name, n in numbers if "scal" in name and type(n) in (int, float)}
    sizes = {n for name, n in numbers if "group" in name and type(n) is int and n > 0}
    groupings: list[tuple[int, int, str | None]] = [(1, 1, None)]
    for groups, kept, score in itertools.product(sizes, sizes, ("best", "best_two")):
        if kept < groups and count % groups == 0 and kept * (count // groups) >= top_k:
            groupings.append((groups, kept, score))
    for (groups, kept, group_score), scoring, renormalize, scale in itertools.product(
        groupings, ("softmax", "sigmoid", "sqrt_softplus"), (True, False), scales
    ):
        yield {
            "top_k": top_k,
            "scoring": scoring,
            "renormalize": renormalize,
            "num_groups": groups,
            "top_groups": kept,
            "group_score": group_score,
            "scale": scale,
        }


def _probe(block: nn.Module, experts: Any) -> Form | None:
    count, hidden = experts.num_experts, getattr(experts, "local_experts", experts).hidden_size
    names = _find_names(block, count, hidden)
    if names is None:
        return None
    # Any use of another input, such as the token ids, makes the probe fail.
    others = list(inspect.signature(stock_class(block).forward).parameters)[2:]
    random, tokens = Random(), 128
    x, outputs = random(2, tokens // 2, hidden), random(count, hidden)
    rows, top_ks = x.flatten(0, 1), []

    def routed(given: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        top_ks.append(ids.shape[-1])
        return (weights.new_zeros(tokens, count).scatter(1, ids.long(), weights) @ outputs) * given

    stand_ins = {"experts": Call(routed)} | (
        {names.shared: Call(torch.cos)} if names.shared else {}
    )
    twin = random.twin(block, **stand_ins)
    result = twin(x.clone(), **dict.fromkeys(others, object()))
    expected, *extra = result if isinstance(result, tuple) else (result,)
    weight, router_bias, bias, gate, shared = (_member(twin, path) for path in names)
    addend = (
        0 if shared is None else rows.cos() * (1 if gate is None else (rows @ gate.T).sigmoid())
    )
    logits = nn.functional.linear(rows, weight, router_bias)
    for routing in _routings(twin, top_ks[0], count):
        chosen = route(logits, bias=None if bias is None else bias.flatten(), **routing)
        if agree(routed(rows, *chosen) + addend, expected.flatten(0, -2)):
            return Form(names, routing, expected.dim() == 2, len(extra))
    return None


def form_of(block: nn.Module) -> Form | None:
    """None if `MoE` does not compute what the block does."""
    if (experts := _experts_of(block)) is None:
        return None
    key = fingerprint(block, ("experts", _shared_name(block) or "")), experts.num_experts
    return probed(key, partial(_probe, block, experts))


def _arguments(block: nn.Module, form: Form) -> dict[str, Any]:
    found = {role: _member(block, path) for role, path in form.names._asdict().items()}
    return found | {"bias": None if found["bias"] is None else found["bias"].flatten()}


_IN_PLACE = ops.marshal(*[0] * 10)  # The binding takes the layout from the tensor.


def _needs_torch(router: Tensor) -> bool:
    """A GPU's kernels take a float32 router only packed."""
    return router.is_cuda and router.dtype == torch.float32


def _addend(shared: nn.Module, gate: Tensor | None, x: Tensor) -> Tensor:
    y = shared_output(shared, x)
    return y if gate is None else y * nn.functional.linear(x.flatten(0, -2), gate).sigmoid()


def _are_here(experts: nn.Module) -> bool:
    """Whether they all lie on the router's device, so that one call runs the whole block."""
    return isinstance(experts, Experts) and not hasattr(experts, "schedule")


def _apart(block: Any, form: Form, pack: bool = False) -> Callable[[Tensor], Tensor]:
    """For experts on other ranks or in system memory.

    The routes are those of `_in_place`, or with `pack` those of `MoE`.
    """
    weight, router_bias, bias, gate, shared = _arguments(block, form).values()
    experts = shadow(block.experts.parts[0], shared=shared and Call(partial(_addend, shared, gate)))
    layout = 0, 0, len(weight), *[0] * 6
    row_bias = None if router_bias is None else router_bias[None]

    def routes(rows: Tensor, packed: PackedWeight | None = None) -> Any:
        if packed is not None:
            logits = Matrices(packed._data, packed._integers).logits(rows, router_bias)
        elif _needs_torch(weight):
            logits = nn.functional.linear(rows.float(), weight, router_bias)
        else:
            linear = ops.linear_op if needs_dispatcher(weight, row_bias) else ops.linear
            logits = linear(rows, torch.float32, weight[None], layout, None, row_bias)
        return route(logits, bias=bias, **form.routing)

    if hasattr(experts, "schedule"):  # It serves all generations, so it takes no packed copy.
        experts.schedule.routers[experts.layer] = routes
    copy = prepack(weight) if pack else None
    return lambda x: experts(x, *routes(x.flatten(0, -2), copy))


def _in_place(block: Any, form: Form, is_plain: bool = False) -> Callable[[Tensor], Tensor]:
    """The call that `MoE` makes, on a router that is read where it lies.

    `is_plain` promises that no tracer runs, and that no input needs a gradient.
    """
    weight, router_bias, bias, gate, shared = _arguments(block, form).values()
    experts, routing = block.experts.parts[0], dict(form.routing)
    if not _are_here(experts):
        return _apart(block, form)
    scale = routing.pop("scale")
    tensors, settings = experts._marshalled()
    settings += (ops.marshal(*ops.route_integers(**routing), scale),)
    by_torch = _needs_torch(weight)
    tensors += (bias, None, None) if by_torch else (bias, weight[None], router_bias)
    settings += () if by_torch else (_IN_PLACE,)
    unpacked = tuple(tensor for tensor in tensors[2:] if tensor is not None)

    def run(x: Tensor) -> Tensor:
        addend = None if shared is None else _addend(shared, gate, x)
        logits = nn.functional.linear(x.float(), weight, router_bias) if by_torch else None
        if is_plain:
            return ops._layer(
                x,
                (None, None, logits, None, addend, None),
                tensors,
                settings,
                None,
                contiguous=x.is_contiguous(),
            )
        return ops.layer(x, tensors, settings, unpacked, logits=logits, addend=addend)

    return run


def _has_type_of(x_type: torch.dtype, block: nn.Module, form: Form) -> bool:
    weight, gate = _member(block, form.names.router_weight), _member(block, form.names.shared_gate)
    return weight.dtype in (x_type, torch.float32) and (gate is None or gate.dtype == x_type)


@in_saved_models
class FusedBlock(Mixin):
    """Runs the stock code where its steps would be missed: by a hook, a tracer or an output."""

    def forward(self: Any, *arguments: Any, **named: Any) -> Any:
        if not arguments or needs_dispatcher(arguments[0]) or self.training or autocast.is_on():
            return self.stock.forward(self, *arguments, **named)
        x, form = arguments[0], form_of(self)
        if (
            form is None
            or form.extra_outputs
            or is_recording("router_logits")
            or has_global_hooks()
            or any(is_watched(each) for each in self.modules() if each is not self)
            or not _has_type_of(x.dtype, self, form)
        ):
            return self.stock.forward(self, *arguments, **named)
        y = _in_place(self, form)(x)
        return y.flatten(0, -2) if form.is_flat else y


def _plain_weight(linear: Any) -> Any:
    """The weight and compute type of a layer that does nothing but multiply by it."""
    if isinstance(linear, PackedModule):
        if [name for name, each in linear._buffers.items() if each is not None] == ["_weight"]:
            return linear._unpack("_weight")[0], linear._layouts["_weight"].compute
    elif type(linear) is nn.Linear and linear.bias is None:
        return linear.weight, None
    return None


_PROJECTIONS = ("up_proj", "down_proj", "gate_proj")
# A shared expert is packed for a generation if its copy is at most this part of the routed ones.
_LARGEST_COPY = 1 / 32


def _is_one_expert(mlp: nn.Module, experts: Experts) -> bool:
    """Whether, with small random projections, it equals an expert with the routed activation."""
    random = Random()
    weights: dict[str, Any] = {name: random(8, 8) for name in _PROJECTIONS if name in mlp._modules}
    linears = {name: Call(partial(nn.functional.linear, weight=w)) for name, w in weights.items()}
    x = random(16, 8) * torch.logspace(-1, 2, 16)[:, None]
    expert = Experts(*weights.values(), activation=experts.activation)  # type: ignore[misc]
    return agree(shared_output(expert, x), random.twin(mlp, **linears)(x), 1e-4)


def _packed_shared(mlp: nn.Module, experts: Experts) -> nn.Module:
    """A copy of the shared expert that runs in the routed ones' kernel, or else `mlp` itself."""
    names = tuple(name for name in _PROJECTIONS if name in mlp._modules)
    size = sum(tensor.nbytes for tensor in (*mlp.parameters(), *mlp.buffers()))
    key = fingerprint(mlp, names), experts.activation
    if (
        size > _LARGEST_COPY * experts.nbytes
        or any(True for _ in (*mlp.parameters(False), *mlp.buffers(False)))
        or not probed(key, partial(_is_one_expert, mlp, experts))
    ):
        return mlp
    found = [_plain_weight(mlp._modules[name]) for name in names]
    if None in found or len({(getattr(w, "format", None), compute) for w, compute in found}) > 1:
        return mlp
    weights = (weight for weight, _ in found)
    return Experts(*weights, activation=experts.activation, compute=found[0][1])  # type: ignore[misc]


class _AsBlock(nn.Module):
    def __init__(self, layer: Callable[[Tensor], Tensor], form: Form) -> None:
        super().__init__()
        vars(self).update(layer=layer, is_flat=form.is_flat, extra=(None,) * form.extra_outputs)

    def __call__(self: Any, x: Tensor, *_: Any, **__: Any) -> Any:
        y = self.layer(x).flatten(0, -2) if self.is_flat else self.layer(x)
        return (y, *self.extra) if self.extra else y


def for_decoding(block: Any, dtype: torch.dtype, pack: bool) -> nn.Module | None:
    """With `pack` it holds packed copies, which a GPU reads sooner. Keep it for one generation."""
    form = form_of(block)
    if form is None or not _has_type_of(dtype, block, form):
        return None
    if not pack:
        return _AsBlock(_in_place(block, form, is_plain=True), form)
    if not _are_here(block.experts.parts[0]):
        return _AsBlock(_apart(block, form, pack=True), form)
    arguments, experts = _arguments(block, form), block.experts.parts[0]
    if arguments["shared"] is not None:
        arguments["shared"] = _packed_shared(arguments["shared"], experts)
    return _AsBlock(MoE(experts=experts, **arguments, **form.routing), form)
