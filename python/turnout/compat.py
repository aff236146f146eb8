"""A stand-in for AutoSmoothQuant's I8CUGEMM, and cuBLASLt's two tiled layouts that it uses.

A tiled matrix is held in a tensor whose shape is the matrix's, padded to whole tiles, and whose
elements, read in row-major order, are the tiled order.
"""

import torch
from torch import Tensor
from torch.nn import functional

from turnout._base.arguments import check_input
from turnout._layers.linear import int8_linear

__all__ = ["I8CUGEMM", "from_col32", "from_col32_2r_4r4", "to_col32", "to_col32_2r_4r4"]

_TILE = 32


def _matrix_shape(name: str, matrix: Tensor, row_tile: int, column_tile: int) -> tuple[int, int]:
    if check_input(name, matrix).dim() != 2:
        raise ValueError(f"{name} has shape {list(matrix.shape)}; it must be [rows, columns]")
    rows, columns = matrix.shape
    if rows % row_tile or columns % column_tile:
        raise ValueError(
            f"{name} has shape {[rows, columns]}, but holds tiles of {row_tile} x {column_tile}; "
            f"pad it to {[rows + -rows % row_tile, columns + -columns % column_tile]}"
        )
    return rows, columns


def _cut(name: str, size: int | None, padded: int) -> slice:
    if size is not None and not 0 <= size <= padded:
        raise ValueError(f"{name} is {size}, but the tiles hold {padded}; pass at most that")
    return slice(size)


def to_col32(matrix: Tensor) -> Tensor:
    """CUBLASLT_ORDER_COL32: strips of 32 columns, each row-major. Columns are padded with zeros."""
    rows, columns = _matrix_shape("matrix", matrix, 1, 1)
    padded = functional.pad(matrix, (0, -columns % _TILE))
    strips = padded.reshape(rows, padded.shape[1] // _TILE, _TILE).transpose(0, 1)
    return strips.contiguous().view(padded.shape)


def from_col32(tiled: Tensor, columns: int | None = None) -> Tensor:
    """The inverse of `to_col32`. `columns` is the number before padding."""
    rows, padded = _matrix_shape("tiled", tiled, 1, _TILE)
    matrix = tiled.reshape(padded // _TILE, rows, _TILE).transpose(0, 1).reshape(rows, padded)
    return matrix[:, _cut("columns", columns, padded)].contiguous()


def _swap_row_bits(matrix: Tensor) -> Tensor:
    """In each 32 rows, row 8a + 2b + c changes places with row 8b + 2a + c."""
    rows, columns = matrix.shape
    return matrix.reshape(rows // _TILE, 4, 4, 2, columns).transpose(1, 2).reshape(rows, columns)


def to_col32_2r_4r4(matrix: Tensor) -> Tensor:
    """CUBLASLT_ORDER_COL32_2R_4R4: COL32 with rows interleaved. Both sides are padded to 32."""
    rows, _ = _matrix_shape("matrix", matrix, 1, 1)
    return to_col32(_swap_row_bits(functional.pad(matrix, (0, 0, 0, -rows % _TILE))))


def from_col32_2r_4r4(tiled: Tensor, rows: int | None = None, columns: int | None = None) -> Tensor:
    """The inverse of `to_col32_2r_4r4`. `rows` and `columns` are the numbers before padding."""
    padded, _ = _matrix_shape("tiled", tiled, _TILE, _TILE)
    return _swap_row_bits(from_col32(tiled, columns))[_cut("rows", rows, padded)]


def _tiled_gemm(
    input: Tensor, weight: Tensor, out: Tensor, dtype: torch.dtype, alpha: float
) -> None:
    rows, _ = _matrix_shape("input", input, 1, _TILE)
    outputs, _ = _matrix_shape("weight", weight, _TILE, _TILE)
    if check_input("out", out).dtype != dtype:
        raise TypeError(f"out has type {out.dtype}; this method writes {dtype}")
    if out.shape != (rows, outputs) or out.device != input.device:
        raise ValueError(
            f"out has shape {list(out.shape)} on {out.device}; it must be {[rows, outputs]} on "
            f"{input.device}"
        )
    out.copy_(to_col32(int8_linear(from_col32(input), from_col32_2r_4r4(weight), dtype, alpha)))


class I8CUGEMM:
    """Fills `out` [m, n] with `input @ weight.T`, for int8 `input` [m, k] and `weight` [n, k].

    Names that end in an underscore take row-major matrices. The others take `input` and `out` in
    COL32 and `weight` in COL32_2R_4R4. Each call uses the stream that is then current, and packs
    the weight anew: `turnout.int8_linear` on a prepacked weight is faster.
    """

    def linear_a8_w8_o32_(self, input: Tensor, weight: Tensor, out: Tensor) -> None:
        int8_linear(input, weight, torch.int32, out=check_input("out", out))

    def linear_a8_w8_o8_(self, input: Tensor, weight: Tensor, out: Tensor, alpha: float) -> None:
        int8_linear(input, weight, torch.int8, alpha, check_input("out", out))

    def linear_a8_w8_o32(self, input: Tensor, weight: Tensor, out: Tensor) -> None:
        _tiled_gemm(input, weight, out, torch.int32, 1.0)

    def linear_a8_w8_o8(self, input: Tensor, weight: Tensor, out: Tensor, alpha: float) -> None:
        _tiled_gemm(input, weight, out, torch.int8, alpha)
