"""The calls to NVRTC, which needs no GPU."""

import functools
import importlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from turnout.tile._cache import Binary
from turnout.tile._diagnostics import explain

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
