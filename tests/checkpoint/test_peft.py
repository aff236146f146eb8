"""PEFT's LoRA on a packed model, against the same on the stock one."""

import copy
import io
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from kit import formats
from kit.folders import packed_weights, quantized, write
from kit.models import assert_same_logits, distances, logits, stock
from test_decoding import PATHS, assert_alike, path, prompts  # noqa: F401
from test_decoding import write as generate

import turnout
from turnout import CheckpointError
from turnout._layers.moe import PackedModule

peft = pytest.importorskip("peft")

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def with_lora(model, **options):
    options = {"target_modules": ["q_proj", "o_proj"], "target_parameters": EXPERTS} | options
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).eval()


@torch.enable_grad()
def gradients(model):
    ids = torch.randint(1, 256, (2, 12), generator=torch.Generator().manual_seed(1))
    model.zero_grad()
    ids = ids.to(model.device)
    model(ids, labels=ids, use_cache=False).loss.backward()
    return {name: p.grad.cpu() for name, p in model.named_parameters() if p.requires_grad}


def assert_trains_alike(model, reference):
    assert_same_logits(model, reference)
    found, expected = gradients(model), gradients(reference)
    assert list(found) == list(expected)
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() < 1e-3 * gradient.norm(), name


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {}),
        ("qwen2_moe", {"target_modules": "all-linear", "target_parameters": None}),
        ("mixtral", {"target_modules": ["w1", "w2", "w3"], "target_parameters": None}),
        ("granitemoe", {"target_parameters": None}),
        ("deepseek_v3", {"target_parameters": [EXPERTS[1], "gate.weight"]}),
        ("gpt_oss", {}),
        ("llama4_text", {}),
        ("nemotron_h", {"target_modules": ["q_proj"], "target_parameters": ["experts.up_proj"]}),
    ],
)
def test_each_family_trains_as_the_stock_model(saved, family, options):
    models = turnout.from_pretrained(saved(family)), stock(saved(family), family)
    assert_trains_alike(*(with_lora(model, **options) for model in models))


@pytest.mark.parametrize("encoding", [formats.awq(), formats.gptq(desc_act=True)])
def test_quantized_checkpoints_train_as_their_values(saved, tmp_path, encoding):
    """Their attention is packed too, and act-order runs the experts in stages."""
    config, tensors, floats = quantized(saved(), *encoding)
    model = turnout.from_pretrained(write(tmp_path / "q", config, tensors), compute=None)
    del config["quantization_config"]
    reference = stock(write(tmp_path / "f", config, floats))
    options = {"target_modules": "all-linear"}
    assert_trains_alike(with_lora(model, **options), with_lora(reference, **options))


def test_experts_in_several_formats_get_their_own_factors(saved, tmp_path):
    config, tensors, floats = quantized(saved(), *formats.awq())
    for name in [name for name in tensors if ".experts.2." in name or ".experts.0." in name]:
        del tensors[name]
    tensors |= {
        name: t for name, t in floats.items() if ".experts.2." in name or ".experts.0." in name
    }
    model = turnout.from_pretrained(write(tmp_path / "q", config, tensors), compute=None)
    assert len(model.model.layers[0].mlp.experts.parts) == 2
    del config["quantization_config"]
    assert_trains_alike(with_lora(model), with_lora(stock(write(tmp_path / "f", config, floats))))


def test_routers_and_shared_experts_train_without_an_adapter(saved):
    """The first block is fused, since its input needs no gradient."""
    models = turnout.from_pretrained(saved("qwen2_moe")), stock(saved("qwen2_moe"), "qwen2_moe")
    for model in models:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(".mlp.gate." in name or "shared" in name)
    assert_trains_alike(*models)


