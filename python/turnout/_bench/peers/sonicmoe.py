"""SonicMoE's layer in its inference mode. It tunes its own kernels for each batch size."""

from __future__ import annotations

import functools
import importlib

import torch
from torch import Tensor

from turnout._bench.peers.matrices import Operands, PeerLayer


def load() -> str:
    from sonicmoe.functional.reduction_over_k_gather import token_gather_sum_kernel as combine

    # Without the count of tokens among its keys, it would keep the first batch size's choice.
    combine.keys = sorted({*combine.keys, "T"})
    names = {"SonicMoE": "sonicmoe", "QuACK": "quack", "CuTe DSL": "cutlass"}
    return ", ".join(f"{k} {importlib.import_module(v).__version__}" for k, v in names.items())


def _layer(
    gate_up: Tensor, down: Tensor, top_k: int, x: Tensor, logits: Tensor | None, config: str | None
) -> Tensor:
    """The kernels of `moe_TC_softmax_topk_layer`, which itself takes no logits."""
    from quack.gemm_interface import gemm, gemm_gated
    from sonicmoe.functional import TC_Softmax_Topk_Router_Function
    from sonicmoe.functional.forward import _router_forward
    from sonicmoe.functional.triton_kernels import TC_topk_router_metadata_triton

    (experts, hidden, inner), routes = down.shape, len(x) * top_k
    weights, ids = TC_Softmax_Topk_Router_Function.apply(logits, experts, top_k, True, False)
    counts, offsets = ids.new_empty(experts), ids.new_empty(experts + 1)
    tokens, order, places = (ids.new_empty(routes) for _ in range(3))
    TC_topk_router_metadata_triton(ids, experts, counts, offsets, tokens, order, places)
    values, rows = x.new_empty(routes, inner), x.new_empty(routes, hidden)
    gemm_gated(
        x,
        gate_up.mT,
        activation="swiglu",
        cu_seqlens_m=offsets,
        A_idx=tokens,
        postact_out=values,
        store_preact=False,
    )
    gemm(values, down.mT, out=rows, cu_seqlens_m=offsets)
    y = torch.empty_like(x)
    _router_forward(rows, y, weights.flatten(), places, None, top_k, hidden, False)
    return y


def prepare(operands: Operands) -> PeerLayer:
    if not operands.spec.from_logits:
        raise ValueError("this peer is run only from logits")
    alternating = torch.stack(operands.gate_up.codes.chunk(2, dim=1), dim=2).flatten(1, 2)
    return functools.partial(_layer, alternating, operands.down.codes, operands.spec.shape.top_k)
