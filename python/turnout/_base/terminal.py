"""Keeps the control characters in a download's text from acting on the terminal."""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
# The Hub's progress bars start a write with a carriage return, or move up in a write of its own.
_REDRAW = re.compile(r"\r|(?:\x1b\[A)+\Z")


def escape(text: str, keep: str = "") -> str:
    """Spells out control characters as Python does, except those in `keep`."""
    return _CONTROL.sub(lambda found: found[0] if found[0] in keep else repr(found[0])[1:-1], text)


class _Escaping:
    def __init__(self, stream: TextIO, has_bars: bool) -> None:
        self.stream, self._has_bars = stream, has_bars

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        redraw = _REDRAW.match(text) if self._has_bars else None
        start = redraw.end() if redraw else 0
        shown = text[:start] + escape(text[start:], keep="\n\t")
        encoding = self.stream.encoding or "utf-8"  # The locale may lack some of a model's letters.
        self.stream.write(shown.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))


@contextmanager
def escaping_output() -> Iterator[None]:
    """Covers all that is printed meanwhile, and the logs of libraries that are imported then."""
    out: Any = _Escaping(sys.stdout, has_bars=False)
    err: Any = _Escaping(sys.stderr, has_bars=True)
    with redirect_stdout(out), redirect_stderr(err):
        yield


def raw_stderr() -> TextIO:
    """For drawing, with text that is all Turnout's own."""
    stream: Any = sys.stderr
    return stream.stream if isinstance(stream, _Escaping) else sys.stderr
