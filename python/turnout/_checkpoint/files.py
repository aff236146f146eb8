"""The tensors in a checkpoint's files."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NoReturn, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from turnout._checkpoint import CheckpointError

INDEX = "model.safetensors.index.json"
NOT_FINITE = "holds a NaN or an infinity, so it cannot be quantized"
AGAIN = "download or write the checkpoint again"
_OPEN_FILES = 8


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


def identity_of(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


class _File(Protocol):
    path: Path
    shapes: dict[str, tuple[int, ...]]
    types: dict[str, torch.dtype | None]

    def read(self, name: str, index: int | slice | None) -> Any: ...


class _Safetensors:
    """Reads with pread: the pages of a mapped shard would count as the process's memory."""

    def __init__(self, path: Path, keep_open: Callable[[Path, Any], Any]) -> None:
        self.path, self._keep_open = path, keep_open
        try:
            self._identity = identity_of(path)
            file = keep_open(path, self._identity)
        except SafetensorError as error:
            raise CheckpointError(f"{path} {_damage(path, error)}; {AGAIN}") from error
        except OSError as error:
            raise CheckpointError(f"{path} cannot be read: {error}") from error
        from transformers.modeling_utils import str_to_torch_dtype

        known = {"F8_E8M0": torch.float8_e8m0fnu} | str_to_torch_dtype
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.types: dict[str, torch.dtype | None] = {}
        for name in file.keys():  # noqa: SIM118
            header = file.get_slice(name)
            self.shapes[name] = tuple(header.get_shape())
            self.types[name] = known.get(header.get_dtype())

    def read(self, name: str, index: int | slice | None) -> Any:
        if index is None:
            return self._keep_open(self.path, self._identity).get_tensor(name)
        # safetensors would read or map the whole tensor, so rows are read here.
        (rows, *rest), dtype = self.shapes[name], self.types[name]
        if dtype is None:
            raise OSError("torch has no such type")
        chosen = range(rows)[index]
        first, shape = (
            (chosen, rest) if isinstance(chosen, int) else (chosen.start, [len(chosen), *rest])
        )
        data = torch.empty(math.prod(shape) * dtype.itemsize, dtype=torch.uint8)
        with self.path.open("rb") as file:
            file.seek(self._starts[name] + first * math.prod(rest) * dtype.itemsize)
            file.readinto(data.numpy().data)
        check_identity(self.path, self._identity)
        return data.view(dtype).view(shape)

    @cached_property
    def _starts(self) -> dict[str, int]:
        """Where each tensor lies, by the header that safetensors has checked."""
        check_identity(self.path, self._identity)
        with self.path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
        return {name: 8 + size + header[name]["data_offsets"][0] for name in self.shapes}


def check_identity(path: Path, identity: tuple[int, ...]) -> None:
    """A file may be opened several times, and must be the same one each time."""
    if identity_of(path) != identity:
        raise OSError("the file changed while it was being loaded")


def _open(path: Path, identity: tuple[int, ...]) -> Any:
    file = safe_open(path, "pt", backend="pread")
    check_identity(path, identity)
    return file


def _damage(path: Path, error: SafetensorError) -> str:
    with path.open("rb") as file:
        if file.read(8) == b"version ":
            return "is a Git LFS pointer, not the weights"
    return f"is truncated or damaged, at {path.stat().st_size} bytes ({error})"


class _Held:
    """Tensors in memory, or in a mapped pickle. Those that are read are copies if `copies`."""

    def __init__(self, path: Path, tensors: Mapping[str, Tensor], copies: bool = False) -> None:
        self.path, self._tensors, self._copies = path, tensors, copies
        self.shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        self.types: dict[str, torch.dtype | None] = {
            name: tensor.dtype for name, tensor in tensors.items()
        }

    def read(self, name: str, index: int | slice | None) -> Any:
        tensor = self._tensors[name] if index is None else self._tensors[name][index]
        return tensor.clone() if self._copies else tensor


def _unpickle(path: Path) -> _Held:
    try:
        return _Held(path, torch.load(path, map_location="cpu", weights_only=True, mmap=True), True)
    except Exception as error:  # A damaged pickle can raise anything.
        raise CheckpointError(
            f"{path} is damaged or holds more than tensors, so it was not unpickled; use a "
            "safetensors copy of the model"
        ) from error


def _weight_map(index: Path, fields: dict[str, Any]) -> dict[str, str]:
    files = fields.get("weight_map")
    if not isinstance(files, dict) or not files:
        raise CheckpointError(f"{index} has no weight_map; {AGAIN}")
    for name, file in {repr(file): (name, file) for name, file in files.items()}.values():
        # Links are followed, because the Hub's cache is made of them.
        if not isinstance(file, str) or Path(file).is_absolute() or ".." in Path(file).parts:
            raise CheckpointError(
                f"{index} puts {name} in {file!r}; a shard must be a file in the same folder"
            )
    return files


