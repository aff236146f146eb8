"""Finds a checkpoint's quantization method, and reads one projection in whichever it uses."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch

from turnout._base.arguments import FLOAT_TYPES
from turnout._checkpoint.compressed import CompressedTensors
from turnout._checkpoint.files import read_json
from turnout._checkpoint.gptq import Awq, Gptq
from turnout._checkpoint.settings import Settings
from turnout._checkpoint.stored import BLOCK, E4M3, Stored
from turnout._model.projection import Projection
from turnout._weights.quantized import QuantizedWeight

CONFIG_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
# A projection that has one of these is quantized, whatever the config's skip list says.
_SIGNS = ("qweight", "qzeros", "scales", "weight_packed", "weight_scale", "weight_scale_inv")


class Method(Protocol):
    def read(self, stored: Stored) -> Projection: ...


class Fp8:
    """DeepSeek's blocks, or one scale for a matrix or a row."""

    def __init__(self, settings: Settings) -> None:
        settings.choose("fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
        self.block = settings.get("weight_block_size", list, None)
        if self.block not in (None, [BLOCK, BLOCK]):
            settings.fail(f"weight_block_size is {self.block}; Turnout reads [128, 128]")
        scheme = settings.choose("activation_scheme", ("dynamic", "static"), "dynamic")
        self.static = scheme == "static"

    def read(self, stored: Stored) -> Projection:
        codes = stored.read("weight", (E4M3,), (stored.outputs, stored.inputs))
        # Despite its name, weight_scale_inv is a multiplier.
        suffix = "weight_scale" if stored.has("weight_scale") else "weight_scale_inv"
        if self.block:
            weight = stored.block_fp8(codes, suffix)
        else:
            weight = QuantizedWeight("fp8", codes, stored.row_scales(suffix))
        name = "activation_scale" if stored.has("activation_scale") else "input_scale"
        scale = stored.positive(name) if self.static else None
        return Projection(weight, compute="fp8", input_scale=scale)


class ModelOpt:
    def __init__(self, settings: Settings) -> None:
        algorithms = "nvfp4", "w4a16_nvfp4", "fp8", "fp8_per_channel_per_token", "mixed_precision"
        settings.choose("quant_algo", algorithms)

    def read(self, stored: Stored) -> Projection:
        scale = stored.positive("input_scale") if stored.has("input_scale") else None
        shape = stored.outputs, stored.inputs
        if stored.tensors.shape(f"{stored.stem}.weight") != shape:
            global_scale = stored.positive("weight_scale_2")
            return Projection(stored.fp4("nvfp4", "weight", "weight_scale", global_scale))
        codes = stored.read("weight", (E4M3,), shape)
        weight = QuantizedWeight("fp8", codes, stored.row_scales("weight_scale"))
        return Projection(weight, compute="fp8", input_scale=scale)


METHODS: dict[str, Callable[[Settings], Method | None]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "modelopt": ModelOpt,
    "mxfp4": lambda _: None,  # gpt-oss quantizes only its stacked experts.
}


def find_method(folder: Path, fields: Any) -> tuple[str | None, Method | None]:
    """`fields` is the config's quantization_config. A separate file fills in what that lacks."""
    file = folder / "config.json"
    merged = dict(Settings(file, {} if fields is None else fields).fields)
    separate = next((folder / name for name in CONFIG_FILES if (folder / name).exists()), None)
    if separate is not None:
        extra = Settings(separate, read_json(separate))
        file = file if merged else separate
        merged = {**extra.fields, **extra.section("quantization").fields, **merged}
    if not merged:
        return None, None
    settings = Settings(file, merged)
    name = settings.get("quant_method method", str, "").replace("_", "-")
    if not name:  # The older separate files do not say.
        hints = {"quant_algo": "modelopt", "zero_point": "awq", "desc_act": "gptq"}
        name = next((method for key, method in hints.items() if key in merged), "")
    if name not in METHODS:
        settings.fail(
            f"quant_method is {merged.get('quant_method')!r}, which Turnout does not read; use a "
            f"16-bit checkpoint or one of {', '.join(METHODS)}"
        )
    return name, METHODS[name](settings)


def is_quantized(stored: Stored) -> bool:
    return any(map(stored.has, _SIGNS))


def read_projection(method: Method | None, stored: Stored) -> Projection:
    if not is_quantized(stored):
        weight = stored.read("weight", (), (stored.outputs, stored.inputs))
        if weight.dtype in (E4M3, torch.int8) and method is not None:
            return method.read(stored)  # Which names the missing scale.
        if weight.dtype not in FLOAT_TYPES:
            stored.fail("weight", f"has type {weight.dtype} but no scales; quantize it again")
        return Projection(weight)
    if method is None:
        stored.fail(
            next(filter(stored.has, _SIGNS)),
            "belongs to a quantized weight, but the config does not say how; restore "
            "quantization_config in config.json",
        )
    return method.read(stored)
