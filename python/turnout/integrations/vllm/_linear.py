"""The method for vLLM's quantized dense layers."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    LinearMethodBase,
    QKVParallelLinear,
    RowParallelLinear,
)

from turnout._checkpoint import CheckpointError
from turnout._formats import FIELDS
from turnout._linear import linear
from turnout._packed import prepack
from turnout._parallel.split import input_step, output_step, take_inputs, take_outputs
from turnout._quantized import QuantizedWeight
from turnout._spec import as_stack, spec_of
from turnout.integrations._projection import Projection
from turnout.integrations.vllm._inbox import SUFFIXES, Source

Shards = tuple[int, ...]  # The parts of a merged layer that one stored matrix holds.


def _widened(part: range, step: int, size: int) -> range:
    return range(part.start - part.start % step, min(part.stop + -part.stop % step, size))


def _keep_inputs(projection: Projection, part: range) -> Projection:
    """Keeps whole groups. In the new `order`, `len(part)` stands for an input of zero."""
    order, size = projection.order, projection.weight.shape[-1]
    if len(part) == size:
        return projection
    if order is None:  # With act-order, a rank's inputs lie in every group.
        columns = _widened(part, input_step(projection.weight), size)
        projection = replace(projection, weight=take_inputs(projection.weight, columns))
        if columns == part:
            return projection
        order = torch.tensor(columns)
    foreign = (order < part.start) | (order >= part.stop)
    return replace(projection, order=(order - part.start).masked_fill(foreign, len(part)))


def _joined(first: Projection, second: Projection) -> Projection | None:
    """One matrix with the outputs of both, if that changes no value."""
    a, b = first.weight, second.weight
    if not (isinstance(a, QuantizedWeight) and isinstance(b, QuantizedWeight)):
        return None
    specs = [spec_of(as_stack("weight", w))._replace(out_features=0) for w in (a, b)]
    if specs[0] != specs[1] or first.compute != second.compute or a.shape[0] % output_step(a):
        return None
    for mine, other in (
        (first.order, second.order),
        (first.input_scale, second.input_scale),
        (a.global_scales, b.global_scales),
    ):
        if mine is not other and (mine is None or other is None or not torch.equal(mine, other)):
            return None
    fields: dict[str, Any] = {}
    for name in a._tensors().keys() & FIELDS[:3]:
        rows = [getattr(w, name) for w in (a, b)]
        if name != "codes" and specs[0].per_tensor:
            rows = [each.expand(w.shape[0], 1) for each, w in zip(rows, (a, b), strict=True)]
        fields[name] = torch.cat(rows)
    return replace(first, weight=replace(a, **fields))


class _Product(nn.Module):
    """Consecutive outputs of a layer, from one packed matrix."""

    def __init__(self, projection: Projection, outputs: slice, device: torch.device) -> None:
        super().__init__()
        self.packed, self.outputs = prepack(projection.weight, projection.compute, device), outputs
        order, scale = projection.order, projection.input_scale
        self.order = None if order is None else order.to(device)
        self.scale = None if scale is None else scale.to(device)

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.order is not None:
            x = nn.functional.pad(x, (0, 1)).index_select(-1, self.order)
        return linear(x, self.packed, bias, static_scales=self.scale)[..., self.outputs]


class TurnoutLinearMethod(LinearMethodBase):
    def __init__(self, source: Source, stems: Sequence[str]) -> None:
        self._source, self._stems = source, stems
        self._tensors: dict[Shards, dict[str, Tensor]] = defaultdict(dict)

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        *_: Any,
        **__: Any,
    ) -> None:
        self._inputs, self._outputs = input_size_per_partition, list(output_partition_sizes)
        for suffix in SUFFIXES:
            loader = functools.partial(self._receive, suffix)
            self._source.add_parameter(layer, suffix, suffix, loader)
        if not hasattr(layer, "input_size_per_partition"):  # Attention asks for it, to dequantize.
            layer.input_size_per_partition = input_size_per_partition

    def _receive(
        self, suffix: str, param: Tensor, loaded_weight: Tensor, shard: Any = None
    ) -> None:
        if shard is None:
            shard = tuple(range(len(self._outputs)))
        elif not isinstance(shard, tuple):
            shard = ({"q": 0, "k": 1, "v": 2}.get(shard, shard),)
        self._tensors[shard][suffix] = loaded_weight.cpu()

    def _place(self, layer: Any, shard: int) -> tuple[int, int]:
        """A part's outputs in the checkpoint, and the first that this rank has."""
        size = self._outputs[shard]
        if not isinstance(layer, ColumnParallelLinear):
            return size, 0
        copies = layer.num_kv_head_replicas if shard and isinstance(layer, QKVParallelLinear) else 1
        return size * layer.tp_size // copies, size * (layer.tp_rank // copies)

    def _pieces(
        self, layer: Any, shards: Shards, device: torch.device
    ) -> list[tuple[Projection, range]]:
        """For each of `shards`, whole blocks of rows, and which of those rows are the rank's."""
        places = [self._place(layer, shard) for shard in shards]
        outputs = sum(size for size, _ in places)
        is_named = len(shards) == 1 and len(self._stems) == len(self._outputs)
        stem = self._stems[shards[0]] if is_named else layer.prefix
        shape = outputs, layer.input_size
        whole = self._source.decode(stem, self._tensors[shards], shape, device, layer.params_dtype)
        first = layer.tp_rank * self._inputs if isinstance(layer, RowParallelLinear) else 0
        whole = _keep_inputs(whole, range(first, first + self._inputs))
        pieces, offset = [], 0
        for shard, (size, start) in zip(shards, places, strict=True):
            wanted = range(offset + start, offset + start + self._outputs[shard])
            rows = range(wanted.start - wanted.start % output_step(whole.weight), wanted.stop)
            piece = replace(whole, weight=take_outputs(whole.weight, rows))
            pieces.append((piece, range(wanted.start - rows.start, len(rows))))
            offset += size
        return pieces

    def process_weights_after_loading(self, layer: Any) -> None:
        device, stored = layer.weight.device, sorted(self._tensors)
        if [shard for shards in stored for shard in shards] != list(range(len(self._outputs))):
            raise CheckpointError(
                f"{self._source.model}: {layer.prefix} has {len(self._outputs)} parts, but weights "
                f"came for {stored}; check the files with `turnout verify`"
            )
        merged: list[tuple[Projection, int]] = []  # With the first row that counts.
        for shards in stored:
            for piece, rows in self._pieces(layer, shards, device):
                if merged and not rows.start and (both := _joined(merged[-1][0], piece)):
                    merged[-1] = both, merged[-1][1]
                else:
                    merged.append((piece, rows.start))
        layer.turnout = nn.ModuleList(
            _Product(p, slice(start, None), device) for p, start in merged
        )
        self._tensors.clear()

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Any:
        products = layer.turnout
        if len(products) == 1 and not products[0].outputs.start:
            return products[0](x, bias)
        y = torch.cat([product(x, None) for product in products], dim=-1)
        return y if bias is None else y + bias
