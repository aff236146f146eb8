"""Each call of the binding, and the torch op that wraps it for tracers and autograd.

Arguments are in the order that src/ffi/binding.cpp reads them. A call is checked before anything
larger than its input's memory is allocated, so a problem over the limits never runs out of memory.
The ops get their backward passes in _training/gradients.py.
"""

from array import array
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, get_num_threads
from torch.autograd.graph import increment_version

from turnout import _native
from turnout._base.arguments import check_input, check_optional, check_storage, choose, output_type
from turnout._dispatch import registry
from turnout._dispatch.registry import CONTIGUOUS, DISPATCHED, access_to, define

Tensors = tuple[Tensor | None, ...]


def _workspace(size: int, device: torch.device) -> Tensor | None:
    return _native.allocate((size,), torch.uint8, device, "workspace") if size else None


def copy_to(out: Tensor, result: Tensor) -> Tensor:
    if (out.shape, out.device) != (result.shape, result.device):
        raise ValueError(
            f"out has shape {list(out.shape)} on {out.device}; it must be {list(result.shape)} on "
            f"{result.device}"
        )
    return check_storage("out", out).copy_(result)


# The values of the enums in include/turnout/route.h.
SCORINGS = {"softmax": 0, "sigmoid": 1, "sqrt_softplus": 2}
_GROUP_SCORES = {None: 0, "best": 1, "best_two": 2}


def route_integers(
    top_k: int,
    scoring: str = "softmax",
    renormalize: bool = True,
    num_groups: int = 1,
    top_groups: int = 1,
    group_score: str | None = None,
) -> tuple[int, ...]:
    """A turnout::RouteOptions, less its bias and scale."""
    return (
        top_k,
        choose("scoring", scoring, SCORINGS),
        1 if renormalize else 0,
        num_groups,
        top_groups,
        choose("group_score", group_score, _GROUP_SCORES),
    )


def route(
    logits: Tensor, bias: Tensor | None, routing: Sequence[int], scale: float
) -> tuple[Tensor, Tensor]:
    _native.library.check_route(logits, bias, *routing, scale)
    shape, device = (len(logits), routing[0]), logits.device
    ids = _native.allocate(shape, torch.int32, device, "output")
    weights = _native.allocate(shape, torch.float32, device, "output")
    _native.library.route(ids, weights, logits, bias, *routing, scale, get_num_threads())
    return ids, weights


def _fake_route(logits: Tensor, bias: Any, routing: Sequence[int], scale: float) -> Any:
    shape = logits.shape[0], routing[0]
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


route_op = define(
    "_route(Tensor logits, Tensor? bias, int[] routing, float scale) -> (Tensor, Tensor)",
    route,
    _fake_route,
)


def _plan_lengths(ids: Tensor, num_experts: int) -> tuple[int, ...]:
    return num_experts, num_experts + 1, *[ids.numel()] * 4


def plan(ids: Tensor, num_experts: int) -> tuple[Tensor, ...]:
    size, device = _native.library.plan_workspace_bytes(ids, num_experts), ids.device
    lengths = _plan_lengths(ids, num_experts)
    outputs = tuple(_native.allocate((n,), torch.int32, device, "output") for n in lengths)
    _native.library.plan(*outputs, ids, num_experts, _workspace(size, device), get_num_threads())
    return outputs


plan_op = define(
    "_plan(Tensor ids, int num_experts) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    plan,
    lambda ids, count: tuple(
        ids.new_empty(n, dtype=torch.int32) for n in _plan_lengths(ids, count)
    ),
)


def _linear_shape(x: Tensor, layout: Sequence[int]) -> tuple[int, int]:
    _format, _experts, out_features, *_ = layout
    return x.shape[0], out_features


