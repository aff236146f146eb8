"""Round-to-nearest quantization of float weights."""

from __future__ import annotations

from typing import cast

import torch
from torch import Tensor

from turnout import _native
from turnout._base.arguments import FLOAT_TYPES, check_tensor, choose
from turnout._weights.formats import FORMATS, check_group_size
from turnout._weights.quantized import QuantizedWeight
from turnout._weights.spec import Spec, as_stack, weight_view


def quantize(
    w: Tensor,
    format: str,
    group_size: int | None = None,
    symmetric: bool = True,
    *,
    per_tensor: bool = False,
) -> QuantizedWeight:
    """Rounds `w`, [out, in] or [experts, out, in], to the nearest codes of `format`, on its device.

    `format` is "int4", "int8", "fp8", "fp8_block", "mxfp4" or "nvfp4". For int4 and int8,
    `group_size` is 32, 64, 128, or 0 for a whole row; the defaults are 128 and 0. They alone take
    `symmetric=False`, which adds zero points. `per_tensor` gives int8 and fp8 one scale a matrix.
    """
    rules = choose("format", format, FORMATS)
    if check_tensor("w", w).dtype not in FLOAT_TYPES:
        raise TypeError(f"w has type {w.dtype}; convert it to float32, bfloat16 or float16")
    source = as_stack("w", w)
    experts, outputs, inputs = source.shape
    if group_size is None:
        group_size = 128 if format == "int4" else 0
    group_size = check_group_size(format, group_size, inputs)
    if not symmetric and rules.zero is None:
        raise ValueError(f"symmetric is False, but {format} has no zero points; use int4 or int8")
    if per_tensor and (format not in ("int8", "fp8") or group_size or not symmetric):
        raise ValueError(
            f"per_tensor is True for {format} with group_size {group_size} and symmetric "
            f"{symmetric}; it needs symmetric int8 or fp8 without groups"
        )
    scale_type = w.dtype if group_size else rules.scale_types[0]
    spec = Spec(format, experts, outputs, inputs, group_size, scale_type, not symmetric, per_tensor)

    _native.library.check_spec(*spec.integers())
    result = cast(QuantizedWeight, spec.empty(w.device))
    threads = torch.get_num_threads()
    _native.library.quantize(*spec.integers(), *weight_view(result), source, threads)
    return result if w.dim() == 3 else result[0]
