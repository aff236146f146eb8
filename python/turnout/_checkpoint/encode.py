"""Quantized weights and their description, as compressed-tensors has them on disk."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from turnout._checkpoint.projection import BLOCK, flip_sign, pack_halves
from turnout._weights.quantized import QuantizedWeight

FILE_FORMATS = {
    "int4": "pack-quantized",
    "int8": "int-quantized",
    "fp8": "float-quantized",
    "fp8_block": "float-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
}


def _words(packed_bytes: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(packed_bytes, (0, -packed_bytes.shape[1] % 4))
    return padded.flatten().contiguous().view(torch.int32).view(len(padded), -1)


@dataclass(frozen=True)
class Scheme:
    format: str
    group_size: int  # Of int4 and int8 only.
    symmetric: bool
    weight_only: bool = False  # Declares 16-bit activations for 8-bit weights too.

    @classmethod
    def of(cls, weight: QuantizedWeight, weight_only: bool = False) -> "Scheme":
        return cls(weight.format, weight.group_size, weight.zeros is None, weight_only)

    @property
    def quantizes_inputs(self) -> bool:
        is_plain = self.symmetric and not self.group_size
        return "8" in self.format and is_plain and not self.weight_only

    @property
    def file_format(self) -> str:
        is_packed = self.format == "int8" and not self.quantizes_inputs
        return FILE_FORMATS["int4" if is_packed else self.format]

    def encode(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        """One matrix's tensors, by the suffix of their names."""
        tensors = {"weight_scale": weight.scales}
        if weight.global_scales is not None:
            tensors["weight_global_scale"] = 1 / weight.global_scales.reshape(1)
        if self.file_format != "pack-quantized":
            return tensors | {"weight_packed" if "4" in self.format else "weight": weight.codes}
        has_halves = self.format == "int4"
        tensors["weight_packed"] = _words(weight.codes if has_halves else flip_sign(weight.codes))
        tensors["weight_shape"] = torch.tensor(weight.shape)
        if weight.zeros is not None:
            zeros = pack_halves(weight.zeros.T) if has_halves else flip_sign(weight.zeros).T
            tensors["weight_zero_point"] = _words(zeros).T
        return tensors

    def group(self, targets: Sequence[str]) -> dict[str, Any]:
        """An entry of `config_groups`."""
        bits = 4 if self.format.endswith("4") else 8
        number = {"num_bits": bits, "type": "int" if self.format.startswith("int") else "float"}
        weights = number | {"symmetric": self.symmetric, "dynamic": False, "strategy": "channel"}
        inputs = number | {"symmetric": True, "dynamic": True, "strategy": "token"}
        if self.format == "fp8_block":
            weights |= {"strategy": "block", "block_structure": [BLOCK, BLOCK]}
            inputs |= {"strategy": "group", "group_size": BLOCK}
        elif self.format == "mxfp4":
            weights |= {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
        elif self.format == "nvfp4":
            weights |= {"strategy": "tensor_group", "group_size": 16}
            weights |= {"scale_dtype": "torch.float8_e4m3fn"}
        elif self.group_size:
            weights |= {"strategy": "group", "group_size": self.group_size}
        return {
            "targets": list(targets),
            "weights": weights,
            "input_activations": inputs if self.quantizes_inputs else None,
            "output_activations": None,
            "format": self.file_format,
        }

    def config(self, ignore: list[str]) -> dict[str, Any]:
        """For a model whose linear layers all have this scheme, unless they are ignored."""
        return config_of([self.group(["Linear"])], ignore)


def encode(weight: QuantizedWeight) -> dict[str, Tensor]:
    return Scheme.of(weight).encode(weight)


def config_of(groups: Sequence[dict[str, Any]], ignore: list[str]) -> dict[str, Any]:
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": ignore,
        "kv_cache_scheme": None,
    }
