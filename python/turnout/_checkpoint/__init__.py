"""Reads and writes checkpoints. Only this file is imported with turnout: the rest is slow to."""

from __future__ import annotations

import os
from importlib.util import find_spec
from typing import Any

from turnout._base.terminal import escape


class CheckpointError(ValueError):
    """A checkpoint is damaged, contradicts itself, or is in a format that Turnout does not read."""

    def __str__(self) -> str:
        """The message quotes names and values from the files, so it has no control characters."""
        return escape(super().__str__())


def reason(error: BaseException) -> str:
    """All that a library's exception says, on one line."""
    return " ".join(str(error).split()) or type(error).__name__


def require_transformers() -> None:
    if find_spec("transformers") is None:
        raise ImportError("loading models needs transformers; install 'turnout[transformers]'")


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    quantize: str | None = None,
    compute: str | None = "auto",
    **options: Any,
) -> Any:
    """A transformers model whose experts and quantized dense layers run on Turnout, still packed.

    `quantize` is a format for the experts that the checkpoint has in floating point. `compute` is
    "auto", None, "int8", "int8_group" or "fp8". `options` are `device` and those of transformers'
    own `from_pretrained`, such as `dtype`, `revision`, `attn_implementation` and config fields.

    Every process loads the whole model, unless `expert_parallel` is True, for the default process
    group, or another group. Then each rank loads its share of the experts, and the ranks check that
    they hold the same model.
    """
    require_transformers()
    from turnout._model.load import load

    return load(name_or_folder, quantize, compute, options)
