"""The same layer on torch's `grouped_mm` in bfloat16, as transformers runs it by default."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from turnout._bench import timing
from turnout._bench.catalog import Shape
from turnout._bench.weights import FloatWeights
from turnout._bench.workload import Workload

ExpertsCall = Callable[[Tensor, Tensor, Tensor], Tensor]


def _transformers_experts(weights: FloatWeights) -> ExpertsCall:
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    config = Qwen3MoeConfig(
        hidden_size=weights.shape.hidden,
        moe_intermediate_size=weights.shape.inner,
        num_experts=weights.shape.experts,
    )
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        experts = Qwen3MoeExperts(config)
    experts.gate_up_proj = torch.nn.Parameter(weights.gate_up, requires_grad=False)
    experts.down_proj = torch.nn.Parameter(weights.down, requires_grad=False)
    return experts


def _torch_experts(weights: FloatWeights) -> ExpertsCall:
    shape = weights.shape
    every_id = torch.arange(shape.experts, device=weights.down.device)

    def experts(x: Tensor, ids: Tensor, route_weights: Tensor) -> Tensor:
        sorted_ids, routes = ids.flatten().sort()
        ends = torch.searchsorted(sorted_ids, every_id, right=True, out_int32=True)
        inner = torch._grouped_mm(x[routes // shape.top_k], weights.gate_up.mT, ends)
        if shape.gated:
            inner = functional.silu(inner[:, : shape.inner]) * inner[:, shape.inner :]
        else:
            inner = inner.relu()
        rows = torch._grouped_mm(inner, weights.down.mT, ends)
        unsorted: Tensor = torch.empty_like(rows).index_copy_(0, routes, rows)
        return (unsorted.view(*ids.shape, -1) * route_weights[..., None]).sum(1)

    return experts


@functools.cache
def _has_transformers() -> bool:
    """Releases before 5 have no `grouped_mm` experts."""
    try:
        return importlib.util.find_spec("transformers.integrations.moe") is not None
    except ImportError:
        return False


def name(shape: Shape) -> str:
    own = shape.gated and _has_transformers()
    return "transformers-grouped_mm" if own else "torch-grouped_mm"


def calls(weights: FloatWeights, workload: Workload) -> list[timing.Call]:
    """One call for each of the workload's routings, taking copies of the weights in turn."""
    shape, x = weights.shape, workload.x
    bytes_hit = workload.experts_hit * shape.expert_weights * 2
    count = timing.copies_for_cold_cache(x.device, bytes_hit, len(workload.logits))
    copies = [weights] + [
        FloatWeights(shape, weights.gate_up.clone(), weights.down.clone()) for _ in range(count - 1)
    ]
    make = _torch_experts if name(shape) == "torch-grouped_mm" else _transformers_experts
    layers = [make(copy) for copy in copies]

    def layer(experts: ExpertsCall, logits: Tensor) -> Tensor:
        scores, ids = logits.softmax(-1).topk(shape.top_k)
        return experts(x, ids, (scores / scores.sum(-1, keepdim=True)).to(x.dtype))

    return [
        functools.partial(layer, layers[index % count], logits)
        for index, logits in enumerate(workload.logits)
    ]
