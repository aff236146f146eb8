"""Takes one layer, and the activations that reach it, out of a pretrained model."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import huggingface_hub
import torch
import transformers
from torch import Tensor

TOKENS = 512
MOST_PIECES = 6


@dataclass
class Layer:
    about: str
    block: torch.nn.Module  # As transformers runs it, from [1, token, hidden] to the same.
    x: Tensor  # [token, hidden]
    router: Tensor  # [expert, hidden]
    weights: dict[str, Tensor]  # The tensors that `turnout.Experts` takes, by name.
    activation: str
    routing: dict[str, Any]  # The options that `turnout.MoE` takes.


def _input_of(block: torch.nn.Module, model: Any, token_ids: Tensor) -> Tensor:
    seen: list[Tensor] = []
    hook = block.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0].clone()))
    with torch.no_grad():
        model(input_ids=token_ids)
    hook.remove()
    return seen[0]


def granite_layer(model: Any, token_ids: Tensor) -> Layer:
    index = len(model.layers) // 2
    block = model.layers[index].block_sparse_moe
    gate, up = block.experts.gate_up_proj.chunk(2, dim=1)
    return Layer(
        f"MoE layer {index}",
        block,
        _input_of(block, model, token_ids),
        next(block.router.parameters()),
        {"up": up, "gate": gate, "down": block.experts.down_proj},
        "silu",
        {"top_k": model.config.num_experts_per_tok},
    )


def switch_layer(model: Any, token_ids: Tensor) -> Layer:
    blocks = [block.layer[-1].mlp for block in model.encoder.block]
    index = next(i for i, block in enumerate(blocks) if hasattr(block, "experts"))
    block = blocks[index]
    block.router.expert_capacity = TOKENS  # Turnout drops no tokens, so the original must not.
    experts = list(block.experts.values())
    return Layer(
        f"the encoder's MoE layer {index}",
        block,
        _input_of(block, model.encoder, token_ids),
        block.router.classifier.weight,
        {
            "up": torch.stack([expert.wi.weight for expert in experts]),
            "down": torch.stack([expert.wo.weight for expert in experts]),
        },
        "relu",
        {"top_k": 1, "renormalize": False},
    )


def _split_dense(
    index: int, block: torch.nn.Module, x: Tensor, activation: str, **dense: Tensor
) -> Layer:
    """Cuts the inner channels into experts. Every token visits all of them, each with weight 1."""
    pieces, weights = math.gcd(len(dense["up"]), MOST_PIECES), {}
    for name, tensor in dense.items():
        if name == "down_bias":
            weights[name] = tensor.float().repeat(pieces, 1) / pieces
        else:
            weights[name] = torch.stack(tensor.chunk(pieces, dim=1 if name == "down" else 0))
    return Layer(
        f"dense layer {index}, split into {pieces} experts whose sum must equal it",
        block,
        x,
        x.new_zeros(pieces, x.shape[1]),
        weights,
        activation,
        {"top_k": pieces, "scale": float(pieces)},
    )


def llama_layer(model: Any, token_ids: Tensor) -> Layer:
    index = len(model.layers) // 2
    mlp = model.layers[index].mlp
    dense = {name: getattr(mlp, f"{name}_proj").weight for name in ("up", "gate", "down")}
    return _split_dense(index, mlp, _input_of(mlp, model, token_ids), "silu", **dense)


def gpt2_layer(model: Any, token_ids: Tensor) -> Layer:
    index = len(model.h) // 2
    mlp = model.h[index].mlp
    dense = {"up": mlp.c_fc.weight.T, "down": mlp.c_proj.weight.T}
    dense |= {"up_bias": mlp.c_fc.bias, "down_bias": mlp.c_proj.bias}
    return _split_dense(index, mlp, _input_of(mlp, model, token_ids), "gelu_tanh", **dense)


DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
EXTRACTORS: dict[str, Callable[[Any, Tensor], Layer]] = {
    "granitemoe": granite_layer,
    "switch_transformers": switch_layer,
    "llama": llama_layer,
    "gpt2": gpt2_layer,
}


def _hub_has(name: str) -> bool:
    """Asks once. With no network, a download would retry for half a minute before it gave up."""
    try:
        url = huggingface_hub.hf_hub_url(name, "config.json")
        huggingface_hub.get_hf_file_metadata(url, timeout=5)
    except Exception:  # The HTTP client, and so its exceptions, differ between releases.
        return False
    return True


def load(name: str, text: str) -> Layer:
    """`name` is a folder, or a model on the Hub or in its cache. Raises OSError without it."""
    offline = os.path.isdir(name) or not _hub_has(name)
    options: dict[str, Any] = {"local_files_only": offline, "trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(name, **options)
    if config.model_type not in EXTRACTORS:
        raise ValueError(f"{name} is a {config.model_type} model; use {', '.join(EXTRACTORS)}")
    print(f"Loading {name}", flush=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.bfloat16, **options)
    token_ids = tokenizer(text, return_tensors="pt", truncation=True, max_length=TOKENS).input_ids
    layer = EXTRACTORS[config.model_type](model.requires_grad_(False), token_ids)
    layer.about = f"{name}, {layer.about}"
    return layer


def random_layer() -> Layer:
    """A layer of Granite's shape that needs no download."""
    torch.manual_seed(0)
    config = transformers.GraniteMoeConfig(
        vocab_size=TOKENS,
        num_hidden_layers=1,
        hidden_size=1024,
        intermediate_size=512,
        num_local_experts=32,
        num_experts_per_tok=8,
    )
    model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()
    layer = granite_layer(model.requires_grad_(False), torch.arange(TOKENS)[None])
    layer.about = "RANDOM weights and tokens, in the shape of Granite 1B-A400M"
    return layer


def default_layer(text: str) -> Layer:
    try:
        return load(DEFAULT_MODEL, text)
    except OSError:
        print(f"{DEFAULT_MODEL} could not be downloaded and is not in the cache", flush=True)
    return random_layer()
