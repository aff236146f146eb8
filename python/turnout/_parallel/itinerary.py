"""Which rank each token goes to, and where its routes' results come back.

A lane is a destination: one for each rank, then one for the routes that stay out of the exchange.
"""

from __future__ import annotations

import torch
from torch import Tensor


class Itinerary:
    """Messages and results are both ordered by lane, then token, then slot."""

    def __init__(
        self, route_lanes: Tensor, lanes: int, by_route: bool, fixed_lanes: Tensor | None
    ) -> None:
        """`route_lanes` [token, slot] is -1 for a route that adds nothing.

        A message gets a result for each route if `by_route`, and otherwise one. With `fixed_lanes`,
        every token and slot has a place in each of those lanes, so that no size depends on the ids.
        """
        self._route_lanes, self._by_route, self._fixed_lanes = route_lanes, by_route, fixed_lanes
        numbers = torch.arange(lanes, device=route_lanes.device)[:, None, None]
        self._routes = route_lanes == numbers  # [lane, token, slot]
        places = self._routes
        if fixed_lanes is not None:
            places = (numbers == fixed_lanes).any(-1, keepdim=True).expand_as(places)
        self._messages = places.any(-1)  # [lane, token]
        self._results = places if by_route else self._messages[..., None]

    def counts(self) -> Tensor:
        """[lane, 2]: its messages and its results."""
        return torch.stack((self._messages.sum(1), self._results.sum((1, 2))), dim=1)

    def messages(self) -> tuple[Tensor, Tensor]:
        """Each message's token, and which of that token's slots it is for."""
        if self._fixed_lanes is None:
            lanes, tokens = self._messages.nonzero(as_tuple=True)
        else:
            every = torch.arange(len(self._route_lanes), device=self._route_lanes.device)
            pairs = torch.broadcast_tensors(self._fixed_lanes[:, None], every)
            lanes, tokens = (each.flatten() for each in pairs)
        return tokens, self._routes[lanes, tokens]

    def result_rows(self, zero_row: int) -> Tensor:
        """[token, slot]: the row of the results that each slot adds."""
        lanes = self._route_lanes
        rows = self._results.flatten().cumsum(0).view(self._results.shape) - 1
        rows = rows.expand_as(self._routes).gather(0, lanes.clamp(min=0)[None])[0]
        skipped = lanes < 0
        if not self._by_route:  # A rank's sum counts at the first slot that went there.
            skipped = skipped | (lanes[:, :, None] == lanes[:, None, :]).tril(-1).any(-1)
        return rows.masked_fill(skipped, zero_row)
