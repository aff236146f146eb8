"""Loads a checkpoint's tokenizer without running its code, and cuts a text file into inputs."""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor
from transformers.utils.hub import CHAT_TEMPLATE_FILE, LEGACY_PROCESSOR_CHAT_TEMPLATE_FILE

from turnout._checkpoint import CheckpointError, reason
from turnout._checkpoint.files import read_json

# Without one of these transformers makes a tokenizer all the same, which knows no words.
_VOCABULARIES = ("tokenizer.json", "tekken.json", "vocab.*", "*.model", "*.model.v*", "*.tiktoken")
_EDITED_JSON = ("config.json", "tokenizer_config.json", "special_tokens_map.json")


class NeedsOwnCode(CheckpointError):
    """Nothing is damaged, but only code that comes with the checkpoint reads its vocabulary."""


def _vocabularies(folder: Path) -> list[str]:
    return [path.name for pattern in _VOCABULARIES for path in folder.glob(pattern)]


def has_tokenizer(folder: Path) -> bool:
    """`folder` may be a GGUF file, here and below."""
    return folder.is_file() or bool(_vocabularies(folder))


def _mirror(folder: Path, mirror: Path) -> None:
    """Mirrors a folder without byte-order marks, which transformers refuses or tokenizes."""
    for path in folder.iterdir():
        copy = mirror / path.name
        if path.name in _EDITED_JSON:
            copy.write_text(json.dumps(read_json(path)))
        elif path.name == CHAT_TEMPLATE_FILE:
            try:
                copy.write_text(path.read_text(encoding="utf-8-sig"), encoding="utf-8")
            except UnicodeDecodeError as error:
                raise CheckpointError(f"{path} is not in UTF-8; save it so") from error
        else:
            copy.symlink_to(path.absolute())


@contextmanager
def _muted_descriptor() -> Iterator[None]:
    """tokenizers prints the names of unknown fields from Rust, past Python's streams."""
    saved = os.dup(1)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def load_tokenizer(folder: Path, config: Any = None) -> Any:
    """`config` is the model's: transformers chooses some tokenizers by the model's name."""
    if folder.is_file():
        from turnout._checkpoint.gguf_tokenizer import gguf_tokenizer

        return gguf_tokenizer(folder)
    if not has_tokenizer(folder):
        raise CheckpointError(f"{folder} has no tokenizer.json; copy the model's tokenizer there")
    # tiktoken would keep a copy of the vocabulary under its path, which is new each time.
    os.environ.setdefault("TIKTOKEN_CACHE_DIR", "")
    with tempfile.TemporaryDirectory() as mirror:
        _mirror(folder, Path(mirror))
        try:
            with _muted_descriptor():
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    mirror, config=config, trust_remote_code=False
                )
        except Exception as error:  # The tokenizers library raises plain Exceptions.
            if "trust_remote_code" in str(error):
                raise NeedsOwnCode(
                    f"{folder}: the tokenizer reads {_vocabularies(folder)[0]} with code of its "
                    "own, which Turnout never runs; load it yourself with AutoTokenizer, and the "
                    "model with turnout.from_pretrained"
                ) from error
            raise CheckpointError(
                f"{folder}: the tokenizer cannot be loaded: "
                + reason(error).replace(mirror, str(folder))
            ) from error
    # Multimodal models may have their template only where the processor reads it.
    processors = folder / LEGACY_PROCESSOR_CHAT_TEMPLATE_FILE
    if not tokenizer.chat_template and processors.is_file():
        tokenizer.chat_template = read_json(processors).get("chat_template")
    return tokenizer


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
