"""Reads a text file, and cuts it into a model's inputs."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from turnout._checkpoint.tokenizer import load_tokenizer

__all__ = ["default_text", "load_tokenizer", "logits_of", "read_text", "windows"]

WINDOW = 512
_LETTERS_A_TOKEN = 32  # No tokenizer's tokens are this long on average.
# Bytes that are not UTF-8 are read as these surrogates. UTF-16 and binary files are full of zeros.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def read_text(path: Path, tokens: int = 2**17) -> str:
    """The start of a file, long enough for that many tokens."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        text = file.read(_LETTERS_A_TOKEN * tokens)
    if found := _NOT_TEXT.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise ValueError(
            f"{path} is not text in UTF-8: line {line} has the byte {ord(found[0]) & 0xFF:#04x}; "
            "if it is in UTF-16 or another encoding, save it as UTF-8"
        )
    if not (text := text.strip()):
        raise ValueError(f"{path} is empty, or blank as far as it is used; pass a file of text")
    return text


def default_text() -> str:
    """English prose that comes with Python: the language reference that `help()` shows."""
    from pydoc_data.topics import topics

    return "\n\n".join(topics[name] for name in ("execmodel", "objects", "types", "specialnames"))


def windows(text: str, folder: Path, tokens: int) -> list[Tensor]:
    """The text's first `tokens` tokens, in pieces [1, at most WINDOW]."""
    start = text[: _LETTERS_A_TOKEN * tokens]
    ids = load_tokenizer(folder)(start, return_tensors="pt", verbose=False).input_ids
    pieces = [piece for piece in ids[:, :tokens].split(WINDOW, dim=1) if piece.shape[1] > 1]
    if not pieces:
        raise ValueError("the text has fewer than two tokens; pass a longer one")
    return pieces


def logits_of(model: Any, ids: Tensor) -> Tensor:
    ids = ids.to(model.device)
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    logits: Tensor = model(input_ids=ids, use_cache=False, **decoder).logits
    return logits
