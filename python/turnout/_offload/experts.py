"""The module that stands for experts in system memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from turnout._base.arguments import as_rows, as_rows_of, shaped_like
from turnout._dispatch import autocast
from turnout._layers.moe import Experts, shared_output
from turnout._offload.layer import Layer


def refuse_to_move(
    fn: Callable[[Tensor], Tensor], device: torch.device, dtype: torch.dtype
) -> None:
    """For `_apply`. It lets through what changes nothing."""
    probe = fn(torch.empty(0, dtype=dtype, device=device))
    if (probe.device, probe.dtype) != (device, dtype):
        raise ValueError(
            f"the model was loaded with offload_experts for {dtype} on {device}, so it cannot "
            f"change to {probe.dtype} on {probe.device}; load it again with that device and dtype"
        )


class OffloadedExperts(Experts):
    """Takes and gives tensors on the GPU. Its state is that of its experts in system memory."""

    shared: nn.Module | None  # It runs on the GPU while the CPU works, and is added.

    def __init__(self, layer: Layer, schedule: Any, dtype: torch.dtype) -> None:
        """`schedule` is the model's `Schedule`."""
        vars(self).update(layer.host._packed_state())
        self.layer, self.schedule, self.dtype = layer, schedule, dtype
        vars(self)["shared"] = None

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if torch.is_grad_enabled() and (x.requires_grad or weights.requires_grad):
            raise RuntimeError(
                "offloaded experts are for inference and have no backward pass; call the model "
                "under torch.no_grad()"
            )
        if wanted := autocast.is_on() and autocast.type_for(x):
            x = x.to(self._required_type() or wanted)
        if not x.numel():
            return torch.empty_like(x)
        inputs = as_rows("x", x), as_rows_of("ids", ids, x), as_rows_of("weights", weights, x)
        shared = self.shared
        y = self.schedule.run(
            self.layer, inputs, lambda: None if shared is None else shared_output(shared, x)
        )
        return shaped_like(y, x)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:  # type: ignore[override]
        run = torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run
        result: Tensor = run(x, ids, weights)
        return result

    def _packed(self, buffer: str) -> Tensor:
        """Whoever asks for the packed bytes may write to them."""
        self.schedule.expect_new_weights()
        return super()._packed(buffer)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> OffloadedExperts:
        refuse_to_move(fn, self.layer.device, self.dtype)
        return self

    def _load_own_state(self, state: dict[str, Any], prefix: str, assign: bool) -> list[str]:
        if assign:
            raise ValueError("assign is True, but offloaded experts load in place; leave it out")
        return super()._load_own_state(state, prefix, assign)

    def _packed_state(self) -> NoReturn:
        raise TypeError(
            "a model that was loaded with offload_experts cannot be copied or pickled, since it "
            "owns a thread and locked memory; use state_dict or save_pretrained"
        )

    def extra_repr(self) -> str:
        cached = self.schedule.cached[self.layer].experts
        return f"{super().extra_repr()}, {cached.num_experts if cached else 0} cached on the GPU"
