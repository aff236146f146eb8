"""Keeps files from `torch.save` independent of where Turnout's code lies.

A pickle names each class and function by its module. New files name only public modules, which do
not move. Files of release 0.1 name private modules that are gone, and `install_migration` leads
those names to the public ones.
"""

import importlib
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T", bound=Callable[..., Any])

_MODELS = "turnout.integrations.transformers"
saved_names: dict[str, Any] = {}


def in_saved_models(definition: T) -> T:
    """For a class or function that a model holds. Files find it in `integrations.transformers`."""
    definition.__module__ = _MODELS
    saved_names[definition.__name__] = definition
    return definition


class _OldLayout:
    """A layout opens as its last field, the compute type, which drops the specs within it.

    The rest of a layout follows from the weights that are saved beside it.
    """

    def __new__(cls, *fields: object) -> Any:
        return fields[-1]


# By old module: the public module that has the same names, or what takes each name's place.
_OLD_MODULES: dict[str, str | dict[str, type]] = {
    "turnout._activation": "turnout",
    "turnout._experts": "turnout",
    "turnout._layout": {"Layout": _OldLayout},
    "turnout._linear": "turnout",
    "turnout._moe": "turnout",
    "turnout._packed": "turnout",
    "turnout._quantize": "turnout",
    "turnout._quantized": "turnout",
    "turnout._routing": "turnout",
    "turnout._spec": {"Spec": _OldLayout},
    "turnout.integrations._llama4": _MODELS,
    "turnout.integrations._modules": _MODELS,
    "turnout.integrations._projection": _MODELS,
    "turnout.integrations._sites": _MODELS,
}


def migrated_layer(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a pickled layer, without those that only release 0.1 had."""
    if "_flags" in state:
        state["_weights_on_input"] = bool(state.pop("_flags")[1])
    for name in ("_activation_floats", "_integers", "_numbers"):
        state.pop(name, None)
    state["_buffers"].pop("_zero", None)
    state["_non_persistent_buffers_set"].discard("_zero")
    return state


def _public(module: str, name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(importlib.import_module(module), name)


class _Migration:
    """An import hook, which Python asks only for modules that it has found nowhere else."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _OLD_MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        new = _OLD_MODULES[module.__name__]
        vars(module).update({"__getattr__": partial(_public, new)} if isinstance(new, str) else new)


def install_migration() -> None:
    sys.meta_path.append(_Migration())
