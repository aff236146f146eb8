"""The layers as torch modules: `Experts`, `MoE`, and the base that holds their packed weights."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from turnout import _native
from turnout._base.arguments import (
    as_rows,
    as_rows_of,
    check_device,
    check_input,
    check_tensor,
    output_type,
)
from turnout._base.pickling import migrated_layer
from turnout._dispatch import autocast, ops
from turnout._dispatch.registry import needs_dispatcher
from turnout._layers.activation import Activation, as_activation
from turnout._layers.state import InferenceModule
from turnout._weights.formats import FLOAT_FORMATS, TYPE_CODES, format_of
from turnout._weights.packed import Layout, fill, layout_of, pack, repack, slices_of, unpack
from turnout._weights.quantized import Weight, as_stack, named_tensors

M = TypeVar("M", bound="PackedModule")

_shows_packed = ContextVar("shows_packed", default=True)


@contextmanager
def without_packed_state() -> Iterator[None]:
    """For who takes an adapter out of a whole `state_dict`, which would unpack every weight."""
    token = _shows_packed.set(False)
    try:
        yield
    finally:
        _shows_packed.reset(token)


class PackedModule(InferenceModule):
    """Makes packed weights behave as parameters do when a module is moved, saved, loaded or copied.

    They are buffers that `state_dict` shows in the portable form. A projection "up" appears as
    "up.weight", or as "up.codes", "up.scales" and so on.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        ForkingPickler.register(cls, _reduce_packed)

    def __init__(self) -> None:
        super().__init__()
        # What changes with the buffers is in dictionaries, which a shallow copy shares with them.
        self._layouts: dict[str, Layout] = {}  # By the name of the buffer.
        self._projections: dict[str, tuple[str, ...]] = {}
        self._on_gpu: dict[str, bool] = {}  # The back end that packed each buffer.
        self._settings: dict[str, str] = {}  # Marshalled: for each buffer, and the "options".

    def _add_packed(
        self, buffer: str, stacks: Mapping[str, Weight], layout: Layout, device: torch.device
    ) -> None:
        data = pack(layout, slices_of(list(stacks.values())), device)
        self._projections[buffer] = tuple(stacks)
        self._set_packed(buffer, data, layout)

    def _set_packed(self, buffer: str, data: Tensor, layout: Layout) -> None:
        self.register_buffer(buffer, data, persistent=False)
        self._layouts[buffer] = layout
        self._on_gpu[buffer] = data.is_cuda
        self._settings[buffer] = ops.marshal(data.is_cuda, *layout.integers())
        self._settings["options"] = ops.marshal(*self._options())

    def _options(self) -> tuple[float, ...]:
        """The numbers that the binding reads besides the layouts. They never change."""
        return ()

    def _packed(self, buffer: str) -> Tensor:
        data: Tensor = self._buffers[buffer]  # type: ignore[assignment]
        if data.is_cuda != self._on_gpu[buffer] or data.is_meta:
            raise ValueError(
                f"the packed weights of {type(self).__name__} were moved to {data.device} as plain "
                "bytes, as offloading does, but each device has its own layout; use the module's "
                "to()"
            )
        return data

    def _required_type(self) -> torch.dtype | None:
        """The type that 16-bit weights, here or in a child, need `x` to have."""
        return autocast.required_type(formats_in(self))

    def _add_tensor(self, name: str, tensor: Tensor | None, device: torch.device) -> None:
        """Keeps a copy, so that loading a state never writes to the caller's tensor."""
        with torch.inference_mode(False):
            if tensor is not None:
                tensor = check_tensor(name, tensor).detach().to(device, copy=True)
        self.register_buffer(name, tensor)

    def _apply(self: M, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> M:
        """Float weights follow a change of type. Codes, scales and biases only change device."""
        changes = {}
        for buffer, layout in self._layouts.items():
            data = self._packed(buffer)
            dtype = FLOAT_FORMATS.get(layout.specs[0].format, torch.uint8)
            probe = fn(data.new_empty(0, dtype=dtype))
            if dtype != torch.uint8:
                if probe.dtype not in TYPE_CODES:
                    raise TypeError(f"dtype is {probe.dtype}; use bfloat16, float16 or float32")
                layout = layout.changed(format=format_of(probe.dtype))
            if (layout, probe.device) != (self._layouts[buffer], data.device):
                # Refuses before anything has moved.
                layout.expert_bytes(probe.device, self._projections[buffer][0])
                check_tensor(buffer, data)
                changes[buffer] = layout, probe.device
        if recurse:
            for child in self.children():
                child._apply(fn)
        for buffer, (layout, device) in changes.items():
            data = repack(self._packed(buffer), self._layouts[buffer], layout, device)
            self._set_packed(buffer, data, layout)
        return super()._apply(fn, recurse=False)

    def _unpack(self, buffer: str) -> list[Weight]:
        return unpack(check_tensor(buffer, self._packed(buffer)), self._layouts[buffer])

    def _portable(self, buffer: str, prefix: str) -> dict[str, Tensor]:
        stacks = self._unpack(buffer)
        return {
            f"{prefix}{projection}.{name}": tensor
            for projection, stack in zip(self._projections[buffer], stacks, strict=True)
            for name, tensor in named_tensors(stack).items()
        }

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for buffer in self._layouts if _shows_packed.get() else ():
            destination.update(self._portable(buffer, prefix))
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _packed_keys(self, buffer: str) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and type under each key of a buffer's portable form."""
        pairs = zip(self._projections[buffer], self._layouts[buffer].specs, strict=True)
        return {
            f"{projection}.{name}": kind
            for projection, spec in pairs
            for name, kind in spec.tensors().items()
        }

    def _keys(self) -> list[str]:
        packed = [key for buffer in self._layouts for key in self._packed_keys(buffer)]
        return packed + super()._keys()

    def _read_stacks(self, buffer: str, prefix: str, state: Mapping[str, Any]) -> list[Weight]:
        """Empty if `state` has none of the buffer's tensors. Those that it lacks are kept."""
        kinds, given = self._packed_keys(buffer), {}
        for key, (shape, dtype) in kinds.items():
            if prefix + key not in state:
                continue
            tensor = given[key] = check_tensor(prefix + key, state[prefix + key]).detach()
            # Float weights are converted, as nn.Linear's are. Codes and scales never are.
            converts = key.endswith(".weight") and tensor.is_floating_point()
            if tensor.shape != shape or not (converts or tensor.dtype == dtype):
                raise ValueError(
                    f"{prefix}{key} is {tensor.dtype} {list(tensor.shape)}, but this module holds "
                    f"{dtype} {list(shape)}; build a new module for other shapes or formats"
                )
        if not given:
            return []
        if len(given) < len(kinds):
            device = self._packed(buffer).device
            given = self._portable(buffer, "") | {key: t.to(device) for key, t in given.items()}
        pairs = zip(self._projections[buffer], self._layouts[buffer].specs, strict=True)
        return [
            spec.weight({name: given[f"{projection}.{name}"] for name in spec.tensors()})
            for projection, spec in pairs
        ]

    def _check_own_state(self, state: Mapping[str, Any], prefix: str) -> None:
        super()._check_own_state(state, prefix)
        for buffer in self._layouts:
            self._read_stacks(buffer, prefix, state)

    def _load_own_state(self, state: dict[str, Any], prefix: str, assign: bool) -> list[str]:
        """Repacks at the same addresses, so a captured CUDA graph sees the new weights.

        With `assign`, the weights get new memory, on the state's device and of its float type.
        """
        missing = super()._load_own_state(state, prefix, assign)
        for buffer, layout in self._layouts.items():
            stacks = self._read_stacks(buffer, prefix, state)
            for key in (prefix + name for name in self._packed_keys(buffer)):
                if state.pop(key, None) is None:
                    missing.append(key)
            if not stacks:
                continue
            source = slices_of(stacks)
            if assign:
                if isinstance(stacks[0], Tensor) and stacks[0].dtype in TYPE_CODES:
                    layout = layout.changed(format=format_of(stacks[0].dtype))
                self._set_packed(buffer, pack(layout, source, stacks[0].device), layout)
            else:
                fill(check_tensor(buffer, self._packed(buffer)), layout, source)
        return missing

    def _packed_state(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        return state

    def __copy__(self: M) -> M:
        """Shares all of its weights with this module, as a copy of an nn.Linear does."""
        return _with_state(type(self), self._packed_state())

    def __deepcopy__(self: M, memo: dict[int, Any]) -> M:
        """Copies the packed bytes, where pickling would unpack and repack them."""
        result = memo[id(self)] = object.__new__(type(self))
        with torch.inference_mode(False):
            vars(result).update(copy.deepcopy(self._packed_state(), memo))
        return result

    def __getstate__(self) -> dict[str, Any]:
        """Holds no private class: each buffer as portable weights, and only its compute type."""
        state = self._packed_state()
        state["_buffers"] = self._buffers | {name: self._unpack(name) for name in self._layouts}
        state["_layouts"] = {name: layout.compute for name, layout in self._layouts.items()}
        del state["_on_gpu"], state["_settings"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrated_layer(state))
        self._layouts, self._on_gpu, self._settings = {}, {}, {}
        for buffer, compute in state["_layouts"].items():
            stacks = state["_buffers"][buffer]
            layout = layout_of(stacks, compute)
            data = pack(layout, slices_of(stacks), stacks[0].device)
            self._set_packed(buffer, data, layout)


def formats_in(module: nn.Module) -> list[str]:
    """Of every packed weight in `module` and below it."""
    packed = [each for each in module.modules() if isinstance(each, PackedModule)]
    return [layout.specs[0].format for each in packed for layout in each._layouts.values()]


def _with_state(kind: type[M], state: dict[str, Any]) -> M:
    result = object.__new__(kind)
    vars(result).update(state)
    return result


def _reduce_packed(module: PackedModule) -> tuple[Any, ...]:
    """Another process on this machine shares the packed bytes, as it would share parameters."""
    return _with_state, (type(module), module._packed_state())


def _check_shapes(up: Weight, down: Weight) -> None:
    experts, inner, hidden = up.shape
    if down.shape != (experts, hidden, inner):
        raise ValueError(
            f"down has shape {list(down.shape)}; with up of shape {list(up.shape)} it must be "
            f"{[experts, hidden, inner]}: weights are [experts, out, in]"
        )


class Experts(PackedModule):
    """`down(activation(gate x) * up x)`, or `down(activation(up x))` without a gate, per route.

    Weights are float tensors or QuantizedWeights, [experts, out, in], or [out, in] for one expert.
    They are packed for `compute` (None, "int8", "int8_group" or "fp8") on `device`, by default that
    of `up`, and the originals are not kept. Biases are [experts, out]. With "int8" or "fp8", static
    scales, float32 [experts], replace the scale that each row of a projection's input would get.
    `weights_on_input` makes route weights multiply an expert's input instead of its output.
    """

    def __init__(
        self,
        up: Weight,
        down: Weight,
        gate: Weight | None = None,
        activation: str | Activation = "silu",
        compute: str | None = None,
        device: torch.device | str | int | None = None,
        up_bias: Tensor | None = None,
        gate_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        *,
        weights_on_input: bool = False,
        up_static_scales: Tensor | None = None,
        down_static_scales: Tensor | None = None,
    ) -> None:
        super().__init__()
        self._activation = as_activation(activation)
        self._weights_on_input = bool(weights_on_input)

        first = {"up": as_stack("up", up)}
        if gate is not None:
            first["gate"] = as_stack("gate", gate)
        second = {"down": as_stack("down", down)}
        _check_shapes(first["up"], second["down"])
        device = up.device if device is None else check_device(device)
        layouts = [layout_of(list(stacks.values()), compute) for stacks in (first, second)]
        for name, layout in zip(("up", "down"), layouts, strict=True):
            layout.expert_bytes(device, name)  # Refuses either weight before the other is packed.

        for name, tensor, rank in (
            ("up_bias", up_bias, 2),
            ("gate_bias", gate_bias, 2),
            ("down_bias", down_bias, 2),
            ("up_static_scales", up_static_scales, 1),
            ("down_static_scales", down_static_scales, 1),
        ):
            if tensor is not None and check_tensor(name, tensor).dim() == rank - 1:
                tensor = tensor[None] if len(up.shape) == 2 else tensor
            self._add_tensor(name, tensor, device)
        self._add_packed("_up", first, layouts[0], device)
        self._add_packed("_down", second, layouts[1], device)
        tensors, settings = self._marshalled()
        _native.library.check_experts(ops.encoded(*settings), *tensors)

    def _options(self) -> tuple[float, ...]:
        return *self._activation._numbers(), self._weights_on_input

    @property
    def num_experts(self) -> int:
        return self._layouts["_up"].specs[0].experts

    @property
    def hidden_size(self) -> int:
        return self._layouts["_up"].specs[0].in_features

    @property
    def inner_size(self) -> int:
        return self._layouts["_up"].specs[0].out_features

    @property
    def activation(self) -> Activation:
        return self._activation

    @property
    def compute(self) -> str | None:
        return self._layouts["_up"].compute

    @property
    def weights_on_input(self) -> bool:
        return self._weights_on_input

    @property
    def device(self) -> torch.device:
        return self.get_buffer("_up").device

    @property
    def nbytes(self) -> int:
        """The memory that the packed weights, biases and static scales take."""
        return sum(buffer.nbytes for buffer in self.buffers())

    def _marshalled(self) -> tuple[ops.Tensors, tuple[str, ...]]:
        """A turnout::Experts, as its tensors and its settings. The first two are packed."""
        # nn.Module's attribute lookup would cost more than the rest of a call.
        buffers, settings = self._buffers, self._settings
        tensors = (
            buffers["_up"],
            buffers["_down"],
            buffers["up_bias"],
            buffers["gate_bias"],
            buffers["down_bias"],
            buffers["up_static_scales"],
            buffers["down_static_scales"],
        )
        return tensors, (settings["_up"], settings["_down"], settings["options"])

    def workspace_bytes(self, tokens: int, top_k: int, dtype: torch.dtype) -> int:
        """The size of the `workspace` that a call needs, for an output of `dtype`."""
        if dtype not in TYPE_CODES:
            raise TypeError(f"out has type {dtype}; it must be bfloat16, float16 or float32")
        tensors, settings = self._marshalled()
        call = tokens, top_k, TYPE_CODES[dtype]
        return int(_native.library.experts_workspace_bytes(*call, ops.encoded(*settings), *tensors))

    def forward(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        expert_map: Tensor | None = None,
        out: Tensor | None = None,
        *,
        x_scales: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
        workspace: Tensor | None = None,
    ) -> Tensor:
        """The sum over j of `weights[..., j] * expert[ids[..., j]](x)`, for `x` [..., hidden].

        `expert_map` gives each id's local index. An id outside [0, experts), before or after the
        map, adds exactly zero. `out` may be `x`. `x_scales` and `out_dtype` are for an `x` that is
        already quantized, as in `linear`; on the CPU any `x` may have a float32 output, which is
        the sum before it is narrowed. `workspace` is a tensor without gaps of at least
        `workspace_bytes`; without it, one is taken from torch's allocator.
        """
        if ids is None or weights is None:
            check_input("ids", ids)
            check_input("weights", weights)
        if x_scales is not None or out_dtype is not None:
            out_dtype = output_type(check_input("x", x), out, out_dtype)
        if wanted := autocast.is_on() and out is None and autocast.type_for(x):
            x = x.to(self._required_type() or wanted)
        tensors, settings = self._marshalled()
        y = ops.layer(
            x,
            tensors,
            settings,
            tensors[2:],
            ids,
            weights,
            expert_map,
            x_scales,
            out_dtype,
            out,
            workspace,
        )
        return y.to(out_dtype or wanted) if wanted else y

    def extra_repr(self) -> str:
        up, down = self._layouts["_up"].specs, self._layouts["_down"].specs
        formats = "/".join(dict.fromkeys((up[0].format, down[0].format)))
        return (
            f"{self.num_experts} experts, hidden_size={self.hidden_size}, "
            f"inner_size={self.inner_size}, {formats}, compute={self.compute!r}, "
            f"{'gated ' if len(up) == 2 else ''}{self.activation.kind}"
        )


def check_shared(shared: nn.Module | None, shared_gate: Weight | None, hidden: int) -> None:
    if shared is None:
        if shared_gate is not None:
            raise ValueError("shared_gate was given without shared; pass both or neither")
    elif not isinstance(shared, nn.Module):
        raise TypeError(f"shared is of type {type(shared).__name__}; pass an nn.Module")
    elif isinstance(shared, Experts) and (shared.num_experts, shared.hidden_size) != (1, hidden):
        raise ValueError(
            f"shared has {shared.num_experts} experts of hidden size {shared.hidden_size}; it must "
            f"have one of hidden size {hidden}: join several along their inner dimension"
        )


def shared_output(shared: nn.Module, x: Tensor) -> Tensor:
    """[tokens, hidden], from a shared expert that runs apart from the routed ones."""
    if not isinstance(shared, Experts):
        return as_rows_of("the output of shared", shared(x), x)
    rows, wanted = as_rows("x", x), autocast.type_for(x)
    rows = rows.to(shared._required_type() or wanted) if wanted else rows
    tensors, settings = shared._marshalled()
    # One expert without routes takes every token, as the shared expert of a turnout::Layer does.
    return ops.layer(rows, tensors, settings, tensors[2:]).to(wanted or x.dtype)


class MoE(PackedModule):
    """Routes each token by `x @ router_weight.T + router_bias`, in FP32, and runs `experts`.

    `shared`, an Experts of one expert or any module, runs on every token and is added last. With
    `shared_gate` [1, hidden], its output is multiplied by `sigmoid(x @ shared_gate.T)`. The other
    options are those of `route`. The router is packed on the device of `experts`.
    """

    def __init__(
        self,
        router_weight: Weight,
        experts: Experts,
        top_k: int,
        shared: nn.Module | None = None,
        *,
        router_bias: Tensor | None = None,
        shared_gate: Weight | None = None,
        scoring: str = "softmax",
        renormalize: bool = True,
        bias: Tensor | None = None,
        num_groups: int = 1,
        top_groups: int = 1,
        scale: float = 1.0,
        group_score: str | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(experts, Experts):
            raise TypeError(f"experts is of type {type(experts).__name__}; pass a turnout.Experts")
        check_shared(shared, shared_gate, experts.hidden_size)
        self.experts, self.shared = experts, shared
        self._routing = ops.route_integers(
            top_k, scoring, renormalize, num_groups, top_groups, group_score
        )
        self._scale = scale
        count, device = experts.num_experts, experts.device

        self._add_tensor("bias", bias, device)
        no_logits = torch.empty((0, count), dtype=torch.float32, device=device)
        _native.library.check_route(no_logits, self.bias, *self._routing, scale)
        self._add_tensor("router_bias", router_bias, device)
        if router_bias is not None and router_bias.shape != (count,):
            raise ValueError(
                f"router_bias has shape {list(router_bias.shape)}; it must be [{count}], one for "
                "each expert"
            )
        self._add_projection("router", "router_weight", router_weight, count)
        if shared_gate is not None:
            self._add_projection("shared_gate", "shared_gate", shared_gate, 1)

    def _options(self) -> tuple[float, ...]:
        return *self._routing, self._scale

    def _add_projection(self, name: str, argument: str, weight: Weight, outputs: int) -> None:
        stack = as_stack(argument, weight)
        if stack.shape != (1, outputs, self.experts.hidden_size):
            raise ValueError(
                f"{argument} has shape {list(weight.shape)}; these experts need "
                f"{[outputs, self.experts.hidden_size]}"
            )
        layout, device = layout_of([stack], None), self.experts.device
        layout.expert_bytes(device, argument)
        self._add_packed(f"_{name}", {name: stack}, layout, device)

    @property
    def top_k(self) -> int:
        return self._routing[0]

    def _addend(self, shared: nn.Module, x: Tensor) -> Tensor:
        """The gated output of a shared module that is no Experts."""
        rows, output = as_rows("x", x), shared_output(shared, x)
        if "_shared_gate" not in self._layouts:
            return output
        gate = self._packed("_shared_gate")
        linear = ops.linear_op if needs_dispatcher(rows, gate) else ops.linear
        logit = linear(rows, torch.float32, gate, self._layouts["_shared_gate"].integers())
        # Unlike torch.sigmoid, `route` is batch-invariant.
        route = ops.route_op if needs_dispatcher(logit) else ops.route
        return output * route(logit, None, ops.route_integers(1, "sigmoid", False), 1.0)[1]

    def forward(
        self,
        x: Tensor,
        *,
        logits: Tensor | None = None,
        out: Tensor | None = None,
        workspace: Tensor | None = None,
    ) -> Tensor:
        """The layer's output for `x` [..., hidden].

        `logits` [..., experts] stands in for the router's. `out` and `workspace` are as in Experts.
        """
        if wanted := autocast.is_on() and out is None and autocast.type_for(x):
            x = x.to(self._required_type() or wanted)
        # The parts are joined in each call, so that any of them may have been moved or replaced.
        buffers, own, modules = self._buffers, self._settings, self._modules
        tensors, settings = modules["experts"]._marshalled()  # type: ignore[union-attr, operator]
        bias, router_bias = buffers["bias"], buffers["router_bias"]
        unpacked = bias, router_bias, *tensors[2:]
        if logits is None:
            tensors += bias, buffers["_router"], router_bias
            settings += own["options"], own["_router"]
        else:
            tensors += bias, None, None
            settings += (own["options"],)
        addend, shared = None, modules.get("shared")
        if isinstance(shared, Experts):
            shared_tensors, shared_settings = shared._marshalled()
            tensors += *shared_tensors, buffers.get("_shared_gate")
            settings += *shared_settings, own.get("_shared_gate", "")
            unpacked += shared_tensors[2:]
        elif shared is not None:
            addend = self._addend(shared, x)
        y = ops.layer(
            x,
            tensors,
            settings,
            unpacked,
            out=out,
            workspace=workspace,
            logits=logits,
            addend=addend,
        )
        return y.to(wanted) if wanted else y

    def extra_repr(self) -> str:
        return f"top_k={self.top_k}"
