"""The peer transport: buffers that torch's symmetric memory maps, for include/turnout/peers.h."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from turnout import _native
from turnout._dispatch import ops
from turnout._layers.moe import Experts
from turnout._parallel.exchange import on_every_rank


class Mapped(NamedTuple):
    own: Tensor
    addresses: Sequence[int]  # Of each rank's buffer, in this process.
    handle: Any = None  # Keeps them valid.


def map_buffers(group: dist.ProcessGroup, size: int, device: torch.device) -> Mapped:
    """Collective. Every rank's buffer is zero when it returns."""
    from torch.distributed import _symmetric_memory as symmetric

    own: Tensor
    handle: Any

    def allocate() -> None:
        nonlocal own
        if device.type != "cuda":
            raise ValueError(f"the experts are on {device}, and only GPUs have such memory")
        own = symmetric.empty(size, dtype=torch.uint8, device=device).zero_()
        torch.cuda.synchronize(device)

    def rendezvous() -> None:
        nonlocal handle
        handle = symmetric.rendezvous(own, group)

    try:
        on_every_rank(group, allocate)
        on_every_rank(group, rendezvous)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        raise RuntimeError(
            f'transport is "peer", but the ranks cannot map each other\'s memory: {error}; use '
            'transport="collective"'
        ) from error
    return Mapped(own, [address + handle.offset for address in handle.buffer_ptrs], handle)


def buffer_bytes(ranks: int, capacity: int, top_k: int, hidden: int) -> int:
    return int(_native.library.peer_buffer_bytes(ranks, capacity, top_k, hidden))


class PeerLayer:
    """One rank's calls on one set of buffers. `counts` are the ranks' numbers of experts."""

    def __init__(
        self, mapped: Mapped, counts: Sequence[int], rank: int, capacity: int, timeout: float
    ) -> None:
        self._mapped, self._timeout = mapped, timeout
        with torch.device("cpu"):
            ranks = torch.tensor(list(zip(mapped.addresses, counts, strict=True)))
            self._failure = torch.zeros(1, dtype=torch.int64, pin_memory=mapped.own.is_cuda)
        self._peers = ranks, rank, capacity, timeout, self._failure

    def check(self) -> None:
        """Raises if a call that has ended was missing a rank."""
        if failure := self._failure.item():
            raise RuntimeError(
                f"rank {failure - 1} did not come within {self._timeout:g} seconds, so the output "
                "is NaN from that call on; every rank must call the same layers in the same "
                "order: build the layer again, with a larger timeout if that rank was only slow"
            )

    def __call__(
        self, experts: Experts, x: Tensor, ids: Tensor, weights: Tensor, addend: Tensor | None
    ) -> Tensor:
        self.check()
        if x.device != self._mapped.own.device:
            raise ValueError(
                f"x is on {x.device}, but the peers' memory is mapped on "
                f"{self._mapped.own.device}; build the layer again there"
            )
        out = _native.allocate(x.shape, x.dtype, x.device, "output")
        tensors, settings = experts._marshalled()
        rest = _native.allocator_hook, torch.get_num_threads(), ops.encoded(*settings), *tensors
        _native.library.peer_layer(out, x, ids, weights, addend, *self._peers, *rest)
        return out
