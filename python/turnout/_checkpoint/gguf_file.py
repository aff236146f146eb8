"""The metadata and the tensors of a GGUF file, or of one that is split into parts."""

from __future__ import annotations

import math
import re
import struct
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from turnout._checkpoint import CheckpointError, reason
from turnout._checkpoint.files import AGAIN, Tensors, check_identity, identity_of
from turnout._weights.formats import import_gguf
from turnout._weights.quantized import QuantizedWeight, Weight, gguf_formats, with_global_scale

gguf = import_gguf()

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_PART = re.compile(r"-\d{5}-of-(\d{5})(\.gguf)$", re.IGNORECASE)


def part_names(name: str) -> list[str]:
    """All the files of a model, from the name of any of them."""
    if not (found := _PART.search(name)):
        return [name]
    numbers = range(1, int(found[1]) + 1)
    return [f"{name[: found.start()]}-{i:05}-of-{found[1]}{found[2]}" for i in numbers] or [name]


class _Header(gguf.GGUFReader):  # type: ignore[misc, name-defined]
    """Reads no tensors, and no vocabulary, for which the package takes many seconds."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if offset + numpy.dtype(dtype).itemsize * int(count) > len(self.data):
            raise EOFError("it ends within its header")
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, offset: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(offset, raw_type)
        item_type, count = struct.unpack_from("<IQ", self.data, offset)
        if count < 1024:
            return super()._get_field_parts(offset, raw_type)
        end, data = offset + 12, memoryview(self.data)
        if item_type != gguf.GGUFValueType.STRING:
            end += count * numpy.dtype(self.gguf_scalar_to_np[item_type]).itemsize
        for _ in range(count if item_type == gguf.GGUFValueType.STRING else 0):
            end += 8 + struct.unpack_from("<Q", data, end)[0]
        return end - offset, [self._get(offset, numpy.uint8, end - offset)], [], []

    def _build_tensors(self, start: int, fields: Any) -> None:
        self.entries = [(f.name, *(part.tolist() for part in f.parts[3:])) for f in fields]


def _read_header(path: Path) -> _Header:
    try:
        with path.open("rb") as file:
            if (start := file.read(8)) == b"version ":
                raise CheckpointError(f"{path} is a Git LFS pointer, not the weights; {AGAIN}")
        if start[:4] == b"GGUF" and start[7:] > b"\0":
            raise CheckpointError(f"{path} is big-endian; convert it with gguf-convert-endian")
        return _Header(path)
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}; {AGAIN}") from error
    except Exception as error:  # The package reports damage with whatever fails first.
        raise CheckpointError(
            f"{path} is truncated, damaged or not in GGUF ({reason(error)}); {AGAIN}"
        ) from error


def _value(field: Any) -> Any:
    """A float32 becomes the shortest decimal that rounds to it, as its author wrote it."""
    if field.types == [gguf.GGUFValueType.FLOAT32]:
        return float(str(field.parts[-1][0]))
    return field.contents()


class _Part:
    """Reads with pread: the pages of a mapped file would count as the process's memory."""

    def __init__(self, path: Path) -> None:
        header = _read_header(path)
        self.path, self._identity = path, identity_of(path)
        try:
            self.metadata = {name: _value(field) for name, field in header.fields.items()}
        except UnicodeDecodeError as error:
            raise CheckpointError(f"{path} has damaged metadata ({error}); {AGAIN}") from error
        self.value_shapes: dict[str, tuple[int, ...]] = {}
        self.gguf_types: dict[str, str] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}  # Blocks count in bytes.
        self.types: dict[str, torch.dtype | None] = {}
        self._starts: dict[str, int] = {}
        for name, sizes, (number,), (offset,) in header.entries:
            self._add(name, tuple(sizes[::-1]), number, int(header.data_offset) + offset)

    def _add(self, name: str, shape: tuple[int, ...], number: int, start: int) -> None:
        known = {each.value: each.name for each in gguf.GGMLQuantizationType}
        kind, formats = known.get(number, f"number {number}"), gguf_formats()
        if kind not in _FLOATS and kind not in formats:
            raise CheckpointError(
                f"{self.path}: {name} has type {kind}, which Turnout does not read; use a file "
                f"with {', '.join(formats)} or floats"
            )
        if name in self.shapes or not shape or 0 in shape:
            raise CheckpointError(f"{self.path}: {name} is listed twice, or is empty; {AGAIN}")
        dtype, stored = _FLOATS.get(kind, torch.uint8), shape
        if rules := formats.get(kind):
            if shape[-1] % rules.block_inputs:
                raise CheckpointError(
                    f"{self.path}: {name} has rows of {shape[-1]}, which are not whole blocks of "
                    f"{kind}; {AGAIN}"
                )
            stored = *shape[:-1], rules.codes_shape(0, shape[-1])[1]
        if (end := start + math.prod(stored) * dtype.itemsize) > self._identity[0]:
            raise CheckpointError(
                f"{self.path} is truncated at {self._identity[0]} bytes: {name}, of type {kind}, "
                f"ends at {end}; {AGAIN}"
            )
        self.value_shapes[name], self.gguf_types[name] = shape, kind
        self.shapes[name], self.types[name], self._starts[name] = stored, dtype, start

    def read(self, name: str, index: int | slice | None) -> Tensor:
        assert not isinstance(index, slice)
        shape = self.shapes[name][index is not None :]
        tensor = torch.empty(shape, dtype=self.types[name])
        with self.path.open("rb") as file:
            file.seek(self._starts[name] + (index or 0) * tensor.nbytes)
            file.readinto(tensor.view(-1).view(torch.uint8).numpy().data)
        check_identity(self.path, self._identity)
        return tensor


