"""Quantizes a checkpoint into a new one, and measures the result."""

import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers.utils import CONFIG_NAME

from turnout._checkpoint import CheckpointError, methods
from turnout._checkpoint.files import NOT_FINITE, is_finite, read_json
from turnout._checkpoint.projection import Projection, Stored
from turnout._checkpoint.shards import Shards, write_json
from turnout._checkpoint.target import Target, find_companions
from turnout._model import dense, skeleton
from turnout._model.checkpoint import Checkpoint
from turnout._model.layouts import Layout, choose_layout
from turnout._model.load import Loader, open_checkpoint
from turnout._model.sites import Expert, Site
from turnout._tools import gptq, quality, smoothing
from turnout._tools.folder import download_companions, keep_private
from turnout._tools.layerwise import Layerwise, reference_logits
from turnout._tools.progress import Report
from turnout._tools.recipe import Recipe
from turnout._tools.rounding import RelativeError, round_together
from turnout._tools.texts import KL_TOKENS, Sample, tokenize
from turnout._tools.visits import Visit
from turnout._weights.quantized import QuantizedWeight

_CACHE_SCALE = re.compile(r"\.(k|v|q|kv|prob)_scale$")
_WINDOWS_A_BATCH = 4


class _Quantizer:
    """Call `smooth` or `calibrate` if there is a text, and then `finish`."""

    def __init__(
        self,
        source: Checkpoint,
        layout: Layout,
        shards: Shards,
        device: torch.device,
        report: Report,
    ) -> None:
        self._source, self._layout, self._shards = source, layout, shards
        self._device, self._report = device, report
        self._written: set[str] = set()  # The paths of experts and dense layers.
        self._choices: dict[str, smoothing.Smoothing] = {}
        self._factors: dict[str, Tensor] = {}

    def _floats(self, value: Tensor | Projection, was_quantized: bool) -> Tensor:
        """What was published in FP8 gets the model's type."""
        if was_quantized:
            values = value if isinstance(value, Tensor) else value.dequantize()
            return values.to(self._source.dtype)
        return value if isinstance(value, Tensor) else gptq.floats_of(value)

    def _read_expert(self, site: Site, index: int, device: torch.device | None = None) -> Expert:
        expert = self._source.read_expert(site, index)
        for role, projection in expert.items():
            weight = self._floats(projection, self._source.method is not None).to(device)
            if not is_finite(weight):
                self._source.fail_expert(site, index, role, NOT_FINITE)
            expert[role] = Projection(weight, projection.bias)
        return expert

    def _read_other(self, key: str) -> Tensor:
        value = self._floats(self._source.read_other(key), self._source.is_quantized(key))
        return value * self._factors[key].to(value) if key in self._factors else value

    def _write_experts(
        self, site: Site, pairs: Iterable[tuple[Expert, Expert]], note: str = ""
    ) -> None:
        """`pairs` has each expert in floats and quantized."""
        error = RelativeError()

        def experts() -> Iterator[Expert]:
            for floats, quantized in pairs:
                for role, projection in quantized.items():
                    error.add(projection.dequantize(), gptq.floats_of(floats[role]))
                    projection.weight = projection.weight.to("cpu")
                yield quantized
                self._advance()

        for tensors in self._layout.tensors(site, experts()):
            self._shards.add(tensors)
        self._written.add(site.path)
        self._report.line(f"{site.path}: weight error {error.value:.2%}{note}")

    def _write_dense(self, path: str, rows: Tensor | None = None) -> None:
        """With GPTQ if `rows`, the layer's input, is given."""
        if path in self._written:
            return
        key, scheme = f"{path}.weight", self._layout.dense[path]
        if not is_finite(weight := self._read_other(key).to(self._device)):
            self._source.tensors.fail(self._source.name(key), NOT_FINITE)
        quantized: QuantizedWeight
        if rows is None:
            (quantized,) = round_together([weight], scheme)
        else:
            ((quantized,),) = gptq.solve([[weight]], [gptq.hessian_of(rows)], scheme)
        self._shards.add(self._layout.dense_tensors(path, quantized.to("cpu")))
        self._written.add(path)

    def _start(self, title: str) -> None:
        left = [site for site in self._source.sites if site.path not in self._written]
        self._advance = self._report.stage(title, sum(site.count for site in left))

    def smooth(self, windows: Sequence[Tensor]) -> None:
        """SmoothQuant: chooses each layer's scales, and the factors of the norms and routers."""
        source, report = self._source, self._report
        advance = report.stage("Calibrating", len(windows))
        model = Loader(open_checkpoint(source.folder, self._device), self._device).fill()
        folds = smoothing.find_folds(model, windows[0][:, :16])
        routes = smoothing.record_routes(model, [s.path for s in source.sites], windows, advance)
        del model
        advance = report.stage("Searching alpha", len(source.sites))
        for site in source.sites:
            read, fold = partial(self._read_expert, site), folds.get(site.path)
            choice = smoothing.search(site, read, routes.pop(site.path), fold is not None)
            self._choices[site.path] = choice
            if fold and choice.input_scales is not None:
                self._factors |= fold.factors(choice.input_scales)
            report.line(
                f"{site.path}: alpha {choice.alpha or 'none'}, output error "
                f"{choice.plain_error:.2%} -> {choice.error:.2%}, {choice.starved} starved experts"
                + ("" if fold else ", input not smoothed")
            )
            advance()

    def calibrate(self, windows: Sequence[Tensor]) -> None:
        """GPTQ: writes the experts, and any 4-bit dense layers, as the text reaches them."""
        sites = {site.path: site for site in self._source.sites}

        def read(site: Site, index: int) -> Expert:
            return self._read_expert(sites[site.path], index, self._device)

        def on_experts(site: Site, x: Tensor, ids: Tensor, visits: Iterator[Visit]) -> None:
            if site.path in self._written:
                return
            if not is_finite(x):
                raise ValueError(
                    f"the input of {site.path} is not finite on the calibration text; check the "
                    "model with turnout verify"
                )
            counts = [int((ids == index).sum()) for index in range(site.count)]
            note = f", {min(counts):,} to {max(counts):,} tokens an expert"
            pairs = gptq.solve_layer(x, visits, self._layout.scheme)
            self._write_experts(sites[site.path], pairs, note)

        self._start("Calibrating and quantizing")
        model = Layerwise(self._source.folder, self._device, read, on_experts)
        for path, scheme in self._layout.dense.items():
            if scheme.format == "int4":
                model.watch(path, partial(self._write_dense, path))
        if isinstance(head := model.model.get_output_embeddings(), nn.Linear):
            head.register_forward_pre_hook(lambda _, inputs: inputs[0][..., -1:, :])  # Unused.
        whole = [window for window in windows if window.shape == windows[0].shape]
        batches = [*torch.cat(whole).split(_WINDOWS_A_BATCH), *windows[len(whole) :]]
        with closing(model.outputs(batches)) as outputs:
            for _ in outputs:
                pass

    def _rounded(self, site: Site) -> Iterator[tuple[Expert, Expert]]:
        for index in range(site.count):
            floats = self._read_expert(site, index, self._device)
            if choice := self._choices.get(site.path):
                floats = choice.apply(index, floats)
            quantized: Expert = {}
            for roles in (site.roles[:-1], site.roles[-1:]):
                weights = [gptq.floats_of(floats[role]) for role in roles]
                rounded = round_together(weights, self._layout.scheme)
                quantized |= {
                    r: replace(floats[r], weight=w) for r, w in zip(roles, rounded, strict=True)
                }
            yield floats, quantized

    def _copy_extras(self) -> list[str]:
        """What the model has no place for, such as layers for speculative decoding.

        Returns the names of the matrices among them. The source's scales do not come along.
        """
        source, tensors = self._source, self._source.tensors
        matrices = [name for name in sorted(tensors.unread) if len(tensors.shape(name)) == 2]
        copied = []
        for name in matrices if source.method else ():
            stored = Stored(tensors, name.removesuffix(".weight"), *tensors.shape(name))
            if name.endswith(".weight") and methods.is_quantized(stored):
                projection = methods.read_projection(source.method, stored)
                self._shards.add({name: self._floats(projection, True)})
                copied.append(name)
        for name in sorted(tensors.unread):
            if not (source.method and _CACHE_SCALE.search(name)):
                self._shards.add({name: tensors.read(name)})
                copied.append(name)
        return sorted(set(matrices) & set(copied))

    def _write_others(self) -> list[str]:
        """Returns the matrices that the file has in another form than the model, by their names.

        They keep that form unless their values change, since other engines expect it.
        """
        source, kept = self._source, dict[str, None]()
        changed = {name for key in self._factors for name in source.sources(key)}
        for key in source.untied():
            (path, _, leaf), names = key.rpartition("."), source.sources(key)
            if leaf == "weight" and path in self._layout.dense:
                self._write_dense(path)
                continue
            value = self._read_other(key)
            if (
                source.is_converted(key)
                and not source.is_quantized(key)
                and changed.isdisjoint(names)
            ):
                kept |= dict.fromkeys(names)
            else:
                self._shards.add({source.name(key): value})
        for name in kept:
            self._shards.add({name: source.tensors.read(name)})
        return [name for name in kept if len(source.tensors.shape(name)) == 2]

    def finish(self) -> list[str]:
        """Writes all that is left, rounded without data. Returns the extra matrices' names."""
        source = self._source
        self._start("Quantizing")
        extras = self._write_others()
        for site in source.sites:
            if site.path not in self._written:
                self._write_experts(site, self._rounded(site))
        source.check_all_used()
        extras += self._copy_extras()
        self._shards.finish()
        return extras


