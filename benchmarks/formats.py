"""Prints each format's size, and the error that it and each compute type add to one layer.

python benchmarks/formats.py [--model M] [--device D]
"""

from __future__ import annotations

import argparse
from typing import Any

import torch

import turnout
from turnout import _reference
from turnout._bench import catalog
from turnout._bench.cases import device_name
from turnout._bench.weights import random_weights
from turnout._cli.bench import parse_device

TOKENS = 256
VARIANTS: list[tuple[str, dict[str, Any]]] = [
    ("bf16", {}),
    ("int8", {}),
    ("int8", {"group_size": 128}),
    ("fp8", {}),
    ("fp8_block", {}),
    ("int4", {}),
    ("int4", {"group_size": 32}),
    ("int4", {"symmetric": False}),
    ("int4", {"group_size": 32, "symmetric": False}),
    ("nvfp4", {}),
    ("mxfp4", {}),
]


def worst_row(parts: dict[str, Any], compute: str | None, inputs: Any, expected: Any) -> str:
    try:
        experts = turnout.Experts(**parts, compute=compute)
    except ValueError:  # The format does not take this compute type.
        return "-"
    return f"{_reference.row_errors(experts(*inputs), expected).max():.2%}"


def main() -> None:
    parser = argparse.ArgumentParser(description="Size and error of each format.")
    parser.add_argument("--model", default="8x2x2048x768", help="as in turnout bench")
    parser.add_argument("--device")
    options = parser.parse_args()
    device, shape = parse_device(options.device), catalog.find_shape(options.model)
    source = random_weights(shape, device).projections()
    torch.manual_seed(1)  # With the weights' seed, tokens would repeat their rows.
    x = torch.randn(TOKENS, shape.hidden).to(device, torch.bfloat16)
    inputs = x, *turnout.route(torch.randn(TOKENS, shape.experts).to(device), shape.top_k)
    original = _reference.Experts(**source)(*inputs)  # type: ignore[arg-type]

    print(f"{options.model} on {device_name(device)}, {TOKENS} tokens\n")
    print("| format | bits a weight | weight error | layer error | 16-bit | `int8` | `fp8` |")
    print("| --- " * 7 + "|")
    for format, settings in VARIANTS:
        parts: dict[str, Any] = {
            name: weight if format == "bf16" else turnout.quantize(weight, format, **settings)
            for name, weight in source.items()
        }
        bits = (
            8 * sum(part.nbytes for part in parts.values()) / shape.expert_weights / shape.experts
        )
        rounded = _reference.row_errors(_reference.matrix(parts["up"], 0), source["up"][0].double())
        expected = _reference.Experts(**parts)(*inputs)
        moved = _reference.row_errors(expected, original)
        label = ", ".join([f"`{format}`", *(f"`{key}={value}`" for key, value in settings.items())])
        kernels = (worst_row(parts, compute, inputs, expected) for compute in (None, "int8", "fp8"))
        figures = f"{bits:.3f}", f"{rounded.mean():.2%}", f"{moved.mean():.2%}", *kernels
        print(f"| {label} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
