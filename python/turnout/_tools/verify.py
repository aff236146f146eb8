"""Checks a checkpoint without holding it in memory, and compares it with its original."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from turnout._checkpoint import CheckpointError
from turnout._checkpoint.files import is_finite
from turnout._checkpoint.text import logits_of
from turnout._model.checkpoint import Checkpoint
from turnout._model.projection import Projection
from turnout._model.sites import Site
from turnout._tools.rounding import RelativeError

_MOST_FAILURES = 1000  # A config may claim any number of experts that are not there.


def _has_finite_values(value: Tensor | Projection) -> bool:
    if isinstance(value, Tensor):
        return is_finite(value)
    weight = value.weight
    if value.bias is not None and not is_finite(value.bias):
        return False
    return is_finite(weight if isinstance(weight, Tensor) else weight.codes)


def _check_other(checkpoint: Checkpoint, key: str) -> None:
    is_tied = not checkpoint.has(key) and checkpoint.tied_to(key)
    if not is_tied and not _has_finite_values(checkpoint.read_other(key)):
        checkpoint.tensors.fail(checkpoint.name(key), "holds a NaN or an infinity")


def _check_expert(checkpoint: Checkpoint, site: Site, index: int) -> None:
    for role, projection in checkpoint.read_expert(site, index).items():
        if not _has_finite_values(projection):
            name = checkpoint.expert_name(site, index, role)
            checkpoint.tensors.fail(name, f"holds a NaN or an infinity, in expert {index}")


def _checks(checkpoint: Checkpoint) -> Iterator[Callable[[], None]]:
    """Each raises a CheckpointError for one weight or expert."""
    for key in checkpoint.others:
        yield partial(_check_other, checkpoint, key)
    for site in checkpoint.sites:
        for index in range(site.count):
            yield partial(_check_expert, checkpoint, site, index)


def count_checks(checkpoint: Checkpoint) -> int:
    return len(checkpoint.others) + sum(site.count for site in checkpoint.sites)


def problems(checkpoint: Checkpoint, advance: Callable[[], None]) -> tuple[list[str], bool]:
    """What is wrong with the tensors, and whether all of them were checked."""
    found: dict[str, None] = {}
    failures = 0
    for check in _checks(checkpoint):
        try:
            check()
        except CheckpointError as error:
            found[str(error)] = None
            if (failures := failures + 1) == _MOST_FAILURES:
                return list(found), False
        advance()
    if not found:  # A weight that failed leaves its other tensors unread.
        try:
            checkpoint.check_all_used()
        except CheckpointError as error:
            found[str(error)] = None
    return list(found), True


def check_comparable(checkpoint: Checkpoint, original: Checkpoint) -> None:
    def shapes(each: Checkpoint) -> dict[str, Any]:
        return {key: list(value.shape) for key, value in each.model.state_dict().items()}

    ours, theirs = shapes(checkpoint), shapes(original)
    for key in ours | theirs:
        if ours.get(key) != theirs.get(key):
            raise ValueError(
                f"{key} is {ours.get(key, 'absent')} in {checkpoint.folder} but "
                f"{theirs.get(key, 'absent')} in {original.folder}; pass the model that was "
                "quantized"
            )


def _factors(found: Tensor, expected: Tensor, dim: int) -> Tensor:
    """For each column or row, the multiple of `expected` that is nearest to `found`."""
    factors = (found * expected).sum(dim, keepdim=True) / expected.square().sum(dim, keepdim=True)
    return factors.where(factors > 0, 1).nan_to_num(1, 1, 1)


def _add(errors: Sequence[RelativeError], found: Tensor, expected: Tensor) -> None:
    """The plain error, and that after undoing channel scales such as AWQ's and SmoothQuant's."""
    errors[0].add(found, expected)
    for dim in (0, 1, 0, 1):
        found = found / _factors(found, expected, dim)
    errors[1].add(found, expected)


def layer_errors(
    checkpoint: Checkpoint, original: Checkpoint
) -> Iterator[tuple[str, float, float]]:
    """For each quantized dense layer, and each layer's experts."""
    for key in filter(checkpoint.has, checkpoint.others):
        if isinstance(found := checkpoint.read_other(key), Projection):
            errors = RelativeError(), RelativeError()
            expected = original.read_other(
                key if original.has(key) else original.tied_to(key) or key
            )
            values = expected.float() if isinstance(expected, Tensor) else expected.dequantize()
            _add(errors, found.dequantize(), values)
            yield key.removesuffix(".weight"), errors[0].value, errors[1].value
    for site, original_site in zip(checkpoint.sites, original.sites, strict=True):
        errors = RelativeError(), RelativeError()
        for index in range(site.count):
            expert = original.read_expert(original_site, index)
            for role, projection in checkpoint.read_expert(site, index).items():
                _add(errors, projection.dequantize(), expert[role].dequantize())
        yield site.path, errors[0].value, errors[1].value


@torch.no_grad()
def perplexity(model: Any, windows: Sequence[Tensor], advance: Callable[[], None]) -> float:
    total = 0.0
    for ids in windows:
        logits = logits_of(model, ids)[0, :-1].float()
        total += float(
            torch.nn.functional.cross_entropy(logits, ids[0, 1:].to(logits.device), reduction="sum")
        )
        advance()
    return math.exp(min(total / sum(ids.shape[1] - 1 for ids in windows), 700))
