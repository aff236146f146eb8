"""What the dispatch sends to each rank, and how the results that come back are combined.

A token goes once to each rank that has one of its experts, as a message. A destination is a rank,
or, after the last rank, the place of the routes that stay here and skip the all-to-all.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from turnout import _native

_CODES = {"int8": (torch.int8, 127.0), "fp8": (torch.float8_e4m3fn, 448.0)}
_ALIGNMENT = 16  # The GPU kernels read rows in place only at this alignment.


class DispatchLayout:
    """Messages and results are both ordered by destination, then token, then slot."""

    def __init__(
        self, destinations: Tensor, count: int, by_route: bool, fixed: Tensor | None
    ) -> None:
        """`destinations` [token, slot] is below `count`, or -1 for a route that adds nothing.

        A message gets a result for each route if `by_route`, and otherwise one. Every token and
        slot has a place at each destination in `fixed`, so that no size depends on the ids.
        """
        self._destinations, self._by_route, self._fixed = destinations, by_route, fixed
        numbers = torch.arange(count, device=destinations.device)[:, None, None]
        self._routes = destinations == numbers  # [destination, token, slot]
        places = self._routes
        if fixed is not None:
            places = (numbers == fixed).any(-1, keepdim=True).expand_as(places)
        self._messages = places.any(-1)  # [destination, token]
        self._results = places if by_route else self._messages[..., None]

    def counts(self) -> Tensor:
        """[destination, 2]: its messages and its results."""
        return torch.stack((self._messages.sum(1), self._results.sum((1, 2))), dim=1)

    def messages(self) -> tuple[Tensor, Tensor]:
        """Each message's token, and which of that token's slots it is for."""
        if self._fixed is None:
            targets, tokens = self._messages.nonzero(as_tuple=True)
        else:
            every = torch.arange(len(self._destinations), device=self._destinations.device)
            pairs = torch.broadcast_tensors(self._fixed[:, None], every)
            targets, tokens = (each.flatten() for each in pairs)
        return tokens, self._routes[targets, tokens]

    def result_rows(self, zero_row: int) -> Tensor:
        """[token, slot]: the row of the results that each slot adds."""
        targets = self._destinations
        rows = self._results.flatten().cumsum(0).view(self._results.shape) - 1
        rows = rows.expand_as(self._routes).gather(0, targets.clamp(min=0)[None])[0]
        skipped = targets < 0
        if not self._by_route:  # Add a rank's sum once, at the first slot that went there.
            skipped = skipped | (targets[:, :, None] == targets[:, None, :]).tril(-1).any(-1)
        return rows.masked_fill(skipped, zero_row)


class Tokens(NamedTuple):
    x: Tensor  # [token, hidden]
    scales: Tensor  # [token, block], with no blocks if x is not quantized
    ids: Tensor  # [token, slot], local to the receiver, or -1
    weights: Tensor  # [token, slot]


def quantize_rows(x: Tensor, compute: str, block: int) -> tuple[Tensor, Tensor]:
    """The codes and scales of src/core/activation_scale.h, for each `block` inputs."""
    dtype, largest = _CODES[compute]
    tokens, hidden = x.shape
    count = -(-hidden // block)
    values = torch.nn.functional.pad(x.float(), (0, count * block - hidden))
    values = values.reshape(tokens, count, block)
    magnitudes = values.abs().amax(-1, keepdim=True)
    # On a GPU, torch would multiply by the reciprocal of a plain number, which rounds differently.
    scales = magnitudes.clamp(min=2.0**-100) / torch.full_like(magnitudes, largest)
    scales = scales.masked_fill(~magnitudes.isfinite(), torch.nan)
    codes = (values * scales.reciprocal()).nan_to_num(0.0).clamp(-largest, largest)
    codes = codes.round() if compute == "int8" else codes
    return codes.flatten(1)[:, :hidden].to(dtype), scales[..., 0]


class MessageLayout:
    """Puts a token's fields side by side in one row of bytes, so one collective moves them all."""

    def __init__(self, example: Sequence[Tensor]) -> None:
        self._fields: list[tuple[slice, torch.dtype]] = []
        end = 0
        for field in example:
            start = end + -end % field.element_size()
            end = start + field.shape[1] * field.element_size()
            self._fields.append((slice(start, end), field.dtype))
        self.row_bytes = end + -end % _ALIGNMENT

    def view(self, rows: Tensor) -> Tokens:
        """Shares memory with `rows`, which is uint8 [message, row_bytes]."""
        return Tokens(*(rows[:, place].view(dtype) for place, dtype in self._fields))

    def write(self, tokens: Tokens) -> Tensor:
        rows = tokens.x.new_zeros((len(tokens.x), self.row_bytes), dtype=torch.uint8)
        for target, field in zip(self.view(rows), tokens, strict=True):
            target.copy_(field)
        return rows


def rounds_each_route(device: torch.device) -> bool:
    """A GPU weighs a route's output and rounds it to the output type before the sum.

    A CPU keeps the output in FP32, and weighs and adds it in one step.
    """
    return device.type == "cuda"


def combine(results: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
    """float32 [token, hidden]: `results[rows]` summed in slot order. The last result is zero.

    `weights` are for a CPU's FP32 results. Its own kernel applies them, so it rounds as in a layer.
    """
    total = results.new_zeros((len(rows), results.shape[1]), dtype=torch.float32)
    if weights is None:
        for slot in range(rows.shape[1]):
            total += results[rows[:, slot]]
    else:
        routes = rows.contiguous(), weights.contiguous()
        _native.library.combine(total, results[:-1], *routes, torch.get_num_threads())
    return total
