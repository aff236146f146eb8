"""Checks a checkpoint without holding it in memory, and compares it with its original.

To find out whether it runs, the loader builds a stand-in that takes about the memory of one layer.
Its layers share the first one's tensors, and hold only their first expert, so its text means
nothing; but every size and setting is the checkpoint's.
"""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from turnout._base.devices import default_device
from turnout._checkpoint import CheckpointError, reason, streaming, text
from turnout._checkpoint.files import is_finite
from turnout._checkpoint.projection import Projection
from turnout._model.checkpoint import Checkpoint
from turnout._model.load import (
    AnyCheckpoint,
    Loader,
    auto_device,
    check_formats,
    describe,
    open_checkpoint,
)
from turnout._model.packing import PackedLinear, RoutedExperts
from turnout._model.sites import Site
from turnout._tools import quality
from turnout._tools.layerwise import reference_logits
from turnout._tools.progress import Report
from turnout._tools.rounding import RelativeError

_PROMPT = "Is this a trial?"
_PROBLEMS_SHOWN = 20
_MOST_FAILURES = 1000  # A config may claim any number of experts that are not there.


def _has_finite_values(value: Tensor | Projection) -> bool:
    if isinstance(value, Tensor):
        return is_finite(value)
    weight = value.weight
    if value.bias is not None and not is_finite(value.bias):
        return False
    return is_finite(weight if isinstance(weight, Tensor) else weight.codes)


def _check_other(checkpoint: AnyCheckpoint, key: str) -> None:
    if not _has_finite_values(checkpoint.read_other(key)):
        checkpoint.tensors.fail(checkpoint.name(key), "holds a NaN or an infinity")


def _check_expert(checkpoint: AnyCheckpoint, site: Site, index: int) -> None:
    for role, projection in checkpoint.read_expert(site, index).items():
        if not _has_finite_values(projection):
            checkpoint.fail_expert(
                site, index, role, f"holds a NaN or an infinity, in expert {index}"
            )


def _checks(checkpoint: AnyCheckpoint) -> Iterator[Callable[[], None]]:
    """Each raises a CheckpointError for one weight or expert."""
    for key in checkpoint.untied():
        yield partial(_check_other, checkpoint, key)
    for site in checkpoint.sites:
        for index in range(site.count):
            yield partial(_check_expert, checkpoint, site, index)


def problems(checkpoint: AnyCheckpoint, advance: Callable[[], None]) -> tuple[list[str], bool]:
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


def _check_comparable(checkpoint: AnyCheckpoint, original: Checkpoint) -> None:
    def shapes(each: AnyCheckpoint) -> dict[str, Any]:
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


def _layer_errors(
    checkpoint: AnyCheckpoint, original: Checkpoint
) -> Iterator[tuple[str, float, float]]:
    """The path and both errors of each quantized dense layer, and of each layer's experts."""
    for key in filter(checkpoint.has, checkpoint.others):
        if isinstance(found := checkpoint.read_other(key), Projection):
            errors = RelativeError(), RelativeError()
            source = key if original.has(key) else original.tied_to(key) or key
            expected = original.read_other(source)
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


def _prompt(checkpoint: AnyCheckpoint, note: Callable[[str], None]) -> tuple[Any, Tensor]:
    """The tokenizer, if there is one to use, and some tokens."""
    if text.has_tokenizer(checkpoint.folder):
        try:
            tokenizer = text.load_tokenizer(checkpoint.folder, checkpoint.model.config)
            return tokenizer, streaming.encode_prompt(tokenizer, _PROMPT, raw=False)
        except CheckpointError as error:
            is_standard = (checkpoint.folder / "tokenizer.json").exists()
            if is_standard and not isinstance(error, text.NeedsOwnCode):
                raise
            # Other vocabularies may need a package or code that the model does not.
            note(f"The tokenizer was not checked: {error}")
    return None, torch.tensor([[3, 4, 5]])


