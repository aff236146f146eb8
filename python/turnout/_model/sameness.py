"""Checks that ranks which are about to share a model's experts have opened the same model."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from turnout._parallel.exchange import on_every_rank

if TYPE_CHECKING:
    from turnout._checkpoint.files import Tensors
    from turnout._model.checkpoint import Checkpoint

# Fields of a config that say where it came from, not what it describes.
_PROVENANCE = ("_name_or_path", "transformers_version", "_commit_hash")


def _digest(parts: Iterable[Tensor | str]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            digest.update(f"{part.dtype}{list(part.shape)}".encode())
            digest.update(part.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        else:
            digest.update(part.encode())
    return digest.hexdigest()


def _fields(config: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    fields: dict[str, str] = {}
    for name, value in config.items():
        if isinstance(value, Mapping):
            fields |= _fields(value, f"{prefix}{name}.")
        elif name not in _PROVENANCE:
            fields[f"the config's {prefix}{name}"] = json.dumps(value, default=str)
    return fields


def settings_of(checkpoint: Checkpoint, sample: nn.Module | None) -> dict[str, str]:
    """All but the stored values. `sample` is one expert, packed with this rank's options."""
    model, tensors = checkpoint.model, checkpoint.tensors
    shapes = (f"{name}{tensors.shape(name)}" for name in sorted(tensors.names))
    settings = {"dtype": str(checkpoint.dtype), **_fields(model.config.to_dict())}
    settings["the list of tensors"] = _digest(shapes)
    settings["quantize or compute"] = _digest([repr(sample), repr(model)])
    if sample is not None:
        settings["the first expert"] = _digest(sample.state_dict().values())
    return settings


def check_equal(tables: Sequence[Mapping[str, str]]) -> None:
    for rank, table in enumerate(tables):
        for name in {**tables[0], **table}:
            if table.get(name) != tables[0].get(name):
                raise ValueError(
                    f"{name} differs between rank {rank} and rank 0, so they cannot share experts; "
                    "give every rank the same checkpoint and options, or leave out expert_parallel"
                )


def _file_identity(path: Path) -> str:
    """Equal for one file, also on a network's disk, and for copies that the Hub's cache holds."""
    path = path.resolve()
    if path.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{64}", path.name):
        return path.name  # The SHA-256 of its contents.
    status = path.stat()
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _files_identity(tensors: Tensors) -> str:
    paths = {name: file.path for name, file in tensors._files.items()}
    identities = {path: _file_identity(path) for path in set(paths.values())}
    return _digest(f"{name} {identities[paths[name]]};" for name in sorted(paths))


def _tensor_digest(tensors: Tensors, name: str) -> str:
    shape = tensors.shape(name)
    # A stack of experts is read one expert at a time, as the loader reads it.
    indices = range(shape[0]) if len(shape) > 2 and "expert" in name else [None]
    return _digest(tensors.read(name, index=index) for index in indices)


def check_same_weights(tensors: Tensors, group: dist.ProcessGroup) -> None:
    """Ranks that opened the same files read nothing. Separate copies are compared in full.

    A fine-tune may differ in a single expert, so no sample would do. The ranks that have one copy
    divide its reading among them.
    """
    copies = on_every_rank(group, lambda: _files_identity(tensors))
    if len(set(copies)) == 1:
        return
    readers = [rank for rank, copy in enumerate(copies) if copy == copies[group.rank()]]
    names = sorted(tensors.names)[readers.index(group.rank()) :: len(readers)]
    unread = set(tensors.unread)
    parts = on_every_rank(group, lambda: {name: _tensor_digest(tensors, name) for name in names})
    tensors.unread |= unread
    tables: dict[str, dict[str, str]] = {copy: {} for copy in copies}
    for copy, part in zip(copies, parts, strict=True):
        tables[copy] |= part
    check_equal([tables[copy] for copy in copies])
