"""Dense and grouped GEMMs on prepacked weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, get_num_threads
from torch.autograd.graph import increment_version

from turnout import _native
from turnout._base.arguments import as_rows, as_rows_of, check_input, output_type, shaped_like
from turnout._dispatch import autocast, ops
from turnout._dispatch.registry import define, needs_dispatcher
from turnout._weights.packed import PackedWeight, fill_at_once, layout_of, with_unit_scales
from turnout._weights.quantized import as_stack


def _run(
    call: Callable[..., Tensor],
    direct: bool,
    arguments: tuple[Any, ...],
    x: Tensor,
    out: Tensor | None,
) -> Tensor:
    """Gives the result the leading shape of `x`, and writes it to `out` if that is given.

    Unless the call is `direct`, it is an op, and torch plans its memory.
    """
    if out is not None and (out.dim() != x.dim() or out.shape[:-1] != x.shape[:-1]):
        raise ValueError(
            f"out has shape {list(out.shape)}; all but its last dimension must be "
            f"{list(x.shape[:-1])}, as in the input"
        )
    if direct and out is not None and (out.dim() <= 2 or out.is_contiguous()):
        call(*arguments, out=as_rows("out", out))
        increment_version(out)
        return out
    result = shaped_like(call(*arguments), x)
    return result if out is None else ops.copy_to(out, result)


def _gemm(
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
    if autocast.is_on() and out is None and (wanted := autocast.type_for(x)):
        rows = rows.to(autocast.required_type([packed.format]) or wanted)
        out_dtype = out_dtype or wanted
    if bias is not None and check_input("bias", bias).dim() == 1:
        bias = bias.unsqueeze(0)
    if static_scales is not None and check_input("static_scales", static_scales).dim() == 0:
        static_scales = static_scales.unsqueeze(0)
    x_scales = None if x_scales is None else as_rows_of("x_scales", x_scales, x)
    options = offsets, bias, x_scales, static_scales
    arguments = rows, output_type(x, out, out_dtype), packed._data, packed._integers, *options
    direct = not needs_dispatcher(rows, packed._data, *options, out)
    return _run(ops.linear if direct else ops.linear_op, direct, arguments, x, out)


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
    return _gemm(x, packed, None, bias, x_scales, static_scales, out_dtype, out)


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
    return _gemm(rows, packed, offsets, bias, x_scales, static_scales, out_dtype, out)


def _int8_linear(
    x: Tensor,
    out_dtype: torch.dtype,
    data: Tensor,
    layout: Sequence[int],
    alpha: float,
    out: Tensor | None = None,
) -> Tensor:
    """With an empty `layout`, `data` is a plain int8 matrix."""
    if not layout:
        stacks = [as_stack("w", with_unit_scales("w", data))]
        packed = layout_of(stacks, "int8")
        data, layout = packed.empty(data.device), packed.integers()
        fill_at_once(data, packed, stacks)
    out, workspace = ops.linear_buffers(x, data, layout, out, out_dtype)
    _native.library.int8_linear(out, x, data, *layout, alpha, workspace, get_num_threads())
    return out


def _fake_int8_linear(x: Tensor, dtype: torch.dtype, data: Tensor, layout: Any, _: float) -> Tensor:
    if layout:
        return ops.fake_linear(x, dtype, data, layout)
    return x.new_empty((x.shape[0], data.shape[0]), dtype=dtype)


_int8_linear_op = define(
    "_int8_linear(Tensor x, ScalarType out_dtype, Tensor data, int[] layout, float alpha) "
    "-> Tensor",
    _int8_linear,
    _fake_int8_linear,
)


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
    direct = not needs_dispatcher(rows, weight[0], out)
    return _run(_int8_linear if direct else _int8_linear_op, direct, arguments, a, out)
