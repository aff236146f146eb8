"""vLLM's kernels for the steps between a peer's GEMMs."""

from __future__ import annotations

import importlib
from typing import cast

import torch
from torch import Tensor


def load() -> str:
    # First, because any folder named vllm on the path imports as an empty package.
    importlib.import_module("vllm.model_executor.layers.fused_moe")
    return f"vLLM {importlib.import_module('vllm').__version__}"


def align(
    ids: Tensor, block_rows: int, experts: int, whole_blocks: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size

    plan = moe_align_block_size(ids, block_rows, experts, pad_sorted_ids=whole_blocks)
    return cast(tuple[Tensor, Tensor, Tensor], plan)


def combine(outputs: Tensor, weights: Tensor) -> Tensor:
    from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum

    return cast(Tensor, moe_fused_mul_sum(outputs, weights))


def swiglu(inner: Tensor) -> Tensor:
    output = inner.new_empty(len(inner), inner.shape[1] // 2)
    torch.ops._C.silu_and_mul(output, inner)
    return output
