"""Routers and routing biases that a checkpoint has in float32 stay so in a 16-bit model."""

import copy
import io
import re

import pytest
import torch
from kit import folders
from kit.models import ALL, COMMON, distances, logits, stock, tiny_model
from transformers import AutoConfig, AutoModelForCausalLM

import turnout

ROUTING = re.compile(r"(?<!\d)\.(gate|router)\.|correction_bias")
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def save_with_float32_routers(model, folder):
    for key, tensor in model.state_dict().items():
        if not ROUTING.search(key):
            tensor.copy_(tensor.bfloat16())
    model.save_pretrained(folder)
    config, tensors = folders.read(folder)
    tensors = {name: t if ROUTING.search(name) else t.bfloat16() for name, t in tensors.items()}
    return folders.write(folder, config | {"dtype": "bfloat16"}, tensors)


@pytest.mark.parametrize("family", ALL)
def test_they_keep_their_bits_and_the_model_runs(tmp_path, family, device):
    original = tiny_model(family)
    folder = save_with_float32_routers(original, tmp_path)
    model = turnout.from_pretrained(folder).to(device)
    kept = {key: t for key, t in model.state_dict().items() if ROUTING.search(key)}
    assert kept and model.dtype == torch.bfloat16
    for key, tensor in kept.items():
        torch.testing.assert_close(tensor.cpu(), original.state_dict()[key], rtol=0, atol=0)
    found = logits(model)
    # The median, since rounding elsewhere may send a token to another expert.
    error = distances(found, logits(original)).median()
    assert error < 2 * distances(logits(stock(folder, family)), logits(original)).median()
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    copies = copy.deepcopy(model), torch.load(file, weights_only=False)
    for tensor in kept.values():
        tensor.zero_()
    assert all(logits(each).equal(found) for each in copies)
    assert logits(copies[0].to(torch.bfloat16)).isfinite().all()


def chosen_experts(model, x):
    block, seen = model.model.layers[0].mlp, []
    with block.experts.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1])):
        block(x.to(model.device, model.dtype))
    return seen[0].sort().values.cpu()


@pytest.mark.parametrize("family", ["qwen3_moe", "minimax_m2"])
def test_routes_are_those_of_float32(tmp_path, family, device):
    """The experts' scores differ only below bfloat16's precision."""
    fields = COMMON | {"num_local_experts": 8, "moe_intermediate_size": 64, "head_dim": 32}
    original = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **fields)).eval()
    block = original.model.layers[0].mlp
    if family == "minimax_m2":
        block.gate.weight.zero_()
        block.e_score_correction_bias.copy_(7 + torch.randperm(8) / 1000)
    else:
        block.gate.weight.copy_(2**-4 + 2**-14 * torch.rand(8, 128))
    folder, x = save_with_float32_routers(original, tmp_path), torch.randn(1, 8, 128).bfloat16()
    expected = chosen_experts(original, x)
    assert not chosen_experts(original.bfloat16(), x).equal(expected)
    assert chosen_experts(turnout.from_pretrained(folder, device=device), x).equal(expected)
