"""A whole MoE block in one call: router, routing, experts, and the shared expert with its gate.

vLLM's interface for monolithic kernels hands over logits and keeps the shared expert, which would
leave a dozen launches around ours. So a `Block` takes the place of the runner's `_forward_impl`,
the body of vLLM's own custom op. The runner still sums over the ranks.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.config import RoutedScaleMode
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExpertsOrder
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from turnout._dispatch import ops
from turnout._layers.routing import route
from turnout._weights.packed import fill, layout_of, slices_of

_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter", "CPURouter")
_SCORINGS = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}
# With these, a router does more than score and rank.
_EXTRAS = ("custom_routing_function", "_hash_indices_table", "bias_vl", "eplb_state")


def routing_of(runner: Any) -> dict[str, Any] | None:
    """The options of `route` that equal the runner's routing, if a `Block` can stand in for it."""
    router, moe = runner.router, runner.moe_config
    if type(runner) is not MoERunner or type(router).__name__ not in _ROUTERS:
        return None
    if moe.dp_size > 1 or moe.pcp_size > 1 or moe.is_sequence_parallel:
        return None
    if moe.require_decomposed_backend or runner.shared_expert_gate is not None:
        return None
    if any(getattr(router, name, None) is not None for name in _EXTRAS):
        return None
    is_grouped = getattr(router, "use_grouped_topk", hasattr(router, "topk_group"))
    groups, top_groups = (router.num_expert_group, router.topk_group) if is_grouped else (1, 1)
    bias = getattr(router, "e_score_correction_bias", None)
    scale = getattr(router, "routed_scaling_factor", 1.0)
    # vLLM's routers differ among themselves on these.
    if groups >= moe.num_experts or (scale != 1 and bias is None and not is_grouped):
        return None
    if router.scoring_func not in _SCORINGS:
        return None
    options = {
        "top_k": router.top_k,
        "scoring": _SCORINGS[router.scoring_func],
        "renormalize": router.renormalize,
        "num_groups": groups,
        "top_groups": top_groups,
    }
    try:
        route(torch.empty(0, moe.num_experts, device="cpu"), **options)
    except ValueError:  # Beyond Turnout's limits.
        return None
    return options


def is_plain_linear(layer: Any) -> bool:
    return (
        type(layer).__name__ in ("GateLinear", "ReplicatedLinear")
        and isinstance(layer.quant_method, UnquantizedLinearMethod)
        and not layer.skip_bias_add
    )


class _Gate:
    """A packed copy of one of vLLM's small linear layers, which follows its weight."""

    def __init__(self, linear: Any, device: torch.device) -> None:
        self.linear, self._layout = linear, layout_of([linear.weight.data[None]], None)
        self.data = self._layout.empty(device)
        self.settings = ops.marshal(self.data.is_cuda, *self._layout.integers())
        linear._cpu_skip_gemm_dispatch = True  # Or vLLM's CPU back end frees the weight.
        load = linear.weight.weight_loader

        @functools.wraps(load)
        def load_and_refresh(*args: Any, **kwargs: Any) -> None:
            load(*args, **kwargs)
            self.refresh()

        linear.weight.weight_loader = load_and_refresh

    def refresh(self) -> None:
        fill(self.data, self._layout, slices_of([self.linear.weight.data[None]]))


