"""Where the tile layer's headers are, and which headers a source can reach."""

import hashlib
import re
import sys
from collections.abc import Sequence
from pathlib import Path

# A comment may end just before the word. The group is empty unless the name follows it directly.
_INCLUDE = re.compile(rb'(?:#|\*/|__has_)\s*include\w*[\s(]*(?:["<]([^">\n]+)[">])?')
_CONTINUATION = re.compile(rb"\\\r?\n")


def include_dir() -> str:
    """The folder to give a compiler with -I, for `#include "turnout/tile/..."`."""
    # A checkout's own headers come first, so that an editable install sees edits to them.
    for folder in (str(Path(__file__).parents[3]), *sys.modules["turnout"].__path__):
        if Path(folder, "include/turnout/tile/types.h").is_file():
            return str(Path(folder, "include"))
    raise FileNotFoundError("this copy of Turnout has no headers; install it again with pip")


def digest_of_includes(source: str, folders: Sequence[Path]) -> str | None:
    """Covers the bytes of every file that `source` might include, and not where they lie.

    A name counts for each folder that has it, and conditions are ignored, so this may cover more
    than the compiler reads. Returns None if a macro or a comment hides a name.
    """
    digest = hashlib.sha256()
    seen: dict[Path, int] = {}
    texts: list[tuple[bytes, list[Path]]] = [(source.encode(), [Path.cwd()])]
    for text, beside in texts:
        for name in _INCLUDE.findall(_CONTINUATION.sub(b"", text)):
            if not name:
                return None
            for position, folder in enumerate([*beside, *folders]):
                path = folder / name.decode(errors="surrogateescape")
                if not path.is_file():
                    continue
                if (real := path.resolve()) not in seen:
                    seen[real] = len(seen)
                    texts.append((path.read_bytes(), [path.parent]))
                    digest.update(hashlib.sha256(texts[-1][0]).digest())
                digest.update(b"%s %d %d\0" % (name, position, seen[real]))
    return digest.hexdigest()
