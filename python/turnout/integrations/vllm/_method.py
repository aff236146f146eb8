"""The methods for vLLM's routed and shared experts, which take their tensors from its loader."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from turnout._checkpoint import CheckpointError
from turnout._layers.activation import NAMED
from turnout.integrations.vllm import _function
from turnout.integrations.vllm._kernel import make_kernel
from turnout.integrations.vllm._reading import SUFFIXES, Reader, Shapes, Source


def _add_inlet(module: nn.Module, name: str, loader: Callable[..., Any]) -> None:
    """Gives the parameter `name` this loader. If there is none, it makes one that holds nothing.

    vLLM would cut each tensor into equal parts, which can fall inside a group or a word. These
    loaders take whole tensors instead.
    """
    if name not in module._parameters:
        module.register_parameter(name, nn.Parameter(torch.empty(0), requires_grad=False))
    vars(loader)["supports_moe_loading"] = True
    vars(module.get_parameter(name))["weight_loader"] = loader


class TurnoutMoEMethod(FusedMoEMethodBase):
    requires_device_loading = False  # Offloaded parameters are written where they are.
    supports_eplb = True

    def __init__(self, moe: Any, source: Source, make_store: Callable[[Any, Reader], Any]) -> None:
        super().__init__(moe)
        self.moe_quant_config = FUSED_MOE_UNQUANTIZED_CONFIG
        self._source, self._make_store = source, make_store
        self._hidden = moe.hidden_dim  # Before vLLM pads it.
        self._global_ids: dict[int, int] = {}

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        return self.moe_quant_config

    def create_weights(self, layer: Any, *_: Any, **__: Any) -> None:
        name, moe = _function.name_of(layer.activation), self.moe
        clamps = layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
        softcaps = moe.activation_situ_beta, moe.activation_situ_linear_beta
        activation = _function.translate(name, *clamps, softcaps)
        shapes = Shapes(
            layer.local_num_experts,
            self._hidden,
            moe.intermediate_size,
            activation,
            functools.partial(_function.evaluate, activation),
            gated=_function.is_gated(name),
            has_bias=moe.has_bias,
            weights_on_input=layer.apply_router_weight_on_input,
        )
        self._roles = {"w1": shapes.roles[0], "w3": "up", "w2": "down"}
        names = {"up": layer.ckpt_up_proj_name, "down": layer.ckpt_down_proj_name}
        names[shapes.roles[0]], path, ids = (
            layer.ckpt_gate_proj_name,
            layer.layer_name,
            self._global_ids,
        )

        def stem(index: int, role: str) -> str:
            return f"{path}.{ids.get(index, index)}.{names[role]}"

        place = moe.tp_rank, moe.tp_size, torch.empty(0).device, layer.params_dtype
        self.store = self._make_store(layer, Reader(self._source, shapes, stem, *place))
        for suffix in (*SUFFIXES, "bias") if moe.has_bias else SUFFIXES:
            for side in ("w13", "w2"):
                _add_inlet(layer, f"{side}_{suffix}", functools.partial(self._load, layer, suffix))

    def receive(self, layer: Any, expert_id: int, role: str, suffix: str, tensor: Tensor) -> bool:
        """False for another rank's expert."""
        index: int = layer._map_global_expert_id_to_local_expert_id(expert_id)
        if index >= 0:
            self._global_ids[index] = expert_id
            self.store.receive(index, role, suffix, tensor)
        return index >= 0

    def _load(
        self,
        layer: Any,
        suffix: str,
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str = "",
        shard_id: str | None = None,
        expert_id: int | None = None,
        return_success: bool = False,
    ) -> bool:
        # Under this activation, vLLM's halves of w13 are not gate and up.
        is_interleaved = _function.name_of(layer.activation) == "swigluoai"
        if expert_id is None or shard_id not in self._roles or is_interleaved:
            raise CheckpointError(
                f"{self._source.model}: {layer.layer_name} gets {weight_name or suffix} in a form "
                "that the plugin does not read; serve it without --quantization turnout"
            )
        role = self._roles[shard_id]
        if loaded_weight.dim() != 3:
            return self.receive(layer, expert_id, role, suffix, loaded_weight)
        ids = list(range(layer.global_num_experts))
        if len(loaded_weight) < len(ids):  # Llama 4 has picked this rank's already.
            ids = [id for id in ids if layer._map_global_expert_id_to_local_expert_id(id) >= 0]
        for id, tensor in zip(ids, loaded_weight, strict=True):
            self.receive(layer, id, role, suffix, tensor)
        return True

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.moe_kernel is None:  # type: ignore[has-type]
            tables = layer._expert_routing_tables()
            self.moe_kernel = make_kernel(
                self.store, self._hidden, self.moe, self.moe_quant_config, tables
            )

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any = None,
        shared_experts_input: Tensor | None = None,
    ) -> Any:
        return self.moe_kernel.apply(
            x,
            layer.w13_weight,
            layer.w2_weight,
            topk_weights,
            topk_ids,
            layer.activation,
            layer.global_num_experts,
            layer.expert_map,
            layer.apply_router_weight_on_input,
            shared_experts,
            shared_experts_input,
        )


class _InBlock(QuantizeMethodBase):
    """For a linear layer of a shared expert that runs with the routed ones."""

    requires_device_loading = False

    def create_weights(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError("the layer was built with vLLM's own method")

    def apply(self, *_: Any, **__: Any) -> Tensor:
        raise RuntimeError(
            "this shared expert is packed with the routed ones; call the whole MoE block, or serve "
            "without --quantization turnout"
        )


def take_shared_expert(mlp: Any, routed: Reader, make_store: Callable[..., Any]) -> Any:
    """Frees the weights of vLLM's two linear layers, and gives the Store that loads instead."""
    first, down = mlp.gate_up_proj, mlp.down_proj
    kinds = {isinstance(each.quant_method, UnquantizedLinearMethod) for each in (first, down)}
    if len(kinds) > 1 or (routed.source.method_name == "mxfp4" and kinds != {True}):
        return None
    silu, path = NAMED["silu"], down.prefix.rpartition(".")[0]
    activate = functools.partial(_function.evaluate, silu)
    reader = replace(
        routed,
        shapes=Shapes(1, down.output_size, down.input_size, silu, activate),
        stem=lambda _, role: f"{path}.{role}_proj",
        rank=down.tp_rank,
        size=down.tp_size,
    )

    def load(
        roles: dict[Any, str], suffix: str, param: Tensor, loaded_weight: Tensor, shard: Any = None
    ) -> None:
        if shard not in roles:
            raise CheckpointError(
                f"{reader.source.model}: {path} has gate and up in one tensor, which the plugin "
                "does not read; serve this checkpoint without --quantization turnout"
            )
        store.receive(0, roles[shard], suffix, loaded_weight)

    for layer, roles in ((first, {0: "gate", 1: "up"}), (down, {None: "down"})):
        layer.quant_method, layer._skip_layerwise_reload = _InBlock(), True
        for name in [name for name, _ in layer.named_parameters(recurse=False)]:
            delattr(layer, name)
            with reader.device:
                _add_inlet(layer, name, functools.partial(load, roles, name))
    store = make_store(first, reader, is_quantized=kinds != {True})
    return store
