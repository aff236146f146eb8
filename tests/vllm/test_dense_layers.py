"""Models in which vLLM reaches into its dense layers, and so needs them to be its own."""

import re
from unittest import mock

import pytest
import torch
from serving import DEEPSEEK, check_experts, layer_of, loaded, loaded_as_without_the_flag
from support.checks import TIGHT, assert_rows_close

from turnout import _reference

pytest.importorskip("transformers", reason="the checkpoints are written with transformers")
import transformers
from kit import folders, formats, models

from turnout._checkpoint.encode import Scheme

BLOCK_FP8 = formats.block_fp8()[0] | {"activation_scheme": "dynamic"}, formats.block_fp8()[1]
STEM = "model.layers.1"


def write(folder, model, quantization, encode, pattern=r".*_proj(_with_mqa)?", extra=None):
    model.bfloat16().save_pretrained(folder)
    with mock.patch.object(folders, "PROJECTION", re.compile(rf"({pattern})\.weight")):
        config, tensors, floats = folders.quantized(folder, quantization, encode)
    torch.save(floats, folder / "floats.pt")
    return folders.write(folder / "model", config, tensors | (extra or {})), folder / "floats.pt"


def eight_bits(method, format="fp8", input_range=None):
    """Inputs have a static scale if `input_range` gives the largest of them."""
    largest = 448 if format == "fp8" else 127

    def encode(stem, weight):
        scale = (
            torch.tensor([2.0**-8])
            if format == "fp8"
            else 2.0 ** torch.randint(-8, -5, (len(weight), 1))
        )
        codes = weight / scale
        codes = codes.to(formats.E4M3) if format == "fp8" else codes.round().clamp(-127, 127).char()
        tensors = {"weight": codes, "weight_scale": scale}
        if input_range:
            tensors["input_scale"] = torch.tensor([input_range / largest])
        return tensors, codes.float() * scale

    if method == "fp8":
        return {"quant_method": "fp8", "activation_scheme": "static"}, encode
    if method == "modelopt":
        ignore = ["lm_head", "*mlp.gate"]
        return {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ignore}, encode
    config = Scheme(format, 0, True).config(["lm_head", "re:.*gate$"])
    group = config["config_groups"]["group_0"]
    if format == "fp8":
        group["weights"]["strategy"] = "tensor"
    if input_range:
        group["input_activations"] |= {"strategy": "tensor", "dynamic": False}
    return config, encode


def decodes_with_the_stored_weights(rank, size, folder, floats):
    floats = torch.load(floats)
    with loaded(folder) as model:
        attention = model.model.layers[1].self_attn
        mla = attention.mla_attn.mla_attn
        found = torch.cat((mla.W_UK_T, mla.W_UV.mT), 1).flatten(0, 1)
        assert torch.equal(found.float(), floats[f"{STEM}.self_attn.kv_b_proj.weight"])
        stored = folders.read(folder)[1][f"{STEM}.self_attn.kv_b_proj.input_scale"]
        assert attention.kv_b_proj.input_scale.item() == stored.item()


@pytest.mark.parametrize("input_range", [3.3, 0.25])
@pytest.mark.parametrize(
    ("method", "format"),
    [("fp8", "fp8"), ("modelopt", "fp8"), ("compressed", "fp8"), ("compressed", "int8")],
)
def test_static_scales_under_mla(ranks, tmp_path, method, format, input_range):
    model = models.tiny_model("deepseek_v3", **DEEPSEEK)
    files = write(tmp_path, model, *eight_bits(method, format, input_range))
    ranks.run(1, decodes_with_the_stored_weights, *files)


def projects_a_cached_context(rank, size, folder, floats):
    from vllm.model_executor.layers.attention import mla_attention

    with loaded(folder) as model:
        layer, x = model.model.layers[1].self_attn.kv_b_proj, torch.randn(9, 32).bfloat16()
        # The two steps of `_compute_prefill_context`, whose other steps need a GPU.
        dtype = mla_attention._get_kv_b_proj_input_dtype(layer, False)
        y = layer(x.to(dtype or x.dtype))[0]
        weight = torch.load(floats)[f"{STEM}.self_attn.kv_b_proj.weight"]
        assert_rows_close(y, x.float() @ weight.T, _reference.ROW_TOLERANCE["int8"])


