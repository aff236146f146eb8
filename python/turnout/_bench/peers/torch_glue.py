"""The steps around a peer's products, in plain torch, for a machine without vLLM's kernels."""

from __future__ import annotations

import torch
from torch import Tensor


def route(x: Tensor, logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    best, ids = logits.topk(top_k)
    return ids, best.softmax(-1)


def align(ids: Tensor, block_rows: int, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Packs routes so that each expert has whole blocks of rows. Never waits for the device.

    Returns each row's route, or the number of routes for padding; each block's expert, or -1; and
    the number of rows in the experts' blocks.
    """
    routes, device = ids.numel(), ids.device
    blocks = routes // block_rows + min(routes, experts)
    sorted_ids, order = ids.flatten().sort(stable=True)
    offsets = torch.searchsorted(sorted_ids, torch.arange(experts + 1, device=device))
    ends = (-(-offsets.diff() // block_rows)).cumsum(0) * block_rows
    shifts = torch.cat([ends.new_zeros(1), ends]) - offsets
    rows = torch.arange(routes, device=device) + shifts[sorted_ids]
    row_routes = order.new_full((blocks * block_rows,), routes).scatter_(0, rows, order)
    owners = torch.searchsorted(ends, torch.arange(blocks, device=device) * block_rows, right=True)
    return row_routes.int(), torch.where(owners < experts, owners, -1).int(), ends[-1:].int()


def combine(outputs: Tensor, weights: Tensor) -> Tensor:
    """`outputs` is [token, slot, hidden]."""
    return torch.bmm(weights[:, None].to(outputs.dtype), outputs)[:, 0]
