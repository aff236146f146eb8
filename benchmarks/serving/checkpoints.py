"""Checkpoints with a real model's shapes and random weights, and transformers' answers."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

import turnout
from turnout._checkpoint.encode import Scheme

# A whole vocabulary would outweigh a few layers, as it does not outweigh all of them.
VOCABULARY = 8192
MODELS: dict[str, dict[str, Any]] = {
    "qwen3-30b": {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
    | {"num_experts": 128, "moe_intermediate_size": 768, "norm_topk_prob": True}
    | {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128},
    "qwen3.5-35b": {"model_type": "qwen3_5_moe_text", "architectures": ["Qwen3_5MoeForCausalLM"]}
    | {"num_experts": 256, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
    | {"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32},
}
_COMMON = {"hidden_size": 2048, "num_experts_per_tok": 8, "vocab_size": VOCABULARY}
# INT4 has only the routed experts quantized, and FP8 every large matrix of the layers.
FORMATS = {"int4": "int4", "fp8": "fp8_block", "bf16": None}
_LARGE = re.compile(r".*(_proj|in_proj_qkv|in_proj_z)")


def _build(name: str, layers: int, device: str) -> Any:
    torch.manual_seed(0)
    fields: dict[str, Any] = _COMMON | MODELS[name] | {"num_hidden_layers": layers}
    config = transformers.AutoConfig.for_model(**fields)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model.eval().requires_grad_(False)


def _matrices(model: Any) -> Iterator[tuple[str, Tensor]]:
    """Views of the model's tensors, with each expert's apart."""
    for key, tensor in model.state_dict().items():
        stem, _, last = key.rpartition(".")
        if not stem.endswith(".experts"):
            yield key, tensor
            continue
        roles = last.removesuffix("_proj").split("_")
        for index, matrices in enumerate(tensor):
            for role, matrix in zip(roles, matrices.chunk(len(roles)), strict=True):
                yield f"{stem}.{index}.{role}_proj.weight", matrix


def _quantized(key: str, tensor: Tensor, format: str) -> turnout.QuantizedWeight | None:
    is_chosen = ".experts." in key if format == "int4" else _LARGE.fullmatch(key[: -len(".weight")])
    return turnout.quantize(tensor, kind) if is_chosen and (kind := FORMATS[format]) else None


def write(folder: Path, name: str, format: str, layers: int, device: str) -> None:
    model, scheme = _build(name, layers, device), Scheme("int4", 128, True)
    tensors, skipped = {}, []
    for key, tensor in _matrices(model):
        stem, weight = key.removesuffix(".weight"), _quantized(key, tensor, format)
        if weight is None:
            tensors[key] = tensor.to("cpu", copy=True)
            skipped += [stem] * (tensor.dim() == 2)
            continue
        parts = {"weight": weight.codes, "weight_scale_inv": weight.scales}
        parts = scheme.encode(weight) if format == "int4" else parts
        tensors |= {f"{stem}.{suffix}": part.cpu() for suffix, part in parts.items()}
    config = model.config.to_dict() | {"dtype": "bfloat16"}
    if format == "int4":
        config["quantization_config"] = scheme.config(skipped)
    elif format == "fp8":
        config["quantization_config"] = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": skipped,
        }
    folder.mkdir(parents=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def log_probabilities(
    name: str, format: str, layers: int, device: str, sequences: list[list[int]]
) -> list[list[float]]:
    """Of each token but the first, from transformers in float32 on the dequantized weights."""
    model = _build(name, layers, device).float()
    for key, tensor in _matrices(model):
        if (weight := _quantized(key, tensor.bfloat16(), format)) is not None:
            tensor.copy_(weight.dequantize())
    model.set_experts_implementation("eager")
    ids = torch.tensor(sequences, device=device)
    scores = model(ids, use_cache=False).logits[:, :-1].log_softmax(-1)
    result: list[list[float]] = scores.gather(2, ids[:, 1:, None])[..., 0].tolist()
    return result
