"""Quantizes the experts of a checkpoint into a new one."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import huggingface_hub
import torch
from torch import Tensor
from transformers.utils import CONFIG_NAME

from turnout._base.arguments import choose
from turnout._checkpoint import CheckpointError, text
from turnout._checkpoint.encode import FILE_FORMATS, Scheme
from turnout._checkpoint.files import NOT_FINITE, is_finite, read_json
from turnout._checkpoint.shards import Shards, write_json
from turnout._checkpoint.target import Originals, Target, find_companions, restrict, weight_files
from turnout._model.checkpoint import Checkpoint
from turnout._model.layouts import Layout, choose_layout
from turnout._model.load import Loader, open_checkpoint
from turnout._model.sites import Expert, Site
from turnout._tools import smoothing
from turnout._tools.progress import Report
from turnout._tools.rounding import RelativeError, round_weight
from turnout._weights.quantized import format_table


@dataclass
class Recipe:
    format: str
    group_size: int | None
    symmetric: bool
    calibration: Path | None
    tokens: int
    shard_bytes: int
    device: torch.device

    def __post_init__(self) -> None:
        choose("--format", self.format, dict.fromkeys(FILE_FORMATS.keys() - {"nvfp4"}))
        if self.format != "int4" and not (self.group_size is None and self.symmetric):
            raise ValueError("--group-size and --asymmetric apply only to --format int4")
        sizes = format_table()[self.format].group_sizes
        if self.group_size not in (None, 0, *sizes):
            listed = ", ".join(map(str, sizes))
            raise ValueError(f"--group-size is {self.group_size}; use {listed}, or 0 for a row")
        if self.calibration and self.format != "int8":
            raise ValueError("--calibration is for SmoothQuant; add --format int8")

    def scheme(self, sites: list[Site]) -> Scheme:
        """Chooses a group size that divides every row, as other programs require."""
        if self.format not in ("int4", "mxfp4") or self.group_size == 0:
            return Scheme(self.format, 0, self.symmetric)
        widths = sorted({width for site in sites for width in (site.hidden, site.inner)})
        rules = format_table()[self.format]
        offered = rules.group_sizes or (rules.block_inputs,)
        sizes = [size for size in offered if not any(width % size for width in widths)]
        if not sizes or self.group_size not in (None, *sizes):
            raise ValueError(
                f"groups of {self.group_size or offered[0]} do not divide the experts' widths, "
                f"{widths}; use --format int4 with --group-size {max(sizes, default=0)}"
            )
        size = self.group_size or sizes[-1]
        return Scheme(self.format, size if self.format == "int4" else 0, self.symmetric)


def _read_floats(source: Checkpoint, site: Site, index: int) -> Expert:
    expert = source.read_expert(site, index)
    for role, projection in expert.items():
        if not isinstance(projection.weight, Tensor) or not is_finite(projection.weight):
            source.fail_expert(site, index, role, NOT_FINITE)
    return expert


def _smooth(
    source: Checkpoint, windows: list[Tensor], device: torch.device, report: Report
) -> tuple[dict[str, smoothing.Smoothing], dict[str, Tensor]]:
    """The choice for each layer, and the factors for the norms and routers around it."""
    advance = report.stage("Calibrating", len(windows))
    model = Loader(open_checkpoint(source.folder, device), device).fill()
    folds = smoothing.find_folds(model, windows[0][:, :16])
    routes = smoothing.record_routes(model, [s.path for s in source.sites], windows, advance)
    del model
    advance, choices = report.stage("Searching alpha", len(source.sites)), {}
    factors: dict[str, Tensor] = {}
    for site in source.sites:
        read, fold = partial(_read_floats, source, site), folds.get(site.path)
        choice = smoothing.search(site, read, routes.pop(site.path), fold is not None)
        choices[site.path] = choice
        if fold and choice.input_scales is not None:
            factors |= fold.factors(choice.input_scales)
        report.line(
            f"{site.path}: alpha {choice.alpha or 'none'}, output error {choice.plain_error:.2%} "
            f"-> {choice.error:.2%}, {choice.starved} starved experts"
            + ("" if fold else ", input not smoothed")
        )
        advance()
    return choices, factors


def _copy_others(source: Checkpoint, shards: Shards, factors: dict[str, Tensor]) -> None:
    for key in source.untied():
        value = source.read_other(key)
        assert isinstance(value, Tensor), "without a method, a quantized tensor is refused"
        shards.add({source.name(key): value * factors[key].to(value) if key in factors else value})


def _quantize_layer(
    layout: Layout,
    site: Site,
    choice: smoothing.Smoothing | None,
    advance: Callable[[], None],
    report: Report,
) -> Iterator[Expert]:
    scheme, error = layout.scheme, RelativeError()
    for index in range(site.count):
        expert = _read_floats(layout.source, site, index)
        expert = choice.apply(index, expert) if choice else expert
        for role, projection in expert.items():
            weight = projection.weight
            assert isinstance(weight, Tensor)
            quantized = round_weight(weight, scheme.format, scheme.group_size, scheme.symmetric)
            error.add(quantized.dequantize(), weight)
            expert[role] = replace(projection, weight=quantized)
        yield expert
        advance()
    report.line(f"{site.path}: weight error {error.value:.2%}")


def _write_model(
    layout: Layout, folder: Path, recipe: Recipe, windows: list[Tensor], report: Report
) -> int:
    """Writes the tensors and the config, and returns the bytes of the tensors."""
    source, shards = layout.source, Shards(folder, recipe.shard_bytes)
    choices, factors = _smooth(source, windows, recipe.device, report) if windows else ({}, {})
    advance = report.stage("Quantizing", sum(site.count for site in source.sites))
    _copy_others(source, shards, factors)
    for site in source.sites:
        experts = _quantize_layer(layout, site, choices.get(site.path), advance, report)
        for tensors in layout.tensors(site, experts):
            shards.add(tensors)
    source.check_all_used()
    extras = sorted(source.tensors.unread)  # Such as layers for speculative decoding.
    for extra in extras:
        shards.add({extra: source.tensors.read(extra)})
    shards.finish()
    config = read_json(source.config_file)
    for field in ("transformers_weights", "configuration_files"):  # These name the source's files.
        config.pop(field, None)
    matrices = [name for name in extras if len(source.tensors.shape(name)) == 2]
    write_json(folder / CONFIG_NAME, config | {"quantization_config": layout.config(matrices)})
    return shards.total_bytes


def _download_companions(name: str, snapshot: Path, report: Report) -> list[str]:
    def fetch(patterns: Sequence[str]) -> None:
        try:
            huggingface_hub.snapshot_download(
                name, revision=snapshot.name, allow_patterns=list(patterns)
            )
        except Exception as error:  # The HTTP client's exceptions differ between releases.
            raise CheckpointError(
                f"the tokenizer and other files of {name} could not be fetched ({error}); try "
                "again, or set HF_HUB_OFFLINE=1 to take only those in the cache"
            ) from error

    if huggingface_hub.is_offline_mode():
        report.line(f"Offline, so only the files of {name} that are in the cache are copied.")
        return find_companions(snapshot)
    return find_companions(snapshot, fetch)


def _keep_private(
    folder: Path, source: Checkpoint, companions: list[str], target: Target, is_local: bool
) -> bool:
    """Makes no file more readable than its source. Returns whether that changed a mode."""
    # The modes of the Hub's cache say nothing about the model, and a folder that holds both the
    # source and the output protects both alike.
    ignored = [target.folder, *target.folder.parents] if is_local else None
    table = source.tensors.table
    shards = read_json(table)["weight_map"].values() if table.suffix == ".json" else [table.name]
    weights = Originals([source.folder / shard for shard in set(shards)], ignored)
    replaced, closed = target.check(), False
    old_weights = weight_files(target.folder) if replaced else []
    old_shard = min(old_weights, key=lambda path: path.suffix == ".json", default=None)
    for path in [folder, *folder.rglob("*")]:
        name, originals = str(path.relative_to(folder)), weights
        if name == CONFIG_NAME:
            originals = Originals([source.config_file], ignored)
        elif path.is_dir() or name in companions:
            originals = Originals([source.folder / name], ignored)
        before = target.folder / name if name in replaced else old_shard
        closed |= restrict(path, originals, before if path.is_file() else None)
    return closed


def write_quantized(name: str, out: Path, recipe: Recipe, overwrite: bool, report: Report) -> int:
    """Returns the bytes of the tensors written."""
    target, local = Target(out, overwrite), Path(name).expanduser()
    is_local = local.is_dir()
    target.check(local if is_local else None)
    sample = text.read_text(recipe.calibration, recipe.tokens) if recipe.calibration else None
    source = Checkpoint(name)
    if source.method_name:
        raise CheckpointError(f"{name} is already in {source.method_name}; use the 16-bit model")
    if not source.sites:
        raise ValueError(f"{name} has no experts, which are what Turnout quantizes; pass an MoE")
    layout = choose_layout(source, recipe.scheme(source.sites))
    if is_local:
        companions = find_companions(source.folder)
    else:
        companions = _download_companions(name, source.folder, report)
    target.check(source.folder, companions)
    with target.staged() as folder:
        for file in companions:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source.folder / file, folder / file)
        windows = text.windows(sample, source.folder, recipe.tokens) if sample else []
        size = _write_model(layout, folder, recipe, windows, report)
        if companions:
            report.line(f"Copied {', '.join(companions)}")
        if _keep_private(folder, source, companions, target, is_local):
            report.line(f"Not everyone may read all of {name}, so the same holds for {out}.")
        report.line(layout.readers())
    return size