def test_adapters_load_both_ways_and_switch(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(PackedModule, "_portable", lambda *_: pytest.fail("a weight was unpacked"))
    ours = with_lora(turnout.from_pretrained(saved()))
    theirs = with_lora(stock(saved()), rank_pattern={"down_proj": 3})
    ours.save_pretrained(tmp_path / "ours")
    theirs.save_pretrained(tmp_path / "theirs")
    ours.load_adapter(tmp_path / "theirs", "other")
    theirs.load_adapter(tmp_path / "ours", "other")
    ours.set_adapter("other")
    assert_same_logits(ours, theirs)
    ours.set_adapter("default")
    theirs.set_adapter("other")
    assert_same_logits(ours, theirs)
    for model in (ours, theirs):
        model.base_model.set_adapter(["default", "other"])
    assert_same_logits(ours, theirs)
    with ours.disable_adapter():
        assert_same_logits(ours, stock(saved()))
    assert_same_logits(ours.unload(), stock(saved()))


def test_an_adapter_in_the_folder_is_applied(saved, tmp_path):
    folder = shutil.copytree(saved(), tmp_path / "model")
    adapted = with_lora(stock(saved()))
    for place in (folder, tmp_path / "alone"):
        adapted.save_pretrained(place)
        assert_same_logits(turnout.from_pretrained(place), adapted)
    with_lora(stock(saved()), target_modules=["q_proj"]).peft_config["default"].save_pretrained(
        folder
    )
    with pytest.raises(CheckpointError, match=r"has no place for .*o_proj"):
        turnout.from_pretrained(folder)


def test_the_command_line_generates_with_an_adapter_but_quantizes_none(saved, tmp_path, command):
    folder = shutil.copytree(saved(), tmp_path / "model")
    arguments = "generate", folder, "Hello", "--temperature", 0, "--max-tokens", 12
    plain = command(*arguments)
    with_lora(stock(saved())).save_pretrained(folder)
    adapted = command(*arguments)
    assert not plain[0] and not adapted[0] and plain[1] != adapted[1]
    status, _, message = command("quantize", folder, tmp_path / "out")
    assert status and "merge_and_unload" in message


def test_merging_requantizes_and_is_saved(saved, tmp_path):
    options = {"quantize": "int8", "quantize_dense": "int8", "compute": None}
    model = with_lora(turnout.from_pretrained(saved(), **options))
    expected = logits(model)
    with model.disable_adapter():
        assert distances(logits(model), expected).median() > 0.1
    merged = copy.deepcopy(model).merge_and_unload()
    assert distances(logits(merged), expected).median() < 0.03
    merged.save_pretrained(tmp_path)
    again = packed_weights(turnout.from_pretrained(tmp_path, compute=None))
    assert all(values.equal(again[name]) for name, values in packed_weights(merged).items())
    model.merge_adapter()
    with pytest.raises(RuntimeError, match="cannot be unmerged from int8"):
        model.unmerge_adapter()


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_float_experts_merge_and_unmerge(saved, family):
    model = with_lora(turnout.from_pretrained(saved(family)))
    reference = with_lora(stock(saved(family), family))
    model.merge_adapter()
    assert_same_logits(model, reference)
    model.unmerge_adapter()
    file = io.BytesIO()
    torch.save(model, file)
    assert_same_logits(torch.load(io.BytesIO(file.getvalue()), weights_only=False), reference)


@pytest.mark.parametrize("path", PATHS, indirect=True)
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen2_moe", "gpt_oss", "llama4_text"])
def test_decoding_with_an_adapter_keeps_the_fast_path(saved, path, family):  # noqa: F811
    options = {"device": path.device, "dtype": "float16" if path.device == "cuda" else None}
    model, plain = (
        with_lora(turnout.from_pretrained(saved(family), fuse=fuse, **options))
        for fuse in (True, False)
    )
    inputs = prompts(model)
    assert_alike(generate(model, inputs), generate(plain, inputs), model.dtype)
    with model.disable_adapter(), plain.disable_adapter():
        assert_alike(generate(model, inputs), generate(plain, inputs), model.dtype)
    assert path.steps == 14


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["cuda"], indirect=True)
def test_a_compiled_layer_takes_the_adapter(saved, path):  # noqa: F811
    model, plain = (
        with_lora(turnout.from_pretrained(saved(), device="cuda", dtype="float16", **options))
        for options in ({"compile": True}, {"fuse": False})
    )
    assert_alike(generate(model, prompts(model)), generate(plain, prompts(model)), model.dtype)
    assert path.steps == 7


@torch.enable_grad()
def test_the_example_follows_stock_peft(saved, tmp_path, monkeypatch, capsys):
    options = "--model", saved("granitemoe"), "--steps", 3, "--out", tmp_path / "out", "--compare"
    monkeypatch.setattr(sys, "argv", ["finetune.py", *map(str, options)])
    runpy.run_path(Path(__file__).parents[2] / "examples/finetune.py", run_name="__main__")
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", capsys.readouterr().out)]
    assert losses[2] < losses[0] and losses[:3] == pytest.approx(losses[3:], abs=0.01)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_autocast_gives_the_same_bits(saved, device, reentrant):
    model = with_lora(turnout.from_pretrained(saved(), "int4", device=device)).train()
    model.set_attn_implementation("eager")
    with torch.autocast(device, torch.bfloat16, cache_enabled=False):
        expected = gradients(model)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        found = gradients(model)
    assert all(
        found[name].equal(gradient) and gradient.any() for name, gradient in expected.items()
    )


@torch.enable_grad()
def test_the_trainer_learns_saves_and_resumes(saved, tmp_path):
    ids = torch.randint(1, 256, (16,))
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=4, save_steps=2, logging_steps=1, learning_rate=3e-3, report_to=[]
    )

    def train(**options):
        model = with_lora(turnout.from_pretrained(saved(), "int4", device=arguments.device))
        data = [{"input_ids": ids, "labels": ids}] * 2
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.train(**options)
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    losses = train()
    assert losses[-1] < losses[0] - 0.3
    assert train(resume_from_checkpoint=tmp_path / "checkpoint-2") == pytest.approx(losses, 1e-2)


def test_experts_that_take_no_lora_are_refused(saved):
    model = turnout.from_pretrained(saved("switch_transformers"))
    with pytest.raises(ValueError, match=r"expert_0\.wi\.weight is a target"):
        with_lora(model, target_modules=["wi"], target_parameters=None)


@pytest.mark.parametrize(
    "options", [{"modules_to_save": ["lm_head"]}, {"target_parameters": ["v_proj.weight"]}]
)
def test_training_a_packed_layer_itself_is_refused(saved, options):
    model = turnout.from_pretrained(saved(), quantize_dense="int8")
    with pytest.raises(ValueError, match=next(iter(options))):
        with_lora(model, **options)
