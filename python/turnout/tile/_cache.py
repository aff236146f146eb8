"""Compiled kernels on disk. Nothing locks: a file appears whole, and a damaged one is ignored."""

import contextlib
import hashlib
import json
import os
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    symbol: str
    signature: str
    log: str


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "turnout/tile")


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()


def read(folder: Path, key: str) -> Binary | None:
    try:
        data = (folder / key).read_bytes()
    except OSError:
        return None
    body = data[_CHECKSUM_BYTES:]
    if data[:_CHECKSUM_BYTES] != _checksum(key, body):
        return None
    texts, _, cubin = body.partition(b"\n")
    return Binary(cubin, *json.loads(texts))


def write(folder: Path, key: str, binary: Binary) -> None:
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
