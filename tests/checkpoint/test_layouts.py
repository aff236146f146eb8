"""Checkpoints as other writers encode, name and arrange them."""

import json
import re

import pytest
import torch
import transformers
from kit import folders, formats
from kit.folders import quantized, write
from kit.models import COMMON, assert_same_logits, distances, logits, stock, tiny_model
from kit.more_formats import MORE_FORMATS, by_row, compressed, packed_integers

import turnout
from turnout import CheckpointError
from turnout._model.checkpoint import Checkpoint
from turnout._model.packing import PackedLinear
from turnout._model.sites import find_sites
from turnout.integrations.transformers import replace_experts

EVERY_FORMAT = formats.FORMATS | MORE_FORMATS
INDEX = "model.safetensors.index.json"


def load(folder, *options, **named):
    return turnout.from_pretrained(folder, *options, **{"compute": None} | named)


def values_of(checkpoint, key):
    value = checkpoint.read_other(key)
    return value.float() if isinstance(value, torch.Tensor) else value.dequantize()


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one-layer")
    tiny_model(num_hidden_layers=1, num_experts=2, vocab_size=16).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", MORE_FORMATS)
def test_each_encoding_gives_its_values(saved, one_layer, tmp_path, name):
    source = saved() if "mixed" in name else one_layer
    config, tensors, floats = quantized(source, *MORE_FORMATS[name])
    checkpoint = Checkpoint(write(tmp_path, config, tensors))
    checkpoint.check_sizes()
    found = {key: values_of(checkpoint, key) for key in checkpoint.others}
    for site in checkpoint.sites:
        for index in range(site.count):
            for role, projection in checkpoint.read_expert(site, index).items():
                found[f"{site.path}.{index}.{role}_proj.weight"] = projection.dequantize()
    checkpoint.check_all_used()
    torch.testing.assert_close(found, floats, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "expected"), [("gptq3", "int4"), ("modelopt-mixed", "nvfp4"), ("quark-int8", "int8")]
)
def test_they_stay_packed_and_run(saved, tmp_path, name, expected):
    config, tensors, floats = quantized(saved(), *MORE_FORMATS[name])
    model = load(write(tmp_path / "packed", config, tensors))
    assert expected in repr(model.model.layers[0].mlp.experts)
    del config["quantization_config"]
    assert_same_logits(model, stock(write(tmp_path / "plain", config, floats)))


def stacked(encode, stack, transposed):
    """A stack's tensors by suffix, and its values. Each matrix is encoded by itself."""
    parts, values = zip(*(encode("", matrix) for matrix in stack), strict=True)
    tensors = {suffix: torch.stack([each[suffix] for each in parts]) for suffix in parts[0]}
    flipped = {suffix: t.mT if transposed and t.dim() == 3 else t for suffix, t in tensors.items()}
    return flipped, torch.stack(values)


@pytest.mark.parametrize(
    ("name", "spelling", "transposed"),
    [
        ("gptq4-v2-act-order", "{}.", False),
        ("awq", "{}_", False),
        ("compressed-act-order", "short", False),
        ("compressed-3-bits", "short", True),
        ("block-fp8", "short", True),
        ("block-fp8", "{}.", False),
        ("static-fp8", "{}_", True),
        ("modelopt-nvfp4", "{}_", True),
        ("compressed-mxfp8", "short", False),
        ("quark-uint4", "{}.", False),
    ],
)
def test_any_encoding_may_be_stacked(one_layer, tmp_path, name, spelling, transposed):
    (quantization, encode), (config, _) = EVERY_FORMAT[name], folders.read(one_layer)
    reference = tiny_model(num_hidden_layers=1, num_experts=2, vocab_size=16)
    tensors = reference.state_dict()
    for key in [key for key in tensors if ".experts." in key]:
        stack = tensors.pop(key)
        parts, values = stacked(encode, stack, transposed)
        stack.copy_(values)
        for suffix, part in parts.items():
            is_short = spelling == "short" and suffix.startswith("weight")
            end = suffix.removeprefix("weight") if is_short else spelling[-1] + suffix
            tensors[key + end] = part
    checkpoint = Checkpoint(
        write(tmp_path, config | {"quantization_config": quantization}, tensors)
    )
    (site,), (own,) = checkpoint.sites, find_sites(reference)
    for index in range(2):
        for role, projection in checkpoint.read_expert(site, index).items():
            assert projection.dequantize().equal(own.expert(index)[role].weight)
    assert not [name for name in checkpoint.tensors.unread if ".experts." in name]


