"""Times `generate` for a model of Qwen3-30B-A3B's sizes, beside stock transformers.

python benchmarks/gpu/decode.py [--batch 1 --batch 16] [--run fused --run compiled] [--small]

Weights are random, and experts are INT4, or BF16 for stock transformers. Options are the defaults.
"tokens/s" counts from the first new token, so it includes the graph's capture, and "whole call"
includes the prompt too. "ready" is the time from the loaded model to the end of a first short call.
The fused model's logits are compared with the plain one's, and the command fails if they differ.
"""

from __future__ import annotations

import argparse
import copy
import statistics
import sys
import time
from typing import Any

import torch
import transformers
from torch import Tensor

import turnout
from turnout._checkpoint.projection import Projection
from turnout._generation.fusing import fuse
from turnout._model.packing import activation_of, install, pack_experts
from turnout._model.sites import Expert, find_sites

QWEN3_30B = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "norm_topk_prob": True,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
}
SMALL = {"hidden_size": 256, "moe_intermediate_size": 128, "num_experts": 16, "vocab_size": 512}
RUNS = ("stock", "plain", "fused", "compiled")
SLOW_TOKENS = 8  # The eager paths are timed on so few.
TOLERANCE = 0.03  # For the median, since rounding may send a token to another expert.


def build(fields: dict[str, Any], layers: int, device: torch.device, packed: bool) -> Any:
    """As `from_pretrained(fuse=False)` leaves a model. All layers have equal experts."""
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(num_hidden_layers=1, **fields)
    with device:
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # Were the embeddings small, all tokens would soon be alike, and choose the same few experts.
    model.get_input_embeddings().weight.normal_(0, 4)
    (site,) = find_sites(model)

    def read(index: int) -> Expert:
        pairs = site.expert(index).items()
        return {role: Projection(turnout.quantize(p.weight, "int4")) for role, p in pairs}  # type: ignore[arg-type]

    if packed:
        model.set_experts_implementation("eager")
        install(
            model, site, pack_experts(site, activation_of(site), read, range(site.count), device)
        )
    for index in range(1, layers):
        layer = copy.deepcopy(model.model.layers[0], {id(model.config): model.config})
        layer.self_attn.layer_idx = index
        for name, weight in layer.named_parameters():
            if weight.dim() == 2 and "experts" not in name:
                weight.normal_(0, config.initializer_range)
        model.model.layers.append(layer)
    model.config.num_hidden_layers = layers
    return model.eval().requires_grad_(False)


def prompts(model: Any, batch: int, length: int) -> Tensor:
    random = torch.Generator().manual_seed(batch)
    return torch.randint(model.config.vocab_size, (batch, length), generator=random).to(
        model.device
    )


def seconds(model: Any, ids: Tensor, tokens: int) -> float:
    start = time.perf_counter()
    written = model.generate(ids, max_new_tokens=tokens).cpu()
    assert written.shape[1] == ids.shape[1] + tokens
    return time.perf_counter() - start


def check(model: Any, ids: Tensor) -> tuple[float, float]:
    """The median error of decoding's logits, and the experts that a layer reads in a step."""
    options = {"output_logits": True, "return_dict_in_generate": True}
    written = model.generate(ids, max_new_tokens=SLOW_TOKENS, **options)
    # One pass over the whole text, which for router logits runs the stock blocks.
    plain = model(written.sequences[:, :-1], output_router_logits=True, logits_to_keep=SLOW_TOKENS)
    found, expected = torch.stack(written.logits, 1), plain.logits.float()
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
    last = [each.view(len(ids), -1, each.shape[-1])[:, -1] for each in plain.router_logits]
    chosen = (each.topk(model.config.num_experts_per_tok).indices.unique() for each in last)
    return float(errors[:, 1:].median()), statistics.mean(map(len, chosen))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--batch", type=int, action="append", help="1 and 16 by default")
    parser.add_argument("--prompt", type=int, default=128, help="tokens of each prompt")
    parser.add_argument("--tokens", type=int, default=256, help="new tokens of each sequence")
    parser.add_argument("--run", choices=RUNS, action="append", help="all by default")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--small", action="store_true", help="narrow layers, for a quick check")
    options = parser.parse_args()
    device = torch.empty(0, device=options.device).device
    fields = QWEN3_30B | (SMALL if options.small else {})
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{name}; {options.layers} layers; {versions}")
    print(f"{'run':<10}{'batch':>6}{'tokens/s':>10}{'ready, s':>10}  whole call   error  experts")
    wrong = []
    for run in options.run or RUNS[: 4 if device.type == "cuda" else 3]:
        model = build(fields, options.layers, device, packed=run != "stock")
        start = time.perf_counter()
        if is_fused := run in ("fused", "compiled"):
            fuse(model, compile=run == "compiled")
        for batch in options.batch or (1, 16):
            ids = prompts(model, batch, options.prompt)
            seconds(model, ids, 4)
            ready, checks = time.perf_counter() - start, ""
            tokens = options.tokens if is_fused else SLOW_TOKENS
            first, whole = (
                statistics.median(seconds(model, ids, count) for _ in range(3))
                for count in (1, tokens)
            )
            speed = batch * (tokens - 1) / (whole - first)
            if is_fused:
                error, experts = check(model, ids)
                checks = f"{batch * tokens / whole:>12.1f}{error:>8.2%}{experts:>9.1f}"
                if not error < TOLERANCE:
                    wrong.append(f"{run} at batch {batch}")
            print(f"{run:<10}{batch:>6}{speed:>10.1f}{ready:>10.1f}{checks}", flush=True)
            start = time.perf_counter()
        del model
    if wrong:
        sys.exit(f"error: wrong logits from {', '.join(wrong)}")


if __name__ == "__main__":
    main()
