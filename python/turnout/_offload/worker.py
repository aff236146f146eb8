"""The thread that runs the CPU's experts, and the GPU's calls to it. See src/offload/mailbox.h."""

from __future__ import annotations

import os
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from turnout import _native
from turnout._dispatch import ops
from turnout._offload.layer import Layer, at_end_of

MOST_TOKENS = 1024  # Of one request. Longer prompts go in parts.
TIMEOUT = 120.0  # Seconds, for one request.
_ALIGNMENT = 128


class Guess(NamedTuple):
    """The routes that the next layer will probably take, so that the CPU reads ahead."""

    layer: Layer
    ids: Tensor
    slots: Tensor


def thread_count() -> int:
    """It leaves a CPU to the thread that drives the GPU, which spins too."""
    return max(1, min(torch.get_num_threads(), len(os.sched_getaffinity(0)) - 1))


class Worker:
    def __init__(self, layers: list[Layer], device: torch.device) -> None:
        self._library = library = _native.library
        size = library.mailbox_bytes(MOST_TOKENS, max(each.host.hidden_size for each in layers))
        # Kernels use its address, which for torch's pinned memory is the same on every GPU.
        options: Any = {"device": "cpu", "pin_memory": device.type == "cuda"}
        mailbox = torch.zeros(size + _ALIGNMENT, dtype=torch.uint8, **options)
        mailbox = mailbox[-mailbox.data_ptr() % _ALIGNMENT :][:size]
        self._link = mailbox, torch.zeros(16, dtype=torch.uint8, device=device)
        self._failure = mailbox[library.mailbox_failure_offset() :][:8].view(torch.int64)
        self._handle = library.start_worker(mailbox)
        stop = partial(library.stop_worker, self._handle)
        at_end_of(self, device, lambda: (stop(), mailbox, layers))
        self._numbers: dict[Layer, int] = {}
        for layer in layers:
            tensors, settings = layer.host._marshalled()
            arguments = layer.uses.view(-1), ops.encoded(*settings), *tensors
            self._numbers[layer] = library.add_to_worker(self._handle, *arguments)

    def send(self, layer: Layer, x: Tensor, ids: Tensor, weights: Tensor, slots: Tensor) -> None:
        """Starts the experts whose entry in `slots` is negative."""
        job = layer.host.hidden_size, *self._link, self._numbers[layer], thread_count()
        _native.library.send_to_worker(x, ids, weights, slots, *job, 0)

    def receive(self, out: Tensor, addend: Tensor | None, top_k: int, guess: Guess | None) -> None:
        """The GPU waits for their sum. After a failure it writes NaN, and `finish` raises."""
        ahead = (guess.ids, guess.slots, self._numbers[guess.layer]) if guess else (None, None, 0)
        _native.library.receive_from_worker(
            out, addend, *ahead, top_k, TIMEOUT, *self._link, 0, 0, 0
        )

    def has_failed(self, device: torch.device) -> Tensor:
        """As it stands when the current stream gets here."""
        return self._failure.to(device, non_blocking=True) != 0

    def finish(self) -> None:
        """Call it once the GPU has run every `send`."""
        self._library.finish_worker(self._handle, TIMEOUT)

    def claim_cpus(self) -> None:
        """For a thread that has run parallel work on the CPU, and now leaves that to the worker."""
        self._library.dismiss_idle_threads()
