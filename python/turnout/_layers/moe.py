"""The whole layer: router, routed experts and shared expert."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, get_num_threads, nn

from turnout import _native
from turnout._base.arguments import as_rows, as_rows_of, check_optional, output_type
from turnout._dispatch import autocast as _autocast
from turnout._dispatch import calls as _calls
from turnout._dispatch import eager as _eager
from turnout._dispatch import ops as _ops
from turnout._layers.experts import Experts
from turnout._layers.module import PackedModule
from turnout._layers.routing import route, route_integers
from turnout._weights.packed import layout_of
from turnout._weights.quantized import Weight, as_stack

# Routing over a single expert. Its weight is the sigmoid of the logit, or for softmax exactly 1.
_GATED = route_integers(1, "sigmoid", renormalize=False)
_UNGATED = route_integers(1, "softmax", renormalize=False)


def _check_shared(shared: nn.Module | None, shared_gate: Weight | None, hidden: int) -> None:
    if shared is None:
        if shared_gate is not None:
            raise ValueError("shared_gate was given without shared; pass both or neither")
    elif not isinstance(shared, nn.Module):
        raise TypeError(f"shared is of type {type(shared).__name__}; pass an nn.Module")
    elif isinstance(shared, Experts) and (shared.num_experts, shared.hidden_size) != (1, hidden):
        raise ValueError(
            f"shared has {shared.num_experts} experts of hidden size {shared.hidden_size}; it must "
            f"have one of hidden size {hidden}: join several along their inner dimension"
        )


class MoE(PackedModule):
    """Routes each token by `x @ router_weight.T + router_bias`, in FP32, and runs `experts`.

    `shared`, an Experts of one expert or any module, runs on every token and is added last. With
    `shared_gate` [1, hidden], its output is multiplied by `sigmoid(x @ shared_gate.T)`. The other
    options are those of `route`. The router is packed on the device of `experts`.
    """

    _zero: Tensor

    def __init__(
        self,
        router_weight: Weight,
        experts: Experts,
        top_k: int,
        shared: nn.Module | None = None,
        *,
        router_bias: Tensor | None = None,
        shared_gate: Weight | None = None,
        scoring: str = "softmax",
        renormalize: bool = True,
        bias: Tensor | None = None,
        num_groups: int = 1,
        top_groups: int = 1,
        scale: float = 1.0,
        group_score: str | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(experts, Experts):
            raise TypeError(f"experts is of type {type(experts).__name__}; pass a turnout.Experts")
        _check_shared(shared, shared_gate, experts.hidden_size)
        self.experts, self.shared = experts, shared
        self._routing = route_integers(
            top_k, scoring, renormalize, num_groups, top_groups, group_score
        )
        self._scale = scale
        count, device = experts.num_experts, experts.device

        self._add_tensor("bias", bias, device)
        no_logits = torch.empty((0, count), dtype=torch.float32, device=device)
        _native.library.check_route(no_logits, self.bias, *self._routing, scale)
        self._add_tensor("router_bias", router_bias, device)
        if router_bias is not None and router_bias.shape != (count,):
            raise ValueError(
                f"router_bias has shape {list(router_bias.shape)}; it must be [{count}], one for "
                "each expert"
            )
        self._add_projection("router", "router_weight", router_weight, count)
        if shared_gate is not None:
            self._add_projection("shared_gate", "shared_gate", shared_gate, 1)
        self.register_buffer("_zero", no_logits.new_zeros((1, 1)), persistent=False)

    def _add_projection(self, name: str, argument: str, weight: Weight, outputs: int) -> None:
        stack = as_stack(argument, weight)
        if stack.shape != (1, outputs, self.experts.hidden_size):
            raise ValueError(
                f"{argument} has shape {list(weight.shape)}; these experts need "
                f"{[outputs, self.experts.hidden_size]}"
            )
        layout, device = layout_of([stack], None), self.experts.device
        layout.expert_bytes(device, argument)
        self._add_packed(f"_{name}", {name: stack}, layout, device)

    @property
    def top_k(self) -> int:
        return self._routing[0]

    def _logits(self, rows: Tensor, buffer: str, bias: Tensor | None) -> Tensor:
        weight = self._packed(buffer), self._integers[buffer]
        call = _ops.linear if _ops.is_watched(rows, weight[0], bias) else _calls.linear
        bias = None if bias is None else bias.unsqueeze(0)
        return call(rows, torch.float32, *weight, None, bias, None, None)

    def _shared_output(self, shared: nn.Module, x: Tensor, rows: Tensor) -> Tensor:
        gate = self._logits(rows, "_shared_gate", None) if "_shared_gate" in self._layouts else None
        if isinstance(shared, Experts):
            if gate is not None:
                return _run_shared(shared, rows, gate, _GATED)
            return _run_shared(shared, rows, self._zero.expand(rows.shape[0], 1), _UNGATED)
        output = as_rows_of("the output of shared", shared(x), x)
        if gate is None:
            return output
        # Unlike torch.sigmoid, `route` gives a token the same bits wherever it is in the batch.
        return output * route(gate, 1, "sigmoid", renormalize=False)[1]

    def _run_eagerly(
        self, x: Tensor, logits: Tensor | None, out: Tensor | None, workspace: Tensor | None
    ) -> Tensor | None:
        """None for a call that must take the general way, as in _eager.py."""
        buffers, modules = self._buffers, self._modules
        packed = modules["experts"]._compact_arguments()  # type: ignore[union-attr, operator]
        biases = buffers["bias"], buffers["router_bias"], *packed[2:7]
        if not _eager.are_plain(x, logits, out, workspace, *biases):
            return None
        if x.is_cuda is not self._on_gpu["_router"]:
            return None
        addend, shared = None, modules.get("shared")
        if shared is not None and (addend := self._run_shared_eagerly(shared, x)) is None:
            return None
        router: tuple[Any, ...] = ()
        if logits is None:
            router = buffers["_router"], *self._integers["_router"], buffers["router_bias"]
        routing = buffers["bias"], *self._routing, self._scale
        rest = *packed, workspace, get_num_threads(), *routing, addend, logits, *router
        return _eager.run(_native.library.eager_moe, x, out, rest)

    def _run_shared_eagerly(self, shared: nn.Module, x: Tensor) -> Tensor | None:
        if not isinstance(shared, Experts):
            return None
        packed = shared._compact_arguments()
        if not _eager.are_plain(*packed[2:7]):
            return None
        rest = *packed, None, get_num_threads(), None
        if "_shared_gate" in self._layouts:
            gate = self._buffers["_shared_gate"], *self._integers["_shared_gate"], None
            rest += *_GATED, 1.0, None, None, *gate
        else:
            rest += *_UNGATED, 1.0, None, self._zero.expand(x.shape[:-1].numel(), 1)
        return _eager.run(_native.library.eager_moe, x, None, rest)

    def forward(
        self,
        x: Tensor,
        *,
        logits: Tensor | None = None,
        out: Tensor | None = None,
        workspace: Tensor | None = None,
    ) -> Tensor:
        """The layer's output for `x` [..., hidden].

        `logits` [..., experts] stands in for the router's. `out` and `workspace` are as in Experts.
        """
        if _autocast.is_on() and out is None and (wanted := _autocast.type_for(x)):
            x = x.to(self._required_type() or wanted)
            return self._run(x, logits, None, workspace).to(wanted)
        return self._run(x, logits, out, workspace)

    def _run(
        self, x: Tensor, logits: Tensor | None, out: Tensor | None, workspace: Tensor | None
    ) -> Tensor:
        if _eager.serves(x):
            result = self._run_eagerly(x, logits, out, workspace)
            if result is not None:
                return result
        rows, buffers = as_rows("x", x), self._buffers
        if logits is None:
            logits = self._logits(rows, "_router", buffers["router_bias"])
        logits = as_rows_of("logits", logits, x)
        shared = self.shared
        addend = None if shared is None else self._shared_output(shared, x, rows)
        routing = logits, buffers["bias"], self._routing, self._scale
        arguments = rows, output_type(x, out, None), None, *routing, None, addend, None
        experts, workspace = self.experts._arguments(), check_optional("workspace", workspace)
        watched = _ops.is_watched(x, *routing[:2], addend, out, workspace, *experts[:7])
        return _ops.run(
            _ops.layer, _calls.layer, arguments + experts, watched, x, out, workspace=workspace
        )

    def extra_repr(self) -> str:
        return f"top_k={self.top_k}"


def _run_shared(experts: Experts, rows: Tensor, logits: Tensor, routing: Sequence[int]) -> Tensor:
    packed = experts._arguments()
    call = _ops.layer if _ops.is_watched(rows, logits, *packed[:7]) else _calls.layer
    options = None, logits, None, routing, 1.0, None, None, None
    return call(rows, output_type(rows, None, None), *options, *packed)
