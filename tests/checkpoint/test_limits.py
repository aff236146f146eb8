"""What a checkpoint can make the loader spend: memory, time and open files."""

import os
import re
import resource

import pytest
import torch
from kit import folders, formats
from kit.models import assert_same_logits, stock, tiny_model

import turnout
from turnout import CheckpointError
from turnout._checkpoint import settings
from turnout._checkpoint.files import Tensors
from turnout._checkpoint.settings import Settings
from turnout._model.checkpoint import Checkpoint


@pytest.mark.parametrize(
    ("family", "fields", "words"),
    [
        ("qwen3_moe", {"num_local_experts": 10**6}, "num_local_experts is 1000000"),
        ("qwen3_moe", {"num_local_experts": 5}, "gate.weight has shape"),
        ("qwen3_moe", {"num_labels": 10**6}, "num_labels is 1000000"),
        ("qwen3_moe", {"num_hidden_layers": 10**6}, "num_hidden_layers is 1000000"),
        ("qwen3_moe", {"num_hidden_layers": 3}, "layers.2.self_attn.q_proj.weight is missing"),
        ("qwen3_moe", {"num_hidden_layers": 1}, "layers.1.input_layernorm.weight has no place"),
        ("qwen3_moe", {"head_dim": 2**28}, "q_proj.weight has shape"),
        ("qwen3_moe", {"vocab_size": 2**40}, "embed_tokens.weight has shape"),
        ("qwen3_moe", {"moe_intermediate_size": 2**28}, "gate_proj.weight has shape"),
        ("gpt_oss", {"intermediate_size": 2**28}, "gate_up_proj has shape"),
        ("glm4_moe", {"rope_parameters": {"partial_rotary_factor": 2.0**22}}, "inv_freq has shape"),
        ("switch_transformers", {"num_experts": 4000}, "far more tensors"),
    ],
)
def test_wrong_sizes_are_refused_before_anything_is_read(
    saved, tmp_path, monkeypatch, command, family, fields, words
):
    config, tensors = folders.read(saved(family))
    folders.write(tmp_path, config | fields, tensors)
    status, out, err = command("verify", tmp_path)
    assert status == 2 and words in out + err
    monkeypatch.setattr(Tensors, "read", lambda _, name, *__: pytest.fail(f"{name} was read"))
    monkeypatch.setattr(torch, "empty_like", lambda *_, **__: pytest.fail("a table was made"))
    with pytest.raises(CheckpointError, match=words):
        turnout.from_pretrained(tmp_path)


@pytest.mark.parametrize("format", formats.FORMATS)
def test_the_sizes_of_quantized_weights_are_checked_from_headers(saved, tmp_path, format):
    config, tensors, _ = folders.quantized(saved(), *formats.FORMATS[format])
    sound = Checkpoint(folders.write(tmp_path, config, tensors))
    sound.check_sizes()
    assert sound.tensors.unread == tensors.keys()
    wrong = Checkpoint(folders.write(tmp_path, config | {"moe_intermediate_size": 64}, tensors))
    with pytest.raises(CheckpointError, match=r"experts\.0\.gate_proj.* the config implies"):
        wrong.check_sizes()


def test_patterns_match_as_in_re_and_few_are_tried(tmp_path, monkeypatch):
    names = [f"model.layers.{i}.mlp.experts.{e}.up_proj" for i in range(24) for e in range(24)]
    odd = [r".*\.1", r"model.layers.1+\.", r"x7|.*s\.3\.", r".*(1|2)3\.up", r"(?i)MODEL.*\.20?\."]
    odd += [r".*[0-4]\.up_proj$", r"layers\.1\.", r".*\.2{2}\.", r"(?!.*\.5\.)", r".*\x31\x32"]
    texts = odd + [f"^{re.escape(name)}$" for name in names]
    found, compiled = settings.Patterns(Settings(tmp_path, {}), texts), [*map(re.compile, texts)]
    for name in names:
        assert list(found.matching(name)) == [i for i, p in enumerate(compiled) if p.match(name)]

    tried = []

    class Counted(str):
        def match(self, name, timeout):
            tried.append(self)

    monkeypatch.setattr(settings.regex, "compile", Counted)
    assert not list(settings.Patterns(Settings(tmp_path, {}), texts).matching(names[-1]))
    assert texts[-1] in tried and len(tried) < 50


@pytest.mark.parametrize(
    ("pattern", "words"), [("(", "not a regular expression"), (r"(.|.|.)*\d\d\d", "too long")]
)
def test_bad_patterns_are_named(saved, tmp_path, monkeypatch, pattern, words):
    monkeypatch.setattr(settings, "_MOST_SECONDS", 0.05)
    quantization, encode = formats.gptq()
    checkpoint = folders.quantized(saved(), quantization | {"dynamic": {pattern: {}}}, encode)
    with pytest.raises(CheckpointError, match=words):
        turnout.from_pretrained(folders.write(tmp_path, *checkpoint[:2]))


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_more_shards_than_files_may_be_open(tmp_path, family):
    tiny_model(family, num_hidden_layers=12).save_pretrained(tmp_path / "whole")
    config, tensors = folders.read(tmp_path / "whole")
    folders.write(tmp_path / "cut", config, tensors, len(tensors))
    reference = stock(tmp_path / "whole")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 16, limits[1]))
    try:
        model = turnout.from_pretrained(tmp_path / "cut")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_same_logits(model, reference)


def test_a_shard_that_is_replaced_while_loading(saved, tmp_path):
    config, tensors = folders.read(saved())
    checkpoint = Checkpoint(folders.write(tmp_path, config, tensors, 20))
    folders.write(tmp_path, config, {name: -tensor for name, tensor in tensors.items()}, 20)
    with pytest.raises(CheckpointError, match="changed while it was being loaded"):
        checkpoint.read_other("lm_head.weight")
