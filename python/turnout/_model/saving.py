"""Keeps transformers from saving a model whose stock layers have been replaced by packed ones.

A layer does not know which models contain it, and transformers writes its first files before it
asks the layers for their state. So the check is patched into `PreTrainedModel`.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn

from turnout._base.pickling import in_saved_models
from turnout._layers.state import InferenceModule, check_state

in_saved_models(check_state)


class Replacement(InferenceModule):
    """A module in the place of a stock one, under tensor names that no loader reads."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _guard_saving()


@in_saved_models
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


def _guard_saving() -> None:
    """Models without a `Replacement` save as before."""
    if module := sys.modules.get("transformers.modeling_utils"):
        _guard(module.PreTrainedModel)


def mark_packed(model: nn.Module) -> None:
    """Makes `save_pretrained` refuse the model, and `load_state_dict` apply all or nothing."""
    _guard_saving()
    model.register_load_state_dict_pre_hook(check_state)