def test_chunked_context_under_mla_with_int8(ranks, tmp_path):
    model = models.tiny_model("deepseek_v3", **DEEPSEEK)
    files = write(tmp_path, model, *eight_bits("compressed", "int8"))
    ranks.run(1, projects_a_cached_context, *files)


def has_cache_scales(rank, size, folder, floats):
    from vllm.config import get_current_vllm_config
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

    with (
        mock.patch.object(CPUAttentionBackend, "supports_kv_cache_dtype", return_value=True),
        loaded(folder) as model,
    ):
        assert get_current_vllm_config().cache_config.cache_dtype.startswith("fp8")
        for block in model.model.layers:
            attention = block.self_attn.attn
            assert (attention._k_scale.item(), attention._v_scale.item()) == (2**-6, 2**-5)


def test_an_fp8_cache_keeps_its_scales(ranks, tmp_path):
    quantization, encode = eight_bits("modelopt", input_range=4)
    quantization["kv_cache_scheme"] = {"dynamic": False, "num_bits": 8, "type": "float"}
    scales = {
        f"model.layers.{n}.self_attn.{name}_proj.{name}_scale": torch.tensor(scale)
        for n in range(2)
        for name, scale in (("k", 2**-6), ("v", 2**-5))
    }
    files = write(tmp_path, models.tiny_model(), quantization, encode, extra=scales)
    ranks.run(1, has_cache_scales, *files)


def has_an_indexer(rank, size, folder, floats):
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.mla.cpu_mla import CPUMLAImpl
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    floats = torch.load(floats)

    # The CPU has no sparse attention, and no attention runs here.
    backend = AttentionBackendEnum.CPU_MLA.get_path()
    with (
        mock.patch.object(current_platform, "get_attn_backend_cls", return_value=backend),
        mock.patch.object(CPUMLAImpl, "is_sparse", True, create=True),
        loaded_as_without_the_flag(folder) as model,
    ):
        block, stem = model.model.layers[1], f"{STEM}.self_attn.indexer"
        expected = torch.cat([floats[f"{stem}.{name}.weight"] for name in ("wk", "weights_proj")])
        assert_rows_close(block.self_attn.indexer.wk_weights_proj.weight, expected, TIGHT)
        check_experts(block.mlp.experts, layer_of(floats, f"{STEM}.mlp.experts", 8))


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
def test_the_sparse_indexer_in_fp8(ranks, tmp_path, family):
    sizes = {"q_lora_rank": 128, "index_n_heads": 2, "index_head_dim": 128, "index_topk": 16}
    sizes |= {
        "kv_lora_rank": 128,
        "v_head_dim": 48,
        "intermediate_size": 128,
        "moe_intermediate_size": 128,
    }
    fields = models.FAMILIES["deepseek_v3"] | DEEPSEEK | sizes
    with mock.patch.dict(models.FAMILIES, {family: fields}):
        model = models.tiny_model(family)
    pattern = r"(?!.*weights_proj).*(_proj|_with_mqa|\.wk|\.wq_b)"
    ranks.run(1, has_an_indexer, *write(tmp_path, model, *BLOCK_FP8, pattern))


def splits_mamba(rank, size, folder, floats):
    floats = torch.load(floats)
    with loaded(folder) as model:
        # Each rank has half of the gate, of x and of the heads' steps, and all of B and C.
        gate, x, shared, steps = floats["backbone.layers.0.mixer.in_proj.weight"].split(
            [64, 64, 16, 4]
        )
        parts = gate.chunk(2)[rank], x.chunk(2)[rank], shared, steps.chunk(2)[rank]
        layer = model.model.layers[0].mixer.in_proj
        codes = layer.weight.float() if layer.weight.dtype == torch.int8 else layer.weight.float().T
        assert torch.equal(codes * layer.weight_scale, torch.cat(parts))
        names, stem = ("up_proj", "down_proj"), "backbone.layers.1.mixer.experts"
        check_experts(
            model.model.layers[1].mixer.experts,
            layer_of(floats, stem, 8, names, gate=None, activation="relu2"),
        )


