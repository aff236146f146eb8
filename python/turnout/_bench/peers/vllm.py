"""vLLM's Triton and Marlin layers, and its kernels for the steps around other peers' GEMMs."""

from __future__ import annotations

import importlib
from types import SimpleNamespace
from typing import cast

import torch
from torch import Tensor

from turnout._bench.peers.matrices import BLOCK, Layer, Matrices


def load() -> str:
    # First, because any folder named vllm on the path imports as an empty package.
    importlib.import_module("vllm.model_executor.layers.fused_moe")
    return f"vLLM {importlib.import_module('vllm').__version__}"


def route(x: Tensor, logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    from vllm.model_executor.layers.fused_moe import fused_topk

    weights, ids, _ = fused_topk(x, logits, top_k, renormalize=True)
    return ids, weights


def align(ids: Tensor, block_rows: int, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size

    return cast(tuple[Tensor, Tensor, Tensor], moe_align_block_size(ids, block_rows, experts))


def combine(outputs: Tensor, weights: Tensor) -> Tensor:
    from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum

    return cast(Tensor, moe_fused_mul_sum(outputs, weights))


def prepare_triton(gate_up: Matrices, down: Matrices, compute: str) -> Layer:
    """With the tile configuration that vLLM itself chooses for the shape."""
    from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    config = None
    if compute != "bf16":
        blocks = gate_up.format == "fp8_block"
        config = FusedMoEQuantConfig.make(
            gate_up.codes.dtype,
            per_act_token_quant=not blocks,
            per_out_ch_quant=not blocks,
            block_shape=[BLOCK, BLOCK] if blocks else None,
            w1_scale=gate_up.scales,
            w2_scale=down.scales,
        )

    def layer(x: Tensor, logits: Tensor, top_k: int) -> Tensor:
        ids, weights = route(x, logits, top_k)
        y = fused_experts(x, gate_up.codes, down.codes, weights, ids, quant_config=config)
        return cast(Tensor, y)

    return layer


def _marlin_int4(matrices: Matrices) -> tuple[Tensor, Tensor]:
    from vllm import _custom_ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils

    sizes = matrices.inputs, matrices.codes.shape[1]
    words = matrices.codes.view(torch.int32).mT.contiguous()
    scales = matrices.scales.mT.to(torch.bfloat16)
    return (
        _custom_ops.gptq_marlin_moe_repack(words, *sizes, num_bits=4),
        marlin_utils.marlin_moe_permute_scales(scales, *sizes, group_size=BLOCK),
    )


def prepare_marlin(gate_up: Matrices, down: Matrices, compute: str) -> Layer:
    from vllm import _custom_ops
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4
    from vllm.scalar_type import scalar_types

    if gate_up.format == "int4":
        code_type = scalar_types.uint4b8
        (w1, w1_scale), (w2, w2_scale) = _marlin_int4(gate_up), _marlin_int4(down)
    else:
        code_type = scalar_types.float4_e2m1f
        owner = SimpleNamespace(params_dtype=torch.bfloat16)
        w1, w2, w1_scale, w2_scale, _, _ = marlin_utils_fp4.prepare_moe_mxfp4_layer_for_marlin(
            owner, gate_up.codes, down.codes, gate_up.scales, down.scales, None, None
        )
    locks = marlin_utils.marlin_make_workspace_new(w1.device, max_blocks_per_sm=4)

    def add_routes(outputs: Tensor, y: Tensor, *_: object) -> Tensor:
        _custom_ops.moe_sum(outputs, y)  # As in a served model; the default is torch.sum.
        return y

    def layer(x: Tensor, logits: Tensor, top_k: int) -> Tensor:
        ids, weights = route(x, logits, top_k)
        operands = x, w1, w2, None, None, w1_scale, w2_scale, weights, ids, code_type.id
        return cast(Tensor, fused_marlin_moe(*operands, workspace=locks, moe_sum=add_routes))

    return layer
