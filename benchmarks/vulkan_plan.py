"""Times the plan on Vulkan, beside a one-workgroup shader, and checks both against a stable sort.

python benchmarks/vulkan_plan.py [--tokens 1,512,16384] [--top-k 8] [--experts 256] [--chunks 1,64]
"""

from __future__ import annotations

import argparse
import functools
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

import slangpy
import torch
from slangpy import Buffer, CommandEncoder, Device

from turnout import _reference, vulkan
from turnout._cli.bench import parse_tokens, split_list
from turnout.vulkan._device import default_device, int32_buffer
from turnout.vulkan._passes import Sizes, passes_for

BASELINE, BASELINE_EXPERTS = "one workgroup", 256
Record = Callable[[CommandEncoder, vulkan.BufferPlan], object]


@functools.cache
def baseline_kernel(device: Device) -> slangpy.ComputeKernel:
    source = Path(__file__).with_name("one_workgroup_plan.slang")
    return device.create_compute_kernel(device.load_program(str(source), ["plan"]))


def contenders(ids: Buffer, sizes: Sizes, chunk_counts: list[int]) -> Iterator[tuple[str, Record]]:
    def baseline(encoder: CommandEncoder, out: vulkan.BufferPlan) -> None:
        constants = {"routes": sizes.routes, "top_k": sizes.top_k, "experts": sizes.experts}
        bindings = out._asdict() | {"ids": ids}
        baseline_kernel(ids.device).dispatch([1, 1, 1], bindings, encoder, **constants)

    def ours(encoder: CommandEncoder, out: vulkan.BufferPlan) -> None:
        shape = (sizes.routes // sizes.top_k, sizes.top_k)
        vulkan.plan(ids, sizes.experts, shape=shape, out=out, encoder=encoder)

    if sizes.experts <= BASELINE_EXPERTS:
        yield BASELINE, baseline
    yield "turnout", ours
    for chunks in chunk_counts:
        record = functools.partial(passes_for(ids.device).record, ids=ids, sizes=sizes)
        yield f"turnout, chunks = {chunks}", functools.partial(record, chunks=chunks)


def device_us(device: Device, record: Record, out: vulkan.BufferPlan, plans: int) -> float:
    """The device's time for one of several plans in a command buffer, barriers included."""
    stamps = device.create_query_pool(slangpy.QueryType.timestamp, 2)
    encoder = device.create_command_encoder()
    encoder.write_timestamp(stamps, 0)
    for _ in range(plans):
        record(encoder, out)
    encoder.write_timestamp(stamps, 1)
    device.wait_for_submit(device.submit_command_buffer(encoder.finish()))
    start, end = stamps.get_results(0, 2)
    return float(end - start) / int(device.info.timestamp_frequency) * 1e6 / plans


def median_us(device: Device, record: Record, out: vulkan.BufferPlan) -> float:
    device_us(device, record, out, 1)  # Compiles.
    plans = min(max(int(20e3 / device_us(device, record, out, 1)), 1), 50)
    return statistics.median(device_us(device, record, out, plans) for _ in range(5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", default="1,64,512,4096,16384")
    parser.add_argument("--top-k", type=int, default=8)
    parser.add_argument("--experts", type=int, default=256)
    parser.add_argument("--chunks", help="also time these numbers of workgroups, up to 256")
    options = parser.parse_args()
    chunk_counts = [int(count) for count in options.chunks.split(",")] if options.chunks else []
    if not all(1 <= count <= 256 for count in chunk_counts):
        parser.error("--chunks takes numbers from 1 to 256")

    device = default_device()
    print(f"{device.info.adapter_name}, slangpy {slangpy.SGL_VERSION}, ", end="")
    print(f"top-{options.top_k} of {options.experts} experts\n")
    print("| tokens | shader | µs | speed-up |\n|---|---|---|---|")
    torch.manual_seed(0)
    for tokens in parse_tokens(split_list([options.tokens])):
        ids = torch.rand(tokens, options.experts).topk(options.top_k).indices.int()
        expected = _reference.plan(ids, options.experts)
        sizes = Sizes(ids.numel(), options.top_k, options.experts, id_words=1)
        buffer = int32_buffer(device, sizes.routes)
        buffer.copy_from_numpy(ids.numpy())
        times = {}
        for name, record in contenders(buffer, sizes, chunk_counts):
            out = vulkan.BufferPlan(*(int32_buffer(device, length) for length in sizes.lengths))
            for part in out:  # The memory may hold an earlier shader's right answer.
                part.copy_from_numpy(torch.full([part.size], 0x55, dtype=torch.uint8).numpy())
            times[name] = us = median_us(device, record, out)
            for field, part, right in zip(out._fields, out, expected, strict=True):
                if not (part.to_numpy().view("int32") == right.numpy()).all():
                    raise SystemExit(f"{name} gives a wrong {field} for {tokens} tokens")
            gain = f"{times[BASELINE] / us:,.1f}" if BASELINE in times else "-"
            print(f"| {tokens:,} | {name} | {us:,.1f} | {gain} |", flush=True)


if __name__ == "__main__":
    main()
