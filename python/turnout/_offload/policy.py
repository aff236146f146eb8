"""Which experts a cache keeps: those that were used most of late."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy

Array: TypeAlias = "numpy.ndarray[Any, Any]"

# benchmarks/gpu/routes.py shows what these two give. A use counts half after a layer has
# had this many for each of its experts.
HALF_LIFE = 2.0
# An expert takes another's place only if it leads by this many times the mean popularity.
MARGIN = 1.0
# An upload reads as much system memory as running the expert does, so few misses may cause one.
MISSES_A_SWAP = 8


class Policy:
    """For several layers with the same numbers of experts and of slots."""

    def __init__(self, layers: int, experts: int, slots: int) -> None:
        self.residents = numpy.tile(numpy.arange(slots), (layers, 1))  # [layer, slot]
        self._popularity = numpy.zeros((layers, experts))
        self._history = numpy.zeros((layers, 1))  # The mean popularity, which grows to 1.

    def update(self, uses: Array) -> tuple[Array, Array]:
        """Takes the routes [layer, expert] since the last call. Returns the layers and slots that
        have new residents."""
        (layers, experts), slots = uses.shape, self.residents.shape[1]
        routes, layer = uses.sum(1, keepdims=True), numpy.arange(layers)[:, None]
        kept = 0.5 ** (routes / (experts * HALF_LIFE))
        self._history += (1 - kept) * (1 - self._history)
        self._popularity *= kept
        self._popularity += (1 - kept) * experts / numpy.maximum(routes, 1) * uses

        misses = routes - uses[layer, self.residents].sum(1, keepdims=True)
        allowed = numpy.minimum(-(-misses // MISSES_A_SWAP), -(-slots // 4))
        rank = numpy.arange(allowed.max())
        inside, outside = self._popularity[layer, self.residents], self._popularity.copy()
        outside[layer, self.residents] = -numpy.inf
        worst, best = inside.argsort(1)[:, rank], (-outside).argsort(1)[:, rank]
        leads = outside[layer, best] - inside[layer, worst]
        swaps = (leads > MARGIN * self._history) & (rank < allowed)
        changed = swaps.nonzero()[0], worst[swaps]
        self.residents[changed] = best[swaps]
        return changed