class GgufTensors(Tensors):
    def __init__(self, paths: list[Path]) -> None:
        self.folder, self.table, self.absent = paths[0].parent, paths[0], {}
        parts = [_Part(path) for path in paths]
        self.metadata = parts[0].metadata
        self._parts: dict[str, _Part] = {}
        for part in parts:
            for name in part.shapes:
                if self._parts.setdefault(name, part) is not part:
                    raise CheckpointError(f"{part.path}: {name} is in another part too; {AGAIN}")
        self._files = dict(self._parts)
        self.names, self.unread = list(self._parts), set(self._parts)
        self.file_bytes = sum(path.stat().st_size for path in paths)
        found = len(paths), len(self.names)
        # Merging the parts leaves a count of 0.
        stated = self.metadata.get("split.count") or 1, self.metadata.get("split.tensors.count")
        if stated not in (found, (len(paths), None)):
            raise CheckpointError(
                f"{self.table} belongs to a model of {stated[0]} parts and {stated[1]} tensors, "
                f"but there are {found[0]} and {found[1]}; keep all its parts in one folder, with "
                "names that end as in -00001-of-00003.gguf"
            )

    def value_shape(self, name: str) -> tuple[int, ...]:
        self.shape(name)  # It raises if the tensor is missing.
        return self._parts[name].value_shapes[name]

    def gguf_type(self, name: str) -> str:
        self.shape(name)
        return self._parts[name].gguf_types[name]

    def is_quantized(self, name: str) -> bool:
        return name in self and self.gguf_type(name) not in _FLOATS

    def weight(self, name: str, index: int | None = None) -> Weight:
        """The whole tensor, or one matrix of a stack."""
        data = self.read(name, index=index)
        if not self.is_quantized(name):
            return data
        weight = QuantizedWeight.from_gguf(data.view(-1, data.shape[-1]), self.gguf_type(name))
        if not weight._rules.has_finite_scales(data):
            self.fail(
                name, f"of type {self.gguf_type(name)} has a scale that is not finite; {AGAIN}"
            )
        if (factor := f"{name.removesuffix('.weight')}.scale") in self:
            self.unread.discard(f"{name.removesuffix('.weight')}.input_scale")  # Ours are dynamic.
            count = 1 if index is None else self.shape(name)[0]
            factors = self.read(factor, [(count,)], [torch.float32])
            scaled = with_global_scale(weight, factors[index or 0])
            if scaled is None or not factors.isfinite().all():
                self.fail(factor, f"is not finite, or has no meaning for {self.gguf_type(name)}")
            return scaled
        return weight
