"""vLLM's Triton kernel, under its own choice of tile and under a few others."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from turnout._bench.peers import vllm
from turnout._bench.peers.matrices import BLOCK, Matrices, Operands, RoutedExperts
from turnout._bench.spec import LayerSpec

_OWN_CHOICE = "default"


def configs(spec: LayerSpec, tokens: int) -> list[str]:
    """Rows, columns, warps and stages. vLLM ships tuned tiles for only some shapes."""
    rows = tokens * spec.shape.top_k / spec.shape.experts  # Of one expert.
    if rows <= 8:
        return [_OWN_CHOICE, "16x128x4x4", "16x64x4x5", "16x32x4x4"]
    if rows <= 48:
        return [_OWN_CHOICE, "32x128x4x3", "64x128x4x4", "64x256x8x4"]
    return [_OWN_CHOICE, "64x128x4x4", "128x128x8x4", "128x256x8x3"]


def _tile(config: str, gate_up: Matrices) -> dict[str, int]:
    rows, columns, warps, stages = map(int, config.split("x"))
    return {
        "BLOCK_SIZE_M": rows,
        "BLOCK_SIZE_N": columns,
        "BLOCK_SIZE_K": 64 if gate_up.format == "bf16" and rows > 16 else BLOCK,
        "GROUP_SIZE_M": 1 if rows == 16 else 16,
        "SPLIT_K": 1,
        "num_warps": warps,
        "num_stages": stages,
    }


def _experts(
    gate_up: Matrices, down: Matrices, x: Tensor, ids: Tensor, weights: Tensor, config: str | None
) -> Tensor:
    """The kernels of vLLM's TritonExperts, which fuses more than its `fused_experts` does."""
    from vllm import _custom_ops
    from vllm.model_executor.layers.fused_moe.utils import moe_kernel_quantize_input

    language = importlib.import_module("triton.language")
    kernels = importlib.import_module("vllm.model_executor.layers.fused_moe.fused_moe")
    (tokens, top_k), format = ids.shape, gate_up.format
    is_fp8, by_channel = format in ("fp8", "fp8_block"), format in ("fp8", "int8")
    block = [BLOCK, BLOCK] if format == "fp8_block" else None
    if config is None or config == _OWN_CHOICE:
        shapes, kind = (gate_up.codes.shape, down.codes.shape), "fp8_w8a8" if is_fp8 else None
        tile = kernels.try_get_optimal_moe_config(*shapes, top_k, kind, tokens, block)
    else:
        tile = _tile(config, gate_up)
    plan = kernels._prepare_expert_assignment(ids, tile, tokens, top_k, len(down.codes), None)

    def quantize(rows: Tensor) -> Any:
        code_type = None if format == "bf16" else gate_up.codes.dtype
        return moe_kernel_quantize_input(rows, None, code_type, by_channel, block)

    def gemm(rows: tuple[Tensor, Tensor | None], weight: Matrices) -> Tensor:
        output = x.new_empty(tokens, top_k, weight.codes.shape[1])
        kernels.dispatch_fused_moe_kernel(
            rows[0],
            weight.codes,
            output,
            rows[1],
            None if format == "bf16" else weight.scales,
            None,
            weights,
            *plan,
            mul_routed_weight=weight is down,
            top_k=1 if weight is down else top_k,
            config=tile,
            compute_type=language.float16 if x.dtype == torch.float16 else language.bfloat16,
            use_fp8_w8a8=is_fp8,
            use_int8_w8a8=format == "int8",
            use_int8_w8a16=False,
            use_int4_w4a16=False,
            per_channel_quant=by_channel,
            block_shape=block,
            B_bias=weight.bias,
            per_out_ch_quant=by_channel,
            num_input_tokens=tokens if weight is down else None,
        )
        return output

    inner = gemm(quantize(x), gate_up).flatten(0, 1)
    if block:
        rows = _custom_ops.silu_and_mul_per_block_quant(inner, BLOCK, gate_up.codes.dtype)
    else:
        rows = quantize(vllm.swiglu(inner))
    y = torch.empty_like(x)
    _custom_ops.moe_sum(gemm(rows, down), y)
    return y


def prepare(operands: Operands) -> RoutedExperts:
    return functools.partial(_experts, operands.gate_up, operands.down)