class Block:
    """`routed` and `shared` are Stores. Without `shared`, any shared expert stays vLLM's."""

    def __init__(
        self, runner: Any, routing: dict[str, Any], routed: Any, shared: Any, takes_gate: bool
    ) -> None:
        self._runner, self._routed, self._shared = runner, routed, shared
        self._stock: Callable[..., Any] = runner._forward_impl
        device, router = routed.reader.device, runner.router
        self._gate = self._shared_gate = None
        if takes_gate and is_plain_linear(runner.gate):
            self._gate = _Gate(runner.gate, device)
        self._output_scale = 1.0
        if shared is not None:
            if (gate := getattr(runner._shared_experts._layer, "expert_gate", None)) is not None:
                self._shared_gate = _Gate(gate, device)
            # The runner would scale the routed experts' output alone, which it no longer sees.
            self._output_scale, runner.routed_scaling_factor = runner.routed_scaling_factor, 1.0
            runner._shared_experts = None
            runner._forward_entry = runner._select_forward()
        scale = getattr(router, "routed_scaling_factor", 1.0) * self._output_scale
        self._routing = ops.marshal(*ops.route_integers(**routing), scale)
        # Past this, a batch reads nearly every expert whatever its padding does.
        self._most_sparse_tokens = 2 * runner.moe_config.num_experts // router.top_k
        runner._forward_impl = self.forward

    def refresh(self) -> None:
        for gate in (self._gate, self._shared_gate):
            if gate is not None:
                gate.refresh()

    def _without_padding(self, rows: Tensor) -> Tensor:
        """Rows that pad a batch to a CUDA graph's size repeat the first, and so its experts."""
        if not 2 < len(rows) <= self._most_sparse_tokens:
            return rows
        is_padding = get_moe_padding_mask(len(rows))
        return rows if is_padding is None else torch.where(is_padding[:, None], rows[:1], rows)

    def _in_one_call(self, x: Tensor, logits: Tensor) -> Tensor:
        runner, gate, shared_gate = self._runner, self._gate, self._shared_gate
        self._routed.bind()
        tensors, settings = self._routed.fused._marshalled()
        tensors += (getattr(runner.router, "e_score_correction_bias", None),)
        settings += (self._routing,)
        given = None
        if gate is None:
            given = self._without_padding(logits if runner.gate is None else runner.gate(x)[0])
            tensors += None, None
        else:
            x = self._without_padding(x)
            tensors += gate.data, gate.linear.bias
            settings += (gate.settings,)
        if self._shared is not None:
            self._shared.bind()
            shared_tensors, shared_settings = self._shared.fused._marshalled()
            tensors += *shared_tensors, shared_gate and shared_gate.data
            settings += *shared_settings, shared_gate.settings if shared_gate else ""
        expert_map = runner.routed_experts.expert_map
        return ops.layer(x, tensors, settings, (), expert_map=expert_map, logits=given)

    def _in_steps(self, x: Tensor, *rest: Any) -> Any:
        """For experts that run as separate GEMMs."""
        y = self._stock(x, *rest)
        if self._shared is None:
            return y
        weights = torch.ones(len(x), 1, dtype=torch.float32, device=x.device)
        if self._shared_gate is not None:
            weights = self._shared_gate.linear(x)[0].float().sigmoid()
        ids = torch.zeros_like(weights, dtype=torch.int32)
        return self._shared(x, ids, weights, None, None).add_(y, alpha=self._output_scale)

    def forward(
        self,
        x: Tensor,
        logits: Tensor,
        shared_input: Tensor | None,
        input_ids: Tensor | None = None,
    ) -> Any:
        if self._routed.fused is None or (self._shared is not None and self._shared.fused is None):
            return self._in_steps(x, logits, shared_input, input_ids)
        if (shared := self._runner._shared_experts) is None:
            return self._in_one_call(x, logits)
        is_on_second_stream = shared.maybe_forward_async(shared_input)
        shared(shared_input, SharedExpertsOrder.NO_OVERLAP)
        y = self._in_one_call(x, logits)
        if is_on_second_stream:
            shared.wait()
        return shared.output, y


# These blocks leave the shared expert to the runner, and it is SwiGLU with at most a sigmoid gate.
_BLOCKS = ("Qwen3MoeSparseMoeBlock", "Qwen3NextSparseMoeBlock", "DeepseekV2MoE", "Glm4MoE")


def plain_shared_expert(block: nn.Module, runner: Any) -> Any:
    """The module of the runner's shared expert, if Turnout can take its place."""
    if type(block).__name__ not in _BLOCKS or runner._shared_experts is None:
        return None
    # In that mode the runner divides the shared expert's output, and the model makes up for it.
    is_guarded = runner.routed_scale_mode is RoutedScaleMode.OUTPUT_FP16_GUARD
    if is_guarded and runner.moe_config.in_dtype == torch.float16:
        return None
    mlp = runner._shared_experts._layer
    gate = getattr(mlp, "expert_gate", None)
    return mlp if gate is None or is_plain_linear(gate) else None
