"""The cases of `turnout info --check`: small layers in every format, against the FP64 reference."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from turnout import _native, _reference
from turnout._base.devices import has_fp8
from turnout._bench.catalog import compute_types
from turnout._bench.running import FAILURES, excess, prepack, reason, synchronize
from turnout._bench.spec import LayerSpec, Routing, Shape
from turnout._bench.weights import LayerWeights, random_weights
from turnout._bench.workload import tokens_without_near_ties
from turnout._layers.moe import MoE
from turnout._weights.quantized import format_table, gguf_formats

# By the type of device. A GPU's batches choose the decode, the streaming and the wide kernel. The
# last needs about a tile for each SM, so its layer is larger.
SHAPES = {"cpu": Shape(8, 2, 512, 256), "cuda": Shape(16, 4, 1024, 512)}
TOKENS = {"cpu": (3, 100), "cuda": (3, 40, 2048)}
_TOKENS_ALONE = 3

_KINDS: dict[str, dict[str, Any]] = {
    "plain": {},
    "shared": {"shared": True, "shared_gate": True},
    "sigmoid": {"shared": True, "routing": Routing("sigmoid", 4, 2, scale=2.5)},
    "biases": {"oai": True},
}
# Format, compute, group size and dtype, of the layers with zero points.
_ASYMMETRIC = (
    ("int4", "bf16", 32, torch.bfloat16),
    ("int4", "bf16", 128, torch.float16),
    ("int4", "int8", 64, torch.float16),
    ("int4", "fp8", 0, torch.float16),
    ("int8", "bf16", 64, torch.bfloat16),
)


@dataclass(frozen=True)
class Result:
    spec: LayerSpec
    tokens: int
    kernels: tuple[dict[str, Any], ...] = ()  # As `_native.kernel_report` lists them.
    worst: float | None = None  # The largest error of a row.
    failure: str | None = None
    left_out: str | None = None  # Why the case did not run, through no fault.


def layers(device: torch.device) -> list[LayerSpec]:
    """Every pair of format and compute, and every format in float16. Kinds of layer take turns."""
    types = compute_types()
    rows: list[dict[str, Any]] = [
        *({"format": format, "compute": each} for format in types for each in types[format]),
        *({"format": format, "dtype": torch.float16} for format in types),
        *(
            {"format": f, "compute": c, "group_size": size, "dtype": dtype, "zero_points": True}
            for f, c, size, dtype in _ASYMMETRIC
        ),
    ]
    if device.type == "cpu":
        rows.append({"format": "bf16", "dtype": torch.float32})
        rows += ({"format": row.name, "compute": "int8_group"} for row in gguf_formats().values())
    else:
        rows += ({"format": row.name} for row in gguf_formats().values() if row.runs_on_gpu)
    return [
        LayerSpec(kind, SHAPES[device.type], **row, **_KINDS[kind])
        for row, kind in zip(rows, itertools.cycle(_KINDS))
    ]


def _why_left_out(spec: LayerSpec, device: torch.device) -> str | None:
    if spec.compute == "fp8" and not has_fp8(device):
        return "not supported: the device has no FP8 compute"
    if spec.format != "bf16" and format_table()[spec.format].gguf_type and not find_spec("gguf"):
        return "not checked: install 'turnout[gguf]'"
    return None


def _differs_alone(layer: MoE, x: Tensor, y: Tensor) -> str | None:
    for row in _reference.sample_rows(len(x), _TOKENS_ALONE).tolist():
        if not layer(x[row : row + 1])[0].view(torch.uint8).equal(y[row].view(torch.uint8)):
            return f"token {row} has other bits alone than in the batch"
    return None


def _check_layer(spec: LayerSpec, device: torch.device) -> Iterator[Result]:
    """Smaller batches are the first tokens of the largest, so one reference serves them all."""
    sizes = TOKENS[device.type]
    weights = LayerWeights(random_weights(spec.shape, device), spec)
    x = tokens_without_near_ties(weights, max(sizes), torch.Generator(device).manual_seed(1))
    expected = weights.reference(x, weights.reference_logits(x))
    layer = prepack(weights)
    for tokens in sizes:
        result = Result(spec, tokens)
        try:
            with _native.kernel_report() as kernels:
                y = layer(x[:tokens])
            result = replace(result, kernels=tuple(kernels))
            worst = _reference.row_errors(y, expected[:tokens]).max().item()
            failure = excess(worst, spec) or _differs_alone(layer, x[:tokens], y)
            yield replace(result, worst=worst, failure=failure)
        except FAILURES as error:
            yield replace(result, failure=reason(error))
            if _has_faulted(device):
                return


def _has_faulted(device: torch.device) -> bool:
    try:
        synchronize(device)
    except RuntimeError:
        return True
    return False


def run(device: torch.device) -> Iterator[Result]:
    """Yields each case as it ends. A fault ends them: CUDA refuses all work after one."""
    sizes = TOKENS[device.type]
    for spec in layers(device):
        if why := _why_left_out(spec, device):
            yield from (Result(spec, tokens, left_out=why) for tokens in sizes)
            continue
        try:
            yield from _check_layer(spec, device)
        except FAILURES as error:
            failure = f"the layer or its reference could not be built: {reason(error)}"
            yield from (Result(spec, tokens, failure=failure) for tokens in sizes)
        if _has_faulted(device):
            return
