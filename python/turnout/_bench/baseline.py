"""The same layer on torch's `grouped_mm` in bfloat16, which is also what transformers calls."""

from __future__ import annotations

from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from turnout._bench.spec import LayerSpec
from turnout._bench.weights import LayerWeights, clamped_swiglu
from turnout._bench.workload import Layer

NAME = "torch-grouped_mm"


def _route(logits: Tensor, spec: LayerSpec, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    routing, top_k = spec.routing, spec.shape.top_k
    if bias is None:
        scores, ids = logits.float().softmax(-1).topk(top_k)
        return ids, scores / scores.sum(-1, keepdim=True)
    scores = logits.float().sigmoid()
    keys = (scores + bias).unflatten(1, (routing.num_groups, -1))
    if (dropped := routing.num_groups - routing.top_groups) > 0:
        worst = keys.topk(2).values.sum(-1).topk(dropped, largest=False).indices
        keys = keys.scatter(1, worst[..., None].expand(-1, -1, keys.shape[2]), -torch.inf)
    ids = keys.flatten(1).topk(top_k).indices
    scores = scores.gather(1, ids)
    return ids, routing.scale * scores / scores.sum(-1, keepdim=True)


def _activate(inner: Tensor, spec: LayerSpec) -> Tensor:
    if not spec.shape.gated:
        return inner.relu()
    gate, up = inner.chunk(2, dim=-1)
    return clamped_swiglu(gate, up) if spec.oai else functional.silu(gate) * up


def make_layer(weights: LayerWeights) -> Layer:
    """With its own copy of `weights`, which are bfloat16."""
    spec, top_k = weights.spec, weights.spec.shape.top_k
    gate_up, down = weights.source.gate_up.clone(), weights.source.down.clone()
    router, biases = weights.router.clone(), weights.biases
    shared = {name: cast(Tensor, weight)[0].clone() for name, weight in weights.shared.items()}
    shared_gate_up = torch.cat([shared["gate"], shared["up"]]) if shared else None
    gate_up_bias = torch.cat([biases["gate_bias"], biases["up_bias"]], 1) if biases else None
    every_id = torch.arange(spec.shape.experts, device=down.device)

    def layer(x: Tensor, logits: Tensor | None) -> Tensor:
        if logits is None:
            logits = functional.linear(x, router, weights.router_bias)
        ids, route_weights = _route(logits, spec, weights.selection_bias)
        sorted_ids, routes = ids.flatten().sort()
        ends = torch.searchsorted(sorted_ids, every_id, right=True, out_int32=True)
        inner = torch._grouped_mm(x[routes // top_k], gate_up.mT, ends)
        if gate_up_bias is not None:
            inner += gate_up_bias[sorted_ids]
        rows = torch._grouped_mm(_activate(inner, spec), down.mT, ends)
        if biases:
            rows += biases["down_bias"][sorted_ids]
        unsorted: Tensor = torch.empty_like(rows).index_copy_(0, routes, rows)
        y = (unsorted.view(*ids.shape, -1) * route_weights.to(x.dtype)[..., None]).sum(1)
        if shared_gate_up is None:
            return y
        output = _activate(x @ shared_gate_up.T, spec) @ shared["down"].T
        if weights.shared_gate is not None:
            output *= (x @ weights.shared_gate.T).sigmoid()
        return y + output

    return layer
