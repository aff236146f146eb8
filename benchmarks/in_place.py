"""Times transformers' experts read in place beside the same experts packed, taking turns.

    python benchmarks/in_place.py [--device cpu] [--dtype float16] [--tokens 1 64 512]

Both sides are the modules that a model calls: one with experts_implementation="turnout", and one
from `replace_experts`. Their outputs must agree in every row. Each keeps its best round. Weights
come from memory, not from a cache; on a GPU, calls are replayed in a CUDA graph.
"""

from __future__ import annotations

import argparse
import copy
import functools
import math
import time
from typing import Any

import torch
import transformers
from torch import nn

from turnout import _native, _reference
from turnout._base.devices import default_device
from turnout._bench import timing
from turnout._bench.catalog import find_shape
from turnout._bench.spec import Shape
from turnout._model.sites import find_sites
from turnout.integrations.transformers import replace_experts

TRANSPOSED = "transposed"  # Qwen3's experts in Aria's layout: inputs first, and gate before up.
# The shape that is timed, and a family that has its layout.
LAYERS = {
    "qwen3-30b-a3b": "qwen3_moe",
    "granite-1b-a400m": "qwen3_moe",
    "deepseek-v3-tp8": "qwen3_moe",
    "mixtral-8x7b": "qwen3_moe",
    "gpt-oss-20b": "gpt_oss",  # Transposed, with gate and up in turns, and biases.
    "64x6x2560x1664": TRANSPOSED,
}


def stock_experts(family: str, shape: Shape, dtype: torch.dtype, device: torch.device) -> Any:
    sizes = dict.fromkeys(("num_experts", "num_local_experts", "moe_num_experts"), shape.experts)
    sizes |= dict.fromkeys(("intermediate_size", "moe_intermediate_size"), shape.inner)
    config = transformers.AutoConfig.for_model(
        "qwen3_moe" if family == TRANSPOSED else family,
        hidden_size=shape.hidden,
        num_hidden_layers=1,
        **sizes,
    )
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(
            config, dtype=dtype, experts_implementation="turnout"
        )
    experts = find_sites(model)[0].module.to_empty(device=device).requires_grad_(False)
    if family == TRANSPOSED:
        experts.is_transposed = True
    for weight in experts.parameters():
        if family == TRANSPOSED:
            weight.data = weight.data.view(-1, weight.shape[2], weight.shape[1])
        weight.copy_(torch.randn(weight.shape[1:], device=device) * shape.hidden**-0.5)
    return experts


def microseconds(calls: list[timing.Call], device: torch.device) -> float:
    if device.type == "cuda":
        return timing.time_calls(calls, device)[0]
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    start = clock()
    for call in calls:
        call()
    return (clock() - start) / len(calls) * 1e6


def compare(stock: Any, shape: Shape, sizes: list[int], rounds: int) -> list[str]:
    weight = stock.down_proj
    device, layer_bytes = weight.device, sum(each.nbytes for each in stock.parameters())
    count = math.ceil(5 * timing.cache_bytes(device) / layer_bytes)
    copies = [stock] + [copy.deepcopy(stock) for _ in range(count - 1)]
    sides = copies, [replace_experts(nn.Sequential(each))[0] for each in copies]
    cells = []
    for tokens in sizes:
        x = torch.randn(tokens, shape.hidden, device=device).to(weight.dtype)
        calls = count * (32 if tokens == 1 else 4 if device.type == "cuda" else 1)
        scores = torch.rand(calls, tokens, shape.experts, device=device).topk(shape.top_k)
        routes = list(zip(scores.indices, scores.values, strict=True))
        ours, packed = (side[0](x, *routes[0]) for side in sides)
        if _reference.row_errors(ours, packed.double()).max() > 0.004:
            raise SystemExit(f"the two outputs differ at {tokens} tokens")
        best = [math.inf, math.inf]
        for _ in range(rounds):
            for index, side in enumerate(sides):
                each = [functools.partial(side[i % count], x, *routes[i]) for i in range(calls)]
                best[index] = min(best[index], microseconds(list(each), device))
        cells.append(f"{best[0]:,.1f} / {best[1]:,.1f} = {best[0] / best[1]:.2f}")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", nargs="+", default=list(LAYERS), choices=list(LAYERS))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 64, 512])
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--device", type=torch.device)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    device = options.device or default_device()
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    print(f"{_native.describe(device)}; {options.dtype}; µs in place / packed, by tokens\n")
    print("| layer |", " | ".join(map(str, options.tokens)), "|")
    print("|---" * (1 + len(options.tokens)) + "|")
    for model in options.model:
        shape = find_shape(model)
        stock = stock_experts(LAYERS[model], shape, getattr(torch, options.dtype), device)
        cells = compare(stock, shape, options.tokens, options.rounds)
        print(f"| {model} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
