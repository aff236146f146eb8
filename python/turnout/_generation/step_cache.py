"""A DynamicCache's contents in buffers that a decoding step writes in place.

The DynamicCache stays the cache that `generate` and its caller see. Between steps its layers hold
views of the buffers, and whatever replaces those, as beam search does, is copied back in.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

_KEYED = (DynamicLayer, DynamicSlidingWindowLayer)
_STATE_NAMES = ("LinearAttentionLayer", "DummyLayer")


def why_unsuitable(cache: Any) -> str | None:
    if type(cache) is not DynamicCache or cache.offloading:
        return f"its cache is a {type(cache).__name__}, or is offloaded"
    for layer in cache.layers:
        name = type(layer).__name__
        if type(layer) not in _KEYED and name not in _STATE_NAMES:
            return f"its cache has a {name}"
        if getattr(layer, "record_past", False):
            return "its cache records past states, as for assisted decoding"
    return None if any(map(_has_keys, cache.layers)) else "its cache has no keys"


def _has_keys(layer: Any) -> bool:
    return type(layer) in _KEYED and layer.get_seq_length() > 0


class Slot(DynamicLayer):
    """One layer's keys and values, [batch, heads, capacity, width].

    With a `position` on the device, every step has the same shapes, and a mask hides the rest.
    """

    keys: Tensor
    values: Tensor

    def __init__(self, source: Any, position: Tensor | None, dtype: torch.dtype | None) -> None:
        self.source, self.position, self.length, self.is_initialized = source, position, 0, True
        self.is_sliding, self.window = source.is_sliding, getattr(source, "sliding_window", 1 << 62)
        self.own_type, self.dtype = source.keys.dtype, dtype or source.keys.dtype
        self.shown: Any = None, None

    def is_shown(self) -> bool:
        return self.source.keys is self.shown[0] and self.source.values is self.shown[1]

    def take(self, capacity: int | None) -> None:
        """Copies the source's contents, into new buffers if there is a `capacity`."""
        self.length = self.source.get_seq_length()
        for name in ("keys", "values"):
            held = getattr(self.source, name)
            if capacity is not None:
                # A masked NaN would still reach the output.
                make = held.new_empty if self.position is None else held.new_zeros
                setattr(
                    self, name, make(*held.shape[:2], capacity, held.shape[3], dtype=self.dtype)
                )
            getattr(self, name)[:, :, self.length - held.shape[2] : self.length] = held
        self.show()

    def _last(self, most: int, end: int) -> tuple[Tensor, Tensor]:
        count = min(most, end)
        return self.keys.narrow(2, end - count, count), self.values.narrow(2, end - count, count)

    def show(self) -> None:
        source = self.source
        source.keys, source.values = self.shown = self._last(self.window - 1, self.length)
        if self.is_sliding:
            source.cumulative_length = self.length

    def release(self) -> None:
        """A view of a window would keep the whole buffer."""
        for name in ("keys", "values"):
            held = getattr(self.source, name)
            setattr(self.source, name, held.to(self.own_type, copy=self.is_sliding))

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        if self.position is not None:
            index = self.position.view(1)
            return self.keys.index_copy_(2, index, keys), self.values.index_copy_(2, index, values)
        self.keys.narrow(2, self.length, 1).copy_(keys)
        self.values.narrow(2, self.length, 1).copy_(values)
        return self._last(self.window, self.length + 1)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        if self.position is not None:
            return self.keys.shape[2], 0
        count = min(self.length + 1, self.window)
        return count, self.length + 1 - count

    def get_seq_length(self) -> Any:
        return self.length if self.position is None else self.position


def tensor_places(layer: Any) -> Iterator[tuple[dict[Any, Any], Any]]:
    """Each dictionary and key under which a layer of a cache holds a tensor."""
    members = vars(layer)
    for table in (members, *(each for each in members.values() if isinstance(each, dict))):
        yield from ((table, key) for key, value in table.items() if isinstance(value, Tensor))


def _tensors(layer: Any) -> list[Tensor]:
    return [table[key] for table, key in tensor_places(layer)]


class StepCache(Cache):
    """What the model gets in a step. Layers without keys, as of a recurrent state, are copies."""

    def __init__(self, source: Any, is_fixed: bool, in_float32: Collection[int]) -> None:
        first = next(filter(_has_keys, source.layers))
        position = first.keys.new_zeros((), dtype=torch.long) if is_fixed else None
        super().__init__(
            layers=[
                Slot(layer, position, torch.float32 if index in in_float32 else None)
                if _has_keys(layer)
                else layer
                for index, layer in enumerate(source.layers)
            ]
        )
        self.source, self.position, self.shape = source, position, (0, 0)
        self.slots = [layer for layer in self.layers if isinstance(layer, Slot)]
        self._states: dict[int, list[Tensor]] = {
            i: [] for i, layer in enumerate(self.layers) if not isinstance(layer, Slot)
        }

    @property
    def is_compileable(self) -> bool:
        """Makes transformers build a mask without looking at the padding first."""
        return self.position is not None

    @property
    def length(self) -> int:
        return int(self.slots[0].source.get_seq_length())

    def allocate(self, batch: int, capacity: int) -> None:
        self.shape = batch, capacity
        for index in self._states:
            self.layers[index] = copy.deepcopy(self.source.layers[index])
            self._states[index] = _tensors(self.layers[index])
        self._take(capacity)

    def _take(self, capacity: int | None) -> None:
        for slot in self.slots:
            slot.take(capacity)
        if self.position is not None:
            self.position.fill_(self.length)

    def follow(self) -> None:
        """Copies in what was changed in the source since the last step."""
        if not all(slot.is_shown() for slot in self.slots):
            self._take(None)
        for index, tensors in self._states.items():
            for own, given in zip(tensors, _tensors(self.source.layers[index]), strict=True):
                if own is not given:
                    own.copy_(given)

    def has_replaced_a_state(self) -> bool:
        return any(
            list(map(id, tensors)) != list(map(id, _tensors(self.layers[index])))
            for index, tensors in self._states.items()
        )

    def advance(self) -> None:
        """Shows the source the result of a step."""
        for slot in self.slots:
            slot.length += 1
            slot.show()
        for index, tensors in self._states.items():
            places = list(tensor_places(self.source.layers[index]))
            for (table, key), tensor in zip(places, tensors, strict=True):
                table[key] = tensor

    def release(self) -> None:
        for slot in self.slots:
            slot.release()
