"""`turnout quantize`, `verify` and `generate`."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from kit import folders
from kit.models import ALL, distances, logits, stock, tiny_model, tiny_tokenizer

import turnout
from turnout._base.terminal import escape
from turnout._checkpoint.text import read_text
from turnout._tools.rounding import round_weight

TEXT = Path(__file__).parents[2] / "LICENSE"
SMOOTH = "--format", "int8", "--calibration", TEXT, "--tokens", "256"


@pytest.mark.parametrize("family", ALL)
def test_each_family_survives_smoothing_and_sharding(saved, tmp_path, command, monkeypatch, family):
    monkeypatch.setattr("turnout._tools.smoothing.ALPHAS", (0.5,))
    status, out, err = command(
        "quantize", saved(family), tmp_path / "q", *SMOOTH, "--shard-mb", 0.3
    )
    assert status == 0, err
    assert "alpha 0.5" in out and "weight error" in out
    assert ("input not smoothed" in out) == (family == "qwen3_next")
    assert len(list(tmp_path.glob("q/*.safetensors"))) > 2
    model = turnout.from_pretrained(tmp_path / "q", compute=None)
    # Three GEMMs, each about 1% off. The median, since a token may change its expert.
    assert distances(logits(model), logits(stock(saved(family), family))).median() < 0.03


def test_smoothquant_beats_plain_w8a8_on_outliers(tmp_path, command):
    model = tiny_model()
    for layer in model.model.layers:  # The same function, with a few channels 100 times as large.
        layer.post_attention_layernorm.weight[::32] *= 100
        layer.mlp.gate.weight[:, ::32] /= 100
        layer.mlp.experts.gate_up_proj[..., ::32] /= 100
    model.save_pretrained(tmp_path / "source")
    tiny_tokenizer().save_pretrained(tmp_path / "source")
    errors = []
    for name, options in (("plain", SMOOTH[:2]), ("smooth", SMOOTH)):
        assert command("quantize", tmp_path / "source", tmp_path / name, *options)[0] == 0
        found = logits(turnout.from_pretrained(tmp_path / name, compute="int8"))
        errors.append(distances(found, logits(model)).median())
    assert errors[1] < errors[0] / 3


def test_starved_experts_are_reported_and_still_right(saved, tmp_path, command):
    status, out, _ = command("quantize", saved(), tmp_path / "q", *SMOOTH[:4], "--tokens", 2)
    assert status == 0 and "4 starved experts" in out
    found = logits(turnout.from_pretrained(tmp_path / "q", compute=None))
    assert distances(found, logits(stock(saved()))).median() < 0.03


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_texts_read_alike(tmp_path, encoding):
    (tmp_path / "text").write_text("Grüße, 世界\nagain\n", encoding=encoding, newline="\r\n")
    assert read_text(tmp_path / "text") == "Grüße, 世界\nagain"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_rows_scale_has_the_weights_type(dtype):
    weight = torch.randn(8, 96).to(dtype)
    weight[0], weight[1] = 0, 6e-8  # The latter's scale is too small for float16.
    quantized = round_weight(weight, "int4", 0, True)
    assert quantized.scales.dtype == dtype
    errors = (quantized.dequantize() - weight).norm(dim=1)
    assert (errors <= 0.15 * weight.float().norm(dim=1) + 1e-6).all()


def test_bad_requests_write_nothing(saved, tmp_path, command):
    (tmp_path / "empty").write_text(" \n")
    (tmp_path / "latin").write_text("one\ncafé noir", encoding="latin-1")
    for options, words in (
        (["--format", "int3"], "--format is 'int3'"),
        (["--group-size", 128], "[128, 192]; use --format int4 with --group-size 64"),
        (["--method", "smoothquant", "--calibration", TEXT], "add --format int8"),
        (["--method", "gptq"], "add --calibration FILE"),
        (["--method", "rtn", "--calibration", TEXT], "leave out --calibration"),
        (["--method", "awq"], "--method is 'awq'"),
        (["--dense", "mxfp4"], "--dense is 'mxfp4'"),
        (["--embeddings"], "add --dense int8"),
        (["--text", tmp_path / "empty"], "is empty"),
        ([*SMOOTH[:3], tmp_path / "empty"], "is empty"),
        ([*SMOOTH[:3], tmp_path / "latin"], "line 2 has the byte 0xe9"),
    ):
        status, _, err = command("quantize", saved(), tmp_path / "q", *options)
        assert status == 2 and words in err
    assert {path.name for path in tmp_path.iterdir()} == {"empty", "latin"}


def test_verify_gives_errors_and_perplexity(saved, tmp_path, command):
    written = command("quantize", saved(), tmp_path / "q")[1]
    status, out, _ = command(
        "verify", tmp_path / "q", "--against", saved(), "--text", TEXT, "--tokens", 99
    )
    assert status == 0 and "is sound" in out
    errors = re.findall(r"weight error (\S+%)", written)
    assert len(errors) == 2 and re.findall(r"^ +(\S+%)", out, re.MULTILINE) == errors
    ids = tiny_tokenizer()(read_text(TEXT), return_tensors="pt").input_ids[:, :99]
    expected = float(stock(saved())(ids, labels=ids).loss.exp())
    assert float(out.splitlines()[-1].split()[0]) == pytest.approx(expected, rel=1e-2)
    assert "pass the model that" in command("verify", saved(), "--against", saved("mixtral"))[2]


def test_verify_lists_every_problem(saved, tmp_path, command):
    config, tensors = folders.read(saved())
    tensors["model.norm.weight"][3] = torch.nan
    del tensors["model.layers.0.mlp.experts.2.up_proj.weight"]
    status, out, err = command("verify", folders.write(tmp_path, config, tensors))
    assert status == 2 and "has 2 problems" in err
    assert "norm.weight holds a NaN" in out and "2.up_proj.weight is missing" in out


@pytest.mark.parametrize("raw", [False, True])
def test_generate_streams_the_models_text(saved, command, raw):
    options = "--max-tokens", 12, "--device", "cpu", *["--raw"] * raw
    status, out, err = command("generate", saved(), "[/b] hi", *options)
    tokenizer = tiny_tokenizer()
    ids = tokenizer("[/b] hi" if raw else "<user>[/b] hi<reply>", return_tensors="pt").input_ids
    expected = stock(saved()).generate(ids, max_new_tokens=12)[0, ids.shape[1] :]
    assert status == 0 and out == escape(tokenizer.decode(expected), keep="\n\t") + "\n"
    assert re.search(rf"{ids.shape[1]} prompt tokens.*12 new tokens at .* tokens/s; peak mem", err)


def test_generate_names_what_is_wrong(saved, tmp_path, command):
    folder = shutil.copytree(saved(), tmp_path / "[red]model")
    (folder / "tokenizer.json").unlink()
    assert f"{folder} has no tokenizer.json" in command("generate", folder, "hi")[2]
    assert "the prompt is empty" in command("generate", folder, " ")[2]
