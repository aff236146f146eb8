"""`turnout verify`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import torch
from typer import Option

from turnout._checkpoint import CheckpointError, from_pretrained, require_transformers
from turnout._cli.progress import (
    Compute,
    Device,
    Model,
    Report,
    pick_compute,
    pick_device,
    reporting,
)

if TYPE_CHECKING:
    from turnout._model.checkpoint import Checkpoint

MOST_PROBLEMS = 20


def _check(
    name: str, checkpoint: Checkpoint, device: torch.device, compute: str | None, report: Report
) -> None:
    from turnout._tools.trial import run_trial
    from turnout._tools.verify import count_checks, problems

    found, is_all = problems(checkpoint, report.stage("Checking", count_checks(checkpoint)))
    if not found:
        report.stage("Running", 1)
        try:
            run_trial(checkpoint, device, compute, report.line)
        except CheckpointError as error:
            found.append(str(error))
    for problem in found[:MOST_PROBLEMS]:
        report.line(problem)
    if found:
        count = f"{'' if is_all else 'at least '}{len(found)} problem{'s' * (len(found) > 1)}"
        shown = f", of which {MOST_PROBLEMS} are shown" if len(found) > MOST_PROBLEMS else ""
        raise CheckpointError(f"{name} has {count}{shown}")
    report.line(
        f"{name} is sound: {len(checkpoint.tensors.names):,} tensors, "
        f"{checkpoint.method_name or 'not quantized'}"
    )


def _compare(checkpoint: Checkpoint, original: Checkpoint, report: Report) -> None:
    from turnout._tools.verify import check_comparable, layer_errors

    check_comparable(checkpoint, original)
    advance, paths = (
        report.stage("Comparing", len(original.sites)),
        {s.path for s in original.sites},
    )
    report.line("weight error  without channel scales  layer")
    for path, error, rescaled in layer_errors(checkpoint, original):
        report.line(f"{error:>12.2%}  {rescaled:>22.2%}  {path}")
        if path in paths:
            advance()


def verify(
    model: Model,
    against: Annotated[
        str | None, Option(help="The original model: compare weights and perplexity.")
    ] = None,
    text: Annotated[
        Path | None,
        Option(help="A text file for perplexity. By default, Python's reference.", dir_okay=False),
    ] = None,
    tokens: Annotated[int, Option(min=2, help="How much of that text to use.")] = 2048,
    compute: Compute = "auto",
    device: Device = "auto",
) -> None:
    """Check every tensor of a checkpoint, run it briefly, and say what is wrong."""
    require_transformers()
    from turnout._checkpoint.streaming import check_vocabulary
    from turnout._checkpoint.text import default_text, read_text, windows
    from turnout._checkpoint.tokenizer import has_tokenizer
    from turnout._model.checkpoint import Checkpoint
    from turnout._model.load import check_formats, describe
    from turnout._tools.verify import perplexity

    sample, device = read_text(text, tokens) if text else default_text(), pick_device(device)
    check_formats(None, pick_compute(compute))
    checkpoint = Checkpoint(model)
    with reporting() as report:
        _check(model, checkpoint, torch.device(device), pick_compute(compute), report)
        folders = {model: checkpoint.folder}
        if against is not None:
            original = Checkpoint(against)
            _compare(checkpoint, original, report)
            folders[against] = original.folder
        elif text is None:
            return
        with_tokenizer = next(filter(has_tokenizer, folders.values()), None)
        if checkpoint.model.config.is_encoder_decoder or with_tokenizer is None:
            report.line("No perplexity: that needs a decoder-only model with a tokenizer")
            return
        pieces = windows(sample, with_tokenizer, tokens)
        check_vocabulary(checkpoint.model, torch.cat(pieces, dim=1))
        count = sum(piece.shape[1] for piece in pieces)
        report.line(f"Perplexity on {count:,} tokens of {text or 'the Python language reference'}:")
        for name, folder in folders.items():
            advance = report.stage("Measuring perplexity", len(pieces))
            loaded = from_pretrained(folder, compute=pick_compute(compute), device=device)
            report.line(
                f"{perplexity(loaded, pieces, advance):>12.3f}  {name} ({describe(loaded)})"
            )
            del loaded
