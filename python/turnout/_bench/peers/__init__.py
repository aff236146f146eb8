"""Other libraries' layers, run on the same codes, scales and inputs as ours if they import."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from turnout._bench import timing
from turnout._bench.peers import deepgemm, humming, vllm
from turnout._bench.peers.matrices import Layer, Matrices, stack
from turnout._bench.weights import FormatWeights
from turnout._bench.workload import Workload


@dataclass(frozen=True)
class Peer:
    pairs: tuple[tuple[str, str], ...]  # (format, compute)
    load: Callable[[], str]  # Imports it, and returns its version.
    prepare: Callable[[Matrices, Matrices, str], Layer]  # From gate and up, down, and compute.
    # A library of bare products leaves routing, packing and combining to vLLM, or else to torch.
    needs_glue: bool = False
    device_type: str = "cuda"


_EIGHT_BIT = (("fp8_block", "fp8"), ("fp8", "fp8"), ("int8", "int8"))
_FOUR_BIT = (("int4", "bf16"), ("mxfp4", "bf16"))

PEERS = {
    "vllm-triton": Peer((("bf16", "bf16"), *_EIGHT_BIT), vllm.load, vllm.prepare_triton),
    "vllm-marlin": Peer(_FOUR_BIT, vllm.load, vllm.prepare_marlin),
    "deepgemm": Peer((("fp8_block", "fp8"),), deepgemm.load, deepgemm.prepare, needs_glue=True),
    "humming": Peer(
        (*_EIGHT_BIT, *_FOUR_BIT, ("int4", "fp8")), humming.load, humming.prepare, needs_glue=True
    ),
}


def impl_name(name: str) -> str:
    """A peer on torch's slower glue says so, lest that time be taken for its best."""
    return f"{name}+torch" if PEERS[name].needs_glue and not vllm.is_usable() else name


class Copies:
    """One peer's layers for one format and compute type: as many as a cold cache needs."""

    def __init__(self, name: str) -> None:
        self._peer = PEERS[name]
        self._layers: list[Layer] = []
        self._padded_hidden = 0

    def calls(self, weights: FormatWeights, compute: str, workload: Workload) -> list[timing.Call]:
        """One call for each of the workload's routings, taking the copies in turn."""
        shape, bytes_hit = weights.shape, workload.experts_hit * weights.expert_bytes
        if not shape.gated:
            raise ValueError("this peer is run only on gated experts")
        count = timing.copies_for_cold_cache(workload.x.device, bytes_hit, len(workload.logits))
        while len(self._layers) < count:
            gate_up = stack(weights.parts["gate"], weights.parts["up"])
            self._layers.append(self._peer.prepare(gate_up, stack(weights.parts["down"]), compute))
            self._padded_hidden = gate_up.inputs
        x = functional.pad(workload.x, (0, self._padded_hidden - shape.hidden))

        def call(layer: Layer, logits: Tensor) -> Tensor:
            return layer(x, logits, shape.top_k)[:, : shape.hidden]

        return [
            functools.partial(call, self._layers[index % count], logits)
            for index, logits in enumerate(workload.logits)
        ]