def test_a_stack_in_bitsandbytes(one_layer, tmp_path):
    (quantization, encode), (config, _) = (
        MORE_FORMATS["bitsandbytes-nested"],
        folders.read(one_layer),
    )
    tensors = stock(one_layer).state_dict()
    key = "model.layers.0.mlp.experts.down_proj"
    parts, values = encode("", tensors.pop(key))
    tensors |= {key + suffix.removeprefix("weight"): part for suffix, part in parts.items()}
    checkpoint = Checkpoint(
        write(tmp_path, config | {"quantization_config": quantization}, tensors)
    )
    assert checkpoint.read_expert(checkpoint.sites[0], 1)["down"].weight.equal(values[1])


@pytest.mark.parametrize(
    "form", ["mlp.moe.experts.{e}.{leaf}", "block_sparse_moe.experts.{leaf}.{e}"]
)
def test_a_stack_that_a_quantizer_cut_up(saved, tmp_path, form):
    reference, (config, _) = stock(saved("granitemoe")), folders.read(saved("granitemoe"))
    tensors = reference.state_dict()
    for key in [key for key in tensors if ".experts." in key]:
        for e, matrix in enumerate(tensors.pop(key)):
            stem = key.split("block_sparse_moe")[0] + form.format(e=e, leaf=key.split(".")[-1])
            tensors[f"{stem}.weight"] = matrix
    assert_same_logits(load(write(tmp_path, config, tensors)), reference)


@pytest.fixture
def rules(monkeypatch):
    """Gives Qwen3 more conversion rules, as a new family would have them."""
    from transformers import conversion_mapping

    usual = conversion_mapping.get_checkpoint_conversion_mapping

    def add(make):
        def with_more(name):
            return [*make(), *usual(name)] if name == "qwen3_moe" else usual(name)

        monkeypatch.setattr(conversion_mapping, "get_checkpoint_conversion_mapping", with_more)

    return add


@pytest.mark.parametrize("name", [None, "gptq4-zeros-rows", "modelopt-nvfp4"])
def test_a_rule_that_splits_and_permutes_rows(saved, tmp_path, rules, name):
    from transformers.core_model_loading import Chunk, Interleave, WeightConverter

    steps, targets = [Interleave(dim=0), Chunk(dim=0)], ["k_proj.weight", "v_proj.weight"]
    rules(lambda: [WeightConverter("kv_proj.weight", list(targets), steps)])
    config, floats = folders.read(saved())
    for key in [key for key in floats if "k_proj" in key]:
        pair = floats.pop(key), floats.pop(key.replace("k_proj", "v_proj"))
        floats[key.replace("k_proj", "kv_proj")] = torch.cat(pair)
    source = write(tmp_path / "plain", config, floats)
    if name:
        packed_config, tensors, floats = quantized(source, *EVERY_FORMAT[name])
        source = write(tmp_path / "packed", packed_config, tensors)
    model = load(source)
    assert isinstance(model.model.layers[0].self_attn.v_proj, PackedLinear) == bool(name)
    assert_same_logits(model, stock(write(tmp_path / "plain", config, floats)))


@pytest.mark.parametrize("step", ["interleave", "transpose", "unknown"])
def test_rules_for_experts(saved, tmp_path, rules, step):
    from transformers.core_model_loading import Interleave, Transpose, WeightConverter

    class Negate(Transpose):
        def convert(self, input_dict, target_patterns, **_):
            return {target_patterns[0]: -next(iter(input_dict.values()))[0]}

    operation = {"interleave": Interleave(dim=1), "transpose": Transpose(1, 2)}.get(step, Negate())
    rules(lambda: [WeightConverter("experts.w13", "experts.gate_up_proj", [operation])])
    config, tensors = folders.read(saved())[0], tiny_model().state_dict()
    for key in [key for key in tensors if "gate_up" in key]:
        stack = tensors.pop(key)
        tensors[key.replace("gate_up_proj", "w13")] = stack.mT if step == "transpose" else stack
    assert_same_logits(load(write(tmp_path, config, tensors)), stock(tmp_path))


