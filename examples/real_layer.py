"""Runs one layer of a real model in BF16, INT8 and INT4, and compares it with transformers.

python examples/real_layer.py [--model NAME_OR_FOLDER] [--text FILE] [--save FILE]
"""

from __future__ import annotations

import argparse
import copy
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pretrained
import safetensors.torch
import torch
import transformers
from torch import Tensor

import turnout
from turnout._base.devices import default_device, usable_device
from turnout._base.saving import save_file
from turnout._base.terminal import escape, escaping_output
from turnout._checkpoint.text import read_text

BATCH_SIZES = (1, 8, 64, 512)
SAVED_BYTES = 20_000_000
BF16_TOLERANCE = 0.015


def build(layer: pretrained.Layer, format: str, device: torch.device) -> tuple[turnout.MoE, int]:
    """The layer on Turnout, and the bytes that its experts take."""
    weights: dict[str, Any] = dict(layer.weights)
    if format != "bf16":
        for name in weights.keys() & {"up", "gate", "down"}:
            weights[name] = turnout.quantize(weights[name], format)
    experts = turnout.Experts(**weights, activation=layer.activation, device=device)
    moe = turnout.MoE(layer.router.to(device, torch.bfloat16), experts, **layer.routing)
    return moe, experts.nbytes


def milliseconds(run: Callable[[Tensor], Tensor], x: Tensor) -> float:
    """The median of eager calls, as a model makes them. `turnout bench` is the stricter measure."""
    times: list[float] = []
    while len(times) < 3 or (len(times) < 50 and sum(times) < 0.3):
        start = time.perf_counter()
        run(x)
        if x.is_cuda:
            torch.cuda.synchronize(x.device)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def median_error(y: Tensor, expected: Tensor) -> float:
    """The median, because rounding flips the routing of a few tokens whose scores nearly tie."""
    return float(((y.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


@torch.no_grad()
def compare(layer: pretrained.Layer, device: torch.device) -> dict[str, float]:
    """Prints the table, and returns each line's error."""
    x = layer.x.to(device)[None]
    expected = copy.deepcopy(layer.block).to(device, torch.float32)(x.float())
    original = copy.deepcopy(layer.block).to(device)
    lines: dict[str, tuple[Callable[[Tensor], Tensor], int]] = {
        "transformers bf16": (original, sum(weight.nbytes for weight in layer.weights.values())),
        "turnout bf16": build(layer, "bf16", device),
        "turnout int8": build(layer, "int8", device),
        "turnout int4": build(layer, "int4", device),
    }
    sizes = [size for size in BATCH_SIZES if size <= x.shape[1]]
    print(
        f"\n{'':<18}{'error':>8}{'MB':>8}{'ms for 1':>11}",
        *(f"{n:>8}" for n in sizes[1:]),
        "tokens",
    )
    errors = {}
    for name, (run, nbytes) in lines.items():
        errors[name] = median_error(run(x), expected)
        times = (f"{milliseconds(run, x[:, :size]):>8.3f}" for size in sizes)
        print(f"{name:<18}{errors[name]:>8.2%}{nbytes / 1e6:>8.1f}  ", *times, flush=True)
    print(
        "\nError: the median token's distance from the original layer in float32. For int8 and"
        "\nint4 nearly all of it comes from rounding each weight, with no calibration."
    )
    return errors


def save(layer: pretrained.Layer, path: Path) -> None:
    """Writes the activations and as many experts as fit, for `pytest --real-layer`."""
    per_expert = {"router": layer.router, **layer.weights}
    expert_bytes = sum(tensor[0].nbytes for tensor in per_expert.values())
    kept = min(len(layer.router), (SAVED_BYTES - layer.x.nbytes - 4096) // expert_bytes)
    if kept < 1:
        raise ValueError(f"--save holds {SAVED_BYTES} bytes, and one expert takes {expert_bytes}")
    tensors = {name: tensor[:kept].contiguous() for name, tensor in per_expert.items()}
    routing = layer.routing | {"top_k": min(layer.routing["top_k"], kept)}
    metadata = {
        "about": layer.about,
        "activation": layer.activation,
        "routing": json.dumps(routing),
    }
    data = safetensors.torch.save(tensors | {"x": layer.x.contiguous()}, metadata)
    save_file(path, data, mode=0o600)  # The model and the text may be private.
    print(f"Saved {kept} of {len(layer.router)} experts and {len(layer.x)} activations to {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Run a real model's layer on Turnout.")
    parser.add_argument("--model", help=f"by default {pretrained.DEFAULT_MODEL}")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE")
    parser.add_argument("--device", help="by default a GPU if Turnout runs on it")
    parser.add_argument("--save", type=Path, help="also write the layer to a safetensors file")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    device = usable_device(options.device) if options.device else default_device()
    text = " ".join(read_text(options.text, pretrained.TOKENS).split())
    layer = (
        pretrained.load(options.model, text) if options.model else pretrained.default_layer(text)
    )
    experts, inner, hidden = layer.weights["up"].shape
    print(f"\nUsing {layer.about}")
    print(f"{experts} experts of {hidden} x {inner}, {len(layer.x)} tokens, on {device}")
    if options.save:
        save(layer, options.save)
    if not compare(layer, device)["turnout bf16"] <= BF16_TOLERANCE:
        sys.exit(f"error: in bf16 the layer is further than {BF16_TOLERANCE:.1%} from the original")


if __name__ == "__main__":
    with escaping_output():
        try:
            main()
        except (OSError, ValueError, RuntimeError) as failure:
            sys.exit(f"error: {escape(str(failure), keep=os.linesep)}")
