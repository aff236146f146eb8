"""Runs vLLM's loader with Turnout in the MoE layers, and follows the model's later updates."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from vllm.distributed import get_ep_group
from vllm.logger import init_logger
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.quantization import base_config
from vllm.model_executor.models.utils import WeightsMapper

from turnout._checkpoint import CheckpointError
from turnout.integrations.vllm._block import Block, plain_shared_expert, routing_of
from turnout.integrations.vllm._declared import Declared
from turnout.integrations.vllm._dense import patching_dense_layers
from turnout.integrations.vllm._method import TurnoutMoEMethod, take_shared_expert
from turnout.integrations.vllm._store import Store

EXPERT = re.compile(r"\bexperts\.\d+\.")  # In the name of a routed expert's tensor.
_OF_GPT_OSS = re.compile(
    r"\b(layers\.\d+)\.mlp\.experts\.(gate_up|down)_proj(_blocks|_scales|_bias|)$"
)
_GPT_OSS_SUFFIXES = {"": "weight", "_blocks": "weight", "_scales": "weight_scale", "_bias": "bias"}

Weights = Iterable[tuple[str, Tensor]]

_logger = init_logger("vllm.turnout")


def _drop_dense_g_idx() -> Any:
    """vLLM drops every `g_idx`, as its kernels have no act-order. The experts' are needed."""
    return WeightsMapper(
        orig_to_new_regex={re.compile(rf"^(?!.*{EXPERT.pattern}).*\.g_idx$"): None}
    )


def _without_gpt_oss_experts(weights: Weights, layers: list[Any]) -> Iterator[tuple[str, Tensor]]:
    """vLLM's gpt-oss would copy its stacks straight into parameters of vLLM's shapes."""
    for name, stack in weights:
        if (match := _OF_GPT_OSS.search(name)) is None:
            yield name, stack
            continue
        path, projection, end = match.groups()
        roles = ("down",) if projection == "down" else ("gate", "up")
        for layer in (each for each in layers if f"{path}." in each.layer_name):
            for id, tensor in enumerate(stack if end else stack.mT):
                for place, role in enumerate(roles):  # Rows of gate and up take turns.
                    rows = tensor[place :: len(roles)]
                    layer.quant_method.receive(layer, id, role, _GPT_OSS_SUFFIXES[end], rows)


