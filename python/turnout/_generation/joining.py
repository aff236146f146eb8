"""Runs linear layers that take the same input as one GEMM, with no second copy of their weights.

Their weights are moved end to end into one allocation. Each keeps a storage of its own there, so
that it is saved, copied and changed as before.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from turnout._dispatch import ops
from turnout._dispatch.registry import needs_dispatcher
from turnout._generation.modules import probed, shadow
from turnout._layers.state import InferenceModule
from turnout._weights.packed import Layout, unpack
from turnout._weights.quantized import named_tensors

Linear = Callable[[Tensor], Tensor]  # Of [tokens, inputs].

# By device and address. An allocation lives as long as a weight lies in it.
_allocations: WeakValueDictionary[Any, torch.UntypedStorage] = WeakValueDictionary()


def _over(storage: torch.UntypedStorage, like: Tensor) -> Tensor:
    return like.new_empty(0).set_(storage)


@torch.inference_mode(False)
@torch.no_grad()
def _end_to_end(tensors: Sequence[Tensor]) -> Tensor:
    """All their elements, where they lie. They are moved unless they lie so already."""
    first = tensors[0]
    *starts, size = itertools.accumulate((tensor.nbytes for tensor in tensors), initial=0)
    storage = _allocations.get((first.device, first.data_ptr()))
    if (
        storage is None
        or storage.nbytes() != size
        or [tensor.data_ptr() - first.data_ptr() for tensor in tensors] != starts
    ):
        storage = torch.cat([tensor.flatten() for tensor in tensors]).untyped_storage()
        for tensor, start in zip(tensors, starts, strict=True):
            tensor.data = _over(storage[start : start + tensor.nbytes], tensor).view(tensor.shape)
        _allocations[first.device, first.data_ptr()] = storage
    return _over(storage, first)


def _can_move(tensors: Sequence[Any]) -> bool:
    return len({(each.dtype, each.device) for each in tensors}) == 1 and all(
        type(each) in (Tensor, nn.Parameter)
        and each.is_contiguous()
        and each.nbytes % 64 == 0
        and not (each.is_cpu and each.is_shared())
        for each in tensors
    )


def _is_float(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) and type(layer).__name__ in ("Linear", "InPlaceLinear")


def _is_packed(layer: nn.Module) -> bool:
    """With no tensor but a bias beside the weight."""
    held = {name for name, tensor in layer._buffers.items() if tensor is not None}
    return isinstance(layer, InferenceModule) and held - {"bias"} == {"_weight"}


def out_features(layer: Any) -> int:
    """0 for a module that does not say."""
    if hasattr(layer, "_layouts"):
        return int(layer._layouts["_weight"].specs[0].out_features)
    return int(getattr(layer, "out_features", 0))


def _packed_linear(data: Tensor, layout: tuple[int, ...], bias: Tensor | None, x: Tensor) -> Tensor:
    call = ops.linear_op if needs_dispatcher() else ops.linear
    return call(x, x.dtype, data, layout, None, bias)


def direct(layer: Any) -> Linear:
    """The layer, without the checks of a public call where it is packed."""
    if not _is_packed(layer):
        return layer  # type: ignore[no-any-return]
    layout = layer._layouts["_weight"].integers()
    return partial(_packed_linear, layer._packed("_weight"), layout, layer._buffers["bias"])


def _packs_end_to_end(layers: Sequence[Any], layout: Layout) -> bool:
    """The layout is private, so this asks whether the joined bytes unpack to the joined weights."""
    data = torch.cat([layer._packed("_weight") for layer in layers], 1)
    parts = [named_tensors(layer._unpack("_weight")[0]) for layer in layers]
    return all(
        torch.cat([part[name].view(torch.uint8) for part in parts], 1).equal(
            whole.view(torch.uint8)
        )
        for name, whole in named_tensors(unpack(data, layout)[0]).items()
    )


def joined(layers: Sequence[Any]) -> Linear | None:
    """Gives their outputs side by side. It has a copy of their biases, so keep it for one call."""
    is_float = all(map(_is_float, layers))
    if not (is_float or all(map(_is_packed, layers))):
        return None
    weights = [layer.weight if is_float else layer._packed("_weight") for layer in layers]
    biases, outputs = (
        [layer.bias if is_float else layer._buffers["bias"] for layer in layers],
        sum(map(out_features, layers)),
    )
    if not _can_move(weights) or len({bias is None for bias in biases}) > 1:
        return None
    bias = None if biases[0] is None else torch.cat(biases, -1)
    if is_float:
        weight = _end_to_end(weights).view(outputs, -1)
        return shadow(layers[0], weight=weight, bias=bias)  # type: ignore[no-any-return]
    layouts = tuple(layer._layouts["_weight"] for layer in layers)
    alike = {layout.changed(out_features=outputs) for layout in layouts}
    layout = alike.pop()
    key = layouts, weights[0].device.type
    if alike or not probed(key, partial(_packs_end_to_end, layers, layout)):
        return None
    return partial(_packed_linear, _end_to_end(weights)[None], layout.integers(), bias)
