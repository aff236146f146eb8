"""The format that a checkpoint's config declares for its experts.

Only their tensors settle it. But vLLM offloads parameters as it builds a model, before any tensor
has come, and `--load-format dummy` never sends one.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from turnout._checkpoint import methods
from turnout._checkpoint.projection import BLOCK
from turnout._weights.quantized import format_table


@dataclass(frozen=True)
class Declared:
    suffixes: tuple[str, ...] = ("weight",)  # Of the tensors that a projection cannot do without.
    format: str | None = None  # None for 16 bits.
    group_size: int = 0
    has_zeros: bool = False
    scale_type: torch.dtype = torch.float32
    compute: str | None = None
    is_static: bool = False


def _integers(
    suffixes: tuple[str, ...], bits: int, group_size: int, has_zeros: bool, scale_type: torch.dtype
) -> Declared:
    format = "int4" if bits <= 4 else "int8"
    sizes = format_table()[format].group_sizes
    size = max((size for size in sizes if group_size > 0 and group_size % size == 0), default=0)
    return Declared(suffixes, format, size, has_zeros, scale_type if size else torch.float32)


def _with_inputs(declared: Declared, compute: str, is_static: bool) -> Declared:
    suffixes = declared.suffixes + ("input_scale",) * is_static
    return replace(declared, suffixes=suffixes, compute=compute, is_static=is_static)


def _fp8(block: Any, scales: str, is_static: bool) -> Declared | None:
    if block is not None and list(block) != [BLOCK, BLOCK]:
        return None
    format = "fp8" if block is None else "fp8_block"
    return _with_inputs(Declared(("weight", scales), format), "fp8", is_static)


def _compressed(group: methods._Group, dtype: torch.dtype) -> Declared | None:
    inputs, packed = group.inputs.fields, ("weight_packed", "weight_scale")
    has_inputs = inputs.get("num_bits") == 8
    if group.has_order or (has_inputs and not inputs.get("symmetric", True)):
        return None
    if group.is_float and group.bits == 4:
        is_nvfp4 = group.group_size == format_table()["nvfp4"].block_inputs
        scales = ("weight_global_scale",) * is_nvfp4
        declared = Declared(packed + scales, "nvfp4" if is_nvfp4 else "mxfp4")
    elif group.is_float:
        if group.block == methods.MX_BLOCK:
            return None
        declared = Declared(("weight", "weight_scale"), "fp8_block" if group.block else "fp8")
    else:
        suffixes = ("weight", "weight_scale") if has_inputs and group.bits == 8 else packed
        zeros = () if group.symmetric else ("weight_zero_point",)
        declared = _integers(suffixes + zeros, group.bits, group.group_size, bool(zeros), dtype)
    if not has_inputs:
        return declared
    compute = "fp8" if inputs.get("type") == "float" else "int8"
    return _with_inputs(declared, compute, not inputs.get("dynamic"))


def declared_format(
    name: str | None, method: methods.Method | None, fields: Mapping[str, Any], dtype: torch.dtype
) -> Declared | None:
    """None for a config with several formats, or with one that runs as separate GEMMs.

    `dtype` is the checkpoint's own.
    """
    words = "qweight", "qzeros", "scales"
    if method is None:
        return Declared()
    if name == "mxfp4":
        return Declared(("weight", "weight_scale"), "mxfp4")
    if isinstance(method, methods.Gptq):
        settings = method.settings
        if method._overrides or settings.get("desc_act", bool, False):
            return None
        bits, size = settings.get(methods.BITS, int), settings.get(methods.GROUP_SIZE, int, -1)
        return _integers(words, bits, size, not settings.get("sym", bool, False), torch.float16)
    if isinstance(method, methods.Awq):
        return _integers(words, 4, method.group_size, True, torch.float16)
    if isinstance(method, methods.AutoRound):
        if (
            len(method.widths) * len(method.group_sizes) > 1
            or fields.get("data_type", "int") != "int"
        ):
            return None
        has_zeros = method.is_awq or not fields.get("sym", True)
        return _integers(words, *method.widths, *method.group_sizes, has_zeros, torch.float16)  # type: ignore[call-arg]
    if isinstance(method, methods.CompressedTensors):
        return _compressed(method._distinct[0], dtype) if len(method._distinct) == 1 else None
    if isinstance(method, methods.Fp8) and not method.is_mixed:
        scales = "weight_scale_inv" if method.block or method.divides else "weight_scale"
        return _fp8(method.block, scales, method.static)
    algorithm = str(fields.get("quant_algo")).lower() if name == "modelopt" else name
    if algorithm in ("nvfp4", "w4a16_nvfp4"):
        return Declared(("weight", "weight_scale", "weight_scale_2"), "nvfp4")
    if algorithm in ("fp8", "fp8_per_channel_per_token", "fbgemm-fp8") and name != "fp8":
        return _fp8(None, "weight_scale", algorithm == "fp8")
    return None
