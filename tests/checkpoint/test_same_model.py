"""A folder gives the model that transformers loads from it, or an error that says why not."""

import json
import shutil

import pytest
import torch
import transformers
from kit import folders
from kit.folders import edit
from kit.models import assert_same_logits, stock, tiny_model

import turnout
from turnout import CheckpointError

INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved(), tmp_path / "model")


@pytest.fixture
def tuned():
    model = tiny_model()
    model.lm_head.weight.neg_()
    return model


def assert_both_load(expected, folder, **options):
    assert_same_logits(stock(folder, **options), expected)
    assert_same_logits(turnout.from_pretrained(folder, **options), expected)


def test_an_index_without_its_shards_is_ignored(tmp_path, tuned):
    tiny_model().save_pretrained(tmp_path, max_shard_size="1MB")
    index = (tmp_path / INDEX).read_bytes()
    tuned.save_pretrained(tmp_path)
    (tmp_path / INDEX).write_bytes(index)
    assert_both_load(tuned, tmp_path)


def test_two_sets_of_weights_must_agree_or_be_chosen_from(saved, folder, tuned):
    for model in (tiny_model(), tuned):
        model.save_pretrained(folder, max_shard_size="1MB")
        shutil.copy(saved() / "model.safetensors", folder)
        if model is not tuned:
            assert_both_load(model, folder)
    with pytest.raises(CheckpointError, match=rf"model\.safetensors, .* shards of {INDEX}"):
        turnout.from_pretrained(folder)
    assert_same_logits(turnout.from_pretrained(folder, transformers_weights=INDEX), tuned)
    for name, expected in ((INDEX, tuned), ("model.safetensors", tiny_model())):
        edit(folder / "config.json", transformers_weights=name)
        assert_both_load(expected, folder)


def test_a_config_cannot_name_weights_elsewhere(saved, folder):
    for name in (str(saved() / "model.safetensors"), "weights.pkl", 7):
        edit(folder / "config.json", transformers_weights=name)
        with pytest.raises(CheckpointError, match=r"transformers.(weights|file)"):
            turnout.from_pretrained(folder)


@pytest.mark.parametrize("shard_size", ["1MB", "1GB"])
def test_variants_and_subfolders(folder, tuned, shard_size):
    tuned.save_pretrained(folder, variant="tuned", max_shard_size=shard_size)
    tuned.save_pretrained(folder / "inner", max_shard_size=shard_size)
    assert_both_load(tiny_model(), folder)
    assert_both_load(tuned, folder, variant="tuned")
    assert_both_load(tuned, folder, subfolder="inner")
    with pytest.raises(CheckpointError, match=r"model\.absent\.safetensors"):
        turnout.from_pretrained(folder, variant="absent")


def test_pickled_weights_are_taken_when_asked_for(folder, tuned):
    torch.save(tuned.state_dict(), folder / "pytorch_model.bin")
    assert_both_load(tiny_model(), folder)
    assert_both_load(tuned, folder, use_safetensors=False)


def test_a_tensor_in_two_shards(saved, tmp_path, tuned):
    """transformers takes it from the shard whose name is last."""
    config, tensors = folders.read(saved())
    index = folders.write(tmp_path, config, tensors, 2) / INDEX
    edit(index, metadata={})
    places = json.loads(index.read_text())["weight_map"]
    for name in ("a.safetensors", "z.safetensors"):
        folders.save_file({"lm_head.weight": tuned.lm_head.weight}, tmp_path / name)
    edit(index, weight_map=places | {"lm_head.weight": "z.safetensors"})
    assert_both_load(tuned, tmp_path)
    edit(index, weight_map=places | {"lm_head.weight": "a.safetensors"})
    with pytest.raises(CheckpointError, match=r"a\.safetensors: lm_head.weight is also in part"):
        turnout.from_pretrained(tmp_path)


