"""The fields of a transformers config, from a GGUF file's metadata.

transformers' own table leaves out sizes and YaRN, and lacks Granite. A key that this one does not
know is refused, since it could change the model.
"""

from collections.abc import Callable
from typing import Any, NoReturn

from turnout._checkpoint import CheckpointError
from turnout._checkpoint.gguf_file import GgufTensors

Fields = dict[str, Any]
_REQUIRED: Any = object()
_SOFTMAX, _SIGMOID = 1, 2
# The tensors' shapes say the same, or nothing that runs here reads them.
_REDUNDANT = (
    *("vocab_size", "expert_feed_forward_length", "expert_shared_feed_forward_length"),
    *("feed_forward_length", "attention.value_length", "rope.scaling.finetuned"),
)


class _Metadata:
    """The keys of the file's architecture, less its name. Each is removed when it is taken."""

    def __init__(self, tensors: GgufTensors, architecture: str) -> None:
        self.tensors, self._prefix = tensors, f"{architecture}."
        items = tensors.metadata.items()
        self.left = {
            k.removeprefix(self._prefix): v for k, v in items if k.startswith(self._prefix)
        }

    def fail(self, key: str, problem: str) -> NoReturn:
        raise CheckpointError(f"{self.tensors.table}: {self._prefix}{key} {problem}")

    def take(self, key: str, kind: type = int, default: Any = _REQUIRED) -> Any:
        if (value := self.left.pop(key, default)) is _REQUIRED:
            self.fail(key, "is missing; convert the model again")
        if value is not default and type(value) is not kind:
            self.fail(key, f"is {value!r}; Turnout reads only one {kind.__name__} there")
        return value

    def expect(self, key: str, *allowed: object) -> None:
        if (value := self.left.pop(key, allowed[0])) not in allowed:
            self.fail(key, f"is {value!r}, but this family in transformers has {allowed[0]!r}")

    def inputs(self, tensor: str) -> int:
        return self.tensors.value_shape(f"blk.0.{tensor}.weight")[-1]

    def has(self, tensor: str) -> bool:
        return any(name.endswith(f".{tensor}") for name in self.tensors.names)


def _rope(keys: _Metadata, head_size: int) -> Fields:
    rope = {"rope_type": "default", "rope_theta": keys.take("rope.freq_base", float, 10000.0)}
    if (rotated := keys.take("rope.dimension_count", int, head_size)) != head_size:
        rope["partial_rotary_factor"] = rotated / head_size
    if (kind := keys.take("rope.scaling.type", str, "none")) == "none":
        keys.expect("rope.scaling.factor", 1.0, 0.0)
        return rope
    if kind not in ("linear", "yarn"):
        keys.fail("rope.scaling.type", f"is {kind!r}; Turnout reads linear and yarn")
    rope |= {"rope_type": kind, "factor": keys.take("rope.scaling.factor", float)}
    if kind == "yarn":
        rope["original_max_position_embeddings"] = keys.take("rope.scaling.original_context_length")
        for name, kind_of in (("beta_fast", float), ("beta_slow", float), ("truncate", bool)):
            if (value := keys.take(f"rope.scaling.yarn_{name}", kind_of, None)) is not None:
                rope[name] = value
    return rope


