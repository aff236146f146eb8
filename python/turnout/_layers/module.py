"""Makes packed weights behave in a module as parameters do: moving, saving, loading, copying."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from turnout._base.arguments import check_tensor
from turnout._dispatch import autocast as _autocast
from turnout._layers.state import InferenceModule
from turnout._weights.formats import FLOAT_FORMATS, TYPE_CODES, format_of
from turnout._weights.packed import Layout, fill, layout_of, pack, repack, slices_of, unpack
from turnout._weights.quantized import Weight, named_tensors

M = TypeVar("M", bound="PackedModule")


class PackedModule(InferenceModule):
    """Holds packed data in buffers that `state_dict` shows in the portable form.

    A projection "up" appears as "up.weight", or as "up.codes", "up.scales" and so on.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        ForkingPickler.register(cls, _reduce_packed)

    def __init__(self) -> None:
        super().__init__()
        # What changes with the buffers is in dictionaries, which a shallow copy shares with them.
        self._layouts: dict[str, Layout] = {}  # By the name of the buffer.
        self._projections: dict[str, tuple[str, ...]] = {}
        self._integers: dict[str, tuple[int, ...]] = {}
        self._on_gpu: dict[str, bool] = {}  # The back end that packed each buffer.
        self._bundles: dict[str, bytes] = {}  # Numbers in the form that the binding reads fastest.

    def _add_packed(
        self, buffer: str, stacks: Mapping[str, Weight], layout: Layout, device: torch.device
    ) -> None:
        data = pack(layout, slices_of(list(stacks.values())), device)
        self._projections[buffer] = tuple(stacks)
        self._set_packed(buffer, data, layout)

    def _set_packed(self, buffer: str, data: Tensor, layout: Layout) -> None:
        self.register_buffer(buffer, data, persistent=False)
        self._layouts[buffer] = layout
        self._integers[buffer] = layout.integers()
        self._on_gpu[buffer] = data.is_cuda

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
        return _autocast.required_type(formats_in(self))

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
        for buffer in self._layouts:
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
        del state["_integers"], state["_on_gpu"], state["_bundles"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._layouts, self._integers, self._on_gpu, self._bundles = {}, {}, {}, {}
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
