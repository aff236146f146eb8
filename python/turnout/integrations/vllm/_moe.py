"""The method for vLLM's routed experts, which takes their tensors from vLLM's loader."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.model_loader.reload.types import WeightReloadValidator

from turnout._checkpoint import CheckpointError, methods
from turnout._checkpoint.files import Tensors
from turnout._checkpoint.projection import Projection, Stored, with_compute
from turnout._layers.moe import Experts
from turnout._model.packing import pack_experts
from turnout._model.sites import Expert, Site
from turnout._parallel.split import output_step, split_down, take_outputs
from turnout._weights.quantized import QuantizedWeight
from turnout.integrations.vllm import _function

# Every suffix that a projection's tensors have in some format, but for its bias.
SUFFIXES = (
    *methods._SIGNS,
    *("weight", "weight_shape", "weight_zero_point", "weight_global_scale", "weight_scale_2"),
    *("g_idx", "weight_g_idx"),
    *("input_scale", "input_zero_point", "input_global_scale", "activation_scale"),
)


class Mxfp4:
    """Experts in MXFP4, one matrix each, beside dense layers in some other format."""

    def read(self, stored: Stored) -> Projection:
        codes = "weight_packed" if stored.has("weight_packed") else "weight"
        return Projection(stored.fp4("mxfp4", codes, "weight_scale"))


@dataclass
class Source:
    """What the plugin knows of the checkpoint. It decodes tensors with Turnout's own readers."""

    model: Path
    method_name: str | None
    method: methods.Method | None
    only_experts: bool = False  # The files are known to quantize nothing else.

    def decode(
        self,
        stem: str,
        tensors: Mapping[str, Tensor],
        shape: tuple[int, int],
        device: torch.device,
        dtype: torch.dtype,
    ) -> Projection:
        """The whole projection [out, in], on the CPU, with the compute type for `device`."""
        held = Tensors.held(self.model, {f"{stem}.{key}": value for key, value in tensors.items()})
        stored = Stored(held, stem, *shape)
        projection = methods.read_projection(self.method, stored)
        if stored.has("bias"):
            projection.bias = stored.read("bias", (), shape[:1])
        for name in sorted(held.unread):
            held.fail(name, "has no place in the format that the config describes; correct it")
        return with_compute(stem, projection, "auto", device, dtype)


class _LayerSite(Site):
    """What packing needs to know, from a vLLM layer."""

    def __init__(self, layer: Any) -> None:
        name, moe = _function.name_of(layer.activation), layer.moe_config
        clamps = layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
        softcaps = moe.activation_situ_beta, moe.activation_situ_linear_beta
        self.activation = activation = _function.translate(name, *clamps, softcaps)
        vars(self)["activate"] = functools.partial(_function.evaluate, activation)
        self.path, self.count = layer.layer_name, layer.local_num_experts
        self.gated = _function.is_gated(name)
        self.roles = ("gate", "up", "down") if self.gated else ("up", "down")
        self.hidden, self.inner = moe.hidden_dim, moe.intermediate_size
        self.weights_on_input = layer.apply_router_weight_on_input


def _keep_share(expert: Expert, rank: int, size: int) -> None:
    down = expert["down"]
    step = max(output_step(expert[role].weight) for role in expert if role != "down")
    channels, down.weight = split_down(down.weight, step, rank, size)
    rows: range | Tensor = channels
    if down.order is not None:  # The rank makes just the channels that its groups multiply.
        rows, down.order = down.order[channels.start : channels.stop].long(), None
    if rank:
        down.bias = None
    for role in expert.keys() - {"down"}:
        projection = expert[role]
        projection.weight = take_outputs(projection.weight, rows)
        if projection.bias is not None:
            projection.bias = projection.bias[torch.as_tensor(rows)]


