"""DeepGEMM's contiguous grouped GEMMs on FP8 in blocks, between vLLM's kernels."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from types import ModuleType

import torch
from torch import Tensor

from turnout._bench.peers import vllm
from turnout._bench.peers.matrices import BLOCK, Matrices, Operands, RoutedExperts


@functools.cache
def _library() -> ModuleType:
    bundled = importlib.util.find_spec("deep_gemm") is None
    return importlib.import_module("vllm.third_party.deep_gemm" if bundled else "deep_gemm")


def load() -> str:
    return f"{vllm.load()}, DeepGEMM {_library().__version__}"


def _gemm(rows: tuple[Tensor, Tensor], weight: Matrices, layout: Tensor, **options: bool) -> Tensor:
    out = rows[0].new_empty(len(rows[0]), weight.codes.shape[1], dtype=torch.bfloat16)
    _library().m_grouped_fp8_gemm_nt_contiguous(
        rows, (weight.codes, weight.scales), out, layout, disable_ue8m0_cast=True, **options
    )
    return out


def _experts(
    gate_up: Matrices, down: Matrices, x: Tensor, ids: Tensor, weights: Tensor, config: str | None
) -> Tensor:
    """The kernels that vLLM's own DeepGEMM layer launches on Hopper."""
    from vllm.model_executor.layers.fused_moe import deep_gemm_utils
    from vllm.model_executor.layers.quantization.utils import fp8_utils
    from vllm.utils.deep_gemm import mk_alignment_scope

    quantized = fp8_utils.per_token_group_quant_fp8(x, BLOCK, use_ue8m0=False)
    codes, scales, ends, inverse, alignment = deep_gemm_utils.deepgemm_moe_permute(
        *quantized, ids, len(down.codes), None, None, use_psum_layout=True
    )
    with mk_alignment_scope(alignment):
        inner = fp8_utils.silu_mul_per_token_group_quant_fp8_colmajor(
            _gemm((codes, scales), gate_up, ends, use_psum_layout=True),
            use_ue8m0=False,
            expert_ends=ends,
            expert_alignment=alignment,
        )
        rows = _gemm(inner, down, ends, use_psum_layout=True)
    y = torch.empty_like(x)
    deep_gemm_utils.deepgemm_unpermute_and_reduce(rows, ids, weights, inverse, None, y)
    return y


def prepare(operands: Operands) -> RoutedExperts:
    return functools.partial(_experts, operands.gate_up, operands.down)
