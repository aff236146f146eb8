"""Turnout's quantized weights as compressed-tensors has them on disk."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from turnout._checkpoint.projection import pack_halves
from turnout._weights.quantized import QuantizedWeight

FILE_FORMATS = {
    "int4": "pack-quantized",
    "int8": "int-quantized",
    "fp8": "float-quantized",
    "fp8_block": "float-quantized",
    "mxfp4": "mxfp4-pack-quantized",
}


def _words(packed_bytes: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(packed_bytes, (0, -packed_bytes.shape[1] % 4))
    return padded.flatten().contiguous().view(torch.int32).view(len(padded), -1)


def encode(weight: QuantizedWeight) -> dict[str, Tensor]:
    """By the suffix of each tensor's name."""
    if weight.format == "mxfp4":
        return {"weight_packed": weight.codes, "weight_scale": weight.scales}
    if weight.format != "int4":
        return {"weight": weight.codes, "weight_scale": weight.scales}
    tensors = {
        "weight_packed": _words(weight.codes),
        "weight_scale": weight.scales,
        "weight_shape": torch.tensor(weight.shape),
    }
    if weight.zeros is not None:
        tensors["weight_zero_point"] = _words(pack_halves(weight.zeros.T)).T
    return tensors


@dataclass(frozen=True)
class Scheme:
    format: str
    group_size: int  # Of int4 only.
    symmetric: bool

    def config(self, ignore: list[str]) -> dict[str, Any]:
        bits = 4 if self.format.endswith("4") else 8
        number = {"num_bits": bits, "type": "int" if self.format.startswith("int") else "float"}
        weights = number | {"symmetric": self.symmetric, "dynamic": False, "strategy": "channel"}
        inputs = number | {"symmetric": True, "dynamic": True, "strategy": "token"}
        if self.format == "fp8_block":
            weights |= {"strategy": "block", "block_structure": [128, 128]}
            inputs |= {"strategy": "group", "group_size": 128}
        elif self.format == "mxfp4":
            weights |= {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
        elif self.group_size:
            weights |= {"strategy": "group", "group_size": self.group_size}
        group = {
            "targets": ["Linear"],
            "weights": weights,
            "input_activations": inputs if bits == 8 else None,
            "output_activations": None,
            "format": FILE_FORMATS[self.format],
        }
        return {
            "quant_method": "compressed-tensors",
            "format": FILE_FORMATS[self.format],
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": ignore,
            "kv_cache_scheme": None,
        }
