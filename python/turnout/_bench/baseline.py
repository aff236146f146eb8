"""The same layer on torch's `grouped_mm` in bfloat16, which is also what transformers calls."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from turnout._bench import timing
from turnout._bench.weights import FloatWeights
from turnout._bench.workload import Layer, Workload

NAME = "torch-grouped_mm"


def _layer(weights: FloatWeights) -> Layer:
    shape, gate_up, down = weights.shape, weights.gate_up, weights.down
    every_id = torch.arange(shape.experts, device=down.device)

    def layer(x: Tensor, logits: Tensor) -> Tensor:
        scores, ids = logits.softmax(-1).topk(shape.top_k)
        route_weights = (scores / scores.sum(-1, keepdim=True)).to(x.dtype)
        sorted_ids, routes = ids.flatten().sort()
        ends = torch.searchsorted(sorted_ids, every_id, right=True, out_int32=True)
        inner = torch._grouped_mm(x[routes // shape.top_k], gate_up.mT, ends)
        if shape.gated:
            inner = functional.silu(inner[:, : shape.inner]) * inner[:, shape.inner :]
        else:
            inner = inner.relu()
        rows = torch._grouped_mm(inner, down.mT, ends)
        unsorted: Tensor = torch.empty_like(rows).index_copy_(0, routes, rows)
        return (unsorted.view(*ids.shape, -1) * route_weights[..., None]).sum(1)

    return layer


def calls(weights: FloatWeights, workload: Workload) -> list[timing.Call]:
    def copy() -> Layer:
        return _layer(FloatWeights(weights.shape, weights.gate_up.clone(), weights.down.clone()))

    return workload.calls([_layer(weights)], copy, weights.shape.expert_weights * 2)