def linear_buffers(
    x: Tensor, data: Tensor, layout: Sequence[int], out: Tensor | None, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    size = _native.library.linear_workspace_bytes(x, data, *layout)
    if out is None:
        out = _native.allocate(_linear_shape(x, layout), out_dtype, x.device, "output")
    return out, _workspace(size, x.device)


def linear(
    x: Tensor,
    out_dtype: torch.dtype,
    data: Tensor,
    layout: Sequence[int],
    offsets: Tensor | None = None,
    bias: Tensor | None = None,
    x_scales: Tensor | None = None,
    static_scales: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    out, workspace = linear_buffers(x, data, layout, out, out_dtype)
    options = offsets, bias, x_scales, static_scales, workspace, get_num_threads()
    _native.library.linear(out, x, _native.allocator_hook, data, *layout, *options)
    return out


def fake_linear(x: Tensor, dtype: torch.dtype, data: Tensor, layout: Any, *_: Any) -> Tensor:
    return x.new_empty(_linear_shape(x, layout), dtype=dtype)


linear_op = define(
    "_linear(Tensor x, ScalarType out_dtype, Tensor data, int[] layout, Tensor? offsets=None, "
    "Tensor? bias=None, Tensor? x_scales=None, Tensor? static_scales=None) -> Tensor",
    linear,
    fake_linear,
)


# A layer is its settings and its parameters. The settings are marshalled once, when it is built or
# changed. The parameters are passed anew in each call, so the binding never holds a stale address.
# An `Experts` has only the first seven, and a `MoE` without a shared expert the first ten.
_INPUTS = ("ids", "weights", "logits", "expert_map", "addend", "x_scales")
_BIASES = ("up_bias", "gate_bias", "down_bias")
EXPERTS = ("up", "down", *_BIASES, "up_static_scales", "down_static_scales")
_SHARED = tuple(f"shared.{name}" for name in EXPERTS)
_PARAMETERS = (*EXPERTS, "bias", "router", "router_bias", *_SHARED, "shared_gate")


def marshal(*numbers: float) -> str:
    """Settings as text, which a traced graph can hold as one constant."""
    return " ".join(f"{float(number):.17g}" for number in numbers)


@lru_cache(maxsize=4096)
def encoded(*settings: str) -> bytes:
    """The same numbers as the binding reads them."""
    return array("d", map(float, " ".join(settings).split())).tobytes()


def _evenly_spaced(name: str, tensor: Tensor | None) -> Tensor | None:
    """The binding flattens leading dimensions, which needs one stride from each row to the next."""
    if tensor is None or tensor.dim() <= 2 or tensor.is_contiguous():
        return tensor
    return check_input(name, tensor).flatten(0, -2).view(tensor.shape)


def _layer(
    x: Any,
    inputs: Sequence[Tensor | None],
    parameters: Tensors,
    settings: tuple[str, ...],
    out_dtype: torch.dtype | None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    contiguous: bool = False,
) -> Tensor:
    """`contiguous` promises that every tensor is."""
    if not contiguous and x.dim() > 2:
        x, *inputs = map(_evenly_spaced, ("x", *_INPUTS), (x, *inputs))
    hook, threads, numbers = _native.allocator_hook, get_num_threads(), encoded(*settings)
    if out is None:
        if out_dtype is None and (contiguous or x.is_contiguous()):
            out = _native.empty_like(x)
        else:
            if not x.is_contiguous():  # It may be a broadcast, and too large for any output.
                _native.library.layer(
                    x, *inputs, None, hook, workspace, threads, numbers, *parameters
                )
            out = _native.allocate(x.shape, output_type(x, None, out_dtype), x.device, "output")
    _native.library.layer(x, *inputs, out, hook, workspace, threads, numbers, *parameters)
    return out


def _layer_by_names(
    x: Tensor, out_dtype: torch.dtype, tensors: list[Tensor], names: str, settings: str
) -> Tensor:
    find = dict(zip(names.split(), tensors, strict=True)).get
    return _layer(
        x, tuple(map(find, _INPUTS)), tuple(map(find, _PARAMETERS)), (settings,), out_dtype
    )


def _layer_under_vmap(
    info: Any, dims: Any, x: Tensor, out_dtype: torch.dtype, tensors: list[Tensor], *rest: str
) -> tuple[Tensor, int]:
    """A loop, as torch would make for an op without a list of tensors."""
    outputs = []
    for index in range(info.batch_size):
        pairs = zip((x, *tensors), (dims[0], *dims[2]), strict=True)
        first, *others = (each if dim is None else each.select(dim, index) for each, dim in pairs)
        outputs.append(layer_op(first, out_dtype, others, *rest))
    return torch.stack(outputs), 0


layer_op = define(
    "_layer(Tensor x, ScalarType out_dtype, Tensor[] tensors, str names, str settings) -> Tensor",
    _layer_by_names,
    lambda x, out_dtype, *_: x.new_empty(x.shape, dtype=out_dtype),
)
torch.library.register_vmap(layer_op, _layer_under_vmap, lib=registry.library)


def _checked(
    x: Tensor, tensors: Tensors, out: Tensor | None, workspace: Tensor | None
) -> dict[str, Tensor]:
    """Refuses by name what is no dense tensor on the CPU or a GPU. Returns `tensors` by name."""
    check_input("x", x)
    check_optional("out", out)
    check_optional("workspace", workspace)
    pairs = zip(_INPUTS + _PARAMETERS, tensors, strict=False)
    return {name: check_input(name, tensor) for name, tensor in pairs if tensor is not None}


def layer(
    x: Tensor,
    parameters: Tensors,
    settings: tuple[str, ...],
    unpacked: Tensors,
    ids: Tensor | None = None,
    weights: Tensor | None = None,
    expert_map: Tensor | None = None,
    x_scales: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    logits: Tensor | None = None,
    addend: Tensor | None = None,
) -> Tensor:
    """Runs a layer on `x` [..., hidden]. The options are those of `Experts` and `MoE`.

    `unpacked` repeats the parameters that are not packed bytes: only they can be views or have
    gradients. Through the op, torch plans the memory: `out` gets a copy, and `workspace` is unused.
    """
    inputs = ids, weights, logits, expert_map, addend, x_scales
    access = access_to((x, out, workspace, *inputs, *unpacked))
    if access == DISPATCHED or x is None:
        named = _checked(x, inputs + parameters, out, workspace)
        tensors, names = list(named.values()), " ".join(named)
        result = layer_op(x, output_type(x, out, out_dtype), tensors, names, " ".join(settings))
        return result if out is None else copy_to(out, result)
    contiguous = access == CONTIGUOUS
    try:
        if not (contiguous or out is None or out.dim() <= 2 or out.is_contiguous()):
            return copy_to(out, _layer(x, inputs, parameters, settings, out.dtype, None, workspace))
        result = _layer(x, inputs, parameters, settings, out_dtype, out, workspace, contiguous)
    except (BufferError, RuntimeError):
        # DLPack refuses meta and nested tensors without naming them. To look for them beforehand
        # would slow every call.
        _checked(x, inputs + parameters, out, workspace)
        raise
    if out is not None:
        increment_version(out)
    return result
