"""The roofline of a case, from the bandwidth and dense rates of torch's own kernels."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable

import torch

from turnout._base.devices import has_fp8
from turnout._bench.spec import LayerSpec
from turnout._bench.timing import cache_bytes
from turnout._bench.workload import Workload


def _best_seconds(call: Callable[[], object], device: torch.device) -> float:
    """The best of a few runs: short enough for a GPU to keep its burst clock."""
    call()
    if device.type == "cuda":
        with torch.cuda.device(device):
            marks = [torch.cuda.Event(enable_timing=True) for _ in range(9)]
            for mark in marks:
                call()
                mark.record()
            torch.cuda.synchronize()
        return float(min(a.elapsed_time(b) for a, b in itertools.pairwise(marks))) / 1e3
    times: list[float] = []
    while len(times) < 20 and sum(times) < 0.5:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


@functools.cache
def read_bytes_per_second(device: torch.device) -> float:
    size = 4 << 30 if device.type == "cuda" else max(8 * cache_bytes(device), 256 << 20)
    data = torch.ones(size // 4, device=device)
    left, right = data.chunk(2)
    readers = (data.sum, lambda: torch.dot(left, right))
    return size / min(_best_seconds(reader, device) for reader in readers)


@functools.cache
def _gemm_rate(device: torch.device, dtype: torch.dtype) -> float:
    size = 8192 if device.type == "cuda" else 1024
    spread = 40 if dtype == torch.int8 else 1
    a, b = (torch.randn(2, size, size, device=device) * spread).clamp(-127, 127).to(dtype)
    one = torch.ones((), device=device)
    gemms = {
        torch.int8: lambda: torch._int_mm(a, b.T),
        torch.float8_e4m3fn: lambda: torch._scaled_mm(
            a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True
        ),
    }
    return 2 * size**3 / _best_seconds(gemms.get(dtype, lambda: a @ b.T), device)


def operations_per_second(device: torch.device, compute: str) -> float:
    """The fastest dense GEMM that could stand in for one of type `compute`."""
    if device.type == "cuda":
        # Hopper runs INT8 as fast as FP8, which `torch._int_mm` falls far short of showing.
        eight_bit = [torch.float8_e4m3fn] * has_fp8(device) + [torch.int8] * (compute == "int8")
        types = [torch.bfloat16] if compute in ("bf16", "int8_group") else eight_bit
    else:
        types = [torch.float32, torch.bfloat16] + [torch.int8] * (compute in ("int8", "int8_group"))
    return max(_gemm_rate(device, dtype) for dtype in types)


def time_us(spec: LayerSpec, workload: Workload) -> float:
    """The time to move the weights in use, input and output, or to multiply if that is longer."""
    shape, device = spec.shape, workload.x.device
    moved = workload.bytes_read + 2 * workload.x[0].nbytes
    in_experts = 2 * workload.tokens * (shape.top_k + spec.shared) * shape.expert_weights
    multiplying = in_experts / operations_per_second(device, spec.compute)
    if not spec.from_logits:
        in_router = 2 * workload.tokens * (shape.experts + spec.shared_gate) * shape.hidden
        multiplying += in_router / operations_per_second(device, "bf16")
    return 1e6 * max(moved / read_bytes_per_second(device), multiplying)