@torch.no_grad()
def _run_trial(
    checked: AnyCheckpoint, device: torch.device, compute: str | None, note: Callable[[str], None]
) -> None:
    """Raises a CheckpointError unless it runs. All of `checked` must have been read."""
    checkpoint = open_checkpoint(checked.folder, device)
    checkpoint.model.config.name_or_path = checked.model.config.name_or_path
    checkpoint.tensors.unread = set(checked.tensors.unread)
    tokenizer, ids = _prompt(checkpoint, note)
    model = _SharingLoader(checkpoint, device, None, compute).fill()
    if model.main_input_name != "input_ids":
        note(f"It was loaded but not run, since {type(model).__name__} does not take text.")
        return
    try:
        if model.can_generate():
            streaming.answer(model, tokenizer, ids, 2, 0, None)
        else:
            decoder = ["decoder_input_ids"] * model.config.is_encoder_decoder
            model(**dict.fromkeys(["input_ids", *decoder], ids.to(device)))
    except (CheckpointError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # A setting that makes no sense fails wherever the model uses it.
        raise CheckpointError(
            f"{checkpoint.folder}: the model loads, but does not run ({type(error).__name__}: "
            f"{reason(error)}); correct config.json or generation_config.json"
        ) from error


def _check(
    name: str, checkpoint: AnyCheckpoint, device: torch.device, compute: str | None, report: Report
) -> None:
    steps = len(checkpoint.untied()) + sum(site.count for site in checkpoint.sites)
    found, is_all = problems(checkpoint, report.stage("Checking", steps))
    if not found:
        report.stage("Running", 1)
        try:
            _run_trial(checkpoint, device, compute, report.line)
        except CheckpointError as error:
            found.append(str(error))
    for problem in found[:_PROBLEMS_SHOWN]:
        report.line(problem)
    if found:
        count = f"{'' if is_all else 'at least '}{len(found)} problem{'s' * (len(found) > 1)}"
        shown = f", of which {_PROBLEMS_SHOWN} are shown" if len(found) > _PROBLEMS_SHOWN else ""
        raise CheckpointError(f"{name} has {count}{shown}")
    report.line(
        f"{name} is sound: {len(checkpoint.tensors.names):,} tensors, "
        f"{checkpoint.method_name or 'not quantized'}"
    )


def _compare(checkpoint: AnyCheckpoint, original: Checkpoint, report: Report) -> None:
    _check_comparable(checkpoint, original)
    paths = {site.path for site in original.sites}
    advance = report.stage("Comparing", len(paths))
    report.line("weight error  without channel scales  layer")
    for path, error, rescaled in _layer_errors(checkpoint, original):
        report.line(f"{error:>12.2%}  {rescaled:>22.2%}  {path}")
        if path in paths:
            advance()


@torch.no_grad()
def verify_checkpoint(
    model: str,
    against: str | None,
    text_file: Path | None,
    tokens: int,
    compute: str | None,
    device: torch.device | None,
    report: Report,
    gguf_file: str | None = None,
) -> None:
    """With `against` or `text_file`, this also runs the whole model on a text."""
    sample = text.read_text(text_file, tokens) if text_file else text.default_text()
    check_formats(None, compute)
    checkpoint = open_checkpoint(model, torch.device("cpu"), gguf_file)
    device = device or auto_device(checkpoint, default_device())
    _check(model, checkpoint, device, compute, report)
    folders = [checkpoint.folder]
    if against is not None:
        original = Checkpoint(against)
        _compare(checkpoint, original, report)
        folders.append(original.folder)
    elif text_file is None:
        return
    with_tokenizer = next(filter(text.has_tokenizer, folders), None)
    if checkpoint.model.config.is_encoder_decoder or with_tokenizer is None:
        report.line("No perplexity: that needs a decoder-only model with a tokenizer")
        return
    pieces = text.windows(sample, with_tokenizer, tokens)
    streaming.check_vocabulary(checkpoint.model, torch.cat(pieces, dim=1))
    count = sum(piece.shape[1] for piece in pieces)
    title = text_file or "the Python language reference"
    advance = report.stage("Measuring perplexity", len(pieces))
    loaded = Loader(open_checkpoint(checkpoint.folder, device), device, None, compute).fill()
    logits, own = (text.logits_of(loaded, ids) for ids in pieces), f"{model} ({describe(loaded)})"
    if against is None:
        perplexities = {own: quality.Perplexity()}
        for found, ids in zip(logits, pieces, strict=True):
            perplexities[own].add(found, ids)
            advance()
    else:
        originals = reference_logits(original.folder, pieces, device)
        comparison = quality.compare(logits, originals, pieces, advance)
        report.line(f"{comparison}, on {count:,} tokens of {title}")
        perplexities = {
            own: comparison.perplexity,
            f"{against} (computed in float32)": comparison.original_perplexity,
        }
    report.line(f"Perplexity on {count:,} tokens of {title}:")
    for name, perplexity in perplexities.items():
        report.line(f"{perplexity.value:>12.3f}  {name}")
