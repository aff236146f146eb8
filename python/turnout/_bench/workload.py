"""The inputs of one case: tokens, and one routing for each of the layers timed together."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from turnout import _reference
from turnout._bench import timing
from turnout._bench.catalog import Shape

CHECKED_ROWS = 32

Layer = Callable[..., Tensor]  # Takes x, and logits by name.


@dataclass(frozen=True)
class Workload:
    routing: str
    x: Tensor  # [token, hidden]
    logits: Tensor  # [layer, token, expert]
    experts_hit: float  # The mean over the layers.
    checked: Tensor  # Indices into [layer * token].

    @property
    def tokens(self) -> int:
        return len(self.x)

    def calls(
        self, copies: list[Layer], make: Callable[[], Layer], expert_bytes: int
    ) -> list[timing.Call]:
        """One call for each routing, taking `copies` in turn. It adds what a cold L2 needs."""
        bytes_hit = self.experts_hit * expert_bytes
        count = timing.copies_for_cold_cache(self.x.device, bytes_hit, len(self.logits))
        copies += [make() for _ in range(count - len(copies))]
        return [
            partial(copies[index % count], self.x, logits=logits)
            for index, logits in enumerate(self.logits)
        ]

    def checked_outputs(self, outputs: list[Tensor]) -> Tensor:
        places = (divmod(row, self.tokens) for row in self.checked.tolist())
        return torch.stack([outputs[layer][token] for layer, token in places])


def layer_count(tokens: int) -> int:
    """Enough layers to hide the start of a replay, and few enough to keep a long case short."""
    return next((n for most, n in ((8, 16), (64, 8), (512, 4)) if tokens <= most), 2)


def random_logits(
    shape: Shape, layers: int, tokens: int, routing: str, generator: torch.Generator
) -> Tensor:
    size, device = (layers, tokens, shape.experts), generator.device
    logits = torch.randn(size, generator=generator, device=device)
    if routing == "uniform":
        return logits
    rank = torch.rand(layers, 1, shape.experts, generator=generator, device=device).argsort(-1)
    if routing == "same":
        return logits + 20.0 * (rank < shape.top_k)
    # The top k of log(p) plus Gumbel noise are k draws from p without replacement; p ~ 1 / rank.
    gumbel = -logits.exponential_(generator=generator).clamp_min(1e-20).log()
    return gumbel - (rank + 1.0).log()


def make_workload(shape: Shape, tokens: int, routing: str, device: torch.device) -> Workload:
    generator = torch.Generator(device).manual_seed(tokens)
    layers = layer_count(tokens)
    x = torch.randn(tokens, shape.hidden, generator=generator, device=device, dtype=torch.bfloat16)
    logits = random_logits(shape, layers, tokens, routing, generator)
    hit = torch.zeros(layers, shape.experts, device=device)
    hit.scatter_(1, logits.topk(shape.top_k).indices.flatten(1), 1.0)
    checked = _reference.sample_rows(layers * tokens, CHECKED_ROWS).to(device)
    return Workload(routing, x, logits, hit.sum().item() / layers, checked)


def expected_rows(
    experts: _reference.Experts, top_k: int, workloads: list[Workload]
) -> list[Tensor]:
    """The reference for each workload's checked rows, dequantizing every expert only once."""
    x = torch.cat([w.x[w.checked % w.tokens] for w in workloads])
    logits = torch.cat([w.logits.flatten(0, 1)[w.checked] for w in workloads])
    y = experts(x, *_reference.route(logits, top_k))
    return list(y.split([len(w.checked) for w in workloads]))
