"""One generation's decoding steps: on a GPU the replays of a CUDA graph, elsewhere plain calls.

Nothing here outlives the generation, so no graph or copy can go stale.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from turnout._generation import capture
from turnout._generation.limits import is_out_of_memory
from turnout._generation.step_cache import StepCache

# The buffers grow by half, but at least by this many tokens, since each growth takes a capture.
LEAST_GROWTH = 512
_ALIGNMENT = 64  # Attention kernels would pad a mask of another length.


class Unsuitable(Exception):
    """The model's own forward pass has to run. The cache is as it was before the step."""


def _is_mask(name: str, value: Any) -> bool:
    return name == "attention_mask" and isinstance(value, Tensor)


def kind_of(inputs: dict[str, Any]) -> dict[str, Any]:
    """What must be the same in all steps."""
    return {
        name: (value.dim() if _is_mask(name, value) else value.shape)
        if isinstance(value, Tensor)
        else value
        for name, value in inputs.items()
    }


class Step:
    """Calls `forward` with the inputs of `generate`, but with `cache` for the cache among them.

    `tried` has what has run before with this model, and needs no rehearsal before a capture.
    """

    def __init__(
        self,
        forward: Callable[..., Any],
        cache: StepCache,
        inputs: dict[str, Any],
        steps: int,
        tried: set[Any],
        compiles: bool,
    ) -> None:
        self.cache, self.kind, self._forward = cache, kind_of(inputs), forward
        self._cache_name = next(name for name, value in inputs.items() if value is cache.source)
        self._end, self._tried, self._compiles = cache.length + steps, tried, compiles
        self._inputs: dict[str, Any] = {}
        self._graph: Callable[[], Tensor] | None = None
        self._has_run = self._is_compiled = False

    def _make_room(self, inputs: dict[str, Any]) -> None:
        length, batch = self.cache.length, len(inputs["input_ids"])
        if length < self.cache.shape[1]:
            return self.cache.follow()
        capacity = length + max(LEAST_GROWTH, length // 2)
        capacity = min(capacity, self._end) if length < self._end else capacity
        capacity += -capacity % _ALIGNMENT
        self._graph, self._is_compiled = None, False
        self.cache.allocate(batch, capacity)
        if (position := self.cache.position) is not None:
            self._inputs = inputs | {self._cache_name: self.cache}
            for name, value in inputs.items():
                if _is_mask(name, value):
                    self._inputs[name] = position.new_zeros(batch, capacity, dtype=value.dtype)
                elif isinstance(value, Tensor):
                    self._inputs[name] = torch.empty_like(value, device=position.device)
        return None

    def _run(self, inputs: dict[str, Any], **options: bool) -> Tensor:
        outputs = self._forward(inputs, **options)
        self._output_type = type(outputs)
        self._output_names = [name for name in outputs if name != "logits"]
        if any(outputs[name] is not self.cache for name in self._output_names):
            raise Unsuitable(f"its outputs are {', '.join(outputs)}")
        return outputs.logits  # type: ignore[no-any-return]

    def _run_fixed(self, **options: bool) -> Tensor:
        logits = self._run(self._inputs, **options)
        self.cache.position.add_(1)  # type: ignore[union-attr]
        return logits

    def _rehearse_or_capture(self) -> Tensor:
        # Libraries prepare for each new batch, and the compiler may for any change, in ways that a
        # capture does not allow.
        kind = self.cache.shape[0], *self._inputs
        if "watched" not in self._tried:
            with capture.HostWatch() as watch:
                logits = self._run_fixed()
            if watch.found:
                raise Unsuitable(f"its step waits for the host, in {watch.found}")
            self._check_states()
            self._tried.update(("watched", kind))
            return logits
        if kind not in self._tried or (self._compiles and not self._is_compiled):
            logits = self._run_fixed(compiled=self._compiles)
            self._tried.add(kind)
            self._is_compiled = True
            return logits
        device = self._inputs["input_ids"].device
        run = partial(self._run_fixed, compiled=self._compiles)
        with capture.turns.alone() as is_alone:
            try:
                self._graph = capture.Graph(run, device) if is_alone else None
            except RuntimeError as error:  # A capture runs nothing, so the cache is unchanged.
                if is_out_of_memory(error):
                    raise
                raise Unsuitable(f"its capture failed: {error}") from error
        return (self._graph or run)()

    def _check_states(self) -> None:
        if self.cache.has_replaced_a_state():
            raise Unsuitable("its step replaces a state in the cache")

    def _logits(self, inputs: dict[str, Any]) -> Tensor:
        if self.cache.position is None:
            with torch.inference_mode():
                logits = self._run(inputs | {self._cache_name: self.cache})
            self._check_states()
            return logits.clone()
        for name, value in inputs.items():
            if _is_mask(name, value):
                self._inputs[name][:, : value.shape[1]].copy_(value)
            elif isinstance(value, Tensor):
                self._inputs[name].copy_(value)
        return (self._graph or self._rehearse_or_capture)().clone()

    def __call__(self, inputs: dict[str, Any]) -> Any:
        self._make_room(inputs)
        try:
            logits = self._logits(inputs)
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            if self._has_run or is_out_of_memory(error):
                raise
            # If the fault is not the step's, the model's own forward pass raises it again.
            raise Unsuitable(f"its step raised {type(error).__name__}: {error}") from error
        self._has_run = True
        self.cache.advance()
        caches = dict.fromkeys(self._output_names, self.cache.source)
        return self._output_type(logits=logits, **caches)
