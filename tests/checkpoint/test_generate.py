"""`turnout generate`: its prompt, where it stops, and what reaches the terminal."""

import base64
import json
import re
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import transformers
from kit import folders
from kit.folders import edit
from kit.models import tiny_model, tiny_tokenizer

from turnout import CheckpointError
from turnout._base import terminal as _terminal
from turnout._checkpoint.streaming import encode_prompt
from turnout._checkpoint.text import load_tokenizer

CODES = "\x1b]0;title\x07\x9b2J\r\x08"
SPELT = r"\x1b]0;title\x07\x9b2J"
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def reciting(folder, text, **tokens):
    """A model that answers any chat with `text`, whose characters must differ."""
    model, tokenizer = tiny_model(), tiny_tokenizer()
    table, head = model.model.embed_tokens.weight.mul_(1000), model.lm_head.weight.zero_()
    model.model.norm.weight.fill_(1)
    for token, following in pairwise(tokenizer(f">{text}").input_ids):
        head[following] = table[token]
    model.save_pretrained(folder)
    tokenizer.add_special_tokens(tokens)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("tokens", "settings", "expected"),
    [
        ({}, {}, "abcdefgh"),
        ({"eos_token": "d"}, {}, "abc"),
        ({"eos_token": "d"}, {"eos_token_id": "f"}, "abc"),
        ({"eos_token": "f"}, {"eos_token_id": "b"}, "ab"),
        ({}, {"stop_strings": ["de"]}, "abcde"),
    ],
)
def test_where_it_stops(tmp_path, command, tokens, settings, expected):
    if "eos_token_id" in settings:
        settings = {"eos_token_id": tiny_tokenizer()(settings["eos_token_id"]).input_ids}
    edit(reciting(tmp_path, "abcdefgh", **tokens) / "generation_config.json", **settings)
    assert command("generate", tmp_path, "Q", "--max-tokens", 8)[:2] == (0, f"{expected}\n")


def prompt_in(folder):
    tokenizer = load_tokenizer(folder)
    return tokenizer.decode(encode_prompt(tokenizer, "hi", False)[0])


def test_files_with_a_byte_order_mark(tmp_path, command):
    folder = reciting(tmp_path, "abc")
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        (folder / name).write_text((folder / name).read_text(), "utf-8-sig", newline="\r\n")
    (folder / "chat_template.jinja").write_text("<\n{{ messages[0].content }}>", "utf-8-sig")
    assert prompt_in(folder) == "<\nhi>"
    assert command("generate", folder, "Q", "--max-tokens", 3)[:2] == (0, "abc\n")


def test_where_templates_are_kept(saved, tmp_path, command):
    folder = shutil.copytree(saved(), tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ 1 // 0 }}")
    status, _, err = command("generate", folder, "hi")
    assert status == 2 and "pass --raw" in err
    (folder / "chat_template.jinja").unlink()
    assert prompt_in(folder) == "hi"
    template = {"chat_template": "[{{ messages[0].content }}]"}
    (folder / "chat_template.json").write_text(json.dumps(template))
    assert prompt_in(folder) == "[hi]"


def test_mistrals_chat_format(tmp_path):
    library = pytest.importorskip("mistral_common", reason="it holds the tokenizer and its format")
    transformers.AutoConfig.for_model("mixtral").save_pretrained(tmp_path)
    data = Path(library.__file__).parent / "data"
    (tmp_path / "tekken.json").symlink_to(min(data.glob("tekken*.json")))
    assert prompt_in(tmp_path) == "<s>[INST]hi[/INST]"


def test_a_vocabulary_for_tiktoken(tmp_path):
    pytest.importorskip("tiktoken", reason="it reads the vocabulary")
    transformers.PreTrainedConfig().save_pretrained(tmp_path)
    words = [bytes([byte]) for byte in range(256)] + [b"hi"]
    lines = [f"{base64.b64encode(word).decode()} {rank}\n" for rank, word in enumerate(words)]
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    assert encode_prompt(load_tokenizer(tmp_path), "hi!", True).tolist() == [[256, 33]]
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(own))
    with pytest.raises(CheckpointError, match=r"reads tiktoken\.model with code of its own"):
        load_tokenizer(tmp_path)


def test_generated_text_is_only_text(tmp_path, command):
    status, out, _ = command("generate", reciting(tmp_path, "\x1b[2J\t\r"), "Q", "--max-tokens", 6)
    assert (status, out) == (0, "\\x1b[2J\t\\r\n")


@pytest.mark.parametrize("place", ["tensor", "shard", "field", "folder"])
def test_names_from_a_checkpoint_are_only_text(saved, tmp_path, command, place):
    config, tensors = folders.read(saved())
    folder = tmp_path / (CODES if place == "folder" else "model")
    if place == "tensor":
        tensors[f"x{CODES}\nmodel is sound"] = tensors["lm_head.weight"]
    elif place == "field":
        config["hidden_act"] = CODES
    tiny_tokenizer().save_pretrained(folders.write(folder, config, tensors, 2))
    if place == "shard":
        edit(folder / "model.safetensors.index.json", weight_map={"x": f"{CODES}.safetensors"})
    for arguments in (
        ["verify"],
        ["generate", "hi", "--max-tokens", 1],
        ["quantize", tmp_path / CODES / "q"],
    ):
        _, out, err = command(arguments[0], folder, *arguments[1:])
        assert SPELT in out + err and not CONTROL.search(out + err)
        assert "\nmodel is sound" not in out + err


def test_a_traceback_is_only_text(saved, command, monkeypatch):
    def fail(*_):
        raise LookupError("unforeseen") from ValueError(CODES)

    monkeypatch.setattr("turnout._tools.verify.problems", fail)
    status, _, err = command("verify", saved())
    assert status == 1 and "Traceback" in err and SPELT in err and not CONTROL.search(err)


def test_what_libraries_print_is_only_text(saved, tmp_path):
    """transformers logs the unknown type, and tokenizers prints the unknown field from Rust."""
    first, second = (shutil.copytree(saved(), tmp_path / name) for name in "ab")
    edit(first / "config.json", rope_parameters={"rope_type": CODES})
    edit(second / "tokenizer_config.json", added_tokens_decoder={0: {"content": "!", CODES: 1}})
    program = """
import contextlib, sys
from turnout._cli import main
for folder in sys.argv[1:]:
    sys.argv = ["turnout", "verify", folder, "--device", "cpu"]
    with contextlib.suppress(SystemExit):
        main()
"""
    printed = subprocess.run([sys.executable, "-c", program, first, second], capture_output=True)
    text = (printed.stdout + printed.stderr).decode()
    assert f"'rope_type'='{SPELT}" in text and "is sound" in text and not CONTROL.search(text)


def test_progress_bars_still_redraw(capsys):
    with _terminal.escaping_output():
        for text in ("\rfile\r\x1b[A 50%", "\x1b[A\x1b[A", "\x1b[Aand more"):
            sys.stderr.write(text)
        sys.stdout.write("\rtext")
    assert tuple(capsys.readouterr()) == (
        r"\rtext",
        "\rfile\\r\\x1b[A 50%\x1b[A\x1b[A\\x1b[Aand more",
    )