def _common(keys: _Metadata) -> Fields:
    tensors = keys.tensors
    hidden, heads = keys.take("embedding_length"), keys.take("attention.head_count")
    head_size = keys.take("attention.key_length", int, hidden // max(heads, 1))
    if not head_size:
        keys.fail("attention.head_count", "leaves heads of size zero; convert the model again")
    tokens = {f"{n}_token_id": f"tokenizer.ggml.{n}_token_id" for n in ("bos", "eos")}
    tokens["pad_token_id"] = "tokenizer.ggml.padding_token_id"
    return {field: tensors.metadata.get(key) for field, key in tokens.items()} | {
        "vocab_size": tensors.value_shape("token_embd.weight")[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "num_hidden_layers": keys.take("block_count"),
        "max_position_embeddings": keys.take("context_length"),
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.take("attention.head_count_kv", int, heads),
        "head_dim": head_size,
        "rms_norm_eps": keys.take("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": _rope(keys, head_size),
        "num_experts_per_tok": keys.take("expert_used_count"),
    }


def _like_mixtral(model_type: str, keys: _Metadata, scoring: int = _SOFTMAX) -> Fields:
    keys.expect("expert_gating_func", scoring)
    sizes = {"num_local_experts": keys.take("expert_count")}
    sizes["intermediate_size"] = keys.inputs("ffn_down_exps")
    return {"model_type": model_type} | _common(keys) | sizes


def _like_qwen(model_type: str, keys: _Metadata) -> Fields:
    fields = _like_mixtral(model_type, keys)
    fields["num_experts"] = fields.pop("num_local_experts")
    fields["moe_intermediate_size"] = fields.pop("intermediate_size")
    if keys.has("ffn_down_shexp.weight"):
        fields["shared_expert_intermediate_size"] = keys.inputs("ffn_down_shexp")
    return fields


def _granite(keys: _Metadata) -> Fields:
    keys.expect("rope.scaling.finetuned", True)  # Granite's files turn rotary embeddings off so.
    fields = _like_mixtral("granitemoe", keys)
    return fields | {
        "attention_bias": keys.has("attn_q.bias"),
        "attention_multiplier": keys.take("attention.scale", float, fields["head_dim"] ** -0.5),
        "embedding_multiplier": keys.take("embedding_scale", float, 1.0),
        "residual_multiplier": keys.take("residual_scale", float, 1.0),
        "logits_scaling": keys.take("logit_scale", float),
    }


def _gpt_oss(keys: _Metadata) -> Fields:
    fields = _like_mixtral("gpt_oss", keys)
    if fields["rope_parameters"]["rope_type"] == "yarn":
        fields["rope_parameters"].setdefault("truncate", False)  # Older files do not say so.
    return fields | {"sliding_window": keys.take("attention.sliding_window")}


def _qwen3_5(keys: _Metadata) -> Fields:
    fields = _like_qwen("qwen3_5_moe_text", keys)
    layers = fields["num_hidden_layers"] = fields["num_hidden_layers"] - keys.take(
        "nextn_predict_layers", int, 0
    )
    sections = [size for size in keys.take("rope.dimension_sections", list) if size]
    fields["rope_parameters"] |= {"mrope_section": sections, "mrope_interleaved": True}
    fields["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    for key in ("full_attention_interval", "attention.recurrent_layers", "ssm.inner_size"):
        keys.left.pop(key, None)  # The tensors tell.
    is_linear = (
        f"blk.{i}.ssm_a" in keys.tensors for i in range(min(layers, len(keys.tensors.names)))
    )
    return fields | {
        "layer_types": ["linear_attention" if each else "full_attention" for each in is_linear],
        "linear_conv_kernel_dim": keys.take("ssm.conv_kernel"),
        "linear_key_head_dim": keys.take("ssm.state_size"),
        "linear_value_head_dim": keys.inputs("ssm_norm"),
        "linear_num_key_heads": keys.take("ssm.group_count"),
        "linear_num_value_heads": keys.take("ssm.time_step_rank"),
    }


_FAMILIES: dict[str, Callable[[_Metadata], Fields]] = {
    "gpt-oss": _gpt_oss,
    "granitemoe": _granite,
    "llama": lambda keys: _like_mixtral("mixtral", keys),
    "minimax-m2": lambda keys: _like_mixtral("minimax_m2", keys, _SIGMOID),
    "qwen2moe": lambda keys: _like_qwen("qwen2_moe", keys) | {"norm_topk_prob": False},
    "qwen3moe": lambda keys: _like_qwen("qwen3_moe", keys) | {"norm_topk_prob": True},
    "qwen35moe": _qwen3_5,
}


def architecture_of(tensors: GgufTensors) -> str:
    name = tensors.metadata.get("general.architecture")
    has_experts = isinstance(name, str) and tensors.metadata.get(f"{name}.expert_count")
    if not has_experts or name not in _FAMILIES:
        what = f"has the architecture {name!r}{'' if has_experts else ' without experts'}"
        raise CheckpointError(
            f"{tensors.table} {what}, which Turnout does not load from GGUF; it loads the MoE "
            f"models of {', '.join(_FAMILIES)}, and its plugin for llama.cpp runs any"
        )
    return str(name)


def config_fields(tensors: GgufTensors) -> Fields:
    architecture = architecture_of(tensors)
    keys = _Metadata(tensors, architecture)
    fields = _FAMILIES[architecture](keys)
    for key in ("expert_group_count", "expert_group_used_count"):
        keys.expect(key, 0, 1)
    for key in sorted(keys.left.keys() - set(_REDUNDANT)):
        keys.fail(
            key, "is a setting that Turnout does not know; pass the model's config as config="
        )
    return fields
