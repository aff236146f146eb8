"""Writes a checkpoint's tensors in shards, with their index."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME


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
            raise OSError(f"a shard could not be written ({error}); free some space") from error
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
        write_json(self.folder / SAFE_WEIGHTS_INDEX_NAME, index)
        for file in set(weight_map.values()):  # safetensors ignores the umask.
            shutil.copymode(self.folder / SAFE_WEIGHTS_INDEX_NAME, self.folder / file)
