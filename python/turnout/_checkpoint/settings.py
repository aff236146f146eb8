"""Checked access to the fields and the regular expressions of a quantization config."""

from __future__ import annotations

import importlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any, NoReturn

import regex  # type: ignore[import-untyped, unused-ignore]

from turnout._checkpoint import CheckpointError

_REQUIRED: Any = object()


class Settings:
    def __init__(self, file: Path, fields: Any, name: str = "quantization_config") -> None:
        self.file = file
        if not isinstance(fields, Mapping):
            self.fail(f"{name} is {fields!r}; it must be a JSON object")
        self.fields: Mapping[str, Any] = fields

    def fail(self, problem: str) -> NoReturn:
        raise CheckpointError(f"{self.file}: {problem}")

    def get(self, names: str, kind: type, default: Any = _REQUIRED) -> Any:
        """`names` lists a field's spellings, with spaces between. Text comes back in lower case."""
        for name in names.split():
            value = self.fields.get(name)
            if value is not None:
                if type(value) is not kind:
                    self.fail(f"{name} is {value!r}; it must be of type {kind.__name__}")
                return value.strip().lower() if isinstance(value, str) else value
        if default is _REQUIRED:
            self.fail(f"the quantization config lacks {names.split()[0]}; add it")
        return default

    def choose(self, names: str, choices: tuple[Any, ...], default: Any = _REQUIRED) -> Any:
        value = self.get(names, type(choices[0]), default)
        if value not in choices:
            self.fail(
                f"{names.split()[0]} is {value!r}, which Turnout does not read; use a checkpoint "
                f"with {' or '.join(map(repr, choices))}"
            )
        return value

    def section(self, name: str) -> Settings:
        return Settings(self.file, self.get(name, dict, {}), name)


_parser: Any = importlib.import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")
_NUMBER = re.compile(r"[0-9]+")
_MOST_SECONDS = 2  # A match takes microseconds, unless its pattern backtracks without end.


def _required_numbers(pattern: str) -> list[str]:
    """Runs of digits that every name must contain to match."""
    parts = _parser.parse(pattern)
    return _NUMBER.findall("".join(chr(v) if kind is _parser.LITERAL else " " for kind, v in parts))


def _digit_runs(name: str) -> set[str]:
    return {
        number[start:end]
        for number in _NUMBER.findall(name)
        for end in range(len(number) + 1)
        for start in range(end + 1)
    } | {""}


class Patterns:
    """Finds which of a config's regular expressions match a name, without trying each of them.

    A config may have a pattern for every projection. Such patterns differ in the numbers of their
    layer and expert, so they are filed under those.
    """

    def __init__(self, settings: Settings, patterns: Iterable[str]) -> None:
        self._settings = settings
        # By the first and the last number that a pattern requires.
        self._filed = defaultdict[tuple[str, ...], list[tuple[int, Any]]](list)
        for place, pattern in enumerate(patterns):
            try:
                numbers, compiled = _required_numbers(pattern) or [""], regex.compile(pattern)
            except (re.error, regex.error, RecursionError, OverflowError) as error:
                settings.fail(f"{pattern!r} is not a regular expression: {error}")
            self._filed[numbers[0], numbers[-1]].append((place, compiled))

    def matching(self, name: str) -> Iterator[int]:
        """The places, in order, of the patterns that match the start of `name`."""
        if not self._filed:
            return
        keys = product(_digit_runs(name), repeat=2)
        for place, pattern in sorted(each for key in keys for each in self._filed.get(key, ())):
            try:
                if pattern.match(name, timeout=_MOST_SECONDS):
                    yield place
            except TimeoutError:
                self._settings.fail(f"{pattern.pattern!r} takes too long to match; simplify it")
