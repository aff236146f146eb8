"""Reads and writes checkpoints. Only this file is imported with turnout: the rest is slow to."""

from __future__ import annotations

import os
from importlib.util import find_spec
from typing import Any


class CheckpointError(ValueError):
    """A checkpoint is damaged, contradicts itself, or is in a format that Turnout does not read."""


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
    "auto", None, "int8" or "fp8". `options` are `device` and those of transformers' own
    `from_pretrained`, such as `dtype`, `revision`, `attn_implementation` and config fields.

    Under torchrun each rank loads its share of the experts. `expert_parallel` overrides that: False
    for a whole model, True for the default process group, or another group.
    """
    require_transformers()
    from turnout._checkpoint.load import load

    return load(name_or_folder, quantize, compute, options)
