"""Runs vLLM's loader, with Turnout's method in the routed experts and vLLM's everywhere else."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from vllm.logger import init_logger
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization.base_config import (
    QuantizationConfig,
    resolve_quant_method,
)
from vllm.model_executor.models.utils import WeightsMapper

from turnout.integrations.vllm import _mends, _refusals
from turnout.integrations.vllm._inbox import Source
from turnout.integrations.vllm._moe import TurnoutMoEMethod

EXPERT = re.compile(r"\bexperts\.\d+\.")  # In the name of a routed expert's tensor.

_logger = init_logger("vllm.turnout")


def _drop_dense_g_idx() -> Any:
    """vLLM drops every `g_idx`, as its kernels have no act-order. The experts' are needed."""
    return WeightsMapper(
        orig_to_new_regex={re.compile(rf"^(?!.*{EXPERT.pattern}).*\.g_idx$"): None}
    )


def load_with_turnout(load: Callable[[], Any], loader: Any, source: Source) -> Any:
    def method(layer: Any, prefix: str, quant_config: Any, moe_config: Any) -> TurnoutMoEMethod:
        return TurnoutMoEMethod(moe_config, source)

    def linear_method(quant_config: Any, layer: Any, prefix: str) -> Any:
        """A list of skipped layers misses those that vLLM names otherwise, as Granite's Mamba.

        vLLM would then cast their 16-bit weights to integers, without an error.
        """
        is_plain = source.only_experts and quant_config.online_quantization_config is None
        if is_plain and not EXPERT.search(prefix):
            return linear.UnquantizedLinearMethod()
        return resolve_quant_method(quant_config, layer, prefix)

    def on_sleep(level: int) -> None:
        _refusals.check_sleep(level)
        type(loader).on_sleep(loader, level)

    with (
        _mends.applied(),
        patch.object(RoutedExperts, "_get_quant_method", method),
        patch.object(linear, "resolve_quant_method", linear_method),
        patch.object(
            QuantizationConfig, "get_checkpoint_weight_mapper", staticmethod(_drop_dense_g_idx)
        ),
    ):
        model = load()
    if any(isinstance(getattr(m, "quant_method", None), TurnoutMoEMethod) for m in model.modules()):
        model.load_weights, loader.on_sleep = _refusals.refuse_reload, on_sleep
    else:
        _logger.warning(
            "--quantization turnout has no effect: %s has no routed experts in vLLM's common layer",
            type(model).__name__,
        )
    return model
