"""Writes a checkpoint's folder so that it appears whole or not at all."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from turnout._checkpoint.files import INDEX


def check_target(out: Path, source: Path | None, overwrite: bool) -> None:
    if source is not None and source.resolve().is_relative_to(out.resolve()):
        raise ValueError(f"{out} holds the model that is being read; choose another folder")
    if Path.cwd().is_relative_to(out.resolve()):
        raise ValueError(f"{out} is or holds the current folder; choose a new one")
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if not (out / "config.json").is_file():
        raise ValueError(f"{out} exists and is not a checkpoint; choose another folder")
    if not overwrite:
        raise ValueError(f"{out} exists; choose another folder, or pass --overwrite to replace it")


@contextmanager
def staged_folder(out: Path, overwrite: bool) -> Iterator[Path]:
    """A folder beside `out`, which takes its name only when the block has finished."""
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f"{out.name}.partial-", dir=out.parent) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()
        yield new
        for path in new.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        check_target(out, None, overwrite)
        try:
            if out.exists():
                out.rename(old)
            new.rename(out)
        finally:
            if old.exists() and not out.exists():
                old.rename(out)


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


class Shards:
    """Holds one shard in memory at a time."""

    def __init__(self, folder: Path, shard_bytes: int) -> None:
        self.folder, self.shard_bytes = folder, shard_bytes
        self.total_bytes = self._held_bytes = 0
        self._held: dict[str, Tensor] = {}
        self._written: list[list[str]] = []

    def add(self, tensors: dict[str, Tensor]) -> None:
        """These go in one shard, for readers that expect a weight beside its scales."""
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._held and self._held_bytes + size > self.shard_bytes:
            self._flush()
        for name, tensor in tensors.items():
            self._held[name] = tensor.clone(memory_format=torch.contiguous_format)
        self._held_bytes += size
        self.total_bytes += size

    def _flush(self) -> None:
        path = self.folder / f"{len(self._written)}.part"
        try:
            save_file(self._held, path, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"a shard could not be written in {self.folder}: {error}") from error
        self._written.append(list(self._held))
        self._held, self._held_bytes = {}, 0

    def finish(self) -> None:
        self._flush()
        count, weight_map = len(self._written), dict[str, str]()
        for number, names in enumerate(self._written):
            file = f"model-{number + 1:05}-of-{count:05}.safetensors"
            (self.folder / f"{number}.part").rename(self.folder / file)
            weight_map |= dict.fromkeys(names, file)
        index = {"metadata": {"total_size": self.total_bytes}, "weight_map": weight_map}
        write_json(self.folder / INDEX, index)
        for file in set(
            weight_map.values()
        ):  # safetensors makes files that only their owner reads.
            shutil.copymode(self.folder / INDEX, self.folder / file)
