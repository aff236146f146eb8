"""The inputs of one case, for each of the layers that are timed together."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from turnout import _reference
from turnout._bench import timing
from turnout._bench.spec import Shape
from turnout._bench.weights import LayerWeights

CHECKED_ROWS = 32
# Peers round their logits to bfloat16, which moves one under 4 by up to 1 / 128.
LOGIT_MARGIN = 0.01

Layer = Callable[..., Tensor]  # Takes x, and logits by name, which may be None.


@dataclass(frozen=True)
class Workload:
    routing: str
    x: Tensor  # [layer, token, hidden]
    logits: Tensor | None  # [layer, token, expert], unless the layer runs its own router.
    experts_hit: float  # The mean over the layers.
    bytes_read: float  # Of weights, by one layer.
    checked: Tensor  # Indices into [layer * token].

    @property
    def tokens(self) -> int:
        return self.x.shape[1]

    @property
    def needs_flush(self) -> bool:
        return timing.needs_flush(self.x.device, len(self.x) * self.bytes_read)

    def calls(self, copies: list[Layer], make: Callable[[], Layer]) -> list[timing.Call]:
        """One call for each layer, taking `copies` in turn. It keeps what a cold L2 needs."""
        count = timing.copies_for_cold_cache(self.x.device, self.bytes_read, len(self.x))
        copies[:] = copies[:count] + [make() for _ in range(count - len(copies))]
        return [
            partial(copies[i % count], x, logits=None if self.logits is None else self.logits[i])
            for i, x in enumerate(self.x)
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


def tokens_without_near_ties(
    weights: LayerWeights, count: int, generator: torch.Generator
) -> Tensor:
    """Random tokens that keep their experts when each logit moves by LOGIT_MARGIN, either way.

    At a near tie, two right layers may choose different experts, and their outputs are far apart.
    """
    device, shape = generator.device, weights.spec.shape
    found = weights.router[:0]
    while len(found) < count:
        x = torch.randn(count, shape.hidden, generator=generator, device=device).to(found.dtype)
        signs = torch.randn(32, 1, shape.experts, generator=generator, device=device).sign()
        ids, _ = weights.reference_routes(weights.reference_logits(x) + LOGIT_MARGIN * signs)
        ids = ids.sort().values
        found = torch.cat([found, x[(ids == ids[0]).all(2).all(0)]])
    return found[:count]


def make_workload(weights: LayerWeights, tokens: int, routing: str) -> Workload:
    spec, shape, device = weights.spec, weights.spec.shape, weights.router.device
    generator = torch.Generator(device).manual_seed(tokens)
    layers = layer_count(tokens)
    checked = _reference.sample_rows(layers * tokens, CHECKED_ROWS).to(device)
    size = 1 if spec.from_logits else layers, tokens, shape.hidden
    x = torch.randn(size, generator=generator, device=device, dtype=spec.dtype)
    if spec.from_logits:
        x, logits = (
            x.expand(layers, -1, -1),
            random_logits(shape, layers, tokens, routing, generator),
        )
    else:
        x.flatten(0, 1)[checked] = tokens_without_near_ties(weights, len(checked), generator)
        logits = weights.reference_logits(x)
    hit = torch.zeros(layers, shape.experts, device=device)
    hit.scatter_(1, weights.reference_routes(logits)[0].flatten(1), 1.0)
    experts_hit = hit.sum().item() / layers
    given = logits if spec.from_logits else None
    return Workload(routing, x, given, experts_hit, weights.bytes_read(experts_hit), checked)


def expected_rows(weights: LayerWeights, workloads: list[Workload]) -> list[Tensor]:
    """The reference for each workload's checked rows, dequantizing every expert only once."""
    x = torch.cat([w.x[w.checked // w.tokens, w.checked % w.tokens] for w in workloads])
    given = [w.logits.flatten(0, 1)[w.checked] for w in workloads if w.logits is not None]
    y = weights.reference(x, torch.cat(given) if given else weights.reference_logits(x))
    return list(y.split([len(w.checked) for w in workloads]))
