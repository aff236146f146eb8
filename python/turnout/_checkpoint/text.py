"""Reads a text file, and cuts it into a model's inputs."""

from __future__ import annotations

import codecs
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from turnout._checkpoint import CheckpointError

WINDOW = 512
# UTF-32's marks begin with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    even, odd = data[::2].count(0), data[1::2].count(0)
    if abs(even - odd) > len(data) // 32:  # UTF-16 without a mark: spaces have a zero byte.
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"


def read_text(path: Path) -> str:
    data = path.read_bytes()
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path} is not UTF-8 or UTF-16: line {line} has the byte {data[error.start]:#04x}; "
            "save it as UTF-8"
        ) from error
    text = text.replace("\r\n", "\n").replace("\r", "\n").strip()
    if not text or "\0" in text:
        raise ValueError(f"{path} is {'not text' if text else 'empty'}; pass a file of plain text")
    return text


def default_text() -> str:
    """English prose that comes with Python: the language reference that `help()` shows."""
    from pydoc_data.topics import topics

    return "\n\n".join(topics[name] for name in ("execmodel", "objects", "types", "specialnames"))


def has_tokenizer(folder: Path) -> bool:
    names = "tokenizer.json", "tokenizer.model", "vocab.json", "spiece.model", "tekken.json"
    return any((folder / name).exists() for name in names)


def load_tokenizer(folder: Path) -> Any:
    if not has_tokenizer(folder):
        raise CheckpointError(f"{folder} has no tokenizer.json; copy the model's tokenizer there")
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        reason = " ".join(str(error).split())
        raise CheckpointError(f"{folder}: the tokenizer cannot be loaded: {reason}") from error


def windows(text: str, folder: Path, tokens: int) -> list[Tensor]:
    """The text's first `tokens` tokens, in pieces [1, at most WINDOW]."""
    # No tokenizer's tokens are this long on average, so a huge file costs no more than its start.
    ids = load_tokenizer(folder)(text[: 32 * tokens], return_tensors="pt", verbose=False).input_ids
    pieces = [piece for piece in ids[:, :tokens].split(WINDOW, dim=1) if piece.shape[1] > 1]
    if not pieces:
        raise ValueError("the text has fewer than two tokens; pass a longer one")
    return pieces


def logits_of(model: Any, ids: Tensor) -> Tensor:
    ids = ids.to(model.device)
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    logits: Tensor = model(input_ids=ids, use_cache=False, **decoder).logits
    return logits
