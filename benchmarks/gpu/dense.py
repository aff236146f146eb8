"""Times `linear` and `int8_linear` on a square weight, beside torch's own (cuBLAS on a GPU).

python benchmarks/gpu/dense.py [--size 8192] [--tokens 1,16,8192]

The sides take turns in a changing order, because a card's clock depends on the power just drawn.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import turnout
from turnout import _reference
from turnout._bench import timing
from turnout._bench.cases import device_name
from turnout._cli.bench import parse_device, parse_tokens, split_list

Side = tuple[Callable[[Tensor, Any], Tensor], list[Any], Tensor]  # gemm, weights, expected


def time_gemm(
    gemm: Callable[[Tensor, Any], Tensor], x: Tensor, weights: list[Any], expected: Tensor
) -> tuple[float, float]:
    """Microseconds with the copies of the weight taken in turn, and the worst checked row."""
    calls = [functools.partial(gemm, x, weight) for weight in weights]
    us, outputs = timing.time_calls(calls[: 2 if len(x) > 512 else None], x.device)
    rows = _reference.sample_rows(len(x), len(expected)).to(x.device)
    return us, _reference.row_errors(outputs[-1][rows], expected).max().item()


def copies(make: Callable[[], Any], nbytes: int, device: torch.device) -> list[Any]:
    """Sixteen calls' weights, with enough distinct ones among them to keep the cache cold."""
    distinct = [make() for _ in range(timing.copies_for_cold_cache(device, nbytes, 16))]
    return distinct * (16 // len(distinct))


def exact(x: Tensor, weight: Tensor) -> Tensor:
    return x[_reference.sample_rows(len(x), 16).to(x.device)].double() @ weight.double().T


def compare(x: Tensor, sides: dict[str, Side]) -> None:
    """Prints each side's median over every order of turns. The first is the baseline."""
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in sides}
    for name in itertools.chain.from_iterable(itertools.permutations(sides)):
        gemm, weights, expected = sides[name]
        results[name].append(time_gemm(gemm, x, weights, expected))
    times = {name: statistics.median(us for us, _ in turns) for name, turns in results.items()}
    baseline_us = next(iter(times.values()))
    for name, us in times.items():
        rate, error = 2 * len(x) * x.shape[1] ** 2 / us / 1e6, max(e for _, e in results[name])
        figures = f"{us:,.1f} | {rate:,.1f} | {baseline_us / us:.2f} | {error:.2%}"
        print(f"| {name} | {len(x)} | {figures} |", flush=True)


def float_gemms(size: int, sizes: list[int], device: torch.device) -> None:
    weight = torch.randn(size, size, device=device, dtype=torch.bfloat16) * size**-0.5
    int4 = turnout.quantize(weight, "int4")
    plain = copies(weight.clone, weight.nbytes, device)
    ours = {
        "bf16": (copies(lambda: turnout.prepack(weight), weight.nbytes, device), weight),
        "int4": (copies(lambda: turnout.prepack(int4), int4.nbytes, device), int4.dequantize()),
    }
    for tokens in sizes:
        x = torch.randn(tokens, size, device=device, dtype=torch.bfloat16)
        sides: dict[str, Side] = {
            "torch linear, bf16": (functional.linear, plain, exact(x, weight))
        }
        for name, (packed, values) in ours.items():
            sides[f"turnout.linear, {name}"] = turnout.linear, packed, exact(x, values)
        compare(x, sides)


def integer_gemms(size: int, tokens: int, device: torch.device) -> None:
    x = torch.randint(-128, 128, (tokens, size), device=device, dtype=torch.int8)
    weight = torch.randint(-128, 128, (size, size), device=device, dtype=torch.int8)
    expected = exact(x, weight)
    plain = copies(weight.clone, weight.nbytes, device)
    packed = copies(lambda: turnout.prepack(weight, compute="int8"), weight.nbytes, device)
    compare(
        x,
        {
            "torch._int_mm": (lambda a, w: torch._int_mm(a, w.T), plain, expected),
            "turnout.int8_linear": (turnout.int8_linear, packed, expected),
        },
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Time dense GEMMs beside torch's.")
    parser.add_argument("--size", type=int, default=8192, help="inputs and outputs")
    parser.add_argument("--tokens", default="1,16,128,1024,8192")
    parser.add_argument("--device")
    options = parser.parse_args()
    device, sizes = parse_device(options.device), parse_tokens(split_list([options.tokens]))
    torch.manual_seed(0)
    print(f"{options.size} x {options.size} weights on {device_name(device)}\n")
    print("| GEMM | tokens | µs | TOP/s | speed over torch | error |\n" + "| --- " * 6 + "|")
    float_gemms(options.size, sizes, device)
    integer_gemms(options.size, max(*sizes, 32), device)  # torch._int_mm needs over 16 rows.


if __name__ == "__main__":
    main()
