"""Dense layers: quantized while loading, or read in place by our GEMM."""

import copy
import io

import pytest
import torch
from kit import folders
from kit.models import ALL, assert_same_logits, logits, stock, tiny_model
from torch import nn

import turnout
from turnout._model import dense
from turnout._model.packing import PackedLinear
from turnout._model.sites import find_sites


def dense_names(model):
    keys = dense.dense_weights(model, [site.path for site in find_sites(model)])
    return [key.removesuffix(".weight") for key in keys]


def test_which_layers_are_dense():
    model = tiny_model("qwen2_moe", num_hidden_layers=2, mlp_only_layers=[0], num_experts=64)
    attention = [f"self_attn.{letter}_proj" for letter in "qkvo"]
    mlp = ["gate_proj", "up_proj", "down_proj"]
    expected = [f"model.layers.{index}.{name}" for index in (0, 1) for name in attention]
    expected += [f"model.layers.0.mlp.{name}" for name in mlp]
    expected += [f"model.layers.1.mlp.shared_expert.{name}" for name in mlp]
    assert set(dense_names(model)) == {*expected, "lm_head"}
    wide_router = tiny_model("llama4_text", num_local_experts=64, num_hidden_layers=1)
    assert not [name for name in dense_names(wide_router) if "router" in name]


@pytest.mark.parametrize("family", ALL)
def test_it_equals_the_stock_model_with_rounded_weights(saved, family):
    reference = stock(saved(family), family)
    for name in dense_names(reference):
        weight = reference.get_submodule(name).weight
        weight.copy_(turnout.quantize(weight, "int4").dequantize())
    if reference.lm_head.weight is (table := reference.get_input_embeddings().weight):
        table.copy_(turnout.quantize(table, "int8", 128).dequantize())
    model = turnout.from_pretrained(saved(family), compute=None, quantize_dense="int4")
    assert isinstance(model.lm_head, PackedLinear)
    assert_same_logits(model, reference)


@pytest.fixture
def tied(tmp_path):
    """Its last panel of rows is partial."""
    tiny_model("granitemoe", vocab_size=300).to(torch.bfloat16).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_tied_table_is_held_once(tied, device):
    model = turnout.from_pretrained(tied, quantize_dense="int4", device=device)
    table = stock(tied).lm_head.weight.to(device)
    expected = turnout.quantize(table, "int8", 128).dequantize().bfloat16()
    ids = torch.randperm(300, device=device).view(3, 100)
    assert torch.equal(model.get_input_embeddings()(ids), expected[ids])
    model.tie_weights()
    assert not [key for key in model.state_dict() if "embed_tokens" in key]
    assert max(each.numel() for each in model.parameters()) < table.numel()


def test_a_tied_table_follows_its_head(tied):
    model = turnout.from_pretrained(tied, quantize_dense="int8")
    for wrong in (-1, 300):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            model(input_ids=torch.tensor([[wrong]]))
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    ids, before = torch.arange(300), logits(model)
    rows = model.get_input_embeddings()(ids)
    for other in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert torch.equal(logits(other), before)
        state = other.state_dict()
        state["lm_head.weight.scales"] *= 2
        other.load_state_dict(state)
        assert torch.equal(other.get_input_embeddings()(ids), 2 * rows)
    assert model.float().get_input_embeddings()(ids).dtype == torch.float32


def test_bad_formats_and_weights_are_named(saved, tmp_path, command):
    status, _, err = command("generate", saved(), "hi", "--dense", "int5")
    assert status == 2 and "quantize_dense is 'int5'" in err
    config, tensors = folders.read(saved())
    tensors["lm_head.weight"][3, 3] = torch.nan
    with pytest.raises(turnout.CheckpointError, match=r"lm_head\.weight holds a NaN"):
        turnout.from_pretrained(folders.write(tmp_path, config, tensors), quantize_dense="int8")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_float_layers_are_read_in_place(monkeypatch, dtype):
    monkeypatch.setattr(dense, "_SLOW_TYPES", {dtype})
    layer, x = nn.Linear(72, 100, dtype=dtype), torch.randn(2, 5, 72).to(dtype)
    dense.speed_up_float_layers(layer)
    for _ in range(2):
        with turnout._native.kernel_report() as kernels:
            found = layer(x)
        assert [each["kernel"] for each in kernels] == ["linear"]
        expected = x.double() @ layer.weight.double().T + layer.bias.double()
        torch.testing.assert_close(found, expected.to(dtype))
        layer.weight.data.mul_(-2)
    with torch.enable_grad():
        layer(x).sum().backward()
    assert layer.weight.grad.any()
