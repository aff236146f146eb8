"""FlashInfer's Colonels kernels, which run both GEMMs in one launch, after vLLM's sort.

FlashInfer's own sort downloads headers as it compiles, and its tuner would compile 400
kernels for FP8 alone. So the tiles that suit an expert's rows are tried instead.
"""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from turnout._bench.peers import vllm
from turnout._bench.peers.matrices import BLOCK, Operands, RoutedExperts
from turnout._bench.spec import LayerSpec

_SWIGLU = 0
_HOPPER = 90
_GEMV_TOKENS = 16  # Up to here, its tuner tries the GEMV kernels.

# Rows, a warp's columns, warps and stages.
_TILES = ("8x64x4x3", "8x32x8x5", "8x64x8x3", "16x64x4x3", "32x32x8x5", "64x32x8x4")
_PERSISTENT_TILES = (
    *("16x32x8x5", "16x64x8x3", "32x32x8x5", "32x64x8x3", "48x64x8x2"),
    *("64x32x8x4", "64x64x8x2", "96x32x8x4", "128x32x8x3"),
)
_GEMV_TILES = ("64x4x4", "128x4x4", "128x8x2", "256x8x4")  # Columns, warps and splits.


def load() -> str:
    importlib.import_module("flashinfer.fused_moe.backends.colonels.runtime")
    if torch.cuda.get_device_capability() != divmod(_HOPPER, 10):
        raise ValueError("its tiles are for compute capability 9.0")
    return f"{vllm.load()}, FlashInfer {importlib.import_module('flashinfer').__version__}"


@functools.cache
def _tactics(format: str) -> dict[str, Any]:
    """By name. "red" adds to the output from registers, and not by bulk copies."""
    from flashinfer.fused_moe import ColonelsTactic

    def tactic(variant: str, tile: str, fields: str, red: bool = False) -> Any:
        sizes = dict(zip(fields.split(), map(int, tile.split("x")), strict=True))
        return ColonelsTactic(variant, **sizes, red_store=red)

    kind, fields = "bf16" if format == "bf16" else "w8a8", "block_m block_n warp_n stages"
    found = {tile: tactic(kind, tile, fields) for tile in _TILES}
    for tile in _PERSISTENT_TILES:
        found[f"persistent-{tile}"] = tactic(f"{kind}_persistent", tile, fields)
        if kind == "w8a8":
            found[f"red-{tile}"] = tactic(f"{kind}_persistent", tile, fields, red=True)
    if kind == "bf16":
        for tile in _GEMV_TILES:
            found[f"gemv-{tile}"] = tactic("bf16_gemv", tile, "block_n warp_n z_split")
    return found


def configs(spec: LayerSpec, tokens: int) -> list[str]:
    rows = min(max(tokens * spec.shape.top_k / spec.shape.experts, 4), 96)  # Of one expert.
    return [
        name
        for name, tactic in _tactics(spec.format).items()
        if (tokens <= _GEMV_TOKENS if "gemv" in name else rows / 2 <= tactic.block_m <= 4 * rows)
    ]


@functools.cache
def _compile(format: str) -> None:
    """Side by side, as its tuner does."""
    from flashinfer.fused_moe.backends.colonels.runtime import precompile_kernels

    precompile_kernels(_tactics(format).values(), _SWIGLU, _HOPPER)


def _up_first(gate_up: Tensor) -> Tensor:
    return torch.cat(gate_up.chunk(2, dim=1)[::-1], dim=1)


def prepare(operands: Operands) -> RoutedExperts:
    from flashinfer.fused_moe.backends.colonels.prepare import prepare_weights
    from flashinfer.fused_moe.backends.colonels.runtime import launch
    from vllm.model_executor.layers.quantization.utils import fp8_utils

    spec, gate_up, down = operands.spec, operands.gate_up, operands.down
    is_fp8 = spec.format == "fp8_block"
    count, hidden, inner = down.codes.shape
    packed = prepare_weights(
        _up_first(gate_up.codes),
        down.codes,
        num_local_experts=count,
        hidden_size=hidden,
        intermediate_size=inner,
        fp8=is_fp8,
        w1_scale=_up_first(gate_up.scales) if is_fp8 else None,
        w2_scale=down.scales if is_fp8 else None,
    )
    matrices = packed["w1"], packed["w2"]
    scales = {name: packed.get(name) for name in ("w1_scale", "w2_scale")}
    zero = down.codes.new_zeros(1, dtype=torch.int32)
    _compile(spec.format)

    def experts(x: Tensor, ids: Tensor, weights: Tensor, config: str | None) -> Tensor:
        tactic = _tactics(spec.format)[config or configs(spec, len(x))[0]]
        if tactic.variant == "bf16_gemv":
            plan = ids, zero, zero
        else:
            plan = vllm.align(ids, tactic.block_m, count, whole_blocks=True)
        y, x_scale = torch.empty_like(x), None
        if is_fp8:
            x, x_scale = fp8_utils.per_token_group_quant_fp8(x, BLOCK, use_ue8m0=False)
        if not launch(tactic, _SWIGLU, x, *matrices, plan, weights, y, x_scale=x_scale, **scales):
            raise ValueError(f"its tile {config} does not suit this shape")
        return y

    return experts
