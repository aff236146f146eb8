"""How `compute="auto"` lets each layer take its activations."""

import pytest
import torch
from kit import folders
from kit.models import distances, logits, stock, tiny_model

import turnout
from turnout._checkpoint import projection
from turnout._checkpoint.projection import Projection, with_compute


@pytest.mark.parametrize(
    ("format", "options", "declared", "on_cpu", "on_gpu"),
    [
        ("int4", {}, None, "int8_group", None),
        ("int4", {"symmetric": False}, None, "int8_group", None),
        ("int4", {}, "int8", "int8", "int8"),
        ("int4", {}, "fp8", "int8_group", "fp8"),
        ("int8", {}, None, "int8_group", None),
        ("int8", {}, "int8", "int8", "int8"),
        ("int8", {"group_size": 64}, None, "int8_group", None),
        ("int8", {"symmetric": False}, "int8", "int8_group", None),
        ("fp8", {}, "fp8", None, "fp8"),
        ("mxfp4", {}, None, "int8_group", None),
        ("nvfp4", {}, None, None, None),
    ],
)
@pytest.mark.parametrize("gpu_has_fp8", [False, True])
def test_only_a_checkpoint_chooses_one_scale_a_row(
    monkeypatch, gpu_has_fp8, format, options, declared, on_cpu, on_gpu
):
    monkeypatch.setattr(projection, "has_fp8", lambda d: d.type == "cpu" or gpu_has_fp8)
    on_gpu = None if on_gpu == "fp8" and not gpu_has_fp8 else on_gpu
    weight, scale = turnout.quantize(torch.randn(8, 128), format, **options), torch.ones(())
    given = Projection(weight, compute=declared, input_scale=scale if declared else None)
    for device, expected in (("cpu", on_cpu), ("cuda", on_gpu)):
        chosen = with_compute("w", given, "auto", torch.device(device), torch.bfloat16)
        assert chosen.compute == expected
        assert (chosen.input_scale is not None) == (declared is not None and expected == declared)


@pytest.mark.parametrize("format", ["int4", "int8"])
def test_an_outlier_channel_does_not_ruin_a_model(tmp_path, format):
    model = tiny_model(hidden_size=1024, num_hidden_layers=1)
    layer = model.model.layers[0]
    layer.post_attention_layernorm.weight[500] *= 200
    for weight in (layer.mlp.gate.weight, layer.mlp.experts.gate_up_proj):
        weight[..., 500] /= 200
    model.save_pretrained(tmp_path)
    exact, default, by_row = (
        logits(turnout.from_pretrained(tmp_path, format, compute))
        for compute in (None, "auto", "int8")
    )
    assert distances(exact, logits(stock(tmp_path))).median() < 0.3
    assert distances(default, exact).median() < distances(by_row, exact).median() / 4


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ({"strategy": "token"}, "int8"),
        ({"strategy": "token", "symmetric": False}, "int8_group"),
        ({"strategy": "group", "group_size": 128}, "int8_group"),
    ],
)
def test_activations_are_never_coarser_than_declared(saved, tmp_path, inputs, expected):
    def encode(stem, weight):
        q = turnout.quantize(weight, "int8")
        return {"weight": q.codes, "weight_scale": q.scales}, q.dequantize()

    group = {"weights": {"num_bits": 8}, "input_activations": {"num_bits": 8, "dynamic": True}}
    group["input_activations"] |= inputs
    quantization = {"quant_method": "compressed-tensors", "config_groups": {"all": group}}
    config, tensors, _ = folders.quantized(saved(), quantization, encode)
    model = turnout.from_pretrained(folders.write(tmp_path, config, tensors))
    assert {each.compute for each in model.modules() if isinstance(each, turnout.Experts)} == {
        expected
    }
