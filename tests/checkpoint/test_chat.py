"""`turnout generate` without a prompt."""

import io
import re
import shutil
import sys

import pytest
from kit.models import tiny_model, tiny_tokenizer

from turnout._checkpoint.chat import Chat
from turnout._checkpoint.streaming import TimedStreamer

EVERY_TURN = "{% for each in messages %}{{ each.content }}|{% endfor %}"
DROPS_ANSWERS = "{% for each in messages if each.role == 'user' %}{{ each.content }}|{% endfor %}"


def talker(family, **changes):
    """It writes only ASCII letters, so that its text gives the same tokens again."""
    model, letters = tiny_model(family, **changes), tiny_tokenizer()("abcdefghijklmnop").input_ids
    model.generation_config.suppress_tokens = sorted(set(range(256)) - set(letters))
    return model


@pytest.mark.parametrize(
    ("family", "template", "read"),
    [
        ("qwen3_moe", EVERY_TURN, [6, 6, 5]),
        ("qwen3_moe", DROPS_ANSWERS, [6, 4, 3]),
        ("qwen3_next", EVERY_TURN, [6, 6, 5]),
        ("qwen3_next", DROPS_ANSWERS, [6, 10, 13]),  # A recurrent state cannot go back.
    ],
)
def test_answers_are_those_without_a_cache(capsys, family, template, read):
    model, tokenizer = talker(family), tiny_tokenizer()
    tokenizer.chat_template = template
    chat, messages = Chat(model, tokenizer, 5, 0), []
    for text, count in zip(("HELLO", "WHY", "SO"), read, strict=True):
        assert chat.turn(text, TimedStreamer(tokenizer)) == count
        messages.append({"role": "user", "content": text})
        ids = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"]
        expected = tokenizer.decode(model.generate(ids, max_new_tokens=5)[0, ids.shape[1] :])
        assert capsys.readouterr().out == f"{expected}\n"
        messages.append({"role": "assistant", "content": expected})


def typed(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("chat"), tiny_tokenizer()
    tokenizer.chat_template = EVERY_TURN
    tokenizer.save_pretrained(folder)
    talker("qwen3_moe").save_pretrained(folder)
    return folder


def test_each_line_of_a_pipe_is_a_turn(folder, command, monkeypatch):
    answers = set()
    for data in (b"HELLO\nWHY\n", b"\xef\xbb\xbfHELLO\r\n\r\nWHY"):
        typed(monkeypatch, data)
        status, out, err = command("generate", folder, "--max-tokens", 4)
        assert status == 0 and re.findall(r"(\d+) prompt tokens", err) == ["6", "6"]
        answers.add(out)
    assert len(answers) == 1 and re.fullmatch(r"([a-p]{4}\n){2}", out)
    for data in (b"caf\xe9\n", "HELLO".encode("utf-16")):
        typed(monkeypatch, data)
        status, _, err = command("generate", folder)
        assert status == 2 and "is not text in" in err


def test_an_interrupted_turn_is_forgotten(folder, command, monkeypatch):
    typed(monkeypatch, b"HELLO\nWHY\n")
    expected = command("generate", folder, "--max-tokens", 4)[1].splitlines()
    lines, put, calls = ["HELLO", "NO", "WHY"], TimedStreamer.put, []

    def next_line(_):
        if not lines:
            raise EOFError
        return lines.pop(0)

    def interrupted(streamer, value):
        calls.append(value)
        if len(calls) == 8:
            raise KeyboardInterrupt
        put(streamer, value)

    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr("builtins.input", next_line)
    monkeypatch.setattr(TimedStreamer, "put", interrupted)
    status, out, err = command("generate", folder, "--max-tokens", 4)
    assert status == 0 and "Stopped. This turn is forgotten" in err
    assert out.startswith(expected[0]) and out.rstrip().endswith(expected[1])


def test_a_chat_needs_a_template(folder, tmp_path, command):
    assert "pass a prompt" in command("generate", folder, "--raw")[2]
    copy = shutil.copytree(folder, tmp_path / "model")
    (copy / "chat_template.jinja").unlink()
    status, _, err = command("generate", copy)
    assert status == 2 and "has no chat template" in err