def _check_source(name: str, source: Checkpoint) -> None:
    if not source.sites:
        raise ValueError(f"{name} has no experts, which are what Turnout quantizes; pass an MoE")
    for site in source.sites if source.method_name else ():
        weight = source.read_expert(site, 0)["down"].weight
        is_8_bits = isinstance(weight, Tensor) or "fp8" in weight.format
        if not is_8_bits or source.method_name == "bitsandbytes":
            raise CheckpointError(
                f"{name} is already in {source.method_name}, and rounding it again would add to "
                "its error; use the 16-bit or FP8 model"
            )


def _write_model(
    source: Checkpoint,
    layout: Layout,
    folder: Path,
    recipe: Recipe,
    windows: list[Tensor],
    report: Report,
) -> int:
    """Writes the tensors and the config, and returns the bytes of the tensors."""
    shards = Shards(folder, recipe.shard_bytes)
    quantizer = _Quantizer(source, layout, shards, recipe.device, report)
    if windows:
        (quantizer.calibrate if recipe.method == "gptq" else quantizer.smooth)(windows)
    extras = quantizer.finish()
    config = read_json(source.config_file)
    skeleton.take_quantization(config)
    for name in ("transformers_weights", "configuration_files"):  # These name the source's files.
        config.pop(name, None)
    if recipe.dense and dense.tied_head(source.model):
        config["quantize_tied_head"] = True
    write_json(folder / CONFIG_NAME, config | {"quantization_config": layout.config(extras)})
    return shards.total_bytes