class _Model:
    """Turnout's part of one model."""

    def __init__(self, config: Any, model_config: Any) -> None:
        self._config, self._model_config = config, model_config
        self._layers: list[Any] = []
        self._stores: list[Store] = []

    def make_store(self, owner: nn.Module, reader: Any, is_quantized: bool = True) -> Store:
        declared = self._model_config.turnout_declared if is_quantized else Declared()
        self._stores.append(Store(owner, reader, declared))
        return self._stores[-1]

    def _fuse(self, parent: nn.Module, runner: Any) -> Block | None:
        config, routed = self._config, runner.routed_experts.quant_method.store
        routing = routing_of(runner)
        if routing is None or config.aux_output_config.enable_return_routed_experts:
            return None
        # By now vLLM has chosen which of its own parameters to offload, or to quantize.
        takes_dense = not config.offload_config.uva.cpu_offload_gb
        takes_dense &= self._model_config.quantization_config is None
        shared = None
        if takes_dense and (mlp := plain_shared_expert(parent, runner)) is not None:
            shared = take_shared_expert(mlp, routed.reader, self.make_store)
        return Block(runner, routing, routed, shared, takes_dense)

    def attach(self, model: Any) -> Any:
        """To the model as vLLM has built it, before any weight has come."""
        for parent in list(model.modules()):
            for runner in (each for each in parent.children() if isinstance(each, MoERunner)):
                layer = runner.routed_experts
                if isinstance(layer.quant_method, TurnoutMoEMethod) and layer not in self._layers:
                    self._layers.append(layer)
                    first_new = len(self._stores)
                    block = self._fuse(parent, runner)
                    stores = [layer.quant_method.store, *self._stores[first_new:]]
                    # vLLM calls this at the end of every load and every update.
                    layer.process_weights_after_loading = functools.partial(
                        self._finish, stores, block
                    )
        if not self._stores:
            _logger.warning(
                "--quantization turnout has no effect: %s has no routed experts in vLLM's common "
                "layer",
                type(model).__name__,
            )
            return model
        load_weights = model.load_weights

        @functools.wraps(load_weights)
        def load_in_batches(weights: Weights, *args: Any, **kwargs: Any) -> Any:
            if self._model_config.hf_config.model_type == "gpt_oss":
                weights = _without_gpt_oss_experts(weights, self._layers)
            with self._discarding_on_error(), ExitStack() as stack:
                mapper = "get_checkpoint_weight_mapper", staticmethod(_drop_dense_g_idx)
                stack.enter_context(patch.object(base_config.QuantizationConfig, *mapper))
                for store in self._stores:
                    stack.enter_context(store.deferring())
                return load_weights(weights, *args, **kwargs)

        model.load_weights = load_in_batches
        return model

    @contextmanager
    def _discarding_on_error(self) -> Iterator[None]:
        """The tensors of a failed update must not mix with those of the next."""
        try:
            yield
        except BaseException:
            for store in self._stores:
                store.discard()
            raise

    def _finish(self, stores: list[Store], block: Block | None) -> None:
        with self._discarding_on_error():
            for store in stores:
                store.finish()
        if block is not None:
            block.refresh()

    def pack(self, is_dummy: bool) -> None:
        """Before vLLM records the parameters' shapes for its updates."""
        for store in self._stores:
            store.fill_with_dummies() if is_dummy else store.finish()
        if self._config.parallel_config.enable_eplb:
            self._check_movable()

    def _check_movable(self) -> None:
        group = get_ep_group()
        everywhere: list[Any] = [None] * group.world_size
        kinds = [layer.quant_method.store.kinds() for layer in self._layers]
        torch.distributed.all_gather_object(everywhere, kinds, group.cpu_group)
        for layer, *of_ranks in zip(self._layers, *everywhere, strict=True):
            if len({kind for each in of_ranks for kind in each}) > 1:
                raise CheckpointError(
                    f"the experts of {layer.layer_name} differ in format, so one cannot take "
                    "another's place; leave out --enable-eplb"
                )


def load_with_turnout(load: Callable[[], Any], loader: Any, config: Any, model_config: Any) -> Any:
    """`load` calls the `loader`'s `load_model`."""
    source, ours = model_config.turnout_source, _Model(config, model_config)
    stock_method = RoutedExperts._get_quant_method
    create_model, load_weights = loader.create_model, loader.load_weights

    def method(layer: Any, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        if type(layer).__module__.startswith("vllm.models."):  # A model's own kind of experts.
            return stock_method(layer, prefix, quant_config, moe_config)
        return TurnoutMoEMethod(moe_config, source, ours.make_store)

    def linear_method(quant_config: Any, layer: Any, prefix: str) -> Any:
        """A list of skipped layers misses those that vLLM names otherwise, as Granite's Mamba.

        vLLM would then cast their 16-bit weights to integers, without an error.
        """
        is_plain = source.only_experts and quant_config.online_quantization_config is None
        if is_plain and not EXPERT.search(prefix):
            return linear.UnquantizedLinearMethod()
        return base_config.resolve_quant_method(quant_config, layer, prefix)

    def load_and_pack(*args: Any) -> None:
        load_weights(*args)
        ours.pack(loader.load_config.load_format == "dummy")

    with (
        patching_dense_layers(),
        patch.object(RoutedExperts, "_get_quant_method", method),
        patch.object(linear, "resolve_quant_method", linear_method),
        patch.object(loader, "create_model", lambda **k: ours.attach(create_model(**k))),
        patch.object(loader, "load_weights", load_and_pack),
    ):
        return load()
