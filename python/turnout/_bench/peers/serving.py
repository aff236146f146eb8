"""What vLLM runs around the routed experts: the router, routing and the shared expert."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from turnout._bench.peers import marlin, vllm
from turnout._bench.peers.matrices import BLOCK, Matrices, Operands, PeerLayer, RoutedExperts

_SECOND_STREAM_TOKENS = 256  # Up to here, vLLM runs the shared expert beside the routed ones.


def _logits(x: Tensor, operands: Operands) -> Tensor:
    """As vLLM's GateLinear: float32 for models that score by sigmoid, and else the type of x."""
    from vllm.model_executor.kernels.linear.cute_dsl import ll_bf16

    if operands.selection_bias is None:
        return functional.linear(x, operands.router, operands.router_bias)
    if len(x) <= 16 and x.dtype == torch.bfloat16 and ll_bf16.is_available():
        return cast(Tensor, ll_bf16.ll_bf16_gemm(x, operands.router))
    return torch.mm(x, operands.router.T, out_dtype=torch.float32)


def _route(x: Tensor, logits: Tensor, operands: Operands) -> tuple[Tensor, Tensor]:
    from vllm.model_executor.layers.fused_moe import fused_topk
    from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import fused_grouped_topk

    routing, top_k = operands.spec.routing, operands.spec.shape.top_k
    if operands.selection_bias is None:
        weights, ids, _ = fused_topk(x, logits, top_k, renormalize=True)
    else:
        weights, ids = fused_grouped_topk(
            x,
            logits,
            top_k,
            renormalize=True,
            e_score_correction_bias=operands.selection_bias,
            num_expert_group=routing.num_groups,
            topk_group=routing.top_groups,
            scoring_func=routing.scoring,
            routed_scaling_factor=routing.scale,
        )
    return ids, weights


def _shared_fp8(gate_up: Matrices, down: Matrices, x: Tensor) -> Tensor:
    """CUTLASS's block-scaled GEMM, with the activation fused into the second quantization."""
    from vllm import _custom_ops
    from vllm.model_executor.layers.quantization.utils import fp8_utils

    def gemm(codes: Tensor, scales: Tensor, weight: Matrices) -> Tensor:
        operands = codes, weight.codes[0].T, scales, weight.scales[0].T
        return cast(Tensor, _custom_ops.cutlass_scaled_mm(*operands, x.dtype))

    codes, scales = fp8_utils.per_token_group_quant_fp8(
        x, BLOCK, column_major_scales=True, use_ue8m0=False
    )
    codes, scales = _custom_ops.silu_and_mul_per_block_quant(
        gemm(codes, scales, gate_up), BLOCK, codes.dtype, is_scale_transposed=True
    )
    return gemm(codes, scales, down)


def _linear(matrices: Matrices, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """Marlin for INT4 while decoding. In prefill, cuBLAS gets the weights dequantized for free."""
    values = matrices.dequantize()[0].to(dtype)
    if matrices.format != "int4":
        return lambda x: functional.linear(x, values)
    packed = marlin.linear(matrices)
    return lambda x: packed(x) if len(x) <= _SECOND_STREAM_TOKENS else functional.linear(x, values)


def _shared_expert(
    gate_up: Matrices, down: Matrices, dtype: torch.dtype
) -> Callable[[Tensor], Tensor]:
    if gate_up.format == "fp8_block":
        return functools.partial(_shared_fp8, gate_up, down)
    first, second = _linear(gate_up, dtype), _linear(down, dtype)
    return lambda x: second(vllm.swiglu(first(x)))


@functools.cache
def _second_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _whole_layer(prepare: Callable[[Operands], RoutedExperts], operands: Operands) -> PeerLayer:
    experts = prepare(operands)
    expert = _shared_expert(*operands.shared, operands.spec.dtype) if operands.shared else None
    # A peer that repacks its weights must not keep the plain ones alive as well.
    nothing = Matrices("bf16", operands.router[:0], operands.router[:0], 0)
    operands = operands._replace(gate_up=nothing, down=nothing)

    def routed(x: Tensor, logits: Tensor | None, config: str | None) -> Tensor:
        ids, weights = _route(x, _logits(x, operands) if logits is None else logits, operands)
        return experts(x, ids, weights, config)

    if expert is None:
        return routed

    def shared(x: Tensor) -> Tensor:
        if operands.shared_gate is None:
            return expert(x)
        return functional.linear(x, operands.shared_gate).sigmoid() * expert(x)

    def layer(x: Tensor, logits: Tensor | None, config: str | None) -> Tensor:
        if len(x) > _SECOND_STREAM_TOKENS:
            return shared(x) + routed(x, logits, config)
        first, second = torch.cuda.current_stream(), _second_stream(x.device)
        second.wait_stream(first)
        try:
            with torch.cuda.stream(second):
                addend = shared(x)
            y = routed(x, logits, config)
        finally:
            first.wait_stream(second)  # Even a capture that fails must end with its streams joined.
        return addend + y

    return layer


def serving(prepare: Callable[[Operands], RoutedExperts]) -> Callable[[Operands], PeerLayer]:
    """Makes a whole layer of a library's routed experts."""
    return functools.partial(_whole_layer, prepare)
