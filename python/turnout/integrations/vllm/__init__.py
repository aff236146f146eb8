"""Turnout in vLLM: `--quantization turnout`, and `fused_experts`. Importing this needs no vLLM."""

from turnout.integrations.vllm._function import fused_experts

__all__ = ["fused_experts"]


def _register() -> None:
    """The entry point. It only makes the name known, and vLLM may call it more than once."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from turnout.integrations.vllm._config import NAME, TurnoutConfig

    register_quantization_config(NAME)(TurnoutConfig)
