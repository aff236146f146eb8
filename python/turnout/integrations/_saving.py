"""Keeps transformers from saving a model whose stock layers have been replaced by packed ones.

Any model around such a layer could be asked to save, and a layer knows none of them. transformers
writes its first files before it asks the layers for anything, so the check goes on its base class.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from turnout._state import InferenceModule


class Replacement(InferenceModule):
    """A module in the place of a stock one, under tensor names that no loader reads."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        guard_saving()


def refuse_to_save(*_: object, **__: object) -> NoReturn:
    raise RuntimeError(
        "save_pretrained would write Turnout's tensor names, which no loader reads; write a "
        "checkpoint with `turnout quantize MODEL OUT`"
    )


def _guarded(save: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    def guarded(model: Any, *arguments: Any, **options: Any) -> Any:
        only_adapters = getattr(model, "_hf_peft_config_loaded", False)
        if not only_adapters and any(isinstance(each, Replacement) for each in model.modules()):
            refuse_to_save()
        return save(model, *arguments, **options)

    return guarded


@functools.cache
def _guard(base: Any) -> None:
    base.save_pretrained = _guarded(base.save_pretrained)
    base.push_to_hub = _guarded(base.push_to_hub)  # It would make the repository first.


def guard_saving() -> None:
    """Models without a `Replacement` save as before."""
    if module := sys.modules.get("transformers.modeling_utils"):
        _guard(module.PreTrainedModel)
