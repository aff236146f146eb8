"""Takes experts' tensors from vLLM's loader, and decodes them with Turnout's own readers.

vLLM would cut each tensor into equal parts as it arrives, which can fall inside a group or a word.
So parameters here hold nothing: their loaders keep the whole tensors, which vLLM has only mapped
from the file, and the cut is made after decoding.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from turnout._checkpoint import methods
from turnout._checkpoint.files import Tensors
from turnout._checkpoint.projection import Projection, Stored, with_compute

# Every suffix that a projection's tensors have in some format, but for its bias.
SUFFIXES = (
    *methods._SIGNS,
    *("weight", "weight_shape", "weight_zero_point", "weight_global_scale", "weight_scale_2"),
    *("g_idx", "weight_g_idx"),
    *("input_scale", "input_zero_point", "input_global_scale", "activation_scale"),
)


@dataclass
class _Held:
    path: Path
    tensors: Mapping[str, Tensor]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(tensor.shape) for name, tensor in self.tensors.items()}

    def read(self, name: str, index: None) -> Tensor:
        return self.tensors[name]


class _HeldTensors(Tensors):
    def __init__(self, model: Path, tensors: Mapping[str, Tensor]) -> None:
        held: Any = _Held(model, tensors)
        self.table, self.unread, self._files = model, set(tensors), dict.fromkeys(tensors, held)


class Mxfp4:
    """Experts in MXFP4, one matrix each, beside dense layers in some other format."""

    def read(self, stored: Stored) -> Projection:
        codes = "weight_packed" if stored.has("weight_packed") else "weight"
        return Projection(stored.fp4("mxfp4", codes, "weight_scale"))


@dataclass
class Source:
    """What the plugin knows of the checkpoint before any weight arrives."""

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
        held = _HeldTensors(self.model, {f"{stem}.{key}": value for key, value in tensors.items()})
        stored = Stored(held, stem, *shape)
        projection = methods.read_projection(self.method, stored)
        if stored.has("bias"):
            projection.bias = stored.read("bias", (), shape[:1])
        for name in sorted(held.unread):
            held.fail(name, "has no place in the format that the config describes; correct it")
        return with_compute(stem, projection, "auto", device, dtype)
