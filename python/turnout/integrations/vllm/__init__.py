"""Turnout in vLLM: `--quantization turnout`, and `fused_experts`. Importing this needs no vLLM."""

import functools
import warnings
from typing import Any

from turnout.integrations.vllm._function import fused_experts

__all__ = ["fused_experts"]

_TESTED_VERSION = "0.35.0"


def _check_version(found: str) -> None:
    """The plugin reaches into vLLM's layers and loaders, which change with each minor release."""
    version, tested = found.partition("+")[0], _TESTED_VERSION
    if version.split(".")[:2] != tested.split(".")[:2]:
        raise RuntimeError(
            f"vLLM is {found}, but --quantization turnout is written for {tested}; install "
            f"vllm=={tested}, or serve without --quantization turnout"
        )
    if version != tested:
        warnings.warn(
            f"vLLM is {found}, but --quantization turnout is tested only with {tested}",
            stacklevel=2,
        )


@functools.cache
def _register() -> None:
    """The entry point, which vLLM may call more than once. It only watches for the flag.

    A registered quantization config would displace the checkpoint's own, whose type, name and
    fields vLLM's layers and models consult in hundreds of places. So the flag is taken away before
    vLLM reads it, and is remembered as the class of the model's config.
    """
    import vllm
    from vllm.config import ModelConfig

    initialize = ModelConfig.__post_init__

    @functools.wraps(initialize)
    def take_flag(config: Any, *args: Any, **kwargs: Any) -> None:
        if config.quantization != "turnout":
            initialize(config, *args, **kwargs)
            return
        _check_version(vllm.__version__)
        from turnout.integrations.vllm._config import TurnoutModelConfig

        config.quantization, config.__class__ = None, TurnoutModelConfig
        config.__post_init__(*args, **kwargs)

    ModelConfig.__post_init__ = take_flag
