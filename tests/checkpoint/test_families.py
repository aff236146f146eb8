"""Each family against stock transformers, through the three ways in."""

import copy
import subprocess
import sys

import pytest
import torch
from kit import folders
from kit.models import ALL, assert_same_logits, distances, logits, stock, tiny_model

import turnout
from turnout._layers.activation import NAMED
from turnout._model.checkpoint import Checkpoint
from turnout._model.packing import StagedExperts, activation_of, pack_experts
from turnout._model.sites import find_sites
from turnout.integrations.transformers import replace_experts


def fused(model):
    return [module for module in model.modules() if isinstance(module, turnout.Experts)]


@pytest.mark.parametrize("family", ALL)
def test_logits_match_stock(saved, family):
    reference = stock(saved(family), family)
    loaded, replaced = turnout.from_pretrained(saved(family)), copy.deepcopy(reference)
    for model in (loaded, replace_experts(replaced)):
        assert len(fused(model)) == len(find_sites(reference)) > 0
        assert_same_logits(model, reference)
    ids = torch.tensor([[5, 6, 7]])
    assert loaded.generate(ids, max_new_tokens=4).equal(reference.generate(ids, max_new_tokens=4))
    if family not in ("llama4_text", "switch_transformers"):
        hooked = stock(saved(family), family, experts_implementation="turnout")
        assert_same_logits(hooked, reference)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_checkpoints_keep_their_type(saved, dtype):
    folder = saved("deepseek_v3", dtype)
    model, reference = turnout.from_pretrained(folder), stock(folder)
    expected = reference.state_dict()
    for name, tensor in model.state_dict().items():
        if ".experts." not in name:
            torch.testing.assert_close(tensor, expected[name], rtol=0, atol=0)
    # The median, since rounding may send a token to another expert.
    assert distances(logits(model), logits(reference)).median() < 4 * torch.finfo(dtype).eps


@pytest.mark.parametrize(
    ("name", "expected"),
    [("gelu", "gelu"), ("gelu_pytorch_tanh", "gelu_tanh"), ("relu2", "relu2"), ("mish", None)],
)
def test_activations_are_found_by_value_or_left_to_the_model(name, expected):
    reference = tiny_model(hidden_act=name)
    assert activation_of(find_sites(reference)[0]) == NAMED.get(expected)
    model = replace_experts(copy.deepcopy(reference))
    assert isinstance(model.model.layers[0].mlp.experts.parts[0], StagedExperts) == (not expected)
    assert_same_logits(model, reference)


def test_a_clamp_is_taken_from_the_module():
    model = tiny_model("gpt_oss")
    model.model.layers[1].mlp.experts.limit = 0.5
    first, second = map(activation_of, find_sites(model))
    assert first == NAMED["oai"] and second.gate_limit == second.up_limit == 0.5


@pytest.mark.parametrize("activation", ["silu", "mish"])
def test_shares_of_the_experts_sum_to_the_layer(tmp_path, activation):
    reference = tiny_model(hidden_act=activation)
    reference.save_pretrained(tmp_path)
    checkpoint = Checkpoint(tmp_path)
    site, cpu = checkpoint.sites[0], torch.device("cpu")
    x, ids, weights = torch.randn(9, 128), torch.randint(-2, 7, (9, 3)), torch.rand(9, 3)
    valid = (ids >= 0) & (ids < 4)
    total = 0
    for share in (range(3), range(3, 4)):
        experts = pack_experts(
            site, activation_of(site), lambda e: checkpoint.read_expert(site, e), share, cpu
        )
        total += experts(x, ids, weights.where(valid, torch.nan))
    expected = reference.get_submodule(site.path)(x, ids * valid, weights * valid)
    assert distances(total, expected).nan_to_num().max() < 1e-5 and total.isfinite().all()


def test_the_hook_follows_new_weights_and_saves_as_stock(saved):
    model, reference = stock(saved(), experts_implementation="turnout"), stock(saved())
    logits(model)
    reference.model.layers[0].mlp.experts.down_proj.mul_(3)
    model.load_state_dict(reference.state_dict())
    assert_same_logits(model, reference)


def test_the_name_is_registered_without_importing_transformers():
    program = """
import sys, turnout
assert "transformers" not in sys.modules
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
assert "turnout" in ALL_EXPERTS_FUNCTIONS
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_options_pass_through(saved):
    options = {"attn_implementation": "eager", "num_experts_per_tok": 3, "dtype": "float32"}
    folder = saved(dtype=torch.bfloat16)
    model = turnout.from_pretrained(folder, device_map="cpu", **options)
    assert model.config._attn_implementation == "eager"
    assert_same_logits(model, stock(folder, **options))
    with pytest.raises(TypeError, match="load_in_4bit"):
        turnout.from_pretrained(folder, load_in_4bit=True)
    with pytest.raises(ValueError, match="quantize is 'int3'"):
        turnout.from_pretrained(folder, quantize="int3")
    with pytest.raises(ValueError, match="compute is 'int8', but"):
        turnout.from_pretrained(folder, quantize="mxfp4", compute="int8")


def test_quantizing_while_loading(saved, caplog):
    with caplog.at_level("INFO", "turnout"):
        model = turnout.from_pretrained(saved(), quantize="int4")
    assert "int4 weights with int8_group activations" in caplog.text
    _, floats = folders.read(saved())
    for name, values in folders.packed_weights(model).items():
        assert values.equal(turnout.quantize(floats[name], "int4").dequantize())


def test_a_loaded_model_is_a_module(saved):
    model = turnout.from_pretrained(saved(), quantize="int4")
    twin, state = copy.deepcopy(model), model.state_dict()
    state["model.layers.0.mlp.experts.parts.0.down.scales"] *= 2
    addresses = [buffer.data_ptr() for buffer in twin.buffers()]
    assert logits(twin).equal(logits(model))
    twin.load_state_dict(state)
    assert [buffer.data_ptr() for buffer in twin.buffers()] == addresses
    assert not logits(twin).equal(logits(model))
    with torch.enable_grad():
        logits(model.requires_grad_(True)).sum().backward()
    assert model.model.layers[0].mlp.gate.weight.grad.any()
