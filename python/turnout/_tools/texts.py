"""The texts that `turnout quantize` calibrates on, and measures KL on."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from turnout._checkpoint import streaming, text
from turnout._model.checkpoint import Checkpoint
from turnout._model.sites import NLLB

KL_TOKENS = 2048


@dataclass
class Texts:
    """In windows of token ids."""

    calibration: list[Tensor] = field(default_factory=list)
    trial: list[Tensor] = field(default_factory=list)
    trial_name: str = ""


@dataclass
class Sample:
    """The start of a file, read before the model so that a bad file fails at once."""

    path: Path
    content: str

    @classmethod
    def read(cls, path: Path | None, tokens: int) -> "Sample | None":
        return cls(path, text.read_text(path, tokens)) if path else None


def tokenize(
    source: Checkpoint, calibration: Sample | None, count: int, trial: Sample | None
) -> Texts:
    """Without `trial`, KL is measured on what follows the `count` tokens for calibration."""
    texts, model = Texts(), source.model
    if not (calibration or trial):
        return texts
    # NLLB calls its experts one by one, so that its layers cannot run on all of a text at once.
    runs = model.main_input_name == "input_ids" and source.sites[0].kind != NLLB
    if not runs or (trial and not model.can_generate()):
        option = "--text" if trial else "--calibration"
        raise ValueError(f"{type(model).__name__} cannot be run on a text here; leave out {option}")
    if calibration:
        ids = torch.cat(text.windows(calibration.content, source.folder, count + KL_TOKENS), dim=1)
        texts.calibration = list(ids[:, :count].split(text.WINDOW, dim=1))
        if model.can_generate():
            has_more = ids.shape[1] >= count + text.WINDOW
            rest = ids[:, count:] if has_more else ids[:, :KL_TOKENS]
            texts.trial = [each for each in rest.split(text.WINDOW, dim=1) if each.shape[1] > 1]
            relation = "after those" if has_more else "which include those"
            texts.trial_name = f"{calibration.path}, {relation} used for calibration"
    if trial:
        texts.trial = text.windows(trial.content, source.folder, KL_TOKENS)
        texts.trial_name = str(trial.path)
    streaming.check_vocabulary(model, torch.cat(texts.calibration + texts.trial, dim=1))
    return texts
