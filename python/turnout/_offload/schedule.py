"""Divides each call of a layer between the CPU and the GPU, and keeps the two in step."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from turnout import _native
from turnout._dispatch import ops
from turnout._layers.moe import Experts
from turnout._offload import worker
from turnout._offload.cache import Cache
from turnout._offload.layer import Layer, nothing_cached
from turnout._offload.streaming import Streamer
from turnout._offload.upload import Uploader

# Where streaming starts, in rows for each expert, unless the rates are measured.
USUAL_STREAMING_ROWS = 32.0
_MOST_GUESSED_TOKENS = 32


def _add(
    experts: Experts, table: Tensor, x: Tensor, ids: Tensor, weights: Tensor, addend: Tensor | None
) -> Tensor:
    tensors, settings = experts._marshalled()
    return ops.layer(x, tensors, settings, tensors[2:], ids, weights, table, addend=addend)


class Schedule:
    """For all the offloaded layers of one model, in their order.

    `cached_share` of each one's experts have a copy on the GPU, and a long prompt takes two buffers
    of at most `group_bytes` there.
    """

    @torch.inference_mode(False)
    def __init__(self, layers: Sequence[Layer], cached_share: float, group_bytes: int) -> None:
        self.layers, self.device = list(layers), layers[0].device
        self._runtime: Any = torch.get_device_module(self.device)
        self._worker = worker.Worker(self.layers, self.device)
        self._uploader = Uploader(layers, self.device)
        self.cached = {layer: nothing_cached(layer) for layer in layers}
        kinds: dict[Hashable, list[Layer]] = defaultdict(list)
        for layer in layers:
            kinds[layer.kind()].append(layer)
        self.caches: list[Cache] = []
        for alike in kinds.values():
            slots = min(int(cached_share * alike[0].count + 1e-6), alike[0].count - 1)
            if slots and alike[0].layouts:
                self.caches.append(Cache(alike, slots, self._uploader))
                self.cached |= self.caches[-1].parts()
        self._streamer = Streamer(self.cached, self._uploader, group_bytes)
        self.streaming_rows = USUAL_STREAMING_ROWS
        # Each gives the ids and weights for rows of x. They only serve for guesses, within a step.
        self.routers: dict[Layer, Callable[[Tensor], tuple[Tensor, Tensor]]] = {}

        self._places = {layer: place for place, layer in enumerate(layers)}
        self._last_place = len(layers)
        self._lock, self._is_in_step = threading.RLock(), False
        self._stream, self._sent = self._runtime.current_stream(self.device), self._runtime.Event()
        self._is_stale, self._versions = True, 0
        self._last_step: Future[None] | None = None  # Until someone has waited for it.
        self._settle()

    def _wait_for_gpu(self) -> None:
        self._sent.record(self._stream)
        self._sent.synchronize()

    def _settle(self) -> None:
        """Takes up the work after another stream, new weights, or an interruption."""
        if (stream := self._runtime.current_stream(self.device)) != self._stream:
            self._streamer.release(self._stream)
            self._wait_for_gpu()
            self._stream = stream
        versions = sum(t._version for layer in self.layers for t in layer.tensors.values())
        if self._is_stale or versions != self._versions:
            self._streamer.release(stream)
            for cache in self.caches:
                cache.reload(stream)
            self._is_stale, self._versions = False, versions

    def _refill(self) -> None:
        self._streamer.release(self._stream)
        self._is_stale = True  # Until the tables and the slots agree again.
        for cache in self.caches:
            cache.refill(self._stream)
        self._is_stale = False

    def _finish(self) -> None:
        """Waits for the last hand-over, and raises what has failed.

        A step's error is kept for whoever started that step, which may be another thread.
        """
        self._sent.synchronize()
        step = self._last_step
        try:
            self._worker.finish()
        except Exception as error:
            if step is None:
                raise
            step.set_exception(error)
        self._last_step = None

    def _finish_step(self, step: Future[None]) -> None:
        with self._lock:
            if step is self._last_step:
                self._finish()
        if step.done():
            step.result()

    def expect_new_weights(self) -> None:
        """Call it before writing to the experts in system memory."""
        with self._lock:
            if not self._is_stale:
                self._runtime.synchronize(self.device)
            self._is_stale = True

    def claim_cpus(self) -> None:
        self._worker.claim_cpus()

    @contextmanager
    def step(self) -> Iterator[Callable[[], None]]:
        """Around a whole forward pass that replays a CUDA graph, or rehearses for one.

        The pass goes on after the block. The function waits for it, and raises what has failed.
        """
        with self._lock:
            self._finish()
            self._settle()
            self._is_in_step, step = True, Future[None]()
            try:
                yield partial(self._finish_step, step)
            finally:
                self._is_in_step, self._last_step = False, step
                self._sent.record(self._stream)
            self._refill()

    def blank_if_failed(self, logits: Tensor) -> None:
        """At the end of a step. Sampling from its NaN would end the process's use of the GPU."""
        logits.masked_fill_(self._worker.has_failed(self.device), 0)

    def _guess(self, layer: Layer, x: Tensor) -> worker.Guess | None:
        """The hidden state changes little from layer to layer, so the next router can take `x`."""
        place = self._places[layer] + 1
        if not self._is_in_step or len(x) > _MOST_GUESSED_TOKENS or place == len(self.layers):
            return None
        following = self.layers[place]
        if following not in self.routers or following.host.hidden_size != x.shape[1]:
            return None
        return worker.Guess(following, self.routers[following](x)[0], self.cached[following].table)

    def _hand_over(
        self,
        layer: Layer,
        inputs: tuple[Tensor, Tensor, Tensor],
        beside: Callable[[], Tensor | None],
        waits: bool,
    ) -> Tensor:
        """With `waits` the host stays at most one request ahead, which bounds a Ctrl-C."""
        (x, ids, _), (experts, table, _), addend = inputs, self.cached[layer], None
        out = _native.allocate(x.shape, x.dtype, x.device, "output")
        for start in range(0, len(x), worker.MOST_TOKENS):
            rows = slice(start, start + worker.MOST_TOKENS)
            if waits:
                self._finish()
            try:
                self._worker.send(layer, x[rows], ids[rows], inputs[2][rows], table)
                if not start:
                    addend = beside()
                    addend = addend if experts is None else _add(experts, table, *inputs, addend)
                part = None if addend is None else addend[rows]
                self._worker.receive(out[rows], part, ids.shape[1], self._guess(layer, x))
            finally:
                if waits:
                    self._sent.record(self._stream)
        return out

    def _run_streamed(
        self, layer: Layer, inputs: tuple[Tensor, Tensor, Tensor], addend: Tensor | None
    ) -> Tensor:
        def add(experts: Experts, table: Tensor) -> None:
            nonlocal addend
            addend = _add(experts, table, *inputs, addend)

        if (cached := self.cached[layer]).experts is not None:
            add(cached.experts, cached.table)
        self._streamer.run(self._stream, layer, add)
        assert addend is not None
        return addend

    def run(
        self,
        layer: Layer,
        inputs: tuple[Tensor, Tensor, Tensor],
        beside: Callable[[], Tensor | None],
    ) -> Tensor:
        """For rows of x, ids and weights. The GPU runs `beside` meanwhile, and adds its result."""
        with self._lock:
            if self._is_in_step or (inputs[0].is_cuda and torch.cuda.is_current_stream_capturing()):
                return self._hand_over(layer, inputs, beside, waits=False)
            is_new_pass = self._places[layer] <= self._last_place
            is_moved = self._runtime.current_stream(self.device) != self._stream
            self._last_place = self._places[layer]
            if is_new_pass or is_moved or self._is_stale:
                self._finish()
                self._settle()
            if is_new_pass:
                self._refill()
            if layer.layouts and inputs[1].numel() >= self.streaming_rows * layer.count:
                out = self._run_streamed(layer, inputs, beside())
            else:
                out = self._hand_over(layer, inputs, beside, waits=True)
            if layer is self.layers[-1]:
                self._finish()
            return out

    def measure_streaming_rows(self, dtype: torch.dtype) -> None:
        """Finds where streaming overtakes the CPU, by timing both on the last layer that can."""
        if (layer := next((e for e in reversed(self.layers) if e.layouts), None)) is None:
            return
        top_k, uses = min(8, layer.count), layer.uses.clone()

        def seconds(rows: float, streams: bool) -> float:
            tokens = max(1, round(rows * layer.count / top_k))
            ids = torch.arange(tokens * top_k, device=self.device).view(-1, top_k) % layer.count
            x = torch.ones((tokens, layer.host.hidden_size), dtype=dtype, device=self.device)
            inputs, times = (x, ids, torch.ones_like(ids, dtype=torch.float32)), []
            for _ in range(3):
                self._wait_for_gpu()
                start = time.perf_counter()
                if streams:
                    self._run_streamed(layer, inputs, None)
                else:
                    self._hand_over(layer, inputs, lambda: None, waits=True)
                self._wait_for_gpu()
                times.append(time.perf_counter() - start)
            return min(times)

        with self._lock:
            self.claim_cpus()
            limit, rows = seconds(USUAL_STREAMING_ROWS, streams=True), 1.0
            before = now = seconds(rows, streams=False)
            while now < limit and rows < 256:
                rows, before, now = 2 * rows, now, seconds(2 * rows, streams=False)
            crosses = before < limit <= now
            self.streaming_rows = rows * (1 - crosses * (now - limit) / (2 * (now - before) or 1))
            self._finish()
            layer.uses.copy_(uses)
