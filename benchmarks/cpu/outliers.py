"""What INT8 activations add to a layer's error when a few channels are large, beside ggml's Q4_0.

    benchmarks/cpu/build_peers.sh
    python benchmarks/cpu/outliers.py

Both sides get the same INT4 codes and scales, and float32 tokens. The error is the mean over tokens
of a row's relative distance from FP64. As in trained models, a large channel has small weights:
here they round to zero, so that it adds to the error and not to the output.
"""

from __future__ import annotations

import argparse
from contextlib import ExitStack
from pathlib import Path

import torch
from compare import Peers
from torch import Tensor

import turnout
from turnout import _native, _reference
from turnout._bench.spec import Shape
from turnout._bench.weights import FloatWeights

SHAPE = Shape(8, 2, 2048, 768)
TOKENS = 512
# How many channels are large, and how many times as large as the others.
OUTLIERS = ((0, 1), (1, 16), (1, 128), (8, 128), (1, 10_000))


def random_codes(outputs: int, inputs: int) -> Tensor:
    """Every 32 inputs have a -8, from which ggml finds their scale again."""
    codes = (torch.randn(SHAPE.experts, outputs, inputs) * 2.5).round().clamp(-7, 7)
    codes[..., 31::32] = -8
    return codes


def as_int4(values: Tensor, scale: float) -> turnout.QuantizedWeight:
    codes = (values.float() / scale + 8).to(torch.uint8)
    scales = torch.full((*codes.shape[:2], codes.shape[2] // 128), scale)
    packed = codes[..., ::2] | codes[..., 1::2] << 4
    return turnout.QuantizedWeight("int4", packed, scales, group_size=128)


def errors(peers: Peers, count: int, size: float) -> list[float]:
    scale, large = 2.0**-7, torch.arange(count) * 256 + 77
    gate_up = random_codes(2 * SHAPE.inner, SHAPE.hidden).index_fill(2, large, 0)
    down = random_codes(SHAPE.hidden, SHAPE.inner)
    weights = FloatWeights(SHAPE, (gate_up * scale).bfloat16(), (down * scale).bfloat16())
    x, logits = torch.randn(TOKENS, SHAPE.hidden), torch.randn(TOKENS, SHAPE.experts)
    x[:, large] *= size
    floats, routes = weights.projections(), _reference.route(logits, SHAPE.top_k)
    expected = _reference.Experts(floats["up"], floats["down"], floats["gate"])(x, *routes)
    up, down_codes, gate = (as_int4(floats[name], scale) for name in ("up", "down", "gate"))
    blocks = {role: peers.quantize(weight, "Q4_0") for role, weight in floats.items()}
    with ExitStack() as stack:
        outputs = [
            next(peers.sides(SHAPE, blocks, "Q4_0", stack)).run(x, logits).view(x.shape).clone()
        ]
    for compute in ("int8_group", "int8"):
        experts = turnout.Experts(up, down_codes, gate, compute=compute)
        outputs.append(experts(x, *turnout.route(logits, SHAPE.top_k)))
    return [_reference.row_errors(each, expected).mean().item() for each in outputs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peers", type=Path, default=Path(__file__).parents[2] / "build/peers")
    peers = Peers(parser.parse_args().peers)
    torch.manual_seed(0)
    print(_native.describe("cpu"))
    print("\n| large channels | ggml Q4_0 | int8_group | int8 |\n" + "|---" * 4 + "|")
    for count, size in OUTLIERS:
        cells = " | ".join(f"{error:.3%}" for error in errors(peers, count, size))
        print(f"| {f'{count}, {size:,} times' if count else 'none'} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