SEQ2SEQ = {"vocab_size": 256, "d_model": 64, "encoder_layers": 1, "decoder_layers": 1}
OWN_FORMS = {
    "dbrx": {"vocab_size": 256, "d_model": 64, "n_layers": 1, "n_heads": 2}
    | {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}}
    | {"ffn_config": {"ffn_hidden_size": 96, "moe_num_experts": 4, "moe_top_k": 2}},
    "jetmoe": COMMON | {"num_local_experts": 4, "kv_channels": 32},
    "nllb-moe": SEQ2SEQ
    | {"num_experts": 4, "encoder_sparse_step": 1, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96},
    "longcat_flash": {key: value for key, value in COMMON.items() if key != "num_hidden_layers"}
    | {"num_layers": 1, "ffn_hidden_size": 64, "expert_ffn_hidden_size": 32, "moe_topk": 3}
    | {"n_routed_experts": 4, "zero_expert_num": 2, "q_lora_rank": 32, "kv_lora_rank": 32}
    | {"num_key_value_heads": 4},
    "ergo": COMMON | {"num_experts": 4, "moe_intermediate_size": 64},
}


@pytest.mark.parametrize("family", OWN_FORMS)
def test_experts_in_a_form_of_their_own(tmp_path, family):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    config = transformers.AutoConfig.for_model(family, **OWN_FORMS[family])
    kind = "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    reference = getattr(transformers, f"AutoModelFor{kind}").from_config(config).eval()
    for parameter in reference.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    reference.save_pretrained(tmp_path)
    model, expected = load(tmp_path), logits(reference)
    for each in (model, replace_experts(reference)):
        assert any(isinstance(module, turnout.Experts) for module in each.modules())
        assert distances(logits(each), expected).max() < 1e-4


def test_experts_that_the_layer_cannot_run_are_named(tmp_path):
    config = transformers.AutoConfig.for_model("doge", **COMMON, is_moe=True, num_experts=16)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=r"doge cannot run on Turnout.* DogeCDMoE"):
        load(tmp_path)


@pytest.mark.parametrize("model_type", [None, "own_name"])
def test_the_architecture_stands_in_for_the_model_type(saved, tmp_path, model_type):
    config, tensors = folders.read(saved())
    model = load(write(tmp_path, config | {"model_type": model_type}, tensors))
    assert_same_logits(model, stock(saved()))


def test_what_cannot_change_the_result_is_no_damage(saved, tmp_path):
    config, tensors, _ = quantized(saved(), *formats.static_fp8())
    expected, layer = logits(load(write(tmp_path, config, tensors, 2))), "model.layers.0"
    idle = {"0.up_proj": 0.0, "1.up_proj": 1e-42, "2.down_proj": torch.nan}
    tensors |= {f"{layer}.mlp.experts.{k}.input_scale": torch.tensor(v) for k, v in idle.items()}
    extras = "self_attn.k_proj.output_scale", "self_attn.v_scale", "mlp.gate.input_scale"
    tensors |= {f"{layer}.{name}": torch.ones(1) for name in extras}
    (tmp_path / "model.safetensors").unlink(missing_ok=True)
    places = json.loads((write(tmp_path, config, tensors, 2) / INDEX).read_text())["weight_map"]
    ghosts = {"mtp.fc.weight": "part0.safetensors", "mtp.norm.weight": "mtp.safetensors"}
    folders.edit(tmp_path / INDEX, weight_map=places | ghosts)
    assert logits(load(tmp_path)).equal(expected)
    assert logits(load(tmp_path, compute="fp8")).isfinite().all()
    folders.edit(tmp_path / INDEX, weight_map=places | {f"{layer}.x.g_idx": "part0.safetensors"})
    with pytest.raises(CheckpointError, match=r"part0\.safetensors lacks .*g_idx"):
        load(tmp_path)


