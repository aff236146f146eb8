"""Checkpoints written from each format's specification."""

import json

import pytest
import torch
from kit import folders, formats
from kit.folders import assert_loads_as, quantized, write
from kit.formats import FORMATS
from kit.models import assert_same_logits, distances, logits, stock
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import turnout
from turnout._model.packing import PackedLinear

UP = "model.layers.0.mlp.experts.0.up_proj"


@pytest.mark.parametrize("name", FORMATS)
def test_weights_are_exact(saved, tmp_path, name):
    model = assert_loads_as(tmp_path, *quantized(saved(), *FORMATS[name]))
    assert isinstance(model.model.layers[0].self_attn.q_proj, PackedLinear)


@pytest.mark.parametrize(
    ("name", "stored_zeros", "order"),
    [("gptq4", 0x77777777, range(8)), ("awq", 0x88888888, [0, 4, 1, 5, 2, 6, 3, 7])],
)
def test_known_words(saved, tmp_path, name, stored_zeros, order):
    config, tensors, _ = quantized(saved(), *FORMATS[name])
    tensors[f"{UP}.qweight"][:2, 0] = torch.tensor([0x76543210, 0xAAAAAAAA]).int()
    tensors[f"{UP}.qzeros"].fill_(torch.tensor(stored_zeros).int())
    tensors[f"{UP}.scales"].fill_(0.5)
    model = turnout.from_pretrained(write(tmp_path, config, tensors))
    values = folders.packed_weights(model)[f"{UP}.weight"]
    first, second = values[0, :16].chunk(2) if name == "gptq4" else values[:8, :2].T
    assert first.tolist() == [(code - 8) / 2 for code in order] and second.tolist() == [1.0] * 8


def test_skipped_layers_and_mixed_precision(saved, tmp_path):
    quantization, narrow = formats.gptq()
    _, wide = formats.gptq(8, 32)
    dynamic = {r"+:.*experts\.1\.": {"bits": 8, "group_size": 32}, r"-:.*experts\.2\.": {}}

    def encode(stem, weight):
        if "experts.2." in stem or "k_proj" in stem:
            return None
        tensors, values = (wide if "experts.1." in stem else narrow)(stem, weight)
        if "experts.3.gate" in stem:
            tensors["scales"] = tensors["scales"].float()
        return tensors, values

    model = assert_loads_as(
        tmp_path, *quantized(saved(), quantization | {"dynamic": dynamic}, encode)
    )
    assert len(model.model.layers[0].mlp.experts.parts) == 4


def test_each_projection_uses_its_own_input_scale(saved, tmp_path):
    config, tensors, floats = quantized(saved(), *FORMATS["static-fp8"])
    model = turnout.from_pretrained(write(tmp_path, config, tensors), compute="fp8")
    x = torch.randn(32, 128)

    def project(stem, rows):
        scale = tensors[f"{stem}.input_scale"]
        return (rows / scale).to(formats.E4M3).float() * scale @ floats[f"{stem}.weight"].T

    for index in range(4):
        stem = f"model.layers.0.mlp.experts.{index}"
        inner = torch.nn.functional.silu(project(f"{stem}.gate_proj", x))
        expected = project(f"{stem}.down_proj", inner * project(f"{stem}.up_proj", x))
        found = model.model.layers[0].mlp.experts(x, torch.full((32, 1), index), torch.ones(32, 1))
        assert distances(found, expected).median() < 1e-4


def test_gpt_oss_mxfp4_as_transformers_dequantizes_it(saved, tmp_path):
    config, floats = folders.read(saved("gpt_oss"))
    tensors = dict(floats)
    for name in [name for name in floats if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks, _ = formats.fp4_codes(experts, outputs, inputs // 32, 32)
        scales = torch.randint(120, 125, blocks.shape[:-1]).byte()
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    quantization = {"quantization_config": {"quant_method": "mxfp4"}}
    folder = write(tmp_path / "packed", config | quantization, tensors, 2)
    model = turnout.from_pretrained(folder, compute=None)
    state = model.model.layers[0].mlp.experts.parts[0].state_dict()
    up = turnout.QuantizedWeight("mxfp4", state["up.codes"], state["up.scales"])
    assert up.dequantize().equal(floats["model.layers.0.mlp.experts.gate_up_proj"].mT[:, 1::2])
    assert_same_logits(model, stock(write(tmp_path / "plain", config, floats)))


@pytest.mark.parametrize(
    ("name", "file", "fields"),
    [
        ("gptq4", "quantize_config.json", {"bits": 4, "group_size": 64, "desc_act": False}),
        ("gptq4", "quantize_config.json", {"method": "GPTQ", "wbits": 4, "group_size": 64}),
        (
            "awq",
            "quant_config.json",
            {"w_bit": 4, "q_group_size": 64, "zero_point": True, "version": "GEMM"},
        ),
        ("modelopt-nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
    ],
)
def test_separate_and_differently_spelled_configs(saved, tmp_path, name, file, fields):
    config, tensors, _ = quantized(saved(), *FORMATS[name])
    expected = logits(turnout.from_pretrained(write(tmp_path, config, tensors), compute=None))
    del config["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    (tmp_path / file).write_text(json.dumps(fields, indent=1), encoding="utf-16", newline="\r\n")
    assert logits(turnout.from_pretrained(tmp_path, compute=None)).equal(expected)


def test_a_header_of_odd_length(saved, tmp_path):
    folder = write(tmp_path, *folders.read(saved("granitemoe")))
    data = (folder / "model.safetensors").read_bytes()
    length = int.from_bytes(data[:8], "little")
    odd = (length + 1).to_bytes(8, "little") + data[8 : 8 + length] + b" " + data[8 + length :]
    (folder / "model.safetensors").write_bytes(odd)
    assert_same_logits(turnout.from_pretrained(folder), stock(saved("granitemoe")))


def test_a_pickle_of_tensors_and_a_prediction_layer(saved, tmp_path):
    config, tensors = folders.read(saved("deepseek_v3"))
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    tensors["model.layers.2.eh_proj.weight"] = torch.ones(4, 4)
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    assert_same_logits(turnout.from_pretrained(tmp_path), stock(saved("deepseek_v3")))
