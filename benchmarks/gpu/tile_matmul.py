"""Times the matmuls of examples/tile beside cuBLAS, in bfloat16, and checks every row of each.

python benchmarks/gpu/tile_matmul.py [--size 8192] [--rounds 31]

The contenders take turns on the same random values. Their order is shuffled, because the card's
clock depends on the power that it has just drawn. A turn is ten launches back to back, after one
that is not timed, between two events on the launcher's stream.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from tinygrad.dtype import dtypes
from tinygrad.engine.jit import TinyJit
from tinygrad.runtime.ops_cuda import cu_time_execution
from tinygrad.tensor import Tensor

import turnout
from turnout import _reference
from turnout.integrations.tinygrad import as_torch, custom_kernel

EXAMPLES = Path(__file__).parents[2] / "examples/tile"
LAUNCHES = 10


@dataclass
class Contender:
    turn: Callable[[], float]  # Seconds for LAUNCHES launches.
    result: Callable[[], torch.Tensor]
    seconds: list[float] = field(default_factory=list)


def from_torch(launch: Callable[[torch.Tensor], object], like: torch.Tensor) -> Contender:
    c = torch.full_like(like, torch.nan)

    def turn() -> float:
        with as_torch():  # Or torch would work in the CUDA context that tinygrad left.
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            launch(c)
            start.record()
            for _ in range(LAUNCHES):
                launch(c)
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end)) / 1e3

    return Contender(turn, lambda: c)


def from_tinygrad(a: torch.Tensor, b: torch.Tensor, sms: int) -> Contender:
    name = f"matmul_of_shape<{len(a)}, {len(a)}, {len(a)}>"
    kernel = turnout.tile.compile(EXAMPLES / "pipelined_matmul.cu", name)
    tensors = [Tensor.empty(*a.shape, dtype=dtypes.bfloat16, device="CUDA") for _ in range(3)]
    with as_torch(*tensors) as (c_view, a_view, b_view):
        c_view.fill_(torch.nan), a_view.copy_(a), b_view.copy_(b)
    launch = TinyJit(
        lambda *given: custom_kernel(kernel, *given, grid=sms, threads=384)[0].realize()
    )

    def turn() -> float:
        launch(*tensors)
        return cu_time_execution(lambda: [launch(*tensors) for _ in range(LAUNCHES)], True) or 0.0

    def result() -> torch.Tensor:
        with as_torch(tensors[0]) as (c,):
            return c

    return Contender(turn, result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=8192, help="a multiple of 128")
    parser.add_argument("--rounds", type=int, default=31)
    arguments = parser.parse_args()
    size, sms = arguments.size, torch.cuda.get_device_properties().multi_processor_count
    if size <= 0 or size % 128 != 0 or arguments.rounds < 1:
        parser.error("--size must be a positive multiple of 128, and --rounds at least 1")

    a, b = torch.randn(2, size, size, dtype=torch.bfloat16, device="cuda")
    b_by_k, blocks = b.T.contiguous(), (size // 64) * (size // 128)
    plain = turnout.tile.compile(EXAMPLES / "matmul.cu", "plain_matmul")
    pipelined = turnout.tile.compile(EXAMPLES / "pipelined_matmul.cu", "matmul_from_descriptors")
    pointers = turnout.tile.compile(EXAMPLES / "pipelined_matmul.cu", "matmul_from_pointers")
    contenders = {
        "cuBLAS": from_torch(lambda c: torch.mm(a, b.T, out=c), a),
        "descriptors, from torch": from_torch(
            lambda c: pipelined(c, a, b, grid=sms, threads=384), a
        ),
        "pointers, from tinygrad": from_tinygrad(a, b, sms),
        "pointers and integers, from torch": from_torch(
            lambda c: pointers(c, a, b, size, size, size, grid=sms, threads=384), a
        ),
        "plain, from torch": from_torch(lambda c: plain(c, a, b_by_k, grid=blocks, threads=128), a),
    }
    order, shuffler = list(contenders.values()), random.Random(0)
    for round_index in range(-1, arguments.rounds):
        for contender in order:
            seconds = contender.turn()
            if round_index >= 0:
                contender.seconds.append(seconds / LAUNCHES)
        shuffler.shuffle(order)

    print(
        f"{torch.cuda.get_device_name()}, {size} cubed, torch {torch.__version__}, "
        f"tinygrad {importlib.metadata.version('tinygrad')}\n\n"
        "| Kernel | µs | Range | TFLOP/s | Of cuBLAS | Worst row |\n|---|---|---|---|---|---|"
    )
    baseline = statistics.median(contenders["cuBLAS"].seconds)
    for name, contender in contenders.items():
        seconds, result = statistics.median(contender.seconds), contender.result()
        with as_torch():
            error = _reference.row_errors(result, a.double() @ b.double().T).max().item()
        print(
            f"| {name} | {seconds * 1e6:,.0f} | {min(contender.seconds) * 1e6:,.0f} to "
            f"{max(contender.seconds) * 1e6:,.0f} | {2 * size**3 / seconds / 1e12:.0f} | "
            f"{baseline / seconds:.1%} | {error:.2%} |"
        )
        if not error < 2**-8:
            raise SystemExit(f"{name} is wrong: a row is off by more than one rounding")


if __name__ == "__main__":
    main()
