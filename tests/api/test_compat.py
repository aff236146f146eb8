"""I8CUGEMM and cuBLASLt's tiled layouts."""

import contextlib
import ctypes
from pathlib import Path

import pytest
import torch

from turnout import compat

SHAPES = [(32, 32), (64, 96), (5, 70), (33, 1)]
ORDER_ROW, ORDER_COL32, ORDER_COL32_2R_4R4 = 1, 2, 4  # cublasLtOrder_t


def codes(*shape, device="cpu"):
    return torch.randint(-128, 128, shape, dtype=torch.int8).to(device)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_layouts_follow_the_documented_formulas(shape):
    matrix = torch.arange(1, shape[0] * shape[1] + 1).view(shape)
    row, column = torch.meshgrid(*map(torch.arange, shape), indexing="ij")

    tiled = compat.to_col32(matrix)
    offsets = column // 32 * 32 * shape[0] + row * 32 + column % 32
    assert torch.equal(tiled.flatten()[offsets], matrix) and tiled.sum() == matrix.sum()
    assert torch.equal(compat.from_col32(tiled, shape[1]), matrix)

    tiled = compat.to_col32_2r_4r4(matrix)
    r = row % 32
    in_tile = ((r % 8 // 2 * 4 + r // 8) * 2 + r % 2) * 32 + column % 32
    offsets = column // 32 * 32 * len(tiled) + row // 32 * 1024 + in_tile
    assert torch.equal(tiled.flatten()[offsets], matrix) and tiled.sum() == matrix.sum()
    assert torch.equal(compat.from_col32_2r_4r4(tiled, *shape), matrix)


def torchs_cublaslt():
    square = torch.ones(32, 32, device="cuda")
    torch.addmm(square[0], square, square)
    paths = [line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()]
    return ctypes.CDLL(next(path for path in paths if "libcublasLt" in path))


def transform(matrix, order, tiled_shape):
    """cublasLtMatrixTransform from row-major int8 to `order`."""
    library, pointer, int8, float32 = torchs_cublaslt(), ctypes.c_void_p, 3, 0
    with contextlib.ExitStack() as stack:

        def create(kind, *arguments):
            made = pointer()
            assert getattr(library, f"cublasLt{kind}Create")(ctypes.byref(made), *arguments) == 0
            stack.callback(getattr(library, f"cublasLt{kind}Destroy"), made)
            return made

        def layout(order, leading):
            made = create("MatrixLayout", int8, *map(ctypes.c_int64, (*matrix.shape, leading)))
            value, size, attribute = ctypes.byref(ctypes.c_int32(order)), ctypes.c_size_t(4), 1
            assert library.cublasLtMatrixLayoutSetAttribute(made, attribute, value, size) == 0
            return made

        tiled = matrix.new_zeros(tiled_shape)
        one, zero = ctypes.byref(ctypes.c_float(1)), ctypes.byref(ctypes.c_float(0))
        status = library.cublasLtMatrixTransform(
            *(create(""), create("MatrixTransformDesc", float32)),
            *(one, pointer(matrix.data_ptr()), layout(ORDER_ROW, matrix.shape[1])),
            *(zero, None, None),
            *(pointer(tiled.data_ptr()), layout(order, 32 * tiled_shape[0])),
            pointer(torch.cuda.current_stream().cuda_stream),
        )
        torch.cuda.synchronize()
    if status == 15:
        pytest.skip("this cuBLASLt answers CUBLAS_STATUS_NOT_SUPPORTED for the layout")
    assert status == 0
    return tiled


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    ("order", "convert"),
    [(ORDER_COL32, compat.to_col32), (ORDER_COL32_2R_4R4, compat.to_col32_2r_4r4)],
)
def test_layouts_equal_cublaslts(order, convert, shape):
    matrix = codes(*shape, device="cuda")
    ours = convert(matrix)
    assert torch.equal(ours, transform(matrix, order, ours.shape))


@pytest.mark.parametrize("shape", [(7, 64, 96), (3, 5, 70), (0, 32, 32)], ids=str)
@pytest.mark.parametrize("bits", [32, 8])
def test_gemms(device, bits, shape):
    m, n, k = shape
    a, w = codes(m, k, device=device), codes(n, k, device=device)
    expected, alpha = a.cpu().int() @ w.cpu().int().T, ()
    if bits == 8:
        alpha = (0.003,)
        expected = (expected.float() * alpha[0]).round().clamp(-128, 127).to(torch.int8)
    gemm, out = compat.I8CUGEMM(), torch.zeros_like(expected, device=device)

    getattr(gemm, f"linear_a8_w8_o{bits}_")(a, w, out, *alpha)
    assert torch.equal(out.cpu(), expected)

    out = compat.to_col32(torch.zeros_like(out))
    tiled = compat.to_col32(a), compat.to_col32_2r_4r4(w)
    getattr(gemm, f"linear_a8_w8_o{bits}")(*tiled, out, *alpha)
    assert torch.equal(compat.from_col32(out, n).cpu(), expected)


def test_partial_tiles_and_wrong_outputs_are_refused():
    gemm, square = compat.I8CUGEMM(), codes(32, 32)
    with pytest.raises(ValueError, match=r"weight has shape \[5, 32\].* pad it to \[32, 32\]"):
        gemm.linear_a8_w8_o32(square, square[:5], square.int())
    with pytest.raises(TypeError, match=r"out has type torch\.int8"):
        gemm.linear_a8_w8_o32(square, square, square.clone())
    with pytest.raises(ValueError, match=r"out has shape \[1, 32\]"):
        gemm.linear_a8_w8_o8(square, square, square[:1].clone(), 1.0)


@pytest.mark.gpu
def test_each_call_uses_the_stream_that_is_then_current():
    gemm, a, w = compat.I8CUGEMM(), codes(64, 64, device="cuda"), codes(64, 64, device="cuda")
    late, out = torch.zeros_like(a), torch.zeros_like(a, dtype=torch.int32)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        gemm.linear_a8_w8_o32_(late.copy_(a), w, out)
    torch.cuda.synchronize()
    assert torch.equal(out.cpu(), a.cpu().int() @ w.cpu().int().T)
