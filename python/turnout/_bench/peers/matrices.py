"""Our weights in the plain layout from which every peer starts."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from turnout._bench.spec import LayerSpec
from turnout._weights.quantized import QuantizedWeight, Weight

# Takes x, logits unless it is to run the router, and the name of a configuration if it has any.
PeerLayer = Callable[[Tensor, Tensor | None, str | None], Tensor]
# The routed experts alone. Takes x, ids, route weights, and the name of a configuration.
RoutedExperts = Callable[[Tensor, Tensor, Tensor, str | None], Tensor]

BLOCK = 128


class Matrices(NamedTuple):
    """The fields are as in a QuantizedWeight."""

    format: str
    codes: Tensor  # [expert, output, input], two inputs to a byte in the 4-bit formats
    scales: Tensor  # Empty for bf16.
    inputs: int
    group_size: int = 0
    zeros: Tensor | None = None
    global_scales: Tensor | None = None
    bias: Tensor | None = None  # [expert, output]

    def dequantize(self) -> Tensor:
        if self.format == "bf16":
            return self.codes.float()
        return QuantizedWeight(
            self.format,
            self.codes,
            self.scales,
            zeros=self.zeros,
            global_scales=self.global_scales,
            group_size=self.group_size,
        ).dequantize()


class Operands(NamedTuple):
    """A copy of a layer's weights."""

    spec: LayerSpec
    gate_up: Matrices
    down: Matrices
    shared: tuple[Matrices, Matrices] | None
    router: Tensor
    router_bias: Tensor | None
    selection_bias: Tensor | None
    shared_gate: Tensor | None


def _padded_size(format: str, size: int) -> int:
    """Peers take grouped scales only in whole blocks. Scales by channel need no padding."""
    return size if format in ("bf16", "fp8", "int8") else -(-size // BLOCK) * BLOCK


def padded_hidden(spec: LayerSpec) -> int:
    return _padded_size(spec.format, spec.shape.hidden)


def _padded(tensor: Tensor, rows: int, columns: int, fill: int) -> Tensor:
    if tensor.shape[1:] == (rows, columns):
        return tensor
    result = tensor.new_full((len(tensor), rows, columns), fill)
    result[:, : tensor.shape[1], : tensor.shape[2]] = tensor
    return result


def _pad(weight: Weight, bias: Tensor | None) -> Matrices:
    """The padding has the value zero."""
    if isinstance(weight, Tensor):
        return Matrices(
            "bf16", weight, weight.new_empty(len(weight), 0), weight.shape[-1], bias=bias
        )
    outputs, inputs = (_padded_size(weight.format, size) for size in weight.shape[1:])
    code_columns, zero, scale_rows, scale_columns, one = {
        "int4": (inputs // 2, 0x88, outputs, inputs // (weight.group_size or inputs), 1),
        "mxfp4": (inputs // 2, 0, outputs, inputs // 32, 127),
        "nvfp4": (inputs // 2, 0, outputs, inputs // 16, 1),
        "fp8_block": (inputs, 0, outputs // BLOCK, inputs // BLOCK, 1),
        "fp8": (inputs, 0, outputs, 1, 1),
        "int8": (inputs, 0, outputs, 1, 1),
    }[weight.format]
    return Matrices(
        weight.format,
        _padded(weight.codes, outputs, code_columns, zero),
        _padded(weight.scales, scale_rows, scale_columns, one),
        inputs,
        weight.group_size,
        None if weight.zeros is None else _padded(weight.zeros, scale_rows, scale_columns, 8),
        weight.global_scales,
        None if bias is None else functional.pad(bias, (0, outputs - bias.shape[1])),
    )


def stack(weights: Mapping[str, Weight], biases: Mapping[str, Tensor], *names: str) -> Matrices:
    """A new copy of the named projections, with the outputs of each after those of the last."""
    parts = [_pad(weights[name], biases.get(f"{name}_bias")) for name in names]

    def joined(tensors: list[Tensor | None]) -> Tensor | None:
        present = [tensor for tensor in tensors if tensor is not None]
        return torch.cat(present, dim=1) if present else None

    return parts[0]._replace(
        codes=torch.cat([part.codes for part in parts], dim=1),
        scales=torch.cat([part.scales for part in parts], dim=1),
        zeros=joined([part.zeros for part in parts]),
        bias=joined([part.bias for part in parts]),
    )
