"""Reads Machete's input: words of eight 4-bit codes along K, with the outputs last."""

from __future__ import annotations

import torch
from torch import Tensor

from turnout._base.arguments import FLOAT_TYPES, check_tensor


def _zero_points(zeros: Tensor, scales: Tensor) -> Tensor:
    if check_tensor("zeros", zeros).shape != scales.shape:
        raise ValueError(
            f"zeros has shape {list(zeros.shape)}; it must be {list(scales.shape)}, as scales is"
        )
    points = zeros.float()
    if zeros.is_floating_point():
        # A group whose scale is zero is all zeros, whatever its zero point.
        points = torch.where(zeros == 0, 0.0, -points / scales.float())
    rounded = points.round()
    # Rounding 15 * scale to bfloat16 moves the quotient by up to 15 / 256.
    valid = ((points - rounded).abs() <= 1 / 16) & (rounded >= 0) & (rounded <= 15)
    if not valid.all():
        raise ValueError(
            f"zeros implies a zero point of {float(points[~valid][0]):g}; pass whole numbers from "
            "0 to 15 in an integer tensor, or -zero * scale in a float tensor"
        )
    return rounded.to(torch.uint8)


def convert(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, group_size: int | None
) -> tuple[Tensor, Tensor, Tensor | None, int]:
    """Codes, scales, zeros and group size as QuantizedWeight takes them."""
    if check_tensor("codes", codes).dtype != torch.int32:
        raise TypeError(f"codes has type {codes.dtype}; Machete's words are torch.int32")
    if check_tensor("scales", scales).dtype not in FLOAT_TYPES:
        raise TypeError(f"scales has type {scales.dtype}; use float32, bfloat16 or float16")
    if (
        codes.dim() not in (2, 3)
        or scales.dim() != codes.dim()
        or scales.shape[-1] != codes.shape[-1]
        or 0 in scales.shape
    ):
        raise ValueError(
            f"codes has shape {list(codes.shape)} and scales {list(scales.shape)}; they must be "
            "[K/8, N] and [groups, N], with or without a leading dimension of experts"
        )
    in_features, groups = codes.shape[-2] * 8, scales.shape[-2]
    if group_size is None:
        if in_features % groups:
            raise ValueError(
                f"scales has {groups} groups, which do not divide {in_features} inputs; "
                "pass group_size"
            )
        group_size = in_features // groups
    # A word's first code is in its lowest bits, so its little-endian bytes are already in order.
    rows = codes.mT.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    points = None if zeros is None else _zero_points(zeros, scales).mT.contiguous()
    return rows, scales.mT.contiguous(), points, group_size
