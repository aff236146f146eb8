"""The calls to NVRTC, which needs no GPU, and its errors."""

import functools
import importlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from turnout.tile._headers import include_dir

_DIAGNOSTIC = re.compile(
    r"^(?P<file>\S[^\n]*?)\((?P<line>\d+)\): (?P<kind>(?:catastrophic )?error|warning)[^:\n]*: "
    r"(?P<message>[^\n]*)",
    re.M,
)
_CALLER = re.compile(r"at line (\d+)(?: of ([^\n]+))?$", re.M)
_ASSERTION = re.compile(r'static assertion failed with "(.*)"')
_MOST_ERRORS = 5


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    symbol: str
    signature: str
    log: str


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
    """Turns NVRTC's log into a message that starts at the user's own line."""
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


ARCHITECTURE = "sm_90a"


@functools.cache
def _library() -> Any:
    try:
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
        nvrtc.nvrtcVersion()  # The first call opens the shared library.
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            f"turnout.tile needs NVRTC ({error}); run `pip install 'turnout[tile]'`"
        ) from error
    return nvrtc


def _call(function: str, *arguments: object) -> Any:
    status, *results = getattr(_library(), function)(*arguments)
    if status != 0:
        raise RuntimeError(f"{function} failed with {status.name}")
    return results[0] if results else None


def _fetch(program: object, what: str) -> bytes:
    buffer = bytearray(_call(f"nvrtcGet{what}Size", program))
    _call(f"nvrtcGet{what}", program, buffer)
    return bytes(buffer)


@contextmanager
def _program(source: str, file_name: str) -> Iterator[object]:
    program = _call("nvrtcCreateProgram", source.encode(), file_name.encode(), 0, [], [])
    try:
        yield program
    finally:
        _call("nvrtcDestroyProgram", program)


@functools.cache
def version() -> str:
    """With the patch level, which only the head of a PTX file has."""
    with _program("", "empty.cu") as program:
        _call("nvrtcCompileProgram", program, 0, [])
        head = _fetch(program, "PTX").decode()
    return " ".join(re.findall(r"^// (.*\d.*)", head, re.M)) + str(_library().nvrtcVersion()[1:])


def build(source: str, file_name: str, name: str, options: Sequence[str]) -> Binary:
    detail = "turnout::tile::detail"
    names = name, f"&{detail}::signature_symbol<decltype({detail}::signature_of(&{name}))>"
    flags = [flag.encode() for flag in (f"--gpu-architecture={ARCHITECTURE}", *options)]
    with _program(source, file_name) as program:
        for expression in names:
            _call("nvrtcAddNameExpression", program, expression.encode())
        (status,) = _library().nvrtcCompileProgram(program, len(flags), flags)
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status != 0:
            raise explain(log or status.name, source, file_name, name)
        symbol, signature = (
            _call("nvrtcGetLoweredName", program, expression.encode()).decode()
            for expression in names
        )
        return Binary(_fetch(program, "CUBIN"), symbol, signature, log)
