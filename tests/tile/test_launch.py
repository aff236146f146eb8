"""What a kernel's parameters take, and its launch from torch."""

import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import turnout
from turnout.tile import _kernel

pytestmark = pytest.mark.hopper
pytest.importorskip("cuda.bindings.nvrtc")

SOURCE = """#include "turnout/tile/convert.h"
#include "turnout/tile/tma.h"
using namespace turnout::tile;
struct Two { int first, second; };
__global__ void takes(const bf16*, const void*, Matrix<float, dynamic, 8>, Tma<const f16>, int,
                      float, Two, Tma<f16>) {}
extern "C" __global__ void echo(double* out, const int* none, bool a, signed char b, unsigned c,
                                long long d, float e, double f, bf16 g, Two h) {
  const double all[] = {1.0 * !none, 1.0 * a, 1.0 * b, 1.0 * c, 1.0 * d, e, f, convert<float>(g),
                        1.0 * h.first, 1.0 * h.second};
  for (double value : all) *out++ = value;
}
__global__ void __launch_bounds__(64) count(int* total, int last) {
  extern __shared__ int shared[];
  shared[last] = 1;
  __syncthreads();
  atomicAdd(total, shared[last]);
}
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    return lambda name: turnout.tile.compile(SOURCE, name, cache_dir=cache)


@pytest.mark.parametrize(
    ("position", "value", "error", "message"),
    [
        (0, torch.ones(2), TypeError, "argument 0 of takes is torch.float32; .* torch.bfloat16"),
        (0, 1234, TypeError, "pass a torch tensor"),
        (1, torch.ones(2, 3).T, ValueError, "a pointer cannot carry"),
        (1, torch._neg_view(torch.ones(2)), ValueError, "resolve_neg"),
        (1, torch.ones(2).to_sparse(), TypeError, "to_dense"),
        (2, None, TypeError, "pass a torch tensor"),
        (2, torch.ones(3, 9), ValueError, "fixes its columns at 8"),
        (2, torch.ones(2, 3, 8), ValueError, "fixes its depth at 1"),
        (2, torch.ones(8, 8).T, ValueError, "last stride of 8"),
        (2, torch.ones(1, 1, 1, 1, 8), ValueError, "four dimensions or fewer"),
        (2, torch.ones(8).expand(2**31, 8), ValueError, r"below 2\*\*31"),
        (3, torch.ones(4, 12).half(), ValueError, "multiples of 16 bytes"),
        (3, torch.ones(4, 16).half()[:, 1:], ValueError, "2 modulo 16"),
        (3, torch.ones(0, 16).half(), ValueError, "not empty"),
        (4, 2**31, ValueError, "from -2147483648 to 2147483647"),
        (4, 1.5, TypeError, "pass an int"),
        (5, "1", TypeError, "pass a float"),
        (6, b"1234", TypeError, "as 8 bytes"),
        (7, torch.ones(4, 16).half()[:, :9], ValueError, "rows of 18 bytes"),
    ],
)
def test_an_argument_that_does_not_fit_is_refused(kernel, position, value, error, message):
    with pytest.raises(error, match=message):
        _kernel.pack(kernel("takes")._parameters[position], value, encode=None)


@pytest.mark.parametrize(
    ("arguments", "shape", "error", "message"),
    [
        ((None,), {}, TypeError, "count takes 2 arguments, and got 1"),
        ((torch.ones(1).int(), 0), {}, ValueError, "are on cpu; move them all to one GPU"),
        ((None, 0), {"grid": (1, 1, 1, 1)}, ValueError, "one to three extents"),
        ((None, 0), {"grid": -1}, ValueError, "grid is -1"),
        ((None, 0), {"grid": 4 / 2}, TypeError, "pass integers"),
        ((None, 0), {"threads": 2048}, ValueError, "from 1 to 1024"),
    ],
)
def test_a_bad_launch_is_refused_before_the_gpu_is_touched(
    kernel, arguments, shape, error, message
):
    with pytest.raises(error, match=message):
        kernel("count")(*arguments, **{"grid": 1, "threads": 1} | shape)


@pytest.mark.emulated
def test_describe_refuses_the_same_in_cpp(emulated):
    address = torch.ones(64, dtype=torch.int8).data_ptr()
    assert emulated.refusal(address, 16, 32) is None
    assert b"rows of 18 bytes" in emulated.refusal(address, 18, 32)
    for arguments in ((address, 16, 24), (address + 1, 16, 32), (address, 0, 32)):
        assert b"multiples of 16 bytes" in emulated.refusal(*arguments)


@pytest.mark.gpu
def test_every_kind_of_value_arrives(kernel):
    out = torch.zeros(10, dtype=torch.float64, device="cuda")
    values = [True, -128, 2**32 - 1, -(2**40), 0.5, 0.1, -3.0]
    kernel("echo")(out, None, *values, struct.pack("2i", 7, -8), grid=1, threads=1)
    assert out.tolist() == [1, *values, 7, -8]


@pytest.mark.gpu
def test_grids_shared_memory_and_their_limits(kernel):
    count, total = kernel("count"), torch.zeros(1, dtype=torch.int32, device="cuda")
    with pytest.raises(ValueError, match="allow 64"):
        count(total, 0, grid=1, threads=128)
    with pytest.raises(ValueError, match="may have 0 to 232448"):
        count(total, 0, grid=1, threads=1, shared_bytes=2**18)
    count(total, 0, grid=(5, 0), threads=64)
    count(total, 49_999, grid=(2, 3, 5), threads=64, shared_bytes=200_000)
    assert total.item() == 30 * 64


@pytest.mark.gpu
def test_it_launches_from_a_new_thread_and_into_a_graph(kernel):
    count, total = kernel("count"), torch.zeros(1, dtype=torch.int32, device="cuda")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(count, total, 0, grid=1, threads=1, shared_bytes=4).result()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        count(total, 0, grid=10, threads=1, shared_bytes=4)
    assert total.item() == 1
    graph.replay()
    graph.replay()
    assert total.item() == 21
