"""Runs the pipelined matmul and an MoE layer on tinygrad tensors, and prints the worst rows."""

from pathlib import Path

import torch
from tinygrad.dtype import dtypes
from tinygrad.tensor import Tensor

import turnout
from turnout.integrations.tinygrad import as_torch, custom_kernel, forward

SMS = torch.cuda.get_device_properties().multi_processor_count
KERNEL = turnout.tile.compile(
    Path(__file__).with_name("pipelined_matmul.cu"), "matmul_from_pointers"
)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b.T, as a node of tinygrad's graph."""
    (m, k), n = map(int, a.shape), int(b.shape[0])
    c = Tensor.empty(m, n, dtype=dtypes.bfloat16, device=a.device)
    return custom_kernel(KERNEL, c, a, b, m, n, k, grid=SMS, threads=384)[0]


def random(*shape: int) -> Tensor:
    values = torch.randn(shape).numpy() / shape[-1] ** 0.5
    return Tensor(values, device="CUDA").cast(dtypes.bfloat16).realize()


def report(name: str, actual: Tensor, expected: Tensor) -> None:
    errors = (actual - expected).square().sum(1) / expected.square().sum(1)
    print(f"{name}: {errors.sqrt().max().item():.2%}")


a, b = random(512, 256), random(768, 256)
report("matmul", matmul(a, b), a.float() @ b.float().T)

router, up, down = random(4, 256), random(4, 128, 256), random(4, 256, 128)
with as_torch(router, up, down) as (router_view, up_view, down_view):
    layer = turnout.MoE(
        router_view, turnout.Experts(up_view, down_view, activation="relu"), top_k=4
    )
y = forward(layer, a)

outputs = (a.float() @ up.float().transpose(1, 2)).relu() @ down.float().transpose(1, 2)
report("layer", y, ((a.float() @ router.float().T).softmax().T.unsqueeze(2) * outputs).sum(0))
