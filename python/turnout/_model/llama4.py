"""Llama 4's block, whose stock form runs every expert on every token."""

from typing import Any

from torch import Tensor, nn
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe

from turnout._base.pickling import in_saved_models


@in_saved_models
class Llama4Block(Llama4TextMoe):
    """A subclass, because transformers finds router logits by the block's class."""

    def __init__(self, block: Any, experts: Any) -> None:
        nn.Module.__init__(self)
        self.top_k = block.top_k
        self.experts, self.router, self.shared_expert = experts, block.router, block.shared_expert

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.flatten(0, -2)
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.top_k, dim=1)
        return self.shared_expert(x) + self.experts(x, ids, weights), logits
