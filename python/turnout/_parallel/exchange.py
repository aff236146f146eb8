"""The collectives, and how the ranks learn that one of them has failed."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

# Groups in which this rank may have missed a collective. Its next one would answer that one.
_out_of_step: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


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


def check_in_step(group: dist.ProcessGroup) -> None:
    if group in _out_of_step:
        raise RuntimeError(
            "an earlier exchange broke off on this rank, and the others may still be waiting in "
            "it; build the layers again on a new process group"
        )


@contextmanager
def in_step(group: dist.ProcessGroup, fatal: type[BaseException] = BaseException) -> Iterator[None]:
    """After a `fatal` exception in the block, this rank starts nothing more on the group."""
    check_in_step(group)
    try:
        yield
    except fatal:
        _out_of_step.add(group)
        raise


def gather_outcomes(
    group: dist.ProcessGroup, result: Any, error: BaseException | None
) -> tuple[list[Any], RuntimeError | None]:
    """Each rank's result, and the error to raise if any rank has one."""
    outcomes: list[Any] = [None] * group.size()
    own = None if error is None else f"{type(error).__name__}: {error}"
    with in_step(group):
        dist.all_gather_object(outcomes, (result, own), group)
    for rank, (_, problem) in enumerate(outcomes):
        if problem is not None:
            return [], RuntimeError(f"rank {rank} could not go on, so no rank does: {problem}")
    return [result for result, _ in outcomes], None


def on_every_rank(group: dist.ProcessGroup, step: Callable[[], T]) -> list[T]:
    """Each rank's result of `step`. If it raises on one rank, this raises on all."""
    check_in_step(group)
    try:
        result = step()
    except BaseException as error:
        gather_outcomes(group, None, error)
        raise
    results, problem = gather_outcomes(group, result, None)
    if problem is not None:
        raise problem
    return results


class Exchange:
    """All-to-all among a group's ranks, for tensors on one device."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self._has_nccl = "nccl" in dist.get_backend_config(group)

    def stays_on_gpu(self, device: torch.device) -> bool:
        """gloo moves only the host's memory."""
        return device.type == "cuda" and self._has_nccl

    def start(
        self, target: Tensor, source: Tensor, receives: Sequence[int], sends: Sequence[int]
    ) -> Callable[[], None]:
        """Sends `sends[r]` rows to rank r. Returns the function that waits for `target`."""
        on_host = source.is_cuda and not self.stays_on_gpu(source.device)
        landing = torch.empty_like(target, device="cpu") if on_host else target
        source = source.cpu() if on_host else source
        work: Any = dist.all_to_all_single(
            landing, source, list(receives), list(sends), self.group, async_op=True
        )

        def wait() -> None:
            with in_step(self.group, Exception):  # After Ctrl-C it can wait again.
                work.wait()
            if on_host:
                target.copy_(landing)

        return wait

    def swap(self, rows: Tensor) -> Tensor:
        """Row r goes to rank r."""
        received, ones = torch.empty_like(rows), [1] * self.size
        self.start(received, rows, ones, ones)()
        return received
