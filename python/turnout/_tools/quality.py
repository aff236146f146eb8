"""How far a model's predictions on a text are from those of its original."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor


class Perplexity:
    def __init__(self) -> None:
        self._total, self._count = 0.0, 0

    def add(self, logits: Tensor, ids: Tensor) -> None:
        """`logits` is [1, token, vocabulary]."""
        rows, following = logits[0, :-1].float(), ids[0, 1:].to(logits.device)
        self._total += float(torch.nn.functional.cross_entropy(rows, following, reduction="sum"))
        self._count += len(following)

    @property
    def value(self) -> float:
        return math.exp(min(self._total / self._count, 700))


class Comparison:
    """KL(original || model) in nats, and whether both put the same token first, at each token."""

    def __init__(self) -> None:
        self._divergences: list[Tensor] = []
        self._agreements: list[Tensor] = []
        self.perplexity, self.original_perplexity = Perplexity(), Perplexity()

    def add(self, logits: Tensor, original: Tensor, ids: Tensor) -> None:
        logits = logits.to(original.device)
        found, expected = (each[0].float().log_softmax(-1) for each in (logits, original))
        self._agreements.append((found.argmax(-1) == expected.argmax(-1)).cpu())
        shares = expected.exp()
        terms = expected.sub_(found).mul_(shares).masked_fill_(shares == 0, 0)
        self._divergences.append(terms.sum(-1).clamp(min=0).cpu())
        self.perplexity.add(logits, ids)
        self.original_perplexity.add(original, ids)

    @property
    def divergences(self) -> Tensor:
        return torch.cat(self._divergences)

    @property
    def agreement(self) -> float:
        return float(torch.cat(self._agreements).float().mean())

    def __str__(self) -> str:
        each = self.divergences
        error = float(each.std()) / len(each) ** 0.5
        return f"KL {float(each.mean()):.4f} +- {error:.4f}, top-1 agreement {self.agreement:.1%}"


@torch.no_grad()
def compare(
    logits: Iterable[Tensor],
    originals: Iterable[Tensor],
    windows: Sequence[Tensor],
    advance: Callable[[], None] = lambda: None,
) -> Comparison:
    comparison = Comparison()
    for found, expected, ids in zip(logits, originals, windows, strict=True):
        comparison.add(found, expected, ids)
        advance()
    return comparison
