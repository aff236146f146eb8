"""DeepGEMM's contiguous grouped products, on FP8 in blocks."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional

from turnout._bench.peers import torch_glue, vllm
from turnout._bench.peers.matrices import BLOCK, Layer, Matrices


@functools.cache
def _library() -> ModuleType:
    bundled = importlib.util.find_spec("deep_gemm") is None and vllm.is_usable()
    return importlib.import_module("vllm.third_party.deep_gemm" if bundled else "deep_gemm")


def load() -> str:
    return f"DeepGEMM {_library().__version__}"


def _product(
    rows: tuple[Tensor, Tensor], weight: Matrices, layout: Tensor, **options: bool
) -> Tensor:
    out = rows[0].new_empty(len(rows[0]), weight.codes.shape[1], dtype=torch.bfloat16)
    _library().m_grouped_fp8_gemm_nt_contiguous(
        rows, (weight.codes, weight.scales), out, layout, disable_ue8m0_cast=True, **options
    )
    return out


def _on_vllm(gate_up: Matrices, down: Matrices, x: Tensor, logits: Tensor, top_k: int) -> Tensor:
    """The kernels that vLLM's own DeepGEMM layer launches on Hopper."""
    from vllm.model_executor.layers.fused_moe import deep_gemm_utils
    from vllm.model_executor.layers.quantization.utils import fp8_utils
    from vllm.utils.deep_gemm import mk_alignment_scope

    ids, weights = vllm.route(x, logits, top_k)
    quantized = fp8_utils.per_token_group_quant_fp8(x, BLOCK, use_ue8m0=False)
    codes, scales, ends, inverse, alignment = deep_gemm_utils.deepgemm_moe_permute(
        *quantized, ids, logits.shape[1], None, None, use_psum_layout=True
    )
    with mk_alignment_scope(alignment):
        inner = fp8_utils.silu_mul_per_token_group_quant_fp8_colmajor(
            _product((codes, scales), gate_up, ends, use_psum_layout=True),
            use_ue8m0=False,
            expert_ends=ends,
            expert_alignment=alignment,
        )
        rows = _product(inner, down, ends, use_psum_layout=True)
    y = torch.empty_like(x)
    deep_gemm_utils.deepgemm_unpermute_and_reduce(rows, ids, weights, inverse, None, y)
    return y


def _quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    blocks = x.unflatten(-1, (-1, BLOCK))
    scales = blocks.abs().amax(-1).float().clamp_min(1e-10) / 448
    return (blocks / scales[..., None]).to(torch.float8_e4m3fn).flatten(-2), scales


def _on_torch(gate_up: Matrices, down: Matrices, x: Tensor, logits: Tensor, top_k: int) -> Tensor:
    ids, weights = torch_glue.route(x, logits, top_k)
    routes, height = ids.numel(), _library().get_mk_alignment_for_contiguous_layout()
    row_routes, block_experts, _ = torch_glue.align(ids, height, logits.shape[1])
    layout = torch.where(row_routes < routes, block_experts.repeat_interleave(height), -1)
    tokens = (row_routes // top_k).clamp_max(len(x) - 1)
    codes, scales = _quantize(x)
    gate, up = _product((codes[tokens], scales[tokens]), gate_up, layout).chunk(2, dim=-1)
    rows = _product(_quantize(functional.silu(gate) * up), down, layout)
    # Every row of padding writes to the extra, last place.
    inverse = row_routes.new_empty(routes + 1)
    inverse[row_routes] = torch.arange(len(rows), dtype=torch.int32, device=x.device)
    return torch_glue.combine(rows[inverse[:-1]].view(len(x), top_k, -1), weights)


def prepare(gate_up: Matrices, down: Matrices, compute: str) -> Layer:
    return functools.partial(_on_vllm if vllm.is_usable() else _on_torch, gate_up, down)
