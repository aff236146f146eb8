"""The options of `turnout quantize`, checked, and the schemes that they give a model's layers."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from turnout._base.arguments import choose
from turnout._checkpoint.encode import FILE_FORMATS, Scheme
from turnout._model.checkpoint import Checkpoint
from turnout._model.dense import dense_weights
from turnout._model.sites import Site
from turnout._weights.quantized import format_table

# Each method, with the tokens that it is calibrated on by default.
METHODS = {"rtn": 0, "gptq": 32768, "smoothquant": 4096}
# The default for int4 experts, by benchmarks/quantize.py, and the largest for dense layers.
GROUP_SIZES = {"int4": 32, "int8": 128}
# vLLM 0.35.0 takes these families' heads only in floating point.
_PLAIN_HEADS = ("deepseek_v4", "qwen3_next", "zaya")


def _dense_scheme(format: str, widths: Iterable[int]) -> Scheme:
    """Weight-only: the outliers among a dense layer's inputs would suffer from one scale a row."""
    size = GROUP_SIZES[format]
    for width in widths:
        while width % size:
            size //= 2
    return Scheme(format, size, True, weight_only=True)


@dataclass
class Recipe:
    format: str
    group_size: int | None
    symmetric: bool
    dense: str | None
    embeddings: bool
    method: str | None
    calibration: Path | None
    tokens: int | None
    text: Path | None
    shard_bytes: int
    device: torch.device

    def __post_init__(self) -> None:
        choose("--format", self.format, FILE_FORMATS)
        if self.format != "int4" and not (self.group_size is None and self.symmetric):
            raise ValueError("--group-size and --asymmetric apply only to --format int4")
        sizes = format_table()[self.format].group_sizes
        if self.group_size not in (None, 0, *sizes):
            listed = ", ".join(map(str, sizes))
            raise ValueError(f"--group-size is {self.group_size}; use {listed}, or 0 for a row")
        if self.dense is not None:
            choose("--dense", self.dense, GROUP_SIZES)
        elif self.embeddings:
            raise ValueError("--embeddings adds to the dense layers; add --dense int8")
        if self.method is None:
            calibrated = "smoothquant" if self.format == "int8" else "gptq"
            self.method = calibrated if self.calibration else "rtn"
        default_tokens = choose("--method", self.method, METHODS)
        if default_tokens and not self.calibration:
            raise ValueError(f"--method {self.method} needs a text; add --calibration FILE")
        if self.calibration and not default_tokens:
            raise ValueError("--method rtn uses no text; leave out --calibration, or use gptq")
        if self.method == "smoothquant" and self.format != "int8":
            raise ValueError("--method smoothquant is for 8-bit activations; add --format int8")
        self.tokens = self.tokens or default_tokens

    def scheme(self, sites: list[Site]) -> Scheme:
        """The experts'. Its groups divide every row, as other programs require."""
        if not self.format.endswith("4") or self.group_size == 0:
            return Scheme(self.format, 0, self.symmetric)
        widths = sorted({width for site in sites for width in (site.hidden, site.inner)})
        rules = format_table()[self.format]
        size = self.group_size or rules.block_inputs or GROUP_SIZES[self.format]
        if any(width % size for width in widths):
            offered = format_table()["int4"].group_sizes
            sizes = [each for each in offered if not any(width % each for width in widths)]
            raise ValueError(
                f"groups of {size} do not divide the experts' widths, {widths}; use --format int4 "
                f"with --group-size {max(sizes, default=0)}"
            )
        return Scheme(self.format, 0 if rules.block_inputs else size, self.symmetric)

    def dense_schemes(self, source: Checkpoint) -> dict[str, Scheme]:
        """By module. A layer stays as it is if no group divides it, or if the file fuses it."""
        if self.dense is None:
            return {}
        model = source.model
        keys = dense_weights(model, [*source.tied_sites, *(site.path for site in source.sites)])
        modules = {
            k.removesuffix(".weight"): self.dense for k in keys if not source.is_converted(k)
        }
        if model.config.model_type in _PLAIN_HEADS:
            head = model.get_output_embeddings()
            modules = {p: f for p, f in modules.items() if model.get_submodule(p) is not head}
        if self.embeddings:
            table = model.get_input_embeddings()
            paths = [
                path for path, each in model.named_modules(remove_duplicate=False) if each is table
            ]
            if not isinstance(table, nn.Embedding) or model.config.is_encoder_decoder:
                raise ValueError("--embeddings needs a decoder with one table; leave it out")
            modules[paths[0]] = "int8"
        widths = {path: model.get_submodule(path).weight.shape[1] for path in modules}
        modules = {path: format for path, format in modules.items() if widths[path] % 32 == 0}
        schemes = {
            format: _dense_scheme(format, (widths[p] for p in modules if modules[p] == format))
            for format in set(modules.values())
        }
        return {path: schemes[format] for path, format in modules.items()}
