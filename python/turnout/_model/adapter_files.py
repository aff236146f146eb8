"""A PEFT adapter in a model's folder, or in one of its own that names the model."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from transformers.utils import CONFIG_NAME
from transformers.utils.import_utils import is_peft_available

from turnout._checkpoint import CheckpointError
from turnout._checkpoint.files import read_json
from turnout._checkpoint.source import HUB_OPTIONS, HasAdapter


@contextmanager
def _blaming(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{file} describes an adapter that does not load ({type(error).__name__}: {error}); "
            "restore its files, or remove it to run the model"
        ) from error


def _apply(name: str, file: Path, hub_options: dict[str, Any], model: Any) -> None:
    with _blaming(file):
        found = model.load_adapter(name, adapter_kwargs=hub_options)
    # transformers only logs these, and would leave a part of the adapter out.
    for keys, fault in ((found.missing_keys, "lacks"), (found.unexpected_keys, "has no place for")):
        if keys:
            raise CheckpointError(
                f"the adapter of {file} {fault} {min(keys)}; use the model that it was trained on"
            )


def open_with_adapter(
    open_model: Callable[..., Any], name: str | os.PathLike[str], options: dict[str, Any]
) -> tuple[Any, Callable[[Any], None]]:
    """The checkpoint, and a function that applies the adapter to the model, if there is one."""
    try:
        return open_model(name, **options), lambda model: None
    except HasAdapter as found:
        file = found.file
    fields = read_json(file)
    if "peft_type" not in fields:
        raise CheckpointError(f"{file} has no peft_type; restore it, or remove it to run the model")
    if not is_peft_available():
        raise ImportError(f"{file} describes an adapter, which needs PEFT; install peft")
    from peft import PeftConfig

    with _blaming(file):  # Before any weight is fetched.
        PeftConfig.from_pretrained(str(file.parent))
    hub_options = {key: options[key] for key in HUB_OPTIONS & options.keys()}
    apply = partial(_apply, os.path.expanduser(name), file, hub_options)
    if file.with_name(CONFIG_NAME).is_file():
        return open_model(name, beside_adapter=True, **options), apply
    if not isinstance(base := fields.get("base_model_name_or_path"), str) or not base:
        raise CheckpointError(
            f"{file} names no base model; load that, and pass it to PeftModel.from_pretrained"
        )
    return open_model(
        base, **options | {"revision": fields.get("revision"), "subfolder": None}
    ), apply
