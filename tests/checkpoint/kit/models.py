"""A tiny model of each family."""

import tokenizers
import torch
import transformers

COMMON = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.08,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 0,
}
QWEN = {"num_experts": 4, "moe_intermediate_size": 64}
SHARED = {"shared_expert_intermediate_size": 96}
GROUPED = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 64}
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": QWEN | SHARED,
    "qwen3_moe": QWEN | {"head_dim": 32, "moe_intermediate_size": 192},
    "qwen3_next": QWEN
    | SHARED
    | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "deepseek_v3": GROUPED
    | {"first_k_dense_replace": 1, "kv_lora_rank": 32, "q_lora_rank": 32, "num_key_value_heads": 4}
    | {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16},
    "glm4_moe": GROUPED | {"head_dim": 32},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 32, "intermediate_size": 128},
    "olmoe": {"num_experts": 4},
    "granitemoe": {"num_local_experts": 4, "tie_word_embeddings": True},
    "nemotron_h": GROUPED
    | {"layers_block_type": ["mamba", "moe", "attention", "moe"], "num_hidden_layers": 4}
    | {"head_dim": 32, "mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2}
    | {"ssm_state_size": 8, "chunk_size": 8, "moe_shared_expert_intermediate_size": 64},
    "llama4_text": {"num_local_experts": 4, "num_experts_per_tok": 1, "head_dim": 32}
    | {"intermediate_size_mlp": 64},
}
SWITCH = {"vocab_size": 256, "d_model": 128, "d_ff": 64, "d_kv": 32, "num_heads": 4} | {
    "num_layers": 2,
    "num_decoder_layers": 2,
    "num_sparse_encoder_layers": 1,
    "num_sparse_decoder_layers": 1,
    "num_experts": 4,
    "expert_capacity": 6,
    "decoder_start_token_id": 0,
}
ALL = [*FAMILIES, "switch_transformers"]


def auto_class(family):
    is_switch = family == "switch_transformers"
    return transformers.AutoModelForSeq2SeqLM if is_switch else transformers.AutoModelForCausalLM


@torch.no_grad()
def tiny_model(family="qwen3_moe", **changes):
    torch.manual_seed(0)
    fields = SWITCH if family == "switch_transformers" else COMMON | FAMILIES.get(family, {})
    config = transformers.AutoConfig.for_model(family, **fields | changes)
    model = auto_class(family).from_config(config).eval()
    # Zero biases and unit norms would hide a tensor that was not loaded.
    for name, tensor in model.state_dict().items():
        if "bias" in name or "norm" in name:
            tensor.add_(0.1 * torch.randn_like(tensor))
    return model


def tiny_tokenizer():
    """One token a byte."""
    bytewise = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {letter: i for i, letter in enumerate(sorted(bytewise.alphabet()))}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.pre_tokenizer, core.decoder = bytewise(False), tokenizers.decoders.ByteLevel()
    template = "<user>{{ messages[0].content }}<reply>"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)


def logits(model):
    ids = torch.randint(1, 256, (2, 12), generator=torch.Generator().manual_seed(1))
    ids = ids.to(model.device)
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model(input_ids=ids, **decoder).logits.float().cpu()


def distances(found, expected):
    """Relative, for each token."""
    return (found - expected).norm(dim=-1) / expected.norm(dim=-1)


def assert_same_logits(model, reference):
    """In float32, where only the order of sums differs."""
    assert distances(logits(model), logits(reference)).max() < 1e-4


def stock(folder, family="qwen3_moe", **options):
    options = {"experts_implementation": "eager"} | options
    return auto_class(family).from_pretrained(folder, **options)
