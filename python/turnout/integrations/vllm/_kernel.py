"""Turnout's experts in vLLM's modular kernel, between its own dispatch and combine.

Tokens travel in 16 bits, and the experts quantize them if the checkpoint says so.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import modular_kernel, topk_weight_and_reduce
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize

# Takes x, ids, weights, the expert map and the output.
Run = Callable[[Tensor, Tensor, Tensor, Tensor | None, Tensor], Tensor]


def _always(*_: Any) -> bool:
    return True


class TurnoutExperts(modular_kernel.FusedMoEExpertsModular):
    """For tokens that come with their routes. It weights and sums those itself."""

    # Only vLLM's own choice of a kernel asks these. The plugin's config has checked already.
    _supports_current_device = _supports_no_act_and_mul = staticmethod(_always)
    _supports_quant_scheme = _supports_activation = staticmethod(_always)
    _supports_parallel_config = _supports_batch_invariance = staticmethod(_always)

    def __init__(self, run: Run, hidden: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._run, self._hidden = run, hidden

    @staticmethod
    def activation_format() -> Any:
        """Rows whose ids are all -1 may hold anything."""
        return modular_kernel.FusedMoEActivationFormat.PaddedStandard

    def router_weight_application(self) -> Any:
        return modular_kernel.RouterWeightApplication.GEMM1

    def finalize_weight_and_reduce_impl(self) -> Any:
        return topk_weight_and_reduce.TopKWeightAndReduceNoOP()

    def moe_problem_size(self, x: Tensor, w1: Tensor, w2: Tensor, ids: Tensor) -> tuple[int, ...]:
        return self.moe_config.num_local_experts, x.shape[-2], 0, x.shape[-1], ids.shape[1]

    def workspace_shapes(self, tokens: int, inner: int, hidden: int, *_: Any) -> tuple[Any, ...]:
        """The workspace comes from torch's allocator, since it is counted in bytes."""
        return (0,), (0,), (tokens, hidden)

    def _run_unpadded(
        self, x: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None, out: Tensor
    ) -> None:
        """DeepEP takes only some hidden sizes, to which vLLM pads the tokens."""
        if x.shape[1] > self._hidden:
            out[:, self._hidden :] = 0
            x, out = x[:, : self._hidden], out[:, : self._hidden]
        self._run(x, ids, weights, expert_map, out)

    def apply(self, output: Tensor, hidden_states: Tensor, **call: Any) -> None:
        routes = call["topk_ids"], call["topk_weights"], call["expert_map"]
        self._run_unpadded(hidden_states, *routes, output)


class TurnoutBatchedExperts(TurnoutExperts):
    """For tokens that come as [expert, room for tokens, hidden]. The combine weights them."""

    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.BatchedExperts

    def router_weight_application(self) -> Any:
        return modular_kernel.RouterWeightApplication.PREPARE

    def finalize_weight_and_reduce_impl(self) -> Any:
        return topk_weight_and_reduce.TopKWeightAndReduceDelegate()

    def workspace_shapes(self, tokens: int, inner: int, hidden: int, *_: Any) -> tuple[Any, ...]:
        return (0,), (0,), (self.moe_config.num_local_experts, tokens, hidden)

    def apply(self, output: Tensor, hidden_states: Tensor, **call: Any) -> None:
        (experts, room, hidden), device = hidden_states.shape, hidden_states.device
        counts = call["expert_tokens_meta"].expert_num_tokens[:experts, None]
        numbers = torch.arange(max(experts, room), dtype=torch.int32, device=device)
        ids = torch.where(numbers[:room] < counts, numbers[:experts, None], -1).view(-1, 1)
        weights = torch.ones_like(ids, dtype=torch.float32)
        self._run_unpadded(hidden_states.flatten(0, 1), ids, weights, None, output.view(-1, hidden))


def make_kernel(run: Run, hidden: int, moe: Any, quant_config: Any, routing_tables: Any) -> Any:
    transport = maybe_make_prepare_finalize(
        moe, quant_config, routing_tables, allow_new_interface=True, input_dtype=moe.in_dtype
    )
    if transport.activation_format.is_batched:
        room = transport.max_num_tokens_per_rank(), transport.num_dispatchers()
        experts: TurnoutExperts = TurnoutBatchedExperts(run, hidden, moe, quant_config, *room)
    else:
        experts = TurnoutExperts(run, hidden, moe, quant_config)
    return modular_kernel.FusedMoEKernel(transport, experts)
