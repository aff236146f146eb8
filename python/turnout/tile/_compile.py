"""From a source to a Kernel, through a cache on disk.

Nothing locks: a cached file appears whole, and a damaged one is ignored.
"""

import contextlib
import hashlib
import json
import os
import re
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from turnout.tile import _headers, _nvrtc
from turnout.tile._kernel import Kernel
from turnout.tile._nvrtc import Binary

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "turnout/tile")


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()


def _read_cached(folder: Path, key: str) -> Binary | None:
    try:
        data = (folder / key).read_bytes()
    except OSError:
        return None
    body = data[_CHECKSUM_BYTES:]
    if data[:_CHECKSUM_BYTES] != _checksum(key, body):
        return None
    texts, _, cubin = body.partition(b"\n")
    return Binary(cubin, *json.loads(texts))


def _write_cached(folder: Path, key: str, binary: Binary) -> None:
    body = json.dumps([binary.symbol, binary.signature, binary.log]).encode() + b"\n" + binary.cubin
    partial = None
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(suffix=".partial", dir=folder)
        with os.fdopen(descriptor, "wb") as file:
            file.write(_checksum(key, body) + body)
        os.replace(partial, folder / key)
    except OSError as error:
        if partial is not None:
            with contextlib.suppress(OSError):
                os.unlink(partial)
        warnings.warn(
            f"the kernel is compiled but not cached, because {folder} cannot be written "
            f"({error.strerror}); pass another cache_dir, or set XDG_CACHE_HOME",
            RuntimeWarning,
            stacklevel=3,
        )


T = TypeVar("T")

# At the end, so that the user's lines keep their numbers.
_SIGNATURE = '\n\n#include "turnout/tile/detail/signature.h"\n'
# Unless functions default to the device, NVRTC 13.0 refuses a lambda with an `auto` parameter.
_OPTIONS = (
    "--std=c++20",
    "--device-as-default-execution-space",
    "--ptxas-options=--warn-on-spills",
)
_FINDS_HEADERS = re.compile(r"\s*(-I|--include-path|-include|--pre-include)")
_SLOW = re.compile(r"^.*(?:Potential Performance Loss|spilled).*$", re.M)
_CACHE_FORMAT = 1


def _read(source: str | os.PathLike[str]) -> tuple[str, str, list[Path]]:
    """The text, the name that errors give it, and the folder that it lies in, if any."""
    if isinstance(source, os.PathLike):
        path = Path(source)
        try:
            return path.read_text(encoding="utf-8-sig"), str(path), [path.absolute().parent]
        except UnicodeDecodeError as error:
            raise ValueError(
                f"{path} is not UTF-8 at byte {error.start}; save it as UTF-8"
            ) from None
    if not isinstance(source, str):
        raise TypeError(f"source is of type {type(source).__name__}; pass CUDA text or a Path")
    if re.fullmatch(r"[^\n;]+\.cuh?", source):
        raise ValueError(f"source is {source!r}, and a string is CUDA text; pass Path({source!r})")
    return source, "<source>", []


def _as_list(argument: str, values: Iterable[T]) -> list[T]:
    """A generator can be read only once."""
    if isinstance(values, str | os.PathLike):
        raise TypeError(f"{argument} is one value; pass a list, such as [{values!r}]")
    return list(values)


def _check(name: str, options: list[str]) -> None:
    if not isinstance(name, str):
        raise TypeError(f"name is of type {type(name).__name__}; pass the kernel's name as a str")
    for option in options:
        if _FINDS_HEADERS.match(option):
            raise ValueError(
                f"options has {option!r}, which would hide headers from the cache; use "
                "include_dirs and #include"
            )


def compile(
    source: str | os.PathLike[str],
    name: str,
    *,
    options: Iterable[str] = (),
    include_dirs: Iterable[str | os.PathLike[str]] = (),
    cache_dir: str | os.PathLike[str] | None = None,
) -> Kernel:
    """Compiles the `__global__` function `name`, such as "scale<128>", for Hopper. Needs no GPU.

    `source` is CUDA text or a Path. `options` go to NVRTC. Results are kept in `cache_dir`, by
    default turnout/tile in the user's cache folder.
    """
    options, include_dirs = _as_list("options", options), _as_list("include_dirs", include_dirs)
    _check(name, options)
    text, file_name, beside = _read(source)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{file_name}:{line}: a NUL character would end the source; remove it")
    text += _SIGNATURE
    folders = [*beside, Path(_headers.include_dir()), *(Path(f).absolute() for f in include_dirs)]
    flags = [*_OPTIONS, *options]
    cache = default_folder() if cache_dir is None else Path(cache_dir)

    includes = _headers.digest_of_includes(text, folders)
    inputs = [_CACHE_FORMAT, _nvrtc.version(), _nvrtc.ARCHITECTURE, flags, name, text, includes]
    key = hashlib.sha256(json.dumps(inputs).encode()).hexdigest()
    binary = _read_cached(cache, key)
    if binary is None:
        binary = _nvrtc.build(text, file_name, name, [*flags, *(f"-I{f}" for f in folders)])
        # If a header was saved meanwhile, nobody knows which of its versions the compiler read.
        if includes is not None and includes == _headers.digest_of_includes(text, folders):
            _write_cached(cache, key, binary)
    for line in _SLOW.findall(binary.log):
        if binary.symbol in line or "function" not in line:
            warnings.warn(f"{name} will be slow: {line}", RuntimeWarning, stacklevel=2)
    return Kernel(name, binary)
