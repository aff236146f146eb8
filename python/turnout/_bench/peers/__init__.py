"""Other libraries' layers, run on the same codes, scales and inputs as ours if they import."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from turnout._bench.catalog import Shape
from turnout._bench.peers import deepgemm, humming, vllm
from turnout._bench.peers.matrices import Layer, Matrices, padded_size, stack
from turnout._weights.quantized import Weight


@dataclass(frozen=True)
class Peer:
    pairs: tuple[tuple[str, str], ...]  # (format, compute)
    load: Callable[[], str]  # Imports it, and returns its version.
    prepare: Callable[[Matrices, Matrices, str], Layer]  # From gate and up, down, and compute.
    device_type: str = "cuda"


_EIGHT_BIT = (("fp8_block", "fp8"), ("fp8", "fp8"), ("int8", "int8"))
_FOUR_BIT = (("int4", "bf16"), ("mxfp4", "bf16"))

PEERS = {
    "vllm-triton": Peer((("bf16", "bf16"), *_EIGHT_BIT), vllm.load, vllm.prepare_triton),
    "vllm-marlin": Peer(_FOUR_BIT, vllm.load, vllm.prepare_marlin),
    "deepgemm": Peer((("fp8_block", "fp8"),), deepgemm.load, deepgemm.prepare),
    "humming": Peer((*_EIGHT_BIT, *_FOUR_BIT, ("int4", "fp8")), humming.load, humming.prepare),
}


def prepare(
    name: str, shape: Shape, weights: Mapping[str, Weight], compute: str, x: Tensor
) -> tuple[Tensor, Callable[[], Callable[..., Tensor]]]:
    """`x` padded as the peer's weights are, and what makes one more copy of the peer's layer."""
    if not shape.gated:
        raise ValueError("this peer is run only on gated experts")

    def make() -> Callable[..., Tensor]:
        gate_up = stack(weights["gate"], weights["up"])
        layer = PEERS[name].prepare(gate_up, stack(weights["down"]), compute)
        return lambda x, logits: layer(x, logits, shape.top_k)[:, : shape.hidden]

    hidden = shape.hidden if isinstance(weights["up"], Tensor) else padded_size(shape.hidden)
    return functional.pad(x, (0, hidden - shape.hidden)), make
