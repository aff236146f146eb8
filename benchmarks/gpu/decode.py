"""Times one decoding step of a model with Qwen3-30B-A3B's layers, beside stock transformers.

python benchmarks/gpu/decode.py [--layers 4] [--batch 1 --batch 16] [--device cpu --small]

Weights are random. A step is the whole forward pass with a static cache, from token ids to logits.
On a GPU it is captured in a CUDA graph. Each row's logits are compared with those of stock
transformers on the same weights, dequantized, and the command fails if they are too far apart.
"""

from __future__ import annotations

import argparse
import copy
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

import turnout
from turnout._bench.timing import time_calls
from turnout._checkpoint.projection import Projection
from turnout._model.packing import activation_of, install, pack_experts
from turnout._model.sites import Expert, Site, find_sites

QWEN3_30B = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "norm_topk_prob": True,
    "vocab_size": 4096,  # The real head would weigh as much in 4 layers as 12 heads do in 48.
}
SMALL = {"hidden_size": 256, "moe_intermediate_size": 128, "num_experts": 16}
CONTEXT = 128
# Format, compute, and the kernels' allowed error as in docs/formats.md.
ROWS = (("bf16", None, 0.015), ("fp8", "fp8", 0.11), ("int4", None, 0.015))


class Step:
    """Decodes one token for each sequence, after the same CONTEXT tokens at every call."""

    def __init__(self, model: Any, batch: int) -> None:
        config, device = model.config, model.device
        random = torch.Generator(device).manual_seed(batch)
        self.model = model
        self.ids = torch.randint(config.vocab_size, (batch, 1), generator=random, device=device)
        self.position = torch.full((batch, 1), CONTEXT, device=device)
        self.mask = torch.ones(batch, 1, 1, CONTEXT + 1, dtype=torch.bool, device=device)
        self.cache = transformers.StaticCache(config=config, max_cache_len=CONTEXT + 1)
        shape = 2, batch, config.num_key_value_heads, CONTEXT, config.head_dim
        for layer in range(config.num_hidden_layers):
            keys, values = torch.randn(shape, generator=random, device=device, dtype=model.dtype)
            self.cache.update(keys, values, layer)

    def __call__(self) -> Tensor:
        layer: Any
        for layer in self.cache.layers:
            layer.cumulative_length.fill_(CONTEXT)
        logits: Tensor = self.model(
            input_ids=self.ids,
            position_ids=self.position,
            attention_mask=self.mask,
            past_key_values=self.cache,
        ).logits
        return logits


def _experts_of(site: Site, format: str, compute: str | None, index: int) -> Expert:
    expert = site.expert(index)
    if format == "bf16":
        return expert
    return {
        role: Projection(turnout.quantize(p.weight, format), compute=compute)  # type: ignore[arg-type]
        for role, p in expert.items()
    }


def on_turnout(stock: Any, format: str, compute: str | None) -> tuple[Any, Any]:
    """The model with packed experts, and a stock one with their dequantized weights."""
    model, reference = copy.deepcopy(stock), copy.deepcopy(stock)
    for site in find_sites(model):
        read = partial(_experts_of, site, format, compute)
        experts = pack_experts(site, activation_of(site), read, range(site.count), model.device)
        install(model, site, experts)
    for site in find_sites(reference) if format != "bf16" else ():
        for weight in site.module.parameters():
            weight.copy_(turnout.quantize(weight, format).dequantize())
    return model, reference


def follow_routes(model: Any, reference: Any) -> list[Any]:
    """Gives `reference` the routes of `model`'s last call: rounding could choose other experts."""
    routes: dict[str, tuple[Tensor, ...]] = {}

    def record(path: str, _: Any, inputs: tuple[Tensor, ...]) -> None:
        routes[path] = inputs[1:]

    def replay(path: str, _: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return inputs[0], *routes[path]

    return [
        each.get_submodule(site.path).register_forward_pre_hook(partial(hook, site.path))
        for site in find_sites(reference)
        for each, hook in ((model, record), (reference, replay))
    ]


def measure(model: Any, reference: Any, batch: int) -> tuple[float, float]:
    """Microseconds a step, and the worst sequence's relative error in the timed step's logits."""
    step = Step(model, batch)
    microseconds, (found,) = time_calls([step], model.device, flush=True)
    hooks = follow_routes(model, reference)
    step()
    expected = Step(reference, batch)().float()
    for hook in hooks:
        hook.remove()
    return microseconds, float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def contenders(stock: Any) -> Iterator[tuple[str, Callable[[], tuple[Any, Any]], float]]:
    def as_stock(implementation: str) -> tuple[Any, Any]:
        model = copy.deepcopy(stock)
        model.set_experts_implementation(implementation)
        return model, stock

    for format, compute, tolerance in ROWS:
        yield f"turnout {format}", partial(on_turnout, stock, format, compute), tolerance
    for implementation in ("batched_mm", "grouped_mm"):
        yield f"transformers {implementation}", partial(as_stock, implementation), ROWS[0][2]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--batch", type=int, action="append", help="1 and 16 by default")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--small", action="store_true", help="narrow layers, for a quick check")
    options = parser.parse_args()
    device = torch.empty(0, device=options.device).device
    fields: dict[str, Any] = QWEN3_30B | (SMALL if options.small else {})
    config = transformers.Qwen3MoeConfig(num_hidden_layers=options.layers, **fields)
    torch.manual_seed(0)
    with device:
        stock = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation="eager"
        ).eval()
    name = f"{torch.cuda.get_device_name(device)}, CUDA graphs" if device.type == "cuda" else "CPU"
    print(f"{name}; {options.layers} layers; transformers {transformers.__version__}")
    print(f"{'experts':<26}{'batch':>6}{'us a step':>12}{'error':>8}")
    wrong = []
    for label, build, tolerance in contenders(stock):
        model, reference = build()
        for batch in options.batch or (1, 16):
            microseconds, error = measure(model, reference, batch)
            print(f"{label:<26}{batch:>6}{microseconds:>12.1f}{error:>8.2%}", flush=True)
            # The layers' errors are independent, and attention's rounding counts as one more.
            if not error <= tolerance * (options.layers + 1) ** 0.5:
                wrong.append(f"{label} at batch {batch}")
    if wrong:
        sys.exit(f"error: wrong logits from {', '.join(wrong)}")


if __name__ == "__main__":
    main()