class TurnoutMoEMethod(FusedMoEMethodBase):
    """vLLM would cut each tensor into equal parts, which can fall inside a group or a word.

    So parameters here hold nothing: their loaders keep the whole tensors, which vLLM has only
    mapped from the file, and the cut is made after decoding.
    """

    def __init__(self, moe: Any, source: Source) -> None:
        super().__init__(moe)
        self._source = source
        # By local expert and vLLM's name for the projection, then by suffix.
        self._tensors: dict[tuple[int, str], dict[str, Tensor]] = defaultdict(dict)
        self._global_ids: dict[int, int] = {}
        self._stacks: dict[str, Tensor] = {}  # gpt-oss cuts its own, and hands over all at once.

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *_: Any, **__: Any
    ) -> tuple[int, int]:
        return hidden_size, intermediate_size_per_partition

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def create_weights(self, layer: Any, *_: Any, **__: Any) -> None:
        self._site = _LayerSite(layer)
        for suffix in (*SUFFIXES, "bias") if self.moe.has_bias else SUFFIXES:
            for name in (f"w13_{suffix}", f"w2_{suffix}"):
                loader: Any = functools.partial(self._receive, layer, name)
                loader.supports_moe_loading = True
                parameter = nn.Parameter(torch.empty(0), requires_grad=False)
                vars(parameter)["weight_loader"] = loader
                layer.register_parameter(name, parameter)

    def _receive(
        self,
        layer: Any,
        name: str,
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str = "",
        shard_id: str | None = None,
        expert_id: int | None = None,
        return_success: bool = False,
    ) -> bool:
        if hasattr(layer, "turnout"):
            refuse_reload()
        if shard_id is None and expert_id is None and self._source.method_name == "mxfp4":
            self._stacks[name] = loaded_weight.cpu()
            return True
        # Under this activation, vLLM's halves of w13 are not gate and up.
        is_interleaved = _function.name_of(layer.activation) == "swigluoai"
        if expert_id is None or shard_id not in ("w1", "w2", "w3") or is_interleaved:
            raise CheckpointError(
                f"{self._source.model}: {layer.layer_name} gets {name} in a form that the plugin "
                "does not read; serve this checkpoint without --quantization turnout"
            )
        suffix, is_stack = name.partition("_")[2], loaded_weight.dim() == 3
        local_id = layer._map_global_expert_id_to_local_expert_id
        ids = list(range(layer.global_num_experts)) if is_stack else [expert_id]
        if is_stack and len(loaded_weight) < len(ids):  # Llama 4 has picked this rank's already.
            ids = [id for id in ids if local_id(id) >= 0]
        for id, tensor in zip(ids, loaded_weight if is_stack else [loaded_weight], strict=True):
            if (local := local_id(id)) >= 0:
                self._tensors[local, shard_id][suffix] = tensor.cpu()
                self._global_ids[local] = id
        return is_stack or local >= 0

    def _stacked_expert(self, layer: Any, index: int) -> Expert:
        def read(side: str) -> tuple[QuantizedWeight, Tensor]:
            names = [f"{side}_{suffix}" for suffix in ("weight", "weight_scale", "bias")]
            for name in set(names) - self._stacks.keys():
                raise CheckpointError(f"{self._source.model}: {layer.layer_name} lacks {name}")
            codes, scales, bias = (self._stacks[name][index] for name in names)
            return QuantizedWeight("mxfp4", codes, scales), bias

        parts = _function.split_roles(_function.name_of(layer.activation), *read("w13"))
        expert = {role: Projection(parts[role], parts[f"{role}_bias"]) for role in ("gate", "up")}
        return expert | {"down": Projection(*read("w2"))}

    def _expert(self, layer: Any, device: torch.device, index: int) -> Expert:
        if self._stacks:
            return self._stacked_expert(layer, index)
        site = self._site
        sources = {"w1": layer.ckpt_gate_proj_name, "w3": layer.ckpt_up_proj_name}
        sources["w2"] = layer.ckpt_down_proj_name
        shards = ("w1", "w3", "w2") if site.gated else ("w1", "w2")
        expert = {}
        for role, shard in zip(site.roles, shards, strict=True):
            stem = f"{site.path}.{self._global_ids.get(index, index)}.{sources[shard]}"
            tensors = self._tensors.pop((index, shard), {})
            expert[role] = self._source.decode(
                stem, tensors, site.shape(role), device, layer.params_dtype
            )
        _keep_share(expert, self.moe.tp_rank, self.moe.tp_size)
        return expert

    def process_weights_after_loading(self, layer: Any) -> None:
        device = layer.w13_weight.device
        read = functools.partial(self._expert, layer, device)
        site = self._site
        layer.turnout = pack_experts(site, site.activation, read, range(site.count), device)
        layer.turnout_no_reload = NoReload()
        self._stacks.clear()

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any = None,
        shared_experts_input: Tensor | None = None,
    ) -> Any:
        """vLLM's runner adds the shared experts, and sums over the ranks."""
        experts, table = layer.turnout, layer.expert_map
        if table is None:
            return experts(x, topk_ids, topk_weights)
        if experts.local_ids is None and isinstance(experts.parts[0], Experts):
            return experts.parts[0](x, topk_ids, topk_weights, table)
        inside = topk_ids.long().clamp(0, len(table) - 1)
        return experts(x, table[inside].masked_fill(inside != topk_ids, -1), topk_weights)


def refuse(feature: str, remedy: str) -> NoReturn:
    raise ValueError(
        f"--quantization turnout does not support {feature}; {remedy}, or serve without "
        "--quantization turnout"
    )


def refuse_reload(*_: Any, **__: Any) -> NoReturn:
    refuse("reloading weights", "start vLLM again with the new checkpoint")


class NoReload(nn.Module, WeightReloadValidator):
    """`reload_weights` asks each such module of a model before it changes anything."""

    def validate_weight_reload(self) -> None:
        refuse_reload()
