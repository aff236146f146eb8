"""The collectives of a call, and how the ranks learn that one of them has failed.

A call runs four all-to-alls: headers, dispatch, combine, and each rank's status. A rank that fails
still takes part in all of them, with blank rows. So every rank hears of the failure, and the next
call finds them all at the same point.
"""

from __future__ import annotations

import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from turnout._base.arguments import FLOAT_TYPES

T = TypeVar("T")

# Groups in which this rank may have missed a collective. The other ranks would match its next
# collective with the one that they still wait in.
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
            with in_step(self.group, Exception):  # Ctrl-C is not fatal: `abandon` waits again.
                work.wait()
            if on_host:
                target.copy_(landing)

        return wait

    def swap(self, rows: Tensor) -> Tensor:
        """Row r goes to rank r."""
        received, ones = torch.empty_like(rows), [1] * self.size
        self.start(received, rows, ones, ones)()
        return received


# In place of a header's `top_k`.
_FAILED, _FINISHED = 0, -1


class _Header(NamedTuple):
    """What a rank tells every other rank at the start and at the end of a call."""

    messages: int
    results: int
    top_k: int
    dtype: int
    serial: int


class Splits(NamedTuple):
    """The sizes of one all-to-all, in rows for each rank."""

    receives: list[int]
    sends: list[int]
    row_bytes: int


class Collectives:
    """Those of one call, in order."""

    def __init__(
        self, exchange: Exchange, device: torch.device, serial: int, splits: tuple[Splits, ...]
    ) -> None:
        """Given earlier `splits`, the host reads nothing, as a CUDA graph needs."""
        check_in_step(exchange.group)
        self._exchange, self._device, self._serial = exchange, device, serial
        self.splits, self._reads_on_host = splits, not splits
        self._started, self._is_done = 0, False
        self._wait: Callable[[], None] = lambda: None

    def agree(
        self, counts: Tensor, top_k: int, dtype: torch.dtype, row_bytes: tuple[int, int]
    ) -> None:
        """Sets `splits` from `counts` [rank, messages or results]. All ranks raise, or none."""
        with in_step(self._exchange.group):
            headers, problem = self._exchange_headers(counts, top_k, FLOAT_TYPES.index(dtype))
            messages, results = counts.T.tolist()
            self.splits = (
                Splits([header.messages for header in headers], messages, row_bytes[0]),
                Splits(results, [header.results for header in headers], row_bytes[1]),
            )
            self._is_done = problem is not None
        if problem is not None:
            raise problem

    def start(self, target: Tensor, source: Tensor) -> Callable[[], None]:
        """Starts the dispatch, and next time the combine. Returns what waits for `target`."""
        sizes = self.splits[self._started]
        with in_step(self._exchange.group):
            self._wait = self._exchange.start(target, source, sizes.receives, sizes.sends)
            self._started += 1
        return self._wait

    def finish(self, output: Tensor) -> Tensor:
        """Raises if another rank failed, or returns NaN where the host may read nothing."""
        with in_step(self._exchange.group):
            if self._reads_on_host:
                _, problem = self._exchange_headers(
                    self._zeros(self._exchange.size, 2), _FINISHED, 0
                )
            else:
                serials, problem = self._swap_serials(self._serial), None
            self._is_done = True
        if problem is not None:
            raise problem
        if self._reads_on_host:
            return output
        return output.masked_fill((serials != self._serial).any(), torch.nan)

    def abandon(self, error: BaseException) -> None:
        """Joins the collectives that the others wait in. If that fails, the group is unusable."""
        if self._is_done:
            return
        if isinstance(error, MemoryError | torch.OutOfMemoryError):
            traceback.clear_frames(error.__traceback__)  # Makes room for the blank rows.
        with suppress(Exception), in_step(self._exchange.group):
            self._wait()
            for sizes in self.splits[self._started :]:
                target = self._zeros(sum(sizes.receives), sizes.row_bytes, torch.uint8)
                self.start(target, self._zeros(sum(sizes.sends), sizes.row_bytes, torch.uint8))()
            if self._reads_on_host:
                self._exchange_headers(self._zeros(self._exchange.size, 2), _FAILED, 0, error)
            else:
                self._swap_serials(-1)

    def _zeros(self, rows: int, columns: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.zeros((rows, columns), dtype=dtype, device=self._device)

    def _swap_serials(self, serial: int) -> Tensor:
        return self._exchange.swap(self._zeros(self._exchange.size, 1).fill_(serial))

    def _exchange_headers(
        self, counts: Tensor, top_k: int, dtype: int, error: BaseException | None = None
    ) -> tuple[list[_Header], Exception | None]:
        """Exchanges headers. If any two differ, every rank sees one unlike its own, and fails."""
        exchange, call = self._exchange, [top_k, dtype, self._serial]
        mine = torch.cat((counts, counts.new_tensor(call).expand(exchange.size, -1)), dim=1)
        headers = [_Header(*row) for row in exchange.swap(mine).tolist()]
        if any(header.top_k == _FAILED for header in headers):
            with torch.cuda.device(self._device) if counts.is_cuda else nullcontext():
                return headers, gather_outcomes(exchange.group, None, error)[1]
        for rank, header in enumerate(headers):
            if header.serial != self._serial or (header.top_k < 0) != (top_k < 0):
                return headers, RuntimeError(
                    f"rank {rank} called another layer; every rank must call the same layers in "
                    "the same order, with zero tokens if it has none"
                )
            if list(header[2:]) != call:
                return headers, ValueError(
                    f"rank {rank} has top_k {header.top_k} and {FLOAT_TYPES[header.dtype]}, but "
                    f"rank {exchange.rank} has {top_k} and {FLOAT_TYPES[dtype]}; every rank must "
                    "have the same"
                )
        return headers, None
