"""Writes a tiny model as a GGUF file, with the names and arrangements that llama.cpp gives it."""

import gguf
import torch

from kit.models import tiny_model, tiny_tokenizer

YARN = {"rope_type": "yarn", "rope_theta": 5e4, "factor": 4.0, "beta_fast": 16.0}
YARN |= {"original_max_position_embeddings": 8}
QWEN3_5 = {"num_experts": 4, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 96}
QWEN3_5 |= {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
QWEN3_5 |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
SECTIONS = {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 0.5}
SECTIONS |= {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
GRANITE = {"attention_multiplier": 0.11, "embedding_multiplier": 3.0}
GRANITE |= {"residual_multiplier": 0.4, "logits_scaling": 2.0}

# By GGUF's architecture: the family, and settings that differ from its defaults.
ARCHITECTURES = {
    "llama": ("mixtral", {}),
    "qwen2moe": ("qwen2_moe", {}),
    "qwen3moe": ("qwen3_moe", {"norm_topk_prob": True, "head_dim": 64, "rope_parameters": YARN}),
    "granitemoe": ("granitemoe", GRANITE),
    "gpt-oss": ("gpt_oss", {"sliding_window": 5, "rope_parameters": YARN | {"truncate": False}}),
    "minimax-m2": ("minimax_m2", {"num_local_experts": 4, "head_dim": 32, "rotary_dim": 16}),
    "qwen35moe": ("qwen3_5_moe_text", QWEN3_5 | {"rope_parameters": SECTIONS}),
}

NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    "self_attn.o_proj": "attn_output",
    "self_attn.sinks": "attn_sinks.weight",
    **dict.fromkeys(("mlp.gate", "mlp.router", "block_sparse_moe.router"), "ffn_gate_inp"),
    "mlp.e_score_correction_bias": "exp_probs_b.bias",
    **{f"mlp.shared_expert.{x}_proj": f"ffn_{x}_shexp" for x in ("gate", "up", "down")},
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
}


def model_for(architecture, **changes):
    family, fields = ARCHITECTURES[architecture]
    return tiny_model(family, **{"rms_norm_eps": 1e-3} | fields | changes)


def _expert_parts(leaf, places, architecture, fused):
    suffix = "bias" if leaf.endswith("bias") else "weight"
    if architecture == "gpt-oss" and suffix == "weight":
        places = places.mT
    if leaf.startswith("down"):
        return {f"ffn_down_exps.{suffix}": places}
    gate, up = (
        (places[:, ::2], places[:, 1::2]) if architecture == "gpt-oss" else places.chunk(2, 1)
    )
    if fused:
        return {f"ffn_gate_up_exps.{suffix}": torch.cat((gate, up), 1)}
    return {f"ffn_gate_exps.{suffix}": gate, f"ffn_up_exps.{suffix}": up}


def _arranged(name, places, architecture, config):
    """`places` numbers a tensor's elements, and comes back in the order of the file."""
    if architecture in ("llama", "granitemoe") and name in ("attn_q", "attn_k"):
        heads = config.num_attention_heads if name == "attn_q" else config.num_key_value_heads
        return places.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
    if name == "ffn_gate_inp_shexp":
        return places[0]
    if not name.startswith(("ssm_", "attn_qkv", "attn_gate")) or name == "ssm_norm":
        return places
    keys, heads = config.linear_num_key_heads, config.linear_num_value_heads
    rows = places.T if name == "ssm_out" else places.squeeze(1) if "conv" in name else places
    first = 2 * keys * config.linear_key_head_dim if name in ("attn_qkv", "ssm_conv1d") else 0
    values = rows[first:].unflatten(0, (keys, heads // keys, -1)).transpose(0, 1).flatten(0, 2)
    rows = torch.cat((rows[:first], values))
    return rows.T if name == "ssm_out" else rows


def _parts(key, tensor, architecture, config, fused):
    places, layer = torch.arange(tensor.numel()).view(tensor.shape), ""
    if key.startswith("model.layers."):
        _, _, number, key = key.split(".", 3)
        layer = f"blk.{number}."
    if ".experts." in key:
        parts = _expert_parts(key.rpartition(".")[2], places, architecture, fused)
    else:
        stem, dot, suffix = (key, "", "") if key in NAMES else key.rpartition(".")
        name = NAMES[stem]
        if name == "ffn_norm" and architecture in ("gpt-oss", "qwen35moe"):
            name = "post_attention_norm"
        parts = {name + dot + suffix: _arranged(name, places, architecture, config)}
    return {layer + name: part for name, part in parts.items()}


def usual_type(name):
    if "ffn_gate_inp" in name or "conv" in name:
        return "F32"
    kinds = {"gate_exps": "Q5_0", "up_exps": "Q4_0", "down_exps": "MXFP4", "attn_v": "Q4_1"}
    return next((kind for part, kind in kinds.items() if part in name), "Q8_0")


@torch.no_grad()
def tensors_of(model, architecture, type_of=usual_type, fused=False):
    """Arrays and their types by name. The model gets the values that they hold."""
    found = {}
    for key, tensor in model.state_dict().items():
        if key == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        for name, places in _parts(key, tensor, architecture, model.config, fused).items():
            values = tensor.view(-1)[places]
            if architecture == "qwen35moe" and "norm" in name and "ssm" not in name:
                values += 1
            values = -values.exp() if name.endswith("ssm_a") else values
            is_matrix = values.dim() > 1 and name.endswith("weight")
            kind = gguf.GGMLQuantizationType[type_of(name) if is_matrix else "F32"]
            data = gguf.quantize(values.contiguous().numpy(), kind)
            if is_matrix:
                tensor.view(-1)[places] = torch.from_numpy(gguf.dequantize(data, kind).copy())
            found[name] = data, kind
    return found


def metadata_of(config):
    rope = config.rope_parameters
    head_size = (
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
    inner = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "feed_forward_length": inner,
        "expert_feed_forward_length": inner,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": int(head_size * rope.get("partial_rotary_factor", 1)),
        "expert_count": getattr(config, "num_local_experts", None) or config.num_experts,
        "expert_used_count": config.num_experts_per_tok,
    }
    if rope["rope_type"] == "yarn":
        keys |= {"rope.scaling.type": "yarn", "rope.scaling.factor": rope["factor"]}
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        keys["rope.scaling.yarn_beta_fast"] = rope["beta_fast"]
        keys["rope.scaling.yarn_truncate"] = rope.get("truncate", True)
    if config.model_type == "minimax_m2":
        keys["expert_gating_func"] = 2
    if "mrope_section" in rope:
        keys["full_attention_interval"] = 2
        keys["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
        keys["rope.dimension_sections"] = [*rope["mrope_section"], 0]
    own = {
        "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
        "attention.scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
        "attention.sliding_window": "sliding_window",
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
    }
    return keys | {key: value for key, field in own.items() if (value := getattr(config, field, 0))}


def vocabulary():
    tokenizer = tiny_tokenizer()
    tokens = tokenizer.convert_ids_to_tokens(range(256))
    tokens[-1] = tokens[0] + tokens[1]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.merges": [f"{tokens[0]} {tokens[1]}"],
        "tokenizer.ggml.eos_token_id": 7,
        "tokenizer.chat_template": tokenizer.chat_template,
    }


def write(path, architecture, metadata, tensors, more=None, **options):
    """`metadata` has the architecture's own keys, and `more` any others."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    keys = {f"{architecture}.{key}": value for key, value in metadata.items()}
    for key, value in (keys | vocabulary() | (more or {})).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else None
        writer.add_key_value(key, value, kind or gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def save(path, architecture="qwen3moe", type_of=usual_type, fused=False, changes=None, **options):
    """Returns the model that the file holds, in float32."""
    model = model_for(architecture, **changes or {})
    tensors = tensors_of(model, architecture, type_of, fused)
    write(path, architecture, metadata_of(model.config), tensors, **options)
    return model
