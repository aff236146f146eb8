"""Makes `experts_implementation="turnout"` known without importing transformers, which is slow."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

REGISTRY = "transformers.integrations.moe"


def _forward(module: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    from turnout.integrations._stock import forward

    return forward(module, hidden_states, top_k_index, top_k_weights)


def _register_in(module: ModuleType) -> None:
    if hasattr(module, "ExpertsInterface"):
        module.ExpertsInterface.register("turnout", _forward)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _register_in(module)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == REGISTRY else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


def register() -> None:
    """Registers now if transformers has loaded its registry, and otherwise as soon as it does."""
    if REGISTRY in sys.modules:
        _register_in(sys.modules[REGISTRY])
    else:
        sys.meta_path.insert(0, _Finder())