def same_bits(first: Tensor, second: Tensor) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return torch.equal(*(each.flatten().view(torch.uint8) for each in (first, second)))


class Tensors:
    """Every tensor of a checkpoint by name, and which of them have been read."""

    def __init__(self, folder: Path, table: Path, fetch: Callable[[list[str]], None]) -> None:
        """`table` is an index or the only file. `fetch` brings shards into `folder`."""
        self.folder, self.table = folder, table
        self._files: dict[str, _File] = {}
        index = read_json(table) if table.suffix == ".json" else None
        metadata = (index or {}).get("metadata")
        self.metadata = metadata if isinstance(metadata, dict) else {}
        listed = {} if index is None else _weight_map(table, index)
        shards = {file: folder / file for file in sorted(set(listed.values()))}
        if listed:
            fetch(list(shards))
        paths = [path for path in shards.values() if os.path.isfile(path)] if listed else [table]
        keep_open = lru_cache(_OPEN_FILES)(_open)
        copies = {}
        for path in sorted(set(paths), key=str):
            opened = _unpickle(path) if path.suffix == ".bin" else _Safetensors(path, keep_open)
            for name in opened.shapes:
                held = self._files.get(name)
                if held and name in listed and held.path == shards[listed[name]]:
                    copies[name] = opened
                else:
                    self._files[name] = opened
        # What the index lists in vain. Exporters drop parts that most loaders never ask for.
        self.absent = {name: shards[file] for name, file in listed.items() if name not in self}
        for name, other in copies.items():  # transformers takes the last, whatever the index says.
            if not same_bits(self._files[name].read(name, None), other.read(name, None)):
                self.fail(name, f"is also in {other.path.name}, with other values; remove one")
        self.names = list(self._files)
        self.unread = set(self.names)
        self.file_bytes = sum(path.stat().st_size for path in paths)

    @classmethod
    def held(cls, origin: Path, tensors: Mapping[str, Tensor]) -> Tensors:
        """Tensors that are in memory. `origin` starts each message about them."""
        self = object.__new__(cls)
        self.table, self._files = origin, dict.fromkeys(tensors, _Held(origin, tensors))
        self.names, self.unread, self.absent = list(tensors), set(tensors), {}
        return self

    def refuse_absent(self, names: Iterable[str]) -> None:
        """Raises for the first of `names`, which are among `absent`."""
        for name in names:
            if not os.path.isfile(path := self.absent[name]):
                raise CheckpointError(f"{path}, which should hold {name}, is missing; {AGAIN}")
            raise CheckpointError(
                f"{path} lacks {name}, which {self.table.name} puts there; {AGAIN}"
            )

    def first_types(self) -> list[torch.dtype]:
        """Of the tensors in the first file."""
        types = self._files[self.names[0]].types.values() if self.names else ()
        return [dtype for dtype in types if dtype is not None]

    def dtype(self, name: str) -> torch.dtype | None:
        """None for a tensor that is missing, or of a type that torch lacks."""
        return self._files[name].types[name] if name in self else None

    def has_only(self, path: Path) -> bool:
        return all(file.path.samefile(path) for file in set(self._files.values()))

    def equals(self, other: Tensors) -> bool:
        """Stops at the first tensor that differs, and leaves all of them unread."""
        return self._files.keys() == other._files.keys() and all(
            same_bits(file.read(name, None), other._files[name].read(name, None))
            for name, file in self._files.items()
        )

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def fail(self, name: str, problem: str) -> NoReturn:
        path = self._files[name].path if name in self else self.table
        raise CheckpointError(f"{path}: {name} {problem}")

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self:
            self.fail(name, f"is missing; {AGAIN}")
        return self._files[name].shapes[name]

    def check_shape(self, name: str, shapes: Sequence[Sequence[int]]) -> None:
        """It must have one of `shapes`, if any are given."""
        shape = self.shape(name)
        if shapes and shape not in map(tuple, shapes):
            wanted = " or ".join(dict.fromkeys(str(list(each)) for each in shapes))
            self.fail(name, f"has shape {list(shape)}, but the config implies {wanted}")

    def read(
        self,
        name: str,
        shapes: Sequence[Sequence[int]] = (),
        types: Sequence[torch.dtype] = (),
        index: int | slice | None = None,
    ) -> Tensor:
        """A tensor of one of these shapes and types, if any are given, or some rows of it."""
        self.unread.discard(name)
        self.check_shape(name, shapes)
        try:
            tensor: Tensor = self._files[name].read(name, index)
        except (SafetensorError, RuntimeError, OSError) as error:
            self.fail(name, f"cannot be read ({error}); {AGAIN}")
        if types and tensor.dtype not in types:
            self.fail(name, f"has type {tensor.dtype}; it must be {' or '.join(map(str, types))}")
        return tensor