def test_a_multimodal_model_without_its_tower_takes_text(tmp_path):
    vision = {"model_type": "clip_vision_model", "hidden_size": 32, "intermediate_size": 32}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
    config = transformers.LlavaConfig(
        text_config=tiny_model().config, vision_config=vision, image_token_index=0
    )
    reference = transformers.LlavaForConditionalGeneration(config).eval()
    reference.save_pretrained(tmp_path)
    config, tensors = folders.read(tmp_path)

    def without(pattern):
        return write(
            tmp_path, config, {n: t for n, t in tensors.items() if not re.search(pattern, n)}
        )

    for part in ("projector", "vision_tower.*fc1"):
        with pytest.raises(CheckpointError, match="is missing"):
            load(without(part))
    model = load(without("vision_tower|projector"))
    assert_same_logits(model, reference)
    with pytest.raises((ValueError, AttributeError), match="takes only text"):
        model(torch.zeros(1, 1, dtype=torch.long), pixel_values=torch.zeros(1, 3, 32, 32))


@pytest.mark.parametrize(
    ("quantization", "words"),
    [
        ({"bits": 4, "group_size": 64}, "MLX"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_SVD"}, "'nvfp4_svd'"),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}},
            },
            "'w4a8_awq'",
        ),
        (
            {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp6_e2m3"}}},
            "fp6",
        ),
        ({"quant_method": "auto-round", "bits": 4, "rotation_config": {"a": 1}}, "rotations"),
        (compressed(8, type="float", group_size=128), "FP8 in groups of 128"),
    ],
)
def test_what_is_not_read_is_named(one_layer, tmp_path, quantization, words):
    config, tensors = folders.read(one_layer)
    with pytest.raises(CheckpointError, match=words) as failure:
        load(write(tmp_path, config | {"quantization_config": quantization}, tensors))
    assert "again" not in str(failure.value)


@pytest.mark.parametrize(
    ("file", "words"), [("a.Q4_0.gguf", "GGUF"), ("consolidated.safetensors", "Mistral's own")]
)
def test_other_containers_are_named(one_layer, tmp_path, file, words):
    (tmp_path / file).write_bytes(b"weights")
    for source in (tmp_path / file, tmp_path, tmp_path)[words == "GGUF" :]:
        with pytest.raises(CheckpointError, match=f"is in {words}"):
            load(source)
        if source == tmp_path:
            (tmp_path / "config.json").write_bytes((one_layer / "config.json").read_bytes())


def test_a_quantized_layers_weight_can_be_read_but_not_written(saved, tmp_path):
    config, tensors, floats = quantized(saved("qwen2_moe"), *formats.gptq(desc_act=True))
    layer = load(write(tmp_path, config, tensors)).model.layers[0].self_attn.q_proj
    weight, bias = (floats[f"model.layers.0.self_attn.q_proj.{end}"] for end in ("weight", "bias"))
    x = torch.randn(3, 128)

    def by_hand(x):
        return x.to(layer.weight.dtype) @ layer.weight.T[:, 1:] + layer.bias[1:]

    assert layer.weight.equal(weight) and layer.weight.chunk(2)[1].equal(weight[64:])
    for run in (by_hand, torch.compile(by_hand, backend="aot_eager", fullgraph=True)):
        torch.testing.assert_close(run(x), x @ weight.T[:, 1:] + bias[1:])
    for change in (
        lambda w: w.mul_(2),
        lambda w: w.data[0].zero_(),
        lambda w: setattr(w, "data", x),
    ):
        with pytest.raises(RuntimeError, match="read-only"):
            change(layer.weight)


def test_quantize_requantizes_another_format_and_keeps_its_own(saved, tmp_path):
    quantization = {"quant_method": "fp8"}
    config, tensors, floats = quantized(saved(), quantization, by_row(formats.E4M3))
    model = load(write(tmp_path, config, tensors), "int4", quantize_dense="int8")
    for name, values in folders.packed_weights(model).items():
        format = "int4" if ".experts." in name else "int8"
        assert values.equal(turnout.quantize(floats[name], format).dequantize()), name
    config, tensors, floats = quantized(saved(), *packed_integers(4))
    for name, values in folders.packed_weights(
        load(write(tmp_path, config, tensors), "int4")
    ).items():
        assert values.equal(floats[name])
