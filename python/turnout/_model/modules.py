"""The modules that take the place of a model's experts."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from turnout._base.pickling import in_saved_models
from turnout._layers.state import InferenceModule
from turnout._model.projection import PackedProjection
from turnout._model.saving import Replacement
from turnout._model.staged import run_staged


@in_saved_models
class StagedExperts(InferenceModule):
    """Experts as separate grouped products, with the model's own activation between them.

    This runs what the fused layer cannot: act-order, a gate whose format or input scale is not that
    of its up projection, and any activation.
    """

    def __init__(
        self,
        projections: dict[str, PackedProjection],
        activate: Callable[[Tensor | None, Tensor], Tensor],
        weights_on_input: bool,
    ) -> None:
        super().__init__()
        self.gate, self.up = projections.get("gate"), projections["up"]
        self.down = projections["down"]
        self.activate = activate
        self.weights_on_input = weights_on_input
        self.num_experts = self.up.packed().shape[0]

    def _grouped(self, rows: Tensor, offsets: Tensor, experts: Tensor) -> Tensor:
        gate = None if self.gate is None else self.gate.grouped(rows, offsets, experts)
        inner = self.activate(gate, self.up.grouped(rows, offsets, experts))
        return self.down.grouped(inner, offsets, experts)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return run_staged(self._grouped, self.num_experts, x, ids, weights, self.weights_on_input)


@in_saved_models
class RoutedExperts(Replacement):
    """A layer's experts, with transformers' signature. Experts of one format share a part."""

    local_ids: Tensor | None

    def __init__(self, parts: Sequence[nn.Module], local_ids: Tensor | None) -> None:
        """`local_ids` [part, expert] is each expert's index in a part, or -1, with a last -1."""
        super().__init__()
        self.parts = nn.ModuleList(parts)
        self.register_buffer("local_ids", local_ids, persistent=False)

    def _placement(self) -> dict[str, Tensor]:
        return {} if self.local_ids is None else {"local_ids": self.local_ids}

    def expert_ids(self, top_k_index: Tensor) -> Tensor:
        return top_k_index

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """The result has the type of `hidden_states`, under autocast too, as transformers' has."""
        ids = self.expert_ids(top_k_index)
        if self.local_ids is None:
            result: Tensor = self.parts[0](hidden_states, ids, top_k_weights)
            return result.to(hidden_states.dtype)
        ids = ids.clamp(-1, self.local_ids.shape[1] - 1)
        outputs = [
            part(hidden_states, self.local_ids[index][ids], top_k_weights).float()
            for index, part in enumerate(self.parts)
        ]
        return torch.stack(outputs).sum(0).to(hidden_states.dtype)


@in_saved_models
class SwitchExperts(RoutedExperts):
    def expert_ids(self, top_k_index: Tensor) -> Tensor:
        """Switch's router gives one-hot rows, which are all zero for a token over capacity."""
        chosen, ids = top_k_index.max(-1)
        return ids.masked_fill(chosen == 0, -1)