@pytest.mark.parametrize("head", ["absent", "alone", "equal", "different"])
def test_tied_weights(saved, tmp_path, head):
    config, tensors = folders.read(saved("granitemoe"))
    table = tensors["model.embed_tokens.weight"]
    if head != "absent":
        tensors["lm_head.weight"] = -table if head == "different" else table
    if head == "alone":
        del tensors["model.embed_tokens.weight"]
    model = turnout.from_pretrained(folders.write(tmp_path, config, tensors))
    assert_same_logits(model, stock(tmp_path))
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (head != "different")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_type_is_inferred_as_in_transformers(saved, tmp_path, dtype):
    config, tensors = folders.read(saved(dtype=dtype))
    del config["dtype"]
    edit(folders.write(tmp_path, config, tensors, 2) / INDEX, metadata={})
    assert turnout.from_pretrained(tmp_path).dtype == stock(tmp_path).dtype == dtype
    edit(tmp_path / INDEX, metadata={"dtype": "float16"})
    assert turnout.from_pretrained(tmp_path).dtype == stock(tmp_path).dtype == torch.float16
    options = {"dtype": None, "torch_dtype": torch.bfloat16}
    assert turnout.from_pretrained(tmp_path, **options).dtype == torch.bfloat16


def test_generation_settings(folder):
    def settings(**options):
        found, expected = (
            model.generation_config.to_diff_dict() | {"_from_model_config": None}
            for model in (turnout.from_pretrained(folder, **options), stock(folder, **options))
        )
        assert found == expected
        return found

    edit(folder / "config.json", do_sample=True, repetition_penalty=1.3, eos_token_id=[5, 6])
    edit(folder / "generation_config.json", repetition_penalty=1.1, stop_strings=["x"])
    assert settings()["repetition_penalty"] == 1.1
    given = transformers.GenerationConfig(repetition_penalty=1.2)
    assert settings(generation_config=given)["repetition_penalty"] == 1.2
    assert turnout.from_pretrained(folder, generation_config=given).generation_config is not given
    (folder / "generation_config.json").unlink()
    assert settings().items() >= {"repetition_penalty": 1.3, "eos_token_id": [5, 6]}.items()


def test_options_beside_a_config(folder):
    config = transformers.AutoConfig.from_pretrained(folder, num_experts_per_tok=3)
    options = {"config": config, "attn_implementation": "eager"}
    expected = stock(folder, **options)
    (folder / "config.json").unlink()
    model = turnout.from_pretrained(folder, **options)
    assert model.config._attn_implementation == "eager" != config._attn_implementation
    assert_same_logits(model, expected)
    for wrong in ({"num_experts_per_tok": 1}, {"atn_implementation": "eager"}):
        for load in (stock, turnout.from_pretrained):
            with pytest.raises(TypeError, match=next(iter(wrong))):
                load(folder, config=config, **wrong)
    with pytest.raises(TypeError, match="pass a transformers config"):
        turnout.from_pretrained(folder, config=str(folder))


def test_a_config_may_choose_torchs_attention_but_no_other_code(folder):
    edit(folder / "config.json", attn_implementation="eager")
    models = turnout.from_pretrained(folder), stock(folder)
    assert [model.config._attn_implementation for model in models] == ["eager"] * 2
    edit(folder / "config.json", attn_implementation="someone/kernel")
    assert turnout.from_pretrained(folder).config._attn_implementation == "sdpa"


def test_a_config_for_this_release_of_transformers(folder):
    edit(shutil.copy(folder / "config.json", folder / "config.5.0.0.json"), num_experts_per_tok=1)
    edit(folder / "config.json", configuration_files=["config.5.0.0.json"])
    assert_both_load(tiny_model(num_experts_per_tok=1), folder)


def test_a_gpu_that_the_kernels_cannot_use_is_not_taken(folder, command, monkeypatch):
    def describe(device):
        if device.type == "cuda":
            raise RuntimeError("it is an A100")

    monkeypatch.setattr("turnout._native.describe", describe)
    monkeypatch.setattr("turnout._base.devices.check_device", torch.device)
    assert turnout.from_pretrained(folder, device="auto").device.type == "cpu"
    status, _, err = command("generate", folder, "hi", "--max-tokens", 1)
    assert status == 0 and "on cpu" in err
    for arguments in (("generate", folder, "hi"), ("verify", folder)):
        status, _, err = command(*arguments, "--device", "cuda")
        assert status == 2 and "it is an A100" in err
    monkeypatch.setattr("turnout._native.describe", str)
    assert turnout._base.devices.default_device().type == "cuda"
