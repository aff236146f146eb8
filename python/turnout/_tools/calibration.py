"""Runs a text through a model, and finds what each layer's experts see and where it comes from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from turnout._checkpoint.text import logits_of
from turnout._model.modules import RoutedExperts


@dataclass
class Routes:
    x: Tensor  # [token, hidden]
    ids: Tensor  # [token, slot]
    weights: Tensor


@dataclass
class Fold:
    """Dividing the norm's weight and multiplying the readers' columns leaves a model as it was."""

    norm: str
    readers: list[str]  # The router and the shared experts.

    def factors(self, scales: Tensor) -> dict[str, Tensor]:
        return {self.norm: 1 / scales} | dict.fromkeys(self.readers, scales)


@torch.no_grad()
def record_routes(
    model: Any, paths: Sequence[str], windows: Sequence[Tensor], advance: Callable[[], None]
) -> dict[str, Routes]:
    seen: dict[str, list[tuple[Tensor, ...]]] = {path: [] for path in paths}

    def record(path: str, experts: Any, inputs: tuple[Tensor, ...]) -> None:
        x, ids, weights = inputs
        seen[path].append((x.cpu(), experts.expert_ids(ids).cpu(), weights.cpu()))

    with ExitStack() as hooks:
        for path in paths:
            experts = model.get_submodule(path)
            hooks.enter_context(experts.register_forward_pre_hook(partial(record, path)))
        for window in windows:
            logits_of(model, window)
            advance()
    return {path: Routes(*map(torch.cat, zip(*seen.pop(path), strict=True))) for path in paths}


def _trace(model: Any, ids: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Each module's first input, and each norm's output, as float32 rows."""
    inputs, outputs = {}, {}

    def record(path: str, module: Any, arguments: tuple[Any, ...], result: Any) -> None:
        if arguments and isinstance(arguments[0], Tensor) and arguments[0].dim() > 1:
            inputs[path] = arguments[0].flatten(0, -2).to(torch.float32, copy=True)
        if "Norm" in type(module).__name__ and isinstance(result, Tensor):
            outputs[path] = result.flatten(0, -2).to(torch.float32, copy=True)

    with ExitStack() as hooks:
        for path, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(record, path)))
        logits_of(model, ids)
    return inputs, outputs


def _keeps_the_model(model: nn.Module, folds: dict[str, Fold], ids: Tensor) -> bool:
    """Tries every fold with powers of two, which round nothing, and then takes them back."""
    expected = logits_of(model, ids).float()
    with ExitStack() as undo:
        for path, fold in folds.items():
            norm = model.get_parameter(fold.norm)
            scales = (2 ** (torch.arange(len(norm)) % 3)).to(norm)
            for key, factor in fold.factors(scales).items():
                parameter = model.get_parameter(key)
                undo.callback(parameter.copy_, parameter.clone())
                parameter.mul_(factor)

            def restore(_: Any, inputs: Any, scales: Tensor = scales) -> tuple[Tensor, ...]:
                return inputs[0] * scales, *inputs[1:]

            undo.enter_context(model.get_submodule(path).register_forward_pre_hook(restore))
        found = logits_of(model, ids).float()
    return bool((found - expected).norm() <= 1e-3 * expected.norm())


@torch.no_grad()
def find_folds(model: nn.Module, ids: Tensor) -> dict[str, Fold]:
    """By the path of the experts. Empty if norms cannot take scales, as with `1 + weight`."""
    inputs, outputs = _trace(model, ids)
    parameters, folds = dict(model.named_parameters()), {}
    for path, module in model.named_modules():
        if not isinstance(module, RoutedExperts):
            continue
        x = inputs[path]
        norms = [f"{name}.weight" for name, output in outputs.items() if torch.equal(output, x)]
        readers = [f"{name}.weight" for name, rows in inputs.items() if torch.equal(rows, x)]
        if len(norms) == 1 and norms[0] in parameters:
            matrices = [key for key in readers if key in parameters and parameters[key].dim() == 2]
            folds[path] = Fold(norms[0], matrices)
    return folds if _keeps_the_model(model, folds, ids) else {}
