"""What torch.save writes today names only public classes and functions, so any may move."""

import importlib
import io
import pickletools
import zipfile
from pathlib import Path

import pytest
import torch
from support.checks import assert_same_bits

import turnout

FOLDERS = Path(__file__).parent / "format-1/folders"


def saved_again(value):
    """Checks the names in the file, and returns them with what the file opens as."""
    file = io.BytesIO()
    torch.save(value, file)
    operations = pickletools.genops(zipfile.ZipFile(file).read("archive/data.pkl"))
    found = {tuple(text.split()) for kind, text, _ in operations if kind.name == "GLOBAL"}
    ours = {(module, name) for module, name in found if module.partition(".")[0] == "turnout"}
    for module, name in ours:
        assert "._" not in module and name in importlib.import_module(module).__all__
    file.seek(0)
    return {name for _, name in ours}, torch.load(file, weights_only=False)


def test_layers(stored):
    names = set()
    for name, case in stored("modules").items():
        found, module = saved_again(case["saved"])
        names |= found
        assert_same_bits(module(*case["in"]), case["saved"](*case["in"]), f"of {name}")
    assert names == {"Activation", "Experts", "MoE", "QuantizedWeight"}


def test_a_packed_weight_and_a_plan():
    weight = turnout.quantize(torch.randn(16, 128), "int4")
    plan = turnout.plan(torch.tensor([[1, 0]]), 2)
    names, (packed, opened) = saved_again((turnout.prepack(weight, "int8"), plan))
    assert names == {"prepack", "QuantizedWeight", "Plan"} and packed.compute == "int8"
    assert_same_bits(packed.unpack(), weight)
    assert_same_bits(tuple(opened), tuple(plan))


@pytest.mark.parametrize(
    ("family", "held"),
    [("mish", "OwnActivation"), ("llama4", "Llama4Block"), ("switch", "SwitchExperts")],
)
def test_a_model_with_replaced_experts(stored, family, held):
    transformers = pytest.importorskip("transformers", reason="models need transformers")
    from turnout.integrations.transformers import replace_experts

    recipe = stored("models")[family]["recipe"]
    config = transformers.AutoConfig.for_model(recipe["family"], **recipe["fields"])
    kind = "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(config).eval()
    assert held in saved_again(replace_experts(model))[0]


@pytest.mark.parametrize("folder", ["int4", "gptq-mixed", "gpt_oss-mxfp4"])
def test_a_model_from_pretrained(folder):
    pytest.importorskip("transformers", reason="models need transformers")
    model, ids = turnout.from_pretrained(FOLDERS / folder), torch.tensor([[3, 1, 4]])
    names, opened = saved_again(model)
    assert "RoutedExperts" in names and ("PackedLinear" in names) == (folder == "gptq-mixed")
    assert_same_bits(opened(ids).logits, model(ids).logits)


def test_a_model_whose_routers_stay_in_float32(stored, tmp_path):
    transformers = pytest.importorskip("transformers", reason="models need transformers")
    config = transformers.AutoConfig.for_model(
        "qwen3_moe", **stored("models")["mish"]["recipe"]["fields"]
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    model, ids = turnout.from_pretrained(tmp_path, dtype="bfloat16"), torch.tensor([[3, 1, 4]])
    names, opened = saved_again(model)
    assert "forward_in_own_type" in names
    assert_same_bits(opened(ids).logits, model(ids).logits)