@torch.no_grad()
def write_quantized(name: str, out: Path, recipe: Recipe, overwrite: bool, report: Report) -> None:
    target, local = Target(out, overwrite), Path(name).expanduser()
    is_local = local.is_dir()
    target.check(local if is_local else None)
    tokens = recipe.tokens or 0
    calibration = Sample.read(recipe.calibration, tokens + KL_TOKENS)
    trial = Sample.read(recipe.text, KL_TOKENS)
    source = Checkpoint(name)
    _check_source(name, source)
    dense_schemes = recipe.dense_schemes(source)
    layout = choose_layout(source, recipe.scheme(source.sites), dense_schemes)
    if is_local:
        companions = find_companions(source.folder)
    else:
        companions = download_companions(name, source.folder, report)
    target.check(source.folder, companions)
    texts = tokenize(source, calibration, tokens, trial)
    with target.staged() as folder:
        for file in companions:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source.folder / file, folder / file)
        size = _write_model(source, layout, folder, recipe, texts.calibration, report)
        if companions:
            report.line(f"Copied {', '.join(companions)}")
        if keep_private(folder, source, companions, target, is_local):
            report.line(f"Not everyone may read all of {name}, so the same holds for {out}.")
        report.line(layout.readers())
    report.line(f"Wrote {out}: {size / 1e6:,.1f} MB")
    if windows := texts.trial:
        advance = report.stage("Measuring KL", len(windows))
        folders = target.folder, source.folder
        found, expected = (reference_logits(f, windows, recipe.device) for f in folders)
        comparison = quality.compare(found, expected, windows, advance)
        count = len(comparison.divergences)
        report.line(f"{comparison}, on {count:,} tokens of {texts.trial_name}")