@pytest.mark.parametrize("scheme", [("compressed", "int8"), ("modelopt", "fp8", 8)], ids=str)
def test_mamba_with_one_group_on_two_ranks(ranks, tmp_path, scheme):
    """With a scale for each row, and with one for the matrix."""
    model = models.tiny_model("nemotron_h", n_groups=1)
    ranks.run(2, splits_mamba, *write(tmp_path, model, *eight_bits(*scheme)))


def deepseek_v4(experts):
    """A config, and one layer's matrices under DeepSeek's names with their values."""
    config = transformers.AutoConfig.for_model(
        "deepseek_v4",
        **{"vocab_size": 256, "hidden_size": 128, "num_hidden_layers": 1, "q_lora_rank": 128},
        **{"num_attention_heads": 2, "o_groups": 2, "o_lora_rank": 128, "n_routed_experts": 4},
        **{"moe_intermediate_size": 256, "num_experts_per_tok": 2},
        layer_types=["sliding_attention"],
        mlp_layer_types=["moe"],
        architectures=["DeepseekV4ForCausalLM"],
        expert_dtype="fp8" if experts == "fp8" else "fp4",
    ).to_dict()
    config["quantization_config"] = BLOCK_FP8[0] | {
        "moe_quant_algo": experts == "nvfp4" and "NVFP4"
    }
    shapes = {"attn.wo_a": (256, 512), "attn.wo_b": (128, 256)}
    for e in range(4):
        shapes |= {f"ffn.experts.{e}.w{n}": (256, 128) for n in (1, 3)}
        shapes[f"ffn.experts.{e}.w2"] = 128, 256
    tensors, floats = {}, {}
    for name, shape in shapes.items():
        if experts == "fp8" or "attn" in name:
            codes = (100 * torch.randn(shape)).clamp(-448, 448).to(formats.E4M3)
            scales = 2.0 ** torch.randint(-9, -6, (shape[0] // 128, shape[1] // 128))
            values = codes.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
        else:
            codes, values = formats.fp4_codes(*shape)
            scales = 2.0 ** torch.randint(-4, -1, (shape[0], shape[1] // 32))
            codes, values = codes.view(torch.int8), values * scales.repeat_interleave(32, 1)
        scales = scales if experts == "fp8" else scales.to(torch.float8_e8m0fnu)
        parts = {"weight": codes, "scale": scales}
        if experts == "nvfp4" and "ffn" in name:
            parts, values = formats.modelopt_nvfp4()[1](name, values)
            del parts["input_scale"]  # Which only the model for GPUs loads.
        tensors |= {f"layers.0.{name}.{suffix}": part for suffix, part in parts.items()}
        floats[f"{name}.weight"] = values
    return config, tensors, floats


def serves_deepseek_v4(rank, size, folder, floats):
    from vllm.config import get_current_vllm_config

    floats = torch.load(floats)
    with (
        mock.patch.object(torch.ops._C, "convert_weight_packed", lambda w: w, create=True),
        loaded(folder) as model,
    ):
        assert get_current_vllm_config().quant_config.get_name() == "deepseek_v4_fp8"
        block = model.model.layers[0]
        expected = floats["attn.wo_a.weight"].chunk(size)[rank]
        assert torch.equal(block.attn.wo_a.weight.flatten(0, 1).float(), expected)
        layer = layer_of(floats, "ffn.experts", 4, ("w1", "w3", "w2"), activation="clamped")
        check_experts(block.ffn.experts, layer)


@pytest.mark.parametrize(
    ("experts", "size"), [("mxfp4", 1), ("mxfp4", 2), ("fp8", 2), ("nvfp4", 1)]
)
def test_deepseek_v4(ranks, tmp_path, experts, size):
    torch.manual_seed(0)
    config, tensors, floats = deepseek_v4(experts)
    torch.save(floats, tmp_path / "floats.pt")
    folder = folders.write(tmp_path / "model", config, tensors)
    ranks.run(size, serves_deepseek_v4, folder, tmp_path / "floats.pt")
