"""Stops a config from spending memory on sizes that its tensors contradict.

transformers makes lists, modules and tables as large as a config says, before it sees a tensor.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from turnout._checkpoint import CheckpointError
from turnout._checkpoint.files import Tensors

_LAYER_COUNTS = ("num_hidden_layers", "num_layers", "num_decoder_layers")
# Fields that count things. Each thing has a tensor of its own, or a row in one.
_COUNT = re.compile(r"(^|_)(layers|labels|experts|heads|depths?|blocks|(dense|n)_layer|replace)$")
_HARMLESS_COUNT = 4096
_HARMLESS_BYTES = 2**27


def check_counts(file: Path, sections: list[dict[str, Any]], tensors: Tensors) -> None:
    """Before the config is made, which may build a list or a table for each count."""
    count = len(tensors.names)
    longest = max((size for name in tensors.names for size in tensors.shape(name)), default=0)
    for section in sections:
        for key, value in section.items():
            most = count if key in _LAYER_COUNTS else max(count, longest, _HARMLESS_COUNT)
            numbers = value if isinstance(value, list) else [value]
            if _COUNT.search(key) and (over := [n for n in numbers if type(n) is int and n > most]):
                raise CheckpointError(
                    f"{file}: {key} is {over[0]}, but there are only {count} tensors, with at most "
                    f"{longest} along any dimension; correct it"
                )


class TensorBudget(TorchFunctionMode):
    """Stops the building of a model that has far more tensors than its checkpoint."""

    _MAKERS = frozenset((torch.empty, torch.zeros, torch.ones, torch.full, torch.randn))

    def __init__(self, file: Path, tensors: Tensors) -> None:
        super().__init__()
        self._file, self._count = file, len(tensors.names)
        self._left = 4 * self._count + _HARMLESS_COUNT

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self._left -= func in self._MAKERS
        if self._left < 0:
            raise CheckpointError(
                f"{self._file} describes far more tensors than the {self._count} that there are; "
                "correct its numbers of layers and experts"
            )
        return func(*args, **(kwargs or {}))


def check_tables(file: Path, model: Any, tensors: Tensors) -> None:
    """Tables that the model computes, such as its rotary frequencies, are in no file."""
    tables: dict[str, nn.Buffer] = dict(model.named_non_persistent_buffers())
    if sum(table.nbytes for table in tables.values()) > max(tensors.file_bytes, _HARMLESS_BYTES):
        name = max(tables, key=lambda each: tables[each].nbytes)
        raise CheckpointError(
            f"{file} implies that {name} has shape {list(tables[name].shape)}, which is larger "
            "than the whole checkpoint; correct its lengths and sizes"
        )
