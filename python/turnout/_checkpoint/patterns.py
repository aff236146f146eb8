"""Finds which of a config's regular expressions match a name, without trying each of them.

A config may have a pattern for every projection. Such patterns differ in the numbers of their layer
and expert, so they are filed under those.
"""

import importlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any

import regex  # type: ignore[import-untyped, unused-ignore]

from turnout._checkpoint.settings import Settings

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
