"""Reads a checkpoint's files: its tensors in each quantization method, and its tokenizer.

`import turnout` imports only this file, because the others need transformers, which is slow.
"""

from importlib.util import find_spec
from os.path import isdir


class CheckpointError(ValueError):
    """A checkpoint is damaged, contradicts itself, or is in a format that Turnout does not read."""

    def __str__(self) -> str:
        """The message quotes names and values from the files, so it has no control characters."""
        return "".join(c if c.isprintable() else repr(c)[1:-1] for c in super().__str__())


def reason(error: BaseException) -> str:
    """All that a library's exception says, on one line."""
    return " ".join(str(error).split()) or type(error).__name__


def is_gguf(name: object, gguf_file: str | None = None) -> bool:
    """Whether a model's name, with the option of transformers, means a GGUF file."""
    return gguf_file is not None or (str(name).lower().endswith(".gguf") and not isdir(str(name)))


def require_transformers() -> None:
    if find_spec("transformers") is None:
        raise ImportError("loading models needs transformers; install 'turnout[transformers]'")
