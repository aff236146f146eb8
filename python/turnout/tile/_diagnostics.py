"""Turns NVRTC's log into a message that starts at the user's own line."""

import re
from collections.abc import Iterator
from pathlib import Path

from turnout.tile._headers import include_dir

_DIAGNOSTIC = re.compile(
    r"^(?P<file>\S[^\n]*?)\((?P<line>\d+)\): (?P<kind>(?:catastrophic )?error|warning)[^:\n]*: "
    r"(?P<message>[^\n]*)",
    re.M,
)
_CALLER = re.compile(r"at line (\d+)(?: of ([^\n]+))?$", re.M)
_ASSERTION = re.compile(r'static assertion failed with "(.*)"')
_MOST_ERRORS = 5


class CompileError(ValueError):
    """A kernel does not compile. `log` is all that the compiler said."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


def _errors(log: str) -> Iterator[tuple[str, int, str]]:
    """Each error, at the innermost line outside the tile layer that led to it."""
    ours, found = include_dir(), list(_DIAGNOSTIC.finditer(log))
    for match, end in zip(found, [*(m.start() for m in found[1:]), len(log)], strict=False):
        if match["kind"] == "warning":
            continue
        places = [(match["file"], int(match["line"]))]
        # The log leaves out a caller's file if it is that of the error.
        for line, file in _CALLER.findall(log, match.end(), end):
            places.append((file.strip('"') or match["file"], int(line)))
        file, line = next((place for place in places if not place[0].startswith(ours)), places[0])
        yield file, line, _ASSERTION.sub(r"\1", match["message"])


def explain(log: str, source: str, file_name: str, name: str) -> CompileError:
    reports: dict[tuple[str, int], str] = {}
    for file, line, message in _errors(log):
        if file == "__nv_name_map":
            if not reports:
                reports[file, line] = (
                    f"{message}; name is {name!r}, and must name one __global__ function of "
                    f"{file_name}, with its template arguments if it has any"
                )
            continue
        try:
            text = source if file == file_name else Path(file).read_text(errors="replace")
            quoted = "\n    " + text.split("\n")[line - 1].strip()
        except (OSError, IndexError):
            quoted = ""
        # Further errors on a line mostly follow from the first.
        reports.setdefault((file, line), f"{file}:{line}: {message}{quoted}")
    return CompileError("\n".join(list(reports.values())[:_MOST_ERRORS]) or log.strip(), log)
