"""Checked access to the fields of a quantization config."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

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
