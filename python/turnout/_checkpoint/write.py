"""Quantizes the experts of a checkpoint into a new one."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

from torch import Tensor, nn

from turnout._arguments import choose
from turnout._checkpoint import CheckpointError, calibration, smoothing, text
from turnout._checkpoint.checkpoint import ROLE_NAMES, Checkpoint
from turnout._checkpoint.encoding import FILE_FORMATS, Scheme, encode
from turnout._checkpoint.files import NOT_FINITE, SMALL_FILES, is_finite, read_json
from turnout._checkpoint.load import load
from turnout._checkpoint.methods import CONFIG_FILES
from turnout._checkpoint.output import Shards, check_target, staged_folder, write_json
from turnout._checkpoint.rounding import RelativeError, round_weight
from turnout._formats import GROUP_SIZES
from turnout.integrations._sites import Expert, Site


class Report(Protocol):
    def stage(self, title: str, steps: int) -> Callable[[], None]:
        """Starts a progress bar, and returns what advances it."""

    def line(self, text: str) -> None: ...


@dataclass
class Recipe:
    format: str
    group_size: int | None
    symmetric: bool
    calibration: Path | None
    tokens: int
    shard_bytes: int
    device: str

    def __post_init__(self) -> None:
        choose("--format", self.format, FILE_FORMATS)
        if self.format != "int4" and not (self.group_size is None and self.symmetric):
            raise ValueError("--group-size and --asymmetric apply only to --format int4")
        if self.group_size not in (None, 0, *GROUP_SIZES):
            raise ValueError(f"--group-size is {self.group_size}; use 32, 64, 128, or 0 for a row")
        if self.calibration and self.format != "int8":
            raise ValueError("--calibration is for SmoothQuant; add --format int8")

    def scheme(self, sites: list[Site]) -> Scheme:
        """Other programs need groups that divide a row."""
        if self.format not in ("int4", "mxfp4") or self.group_size == 0:
            return Scheme(self.format, 0, self.symmetric)
        widths = sorted({width for site in sites for width in (site.hidden, site.inner)})
        sizes = [size for size in GROUP_SIZES if not any(width % size for width in widths)]
        if not sizes or self.group_size not in (None, *sizes):
            raise ValueError(
                f"groups of {self.group_size or 32} do not divide the experts' widths, {widths}; "
                f"use --format int4 with --group-size {max(sizes, default=0)}"
            )
        size = self.group_size or sizes[-1]
        return Scheme(self.format, size if self.format == "int4" else 0, self.symmetric)


def _expert_stem(source: Checkpoint, site: Site, index: int, role: str) -> str:
    """The family's own name. Stacked experts are split, which is what other programs expect."""
    if key := source.expert_key(site, index, role):
        return source.name(key).removesuffix(".weight")
    return f"{site.path}.{index}.{ROLE_NAMES[role][0]}"


def _read_floats(source: Checkpoint, site: Site, index: int) -> Expert:
    expert = source.read_expert(site, index)
    for role, projection in expert.items():
        if not isinstance(projection.weight, Tensor) or not is_finite(projection.weight):
            source.tensors.fail(source.expert_name(site, index, role), NOT_FINITE)
    return expert


def _smooth(
    source: Checkpoint, windows: list[Tensor], device: str, report: Report
) -> tuple[dict[str, smoothing.Smoothing], dict[str, Tensor]]:
    """The choice for each layer, and the factors for the norms and routers around it."""
    advance = report.stage("Calibrating", len(windows))
    model = load(source.folder, None, None, {"device": device})
    folds = calibration.find_folds(model, windows[0][:, :16])
    routes = calibration.record_routes(model, [s.path for s in source.sites], windows, advance)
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
    for key in source.others:
        if source.has(key) or not source.tied_to(key):
            value = source.read_other(key)
            assert isinstance(value, Tensor), "without a method, a quantized tensor is refused"
            shards.add(
                {source.name(key): value * factors[key].to(value) if key in factors else value}
            )


def _write_expert(
    stems: dict[str, str], expert: Expert, scheme: Scheme, error: RelativeError
) -> dict[str, Tensor]:
    result: dict[str, Tensor] = {}
    for role, projection in expert.items():
        weight = projection.weight
        assert isinstance(weight, Tensor)
        quantized = round_weight(weight, scheme.format, scheme.group_size, scheme.symmetric)
        error.add(quantized.dequantize(), weight)
        tensors = encode(quantized) | ({} if projection.bias is None else {"bias": projection.bias})
        result |= {f"{stems[role]}.{suffix}": tensor for suffix, tensor in tensors.items()}
    return result


def _unquantized(source: Checkpoint, extras: list[str]) -> list[str]:
    """Linear layers and routers, as both the model and the file name them."""
    keys = [key for key, like in source.others.items() if like.dim() == 2]
    keys = [
        key
        for key in keys
        if not isinstance(source.model.get_submodule(key.rpartition(".")[0]), nn.Embedding)
    ]
    extras = [name for name in extras if len(source.tensors.shape(name)) == 2]
    return sorted({name.rpartition(".")[0] for name in (*keys, *map(source.name, keys), *extras)})


def _copy_small_files(source: Path, folder: Path) -> None:
    for pattern in (*SMALL_FILES, "LICENSE*", "NOTICE*"):
        for path in source.glob(pattern):
            replaced = path.name in ("config.json", *CONFIG_FILES) or ".index." in path.name
            if path.is_file() and not replaced:
                shutil.copyfile(path, folder / path.name)


def write_quantized(name: str, out: Path, recipe: Recipe, overwrite: bool, report: Report) -> int:
    """Returns the bytes of the tensors written."""
    check_target(out, Path(name) if Path(name).is_dir() else None, overwrite)
    sample = text.read_text(recipe.calibration) if recipe.calibration else None
    source = Checkpoint(name)
    check_target(out, source.folder, overwrite)
    if source.method_name:
        raise CheckpointError(f"{name} is already in {source.method_name}; use the 16-bit model")
    if not source.sites:
        raise ValueError(f"{name} has no experts, which are what Turnout quantizes; pass an MoE")
    scheme = recipe.scheme(source.sites)
    with staged_folder(out, overwrite) as folder:
        choices: dict[str, smoothing.Smoothing] = {}
        factors: dict[str, Tensor] = {}
        if sample:
            windows = text.windows(sample, source.folder, recipe.tokens)
            choices, factors = _smooth(source, windows, recipe.device, report)
        shards = Shards(folder, recipe.shard_bytes)
        advance = report.stage("Quantizing", sum(site.count for site in source.sites))
        _copy_others(source, shards, factors)
        for site in source.sites:
            error = RelativeError()
            for index in range(site.count):
                expert = _read_floats(source, site, index)
                expert = choices[site.path].apply(index, expert) if choices else expert
                stems = {role: _expert_stem(source, site, index, role) for role in expert}
                shards.add(_write_expert(stems, expert, scheme, error))
                advance()
            report.line(f"{site.path}: weight error {error.value:.2%}")
        source.check_all_used()
        extras = sorted(source.tensors.unread)  # Such as layers for speculative decoding.
        for extra in extras:
            shards.add({extra: source.tensors.read(extra)})
        shards.finish()
        _copy_small_files(source.folder, folder)
        config = read_json(source.folder / "config.json")
        config["quantization_config"] = scheme.config(_unquantized(source, extras))
        write_json(folder / "config.json", config)
    return shards.total_bytes
