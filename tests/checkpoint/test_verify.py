"""`turnout verify` accepts what loads and runs, and reads its text only as far as it is used."""

import os
import shutil
import threading

import pytest
import torch
from kit import folders
from kit.folders import edit
from kit.formats import FORMATS
from kit.models import ALL, tiny_model, tiny_tokenizer

import turnout
from turnout._checkpoint.text import read_text
from turnout._model.load import Loader


@pytest.mark.parametrize("family", ALL)
def test_each_family_is_sound(saved, command, family):
    status, out, _ = command("verify", saved(family))
    assert status == 0 and "is sound" in out


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_sound(saved, tmp_path, command, format):
    folders.write(tmp_path, *folders.quantized(saved("qwen2_moe"), *FORMATS[format])[:2])
    status, out, _ = command("verify", tmp_path)
    assert status == 0 and "is sound" in out


@pytest.mark.parametrize(
    ("family", "file", "fields", "runs"),
    [
        ("qwen3_moe", "config", {"num_experts_per_tok": 4}, True),
        ("qwen3_moe", "config", {"num_experts_per_tok": 5}, False),
        ("qwen3_moe", "config", {"num_experts_per_tok": -1}, False),
        ("qwen3_moe", "config", {"max_position_embeddings": 10**12}, True),
        ("deepseek_v3", "config", {"n_group": 3}, False),
        ("deepseek_v3", "config", {"topk_group": 3}, False),
        ("glm4_moe", "config", {"rope_parameters": {"partial_rotary_factor": 2.0}}, False),
        ("qwen3_moe", "generation_config", {"repetition_penalty": -1.0}, False),
        ("qwen3_moe", "generation_config", {"max_new_tokens": -1}, False),
        ("qwen3_moe", "generation_config", {"do_sample": True, "num_return_sequences": 2}, True),
        ("qwen3_moe", "tokenizer", {"model": {}}, False),
    ],
)
def test_it_agrees_with_generate(saved, tmp_path, command, family, file, fields, runs):
    folder = shutil.copytree(saved(family), tmp_path / "model")
    edit(folder / f"{file}.json", **fields)
    assert (command("generate", folder, "hi", "--max-tokens", 2)[0] == 0) == runs
    assert command("verify", folder)[0] == (0 if runs else 2)


def test_a_compute_type_that_would_not_load(saved, tmp_path, command):
    folders.write(tmp_path, *folders.quantized(saved(), *FORMATS["block-fp8"])[:2])
    with pytest.raises(ValueError, match="compute is 'int8'"):
        turnout.from_pretrained(tmp_path, compute="int8")
    status, _, err = command("verify", tmp_path, "--compute", "int8")
    assert status == 2 and "compute is 'int8'" in err


def test_another_models_tokenizer(tmp_path, command):
    tiny_model(vocab_size=64).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    for arguments in (("verify", tmp_path), ("generate", tmp_path, "hi")):
        status, out, err = command(*arguments)
        assert status == 2 and "but the model has only 64" in out + err


def test_the_trial_holds_one_layer_and_one_expert_of_each(tmp_path, command, monkeypatch):
    tiny_model(num_hidden_layers=6).save_pretrained(tmp_path)
    held = []
    for name in ("read_other", "_expert"):
        method = getattr(Loader, name)
        monkeypatch.setattr(Loader, name, lambda *a, f=method: held.append(a[1:]) or f(*a))
    assert command("verify", tmp_path)[0] == 0
    keys = [key for key, *_ in held if isinstance(key, str) and ".layers." in key]
    assert keys and all(".layers.0." in key for key in keys)
    assert [each[1] for each in held if len(each) == 2] == [0] * 6


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_texts_read_alike(tmp_path, encoding, newline):
    (tmp_path / "text").write_text("Grüße, 世界\nagain\n", encoding=encoding, newline=newline)
    assert read_text(tmp_path / "text", 8) == "Grüße, 世界\nagain"


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("utf-16", "line 1 has the byte 0xff"),
        ("utf-16-be", "line 1 has the byte 0x00"),
        ("cp1252", "line 9001 has the byte 0xe9"),
    ],
)
def test_other_encodings_are_named(tmp_path, encoding, words):
    (tmp_path / "text").write_text("one\n" * 9000 + "café", encoding=encoding)
    with pytest.raises(ValueError, match=f"{words}; if it is in UTF-16 or .* save it as UTF-8"):
        read_text(tmp_path / "text", 2000)


def test_a_text_is_read_only_as_far_as_it_is_used(saved, tmp_path, command):
    os.mkfifo(pipe := tmp_path / "endless")
    written = []

    def write():
        with pipe.open("wb", buffering=0) as file, pytest.raises(BrokenPipeError):
            while len(written) < 10_000:
                written.append(file.write(b"word " * 200))

    writer = threading.Thread(target=write, daemon=True)
    writer.start()
    status, out, _ = command("verify", saved(dtype=torch.bfloat16), "--text", pipe, "--tokens", 64)
    writer.join()
    assert status == 0 and "Perplexity on 64 tokens" in out
    assert sum(written) < 2**21  # More than a pipe's buffer.
