"""Runs the three examples on torch tensors, and prints the error of each one's worst row."""

from pathlib import Path

import torch

import turnout

HERE = Path(__file__).parent
SMS = torch.cuda.get_device_properties().multi_processor_count


def report(name: str, actual: torch.Tensor, expected: torch.Tensor) -> None:
    print(f"{name}: {((actual - expected).norm(dim=1) / expected.norm(dim=1)).max():.2%}")


a, b, c = torch.randn(3, 1024, 1024, dtype=torch.bfloat16, device="cuda")

plain = turnout.tile.compile(HERE / "matmul.cu", "plain_matmul")
plain(c, a, b, grid=(1024 // 64) * (1024 // 128), threads=128)
report("plain", c, a.float() @ b.float())

pipelined = turnout.tile.compile(HERE / "pipelined_matmul.cu", "matmul_from_descriptors")
pipelined(c, a, b, grid=SMS, threads=384)
report("pipelined", c, a.float() @ b.float().T)

# Each of the 1,024 rows of `a` goes to two of eight experts.
ids, route_weights = turnout.route(torch.randn(1024, 8, device="cuda"), top_k=2)
plan = turnout.plan(ids, 8)
rows, scales = a[plan.packed_token], route_weights.flatten()[plan.packed_slot]
weights = torch.randn(8, 512, 1024, dtype=torch.bfloat16, device="cuda") / 32
bias = torch.randn(8, 512, device="cuda")
out = rows.new_empty(len(rows), 512)

grouped = turnout.tile.compile(HERE / "grouped_epilogue.cu", "grouped_mish")
grouped(out, rows, weights, plan.offsets, bias, scales, grid=SMS, threads=384)
parts = rows.float().split(plan.counts.tolist())
sums = torch.cat([part @ weights[e].float().T + bias[e] for e, part in enumerate(parts)])
report("grouped", out, scales[:, None] * torch.nn.functional.mish(sums))
