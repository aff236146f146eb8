"""Makes packed weights behave in a module as parameters do: moving, saving, loading, copying."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from turnout import _layout
from turnout._arguments import check_tensor
from turnout._layout import Layout
from turnout._spec import FLOAT_FORMATS, TYPE_CODES, Weight, format_of, named_tensors

M = TypeVar("M", bound="PackedModule")


class PackedModule(nn.Module):
    """Holds packed data in buffers that `state_dict` shows in the portable form.

    A projection "up" appears as "up.weight", or as "up.codes", "up.scales" and so on.
    """

    def __init__(self) -> None:
        super().__init__()
        self._layouts: dict[str, Layout] = {}  # By the name of the buffer.
        self._projections: dict[str, tuple[str, ...]] = {}
        self._integers: dict[str, tuple[int, ...]] = {}

    def _add_packed(
        self, buffer: str, stacks: Mapping[str, Weight], layout: Layout, device: torch.device
    ) -> None:
        data = _layout.pack(layout, _layout.slices_of(list(stacks.values())), device)
        self._projections[buffer] = tuple(stacks)
        self._set_packed(buffer, data, layout)

    def _set_packed(self, buffer: str, data: Tensor, layout: Layout) -> None:
        self.register_buffer(buffer, data, persistent=False)
        self._layouts[buffer] = layout
        self._integers[buffer] = layout.integers()

    def _add_tensor(self, name: str, tensor: Tensor | None, device: torch.device) -> None:
        """Keeps a copy, so that loading a state never writes to the caller's tensor."""
        with torch.inference_mode(False):
            kept = None if tensor is None else tensor.detach().to(device, copy=True)
        self.register_buffer(name, kept)

    def _apply(self: M, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> M:
        """Float weights follow a change of type. Codes, scales and biases only change device."""
        changes = {}
        for buffer, layout in self._layouts.items():
            data = self.get_buffer(buffer)
            dtype = FLOAT_FORMATS.get(layout.specs[0].format, torch.uint8)
            probe = fn(data.new_empty(0, dtype=dtype))
            if dtype != torch.uint8:
                if probe.dtype not in TYPE_CODES:
                    raise TypeError(f"dtype is {probe.dtype}; use bfloat16, float16 or float32")
                layout = layout.changed(format=format_of(probe.dtype))
            if (layout, probe.device) != (self._layouts[buffer], data.device):
                # Refuses before anything has moved.
                layout.expert_bytes(probe.device, self._projections[buffer][0])
                changes[buffer] = layout, probe.device
        if recurse:
            for child in self.children():
                child._apply(fn)
        for buffer, (layout, device) in changes.items():
            data = _layout.repack(self.get_buffer(buffer), self._layouts[buffer], layout, device)
            self._set_packed(buffer, data, layout)
        for name, tensor in self._buffers.items():
            if tensor is not None and name not in self._layouts:
                self._buffers[name] = tensor.to(fn(tensor.new_empty(0)).device)
        return self

    def _portable(self, buffer: str, prefix: str) -> dict[str, Tensor]:
        stacks = _layout.unpack(self.get_buffer(buffer), self._layouts[buffer])
        return {
            f"{prefix}{projection}.{name}": tensor
            for projection, stack in zip(self._projections[buffer], stacks, strict=True)
            for name, tensor in named_tensors(stack).items()
        }

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for buffer in self._layouts:
            destination.update(self._portable(buffer, prefix))
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _read_stacks(self, buffer: str, prefix: str, state: Mapping[str, Tensor]) -> list[Weight]:
        stacks = []
        specs = self._layouts[buffer].specs
        for projection, spec in zip(self._projections[buffer], specs, strict=True):
            tensors = {}
            for name, (shape, dtype) in spec.tensors().items():
                key = f"{prefix}{projection}.{name}"
                tensor = check_tensor(key, state[key])
                # Float weights are converted, as nn.Linear's are. Codes and scales never are.
                converts = name == "weight" and tensor.is_floating_point()
                if tensor.shape != shape or not (converts or tensor.dtype == dtype):
                    raise ValueError(
                        f"{key} is {tensor.dtype} {list(tensor.shape)}, but this module holds "
                        f"{dtype} {list(shape)}; build a new module for other shapes or formats"
                    )
                tensors[name] = tensor.detach()
            stacks.append(spec.weight(tensors))
        return stacks

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Repacks at the same addresses, so a captured CUDA graph sees the new weights."""
        rest = dict(state_dict)
        for buffer, layout in self._layouts.items():
            keys = [
                f"{prefix}{projection}.{name}"
                for projection in self._projections[buffer]
                for name in layout.specs[0].tensors()
            ]
            state = {key: rest.pop(key) for key in keys if key in rest}
            missing_keys.extend(key for key in keys if key not in state)
            if not state:
                continue
            if len(state) < len(keys):
                state = self._portable(buffer, prefix) | state
            try:
                stacks = self._read_stacks(buffer, prefix, state)
            except (TypeError, ValueError) as error:
                error_msgs.append(str(error))
            else:
                _layout.fill(self.get_buffer(buffer), layout, _layout.slices_of(stacks))
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def __deepcopy__(self: M, memo: dict[int, Any]) -> M:
        """Copies the packed bytes, where pickling would unpack and repack them."""
        result = memo[id(self)] = object.__new__(type(self))
        state = super().__getstate__()
        vars(result).update(copy.deepcopy(state, memo))
        return result

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        state["_buffers"] = self._buffers | {
            buffer: _layout.unpack(self.get_buffer(buffer), layout)
            for buffer, layout in self._layouts.items()
        }
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for buffer, layout in self._layouts.items():
            stacks = state["_buffers"][buffer]
            data = _layout.pack(layout, _layout.slices_of(stacks), stacks[0].device)
            self._set_packed(buffer, data, layout)
