"""Turnout in vLLM: `--quantization turnout`, and `fused_experts`. Importing this needs no vLLM."""

import functools
from typing import Any

from turnout.integrations.vllm._function import fused_experts

__all__ = ["fused_experts"]


@functools.cache
def _register() -> None:
    """The entry point, which vLLM may call more than once. It only watches for the flag.

    A registered quantization config would displace the checkpoint's own, whose type, name and
    fields vLLM's layers and models consult in hundreds of places. So the flag is taken away before
    vLLM reads it, and is remembered as the class of the model's config.
    """
    from vllm.config import ModelConfig

    initialize = ModelConfig.__post_init__

    @functools.wraps(initialize)
    def take_flag(config: Any, *args: Any, **kwargs: Any) -> None:
        if config.quantization != "turnout":
            initialize(config, *args, **kwargs)
            return
        from turnout.integrations.vllm._config import TurnoutModelConfig

        config.quantization, config.__class__ = None, TurnoutModelConfig
        config.__post_init__(*args, **kwargs)

    ModelConfig.__post_init__ = take_flag
