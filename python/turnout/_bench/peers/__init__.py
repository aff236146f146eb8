"""Other libraries' layers, run on the same codes, scales and inputs as ours if they import."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor
from torch.nn import functional

from turnout._bench import timing
from turnout._bench.peers import colonels, deepgemm, humming, marlin, sonicmoe, triton, vllm
from turnout._bench.peers.matrices import Operands, PeerLayer, padded_hidden, stack
from turnout._bench.peers.serving import serving
from turnout._bench.spec import LayerSpec
from turnout._bench.weights import LayerWeights
from turnout._bench.workload import Layer, Workload


@dataclass(frozen=True)
class Peer:
    pairs: tuple[tuple[str, str], ...]  # (format, compute)
    load: Callable[[], str]  # Imports it, and returns its version.
    prepare: Callable[[Operands], PeerLayer]
    # The configurations to try for a number of tokens. Without any, the peer chooses its own.
    configs: Callable[[LayerSpec, int], list[str]] = lambda spec, tokens: []
    device_type: str = "cuda"


_EIGHT_BIT = (("fp8_block", "fp8"), ("fp8", "fp8"), ("int8", "int8"))
_FOUR_BIT = (("int4", "bf16"), ("mxfp4", "bf16"), ("nvfp4", "bf16"))

PEERS = {
    "vllm-triton": Peer(
        (("bf16", "bf16"), *_EIGHT_BIT), vllm.load, serving(triton.prepare), triton.configs
    ),
    "vllm-marlin": Peer(_FOUR_BIT, vllm.load, serving(marlin.prepare)),
    "deepgemm": Peer((("fp8_block", "fp8"),), deepgemm.load, serving(deepgemm.prepare)),
    "humming": Peer(
        (*_EIGHT_BIT, *_FOUR_BIT, ("int4", "fp8")), humming.load, serving(humming.prepare)
    ),
    "flashinfer-colonels": Peer(
        (("bf16", "bf16"), ("fp8_block", "fp8")),
        colonels.load,
        serving(colonels.prepare),
        colonels.configs,
    ),
    "sonicmoe": Peer((("bf16", "bf16"),), sonicmoe.load, sonicmoe.prepare),
}


def _operands_of(weights: LayerWeights) -> Operands:
    spec, shared = weights.spec, weights.shared
    padding = 0, padded_hidden(spec) - spec.shape.hidden
    return Operands(
        spec,
        stack(weights.routed, weights.biases, "gate", "up"),
        stack(weights.routed, weights.biases, "down"),
        (stack(shared, {}, "gate", "up"), stack(shared, {}, "down")) if shared else None,
        functional.pad(weights.router, padding),
        weights.router_bias,
        weights.selection_bias,
        None if weights.shared_gate is None else functional.pad(weights.shared_gate, padding),
    )


def calls(
    name: str, config: str | None, weights: LayerWeights, workload: Workload, copies: list[Layer]
) -> list[timing.Call]:
    """As `Workload.calls`. The input is padded as the peer's weights are, before the timing."""
    hidden = weights.spec.shape.hidden
    if not weights.spec.shape.gated:
        raise ValueError("this peer is run only on gated experts")

    def make() -> Layer:
        layer = PEERS[name].prepare(_operands_of(weights))

        def unpadded(x: Tensor, logits: Tensor | None, config: str | None) -> Tensor:
            return layer(x, logits, config)[:, :hidden]

        return unpadded

    if padding := padded_hidden(weights.spec) - hidden:
        workload = replace(workload, x=functional.pad(workload.x, (0, padding)))
    made: list[Layer] = list(workload.calls(copies, make))
    return [partial(call, config=config) for call in made]
