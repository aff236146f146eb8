"""Claims a checkpoint for `--quantization turnout`, and chooses each layer's method."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

NAME = "turnout"
_TYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
    "U8": torch.uint8,
}


class TurnoutConfig(QuantizationConfig):
    """vLLM imports this in every process, so the rest is imported only once it is asked for."""

    def __init__(self, fields: dict[str, Any] | None = None) -> None:
        super().__init__()
        self._fields = fields
        self._plain: set[str] = set()  # The projections that the files have in floating point.

    def get_name(self) -> Any:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 90

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> TurnoutConfig:
        if config.get("quant_method") == "gpt_oss_mxfp4":  # vLLM's own renaming.
            config = config | {"quant_method": "mxfp4"}
        elif str(config.get("quant_method")).startswith("modelopt"):
            config = config | config.get("quantization", {}) | {"quant_method": "modelopt"}
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> Any:
        return NAME if user_quant == NAME else None

    @staticmethod
    def get_checkpoint_weight_mapper() -> Any:
        """vLLM's would drop `g_idx`, which act-order needs."""
        from vllm.model_executor.models.utils import WeightsMapper

        return WeightsMapper()

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        """Goes by the files' tensors, since a config's list of skipped layers can be wrong."""
        from vllm.transformers_utils.config import get_safetensors_params_metadata

        from turnout._checkpoint import methods
        from turnout.integrations.vllm._inbox import Source

        self.source = Source(Path(model_name), *methods.find_method(Path(model_name), self._fields))
        table = get_safetensors_params_metadata(model_name, revision=revision)
        parts = {name: name.rpartition(".")[::2] for name in table}
        quantized = {stem for stem, suffix in parts.values() if suffix in methods._SIGNS}
        self._plain = {stem for stem, suffix in parts.values() if suffix == "weight"} - quantized
        self.source.types = {
            suffix: _TYPES[table[name]["dtype"]]
            for name, (stem, suffix) in parts.items()
            if stem in quantized and table[name]["dtype"] in _TYPES
        }

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        names = hf_to_vllm_mapper.apply_list([f"{stem}.weight" for stem in self._plain])
        self._plain |= {name.removesuffix(".weight") for name in names}

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

        from turnout.integrations.vllm._linear import TurnoutLinearMethod
        from turnout.integrations.vllm._moe import TurnoutMoEMethod

        if isinstance(layer, RoutedExperts):
            return TurnoutMoEMethod(layer.moe_config, self.source)
        if not isinstance(layer, LinearBase):
            return None
        parent, dot, leaf = prefix.rpartition(".")
        stems = [parent + dot + name for name in self.packed_modules_mapping.get(leaf, [leaf])]
        if self.source.method is None or prefix in self._plain or self._plain.issuperset(stems):
            return UnquantizedLinearMethod()
        return TurnoutLinearMethod(self.source, stems)
