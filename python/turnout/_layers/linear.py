"""Dense and grouped products on prepacked weights."""

from __future__ import annotations

import torch
from torch import Tensor

from turnout._base.arguments import (
    as_rows,
    check_input,
    check_optional,
    optional_rows_of,
    output_type,
)
from turnout._dispatch import autocast as _autocast
from turnout._dispatch import calls as _calls
from turnout._dispatch import ops as _ops
from turnout._weights.packed import PackedWeight


def _product(
    x: Tensor,
    packed: PackedWeight,
    offsets: Tensor | None,
    bias: Tensor | None,
    x_scales: Tensor | None,
    static_scales: Tensor | None,
    out_dtype: torch.dtype | None,
    out: Tensor | None,
) -> Tensor:
    rows = as_rows("x", x)
    if not isinstance(packed, PackedWeight):
        raise TypeError(
            f"packed is of type {type(packed).__name__}; pass the result of turnout.prepack"
        )
    if _autocast.is_on() and out is None and (wanted := _autocast.type_for(x)):
        rows = rows.to(_autocast.required_type([packed.format]) or wanted)
        out_dtype = out_dtype or wanted
    if bias is not None and check_input("bias", bias).dim() == 1:
        bias = bias.unsqueeze(0)
    if static_scales is not None and check_input("static_scales", static_scales).dim() == 0:
        static_scales = static_scales.unsqueeze(0)
    options = offsets, bias, optional_rows_of("x_scales", x_scales, x), static_scales
    arguments = rows, output_type(x, out, out_dtype), packed._data, packed._integers, *options
    watched = _ops.is_watched(rows, packed._data, *options, out)
    return _ops.run(_ops.linear, _calls.linear, arguments, watched, x, out)


def linear(
    x: Tensor,
    packed: PackedWeight,
    bias: Tensor | None = None,
    *,
    x_scales: Tensor | None = None,
    static_scales: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`x @ weight.T + bias` for `x` [..., in], summed in FP32 and narrowed once to `out_dtype`.

    With 8-bit compute, `static_scales` (float32, one element) replaces the scale that each row
    would get; or `x` is already quantized and comes with float32 `x_scales`, [..., 1], or
    [..., ceil(in / 128)] for fp8_block. `out_dtype` defaults to the type of `x`, or to bfloat16 if
    `x` is quantized.
    """
    return _product(x, packed, None, bias, x_scales, static_scales, out_dtype, out)


def grouped_linear(
    rows: Tensor,
    packed: PackedWeight,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    x_scales: Tensor | None = None,
    static_scales: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """As `linear`, with expert e applied to `rows[offsets[e]:offsets[e + 1]]`.

    Rows of no expert become zero. `bias` is [experts, out] and `static_scales` [experts].
    """
    check_input("rows", rows)
    check_input("offsets", offsets)
    return _product(rows, packed, offsets, bias, x_scales, static_scales, out_dtype, out)


def int8_linear(
    a: Tensor,
    w: Tensor | PackedWeight,
    out_dtype: torch.dtype = torch.int32,
    alpha: float = 1.0,
    out: Tensor | None = None,
) -> Tensor:
    """`a @ w.T` for int8 `a` [..., K] and `w` [N, K], which is packed at each call if it is plain.

    An int32 result is exact. An int8 result is float32(sum) * alpha, rounded to nearest even and
    saturated.
    """
    rows = as_rows("a", a)
    if a.dtype != torch.int8:
        raise TypeError(f"a has type {a.dtype}; it must be torch.int8")
    weight: tuple[Tensor, tuple[int, ...]]
    if isinstance(w, PackedWeight):
        weight = w._data, w._integers
    elif check_input("w", w).dtype != torch.int8:
        raise TypeError(f"w has type {w.dtype}; it must be torch.int8")
    elif w.dim() != 2:
        raise ValueError(f"w has shape {list(w.shape)}; it must be [N, K]")
    else:
        weight = w, ()
    arguments = rows, output_type(a, out, out_dtype), *weight, alpha
    watched = _ops.is_watched(a, weight[0], check_optional("out", out))
    return _ops.run(_ops.int8_linear, _calls.int8_linear, arguments, watched, a, out)
