"""The collectives, and how the ranks agree that a call can go ahead."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def check_group(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            "there is no process group; start the program with torchrun and call "
            "torch.distributed.init_process_group() first"
        )
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group is {group!r}; pass a ProcessGroup that this process belongs to")
    return group


def on_every_rank(group: dist.ProcessGroup, step: Callable[[], T]) -> list[T]:
    """Each rank's result of `step`. If it raises on one rank, this raises on all."""
    outcomes: list[Any] = [None] * group.size()
    try:
        outcome = step(), None
    except Exception as error:
        dist.all_gather_object(outcomes, (None, f"{type(error).__name__}: {error}"), group)
        raise
    dist.all_gather_object(outcomes, outcome, group)
    for rank, (_, problem) in enumerate(outcomes):
        if problem is not None:
            raise RuntimeError(f"rank {rank} could not go on, so no rank does: {problem}")
    return [result for result, _ in outcomes]


class Exchange:
    """All-to-all among a group's ranks, for tensors on one device."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self._has_nccl = "nccl" in dist.get_backend_config(group)

    def start(
        self, target: Tensor, source: Tensor, receives: Sequence[int], sends: Sequence[int]
    ) -> Callable[[], None]:
        """Sends `sends[r]` rows to rank r. Returns the function that waits for `target`."""
        on_host = source.is_cuda and not self._has_nccl  # gloo moves only the host's memory.
        landing = torch.empty_like(target, device="cpu") if on_host else target
        source = source.cpu() if on_host else source
        work: Any = dist.all_to_all_single(
            landing, source, list(receives), list(sends), self.group, async_op=True
        )

        def wait() -> None:
            work.wait()
            if on_host:
                target.copy_(landing)

        return wait

    def swap_headers(self, headers: Tensor) -> list[list[int]]:
        """Row r of `headers` goes to rank r. Reads the result on the host."""
        received, ones = torch.empty_like(headers), [1] * self.size
        self.start(received, headers, ones, ones)()
        return received.tolist()

    def share_refusal(self, error: Exception | None, device: torch.device) -> None:
        """Raises on every rank, with the message of one whose `error` is not None."""

        def step() -> None:
            if error is not None:
                raise error

        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            on_every_rank(self.group, step)
