"""A checkpoint's folder, and the tensors in its files."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import huggingface_hub
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from turnout._checkpoint import CheckpointError

HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "force_download")
INDEX = "model.safetensors.index.json"
# The config, the tokenizer and the chat template.
SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken")
NOT_FINITE = "holds a NaN or an infinity, so it cannot be quantized"
AGAIN = "download or write the checkpoint again"


def find_folder(name: str | os.PathLike[str], subfolder: str = "", **hub_options: Any) -> Path:
    """A local folder, or a model on the Hub, of which one set of weights is downloaded."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path / subfolder
    if path.exists():
        raise CheckpointError(f"{path} is a file; pass the folder that holds config.json")

    def download(patterns: Sequence[str]) -> Path:
        folder = huggingface_hub.snapshot_download(
            str(name),
            allow_patterns=[str(Path(subfolder, pattern)) for pattern in patterns],
            ignore_patterns=[str(Path(subfolder, "*/*"))],
            **hub_options,
        )
        return Path(folder, subfolder)

    try:
        folder = download([*SMALL_FILES, "model*.safetensors", "gptq_model*.safetensors"])
        return folder if any(folder.glob("*.safetensors")) else download(["pytorch_model*.bin"])
    except Exception as error:  # The HTTP client, and so its exceptions, differ between releases.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise CheckpointError(
            f"{name} is not a folder, and could not be fetched from the Hub ({reason}); check the "
            "name, the network and your access to the model"
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    """From bytes, so that a byte-order mark or UTF-16 is recognized."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}; {AGAIN}") from error
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}; {AGAIN}") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} does not hold a JSON object; {AGAIN}")
    return value


def is_finite(tensor: Tensor) -> bool:
    if tensor.dtype == torch.float8_e4m3fn:
        return not (tensor.view(torch.uint8) & 0x7F == 0x7F).any()
    return not tensor.numel() or all(end.isfinite() for end in (tensor.amin(), tensor.amax()))


class _Safetensors:
    """Reads with pread: the pages of a mapped shard would count as the process's memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.file = safe_open(path, "pt", backend="pread")
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"{path} {_damage(path) or error}; {AGAIN}") from error
        names = self.file.keys()
        self.shapes = {name: tuple(self.file.get_slice(name).get_shape()) for name in names}

    def read(self, name: str, index: int | None) -> Any:
        if index is None:
            return self.file.get_tensor(name)
        with safe_open(self.path, "pt") as mapped:
            return mapped.get_slice(name)[index].clone()


def _damage(path: Path) -> str | None:
    """Says what safetensors does not: which tensor a file lacks."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(8)
        length = int.from_bytes(start, "little")
        if start == b"version ":
            return "is a Git LFS pointer, not the weights"
        if length + 8 > size:
            return f"is truncated within its header, or is not a safetensors file ({size} bytes)"
        try:
            table = json.loads(file.read(length))
            ends = {k: v["data_offsets"][1] for k, v in table.items() if k != "__metadata__"}
            cut = sorted((end, name) for name, end in ends.items() if 8 + length + end > size)
        except (ValueError, LookupError, TypeError, AttributeError):
            return "has a damaged header"
    if not cut:
        return None
    return (
        f"is truncated: it has {size} of {8 + length + cut[-1][0]} bytes, and ends in {cut[0][1]}"
    )


class _Pickle:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            self.shapes = {name: tuple(tensor.shape) for name, tensor in self.tensors.items()}
        except Exception as error:  # A damaged pickle can raise anything.
            raise CheckpointError(
                f"{path} is damaged or holds more than tensors, so it was not unpickled; use a "
                "safetensors copy of the model"
            ) from error

    def read(self, name: str, index: int | None) -> Any:
        return (self.tensors[name] if index is None else self.tensors[name][index]).clone()


def _weight_map(index: Path) -> dict[str, str]:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not files:
        raise CheckpointError(f"{index} has no weight_map; {AGAIN}")
    for name, file in files.items():
        # Links are followed, because the Hub's cache is made of them.
        if not isinstance(file, str) or Path(file).is_absolute() or ".." in Path(file).parts:
            raise CheckpointError(
                f"{index} puts {name} in {file!r}; a shard must be a file in the same folder"
            )
    return files


class Tensors:
    """Every tensor of a checkpoint by name, and which of them have been read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.unread: set[str]
        self._files: dict[str, _Safetensors | _Pickle] = {}
        self.table = self._find_table()
        listed = _weight_map(self.table) if self.table.suffix == ".json" else {}
        for file, example in ({f: n for n, f in listed.items()} or {self.table.name: ""}).items():
            path = folder / file
            if not os.path.isfile(path):
                raise CheckpointError(f"{path}, which should hold {example}, is missing; {AGAIN}")
            opened = _Pickle(path) if path.suffix == ".bin" else _Safetensors(path)
            for name in opened.shapes:
                if listed.get(name) == file or name not in self._files:
                    self._files[name] = opened
        for name, file in listed.items():
            if name not in self._files or self._files[name].path != folder / file:
                raise CheckpointError(
                    f"{folder / file} lacks {name}, which {self.table.name} puts there; {AGAIN}"
                )
        self.names = list(self._files)
        self.unread = set(self.names)

    def _find_table(self) -> Path:
        for pattern in (
            INDEX,
            "model.safetensors",
            "gptq_model*.safetensors",
            "pytorch_model.bin.index.json",
            "pytorch_model.bin",
        ):
            if len(found := list(self.folder.glob(pattern))) == 1:
                return found[0]
        raise CheckpointError(f"{self.folder} has neither model.safetensors nor {INDEX}; {AGAIN}")

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def fail(self, name: str, problem: str) -> NoReturn:
        path = self._files[name].path if name in self else self.table
        raise CheckpointError(f"{path}: {name} {problem}")

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self:
            self.fail(name, f"is missing; {AGAIN}")
        return self._files[name].shapes[name]

    def read(
        self,
        name: str,
        shapes: Sequence[Sequence[int]] = (),
        types: Sequence[torch.dtype] = (),
        index: int | None = None,
    ) -> Tensor:
        """A tensor of one of these shapes and types, if any are given, or one row of it."""
        shape = self.shape(name)
        self.unread.discard(name)
        if shapes and shape not in map(tuple, shapes):
            wanted = " or ".join(dict.fromkeys(str(list(each)) for each in shapes))
            self.fail(name, f"has shape {list(shape)}, but the config implies {wanted}")
        try:
            tensor: Tensor = self._files[name].read(name, index)
        except (SafetensorError, RuntimeError, OSError) as error:
            self.fail(name, f"cannot be read ({error}); {AGAIN}")
        if types and tensor.dtype not in types:
            self.fail(name, f"has type {tensor.dtype}; it must be {' or '.join(map(str, types))}")
        return tensor
