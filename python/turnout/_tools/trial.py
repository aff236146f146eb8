"""Finds out whether a checkpoint runs, on a stand-in that takes about the memory of one layer.

The stand-in is built by the loader itself. Its layers share the first one's tensors, and hold only
their first expert, so its text means nothing; but every size and setting is the checkpoint's.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from turnout._checkpoint import CheckpointError, reason
from turnout._checkpoint.streaming import answer, encode_prompt
from turnout._checkpoint.tokenizer import NeedsOwnCode, has_tokenizer, load_tokenizer
from turnout._model.checkpoint import Checkpoint
from turnout._model.load import Loader, fill, open_checkpoint
from turnout._model.modules import RoutedExperts
from turnout._model.projection import PackedLinear
from turnout._model.sites import Site

_PROMPT = "Is this a trial?"


@dataclass
class _SharingLoader(Loader):
    _shared: dict[Hashable, Tensor | PackedLinear] = field(default_factory=dict)

    def read_other(self, key: str, dtype: torch.dtype, is_routing: bool) -> Tensor | PackedLinear:
        checkpoint, place = self.checkpoint, re.sub(r"\.\d+\.", ".", key)
        kind = place, checkpoint.others[key].shape, dtype, checkpoint.is_quantized(key)
        if kind not in self._shared:
            self._shared[kind] = super().read_other(key, dtype, is_routing)
        return self._shared[kind]

    def pack_experts(self, site: Site, ids: range) -> RoutedExperts:
        return super().pack_experts(site, ids[:1])


def _prompt(checkpoint: Checkpoint, note: Callable[[str], None]) -> tuple[Any, Tensor]:
    """The tokenizer, if there is one to use, and some tokens."""
    if has_tokenizer(checkpoint.folder):
        try:
            tokenizer = load_tokenizer(checkpoint.folder, checkpoint.model.config)
            return tokenizer, encode_prompt(tokenizer, _PROMPT, raw=False)
        except CheckpointError as error:
            is_standard = (checkpoint.folder / "tokenizer.json").exists()
            if is_standard and not isinstance(error, NeedsOwnCode):
                raise
            # Other vocabularies may need a package or code that the model does not.
            note(f"The tokenizer was not checked: {error}")
    return None, torch.tensor([[3, 4, 5]])


@torch.no_grad()
def run_trial(
    checked: Checkpoint, device: torch.device, compute: str | None, note: Callable[[str], None]
) -> None:
    """Raises a CheckpointError unless it runs. All of `checked` must have been read."""
    checkpoint = open_checkpoint(checked.folder, device)
    checkpoint.model.config.name_or_path = checked.model.config.name_or_path
    checkpoint.tensors.unread = set(checked.tensors.unread)
    tokenizer, ids = _prompt(checkpoint, note)
    model = fill(_SharingLoader(checkpoint, device, None, compute))
    if model.main_input_name != "input_ids":
        note(f"It was loaded but not run, since {type(model).__name__} does not take text.")
        return
    try:
        if model.can_generate():
            answer(model, tokenizer, ids, 2, 0, None)
        else:
            decoder = (
                {"decoder_input_ids": ids.to(device)} if model.config.is_encoder_decoder else {}
            )
            model(input_ids=ids.to(device), **decoder)
    except (CheckpointError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # A setting that makes no sense fails wherever the model uses it.
        raise CheckpointError(
            f"{checkpoint.folder}: the model loads, but does not run ({type(error).__name__}: "
            f"{reason(error)}); correct config.json or generation_config.json"
        ) from error
