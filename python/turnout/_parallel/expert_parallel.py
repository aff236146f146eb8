"""A layer whose experts are spread over the ranks of a process group."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from turnout._base.arguments import FLOAT_TYPES, as_rows, as_rows_of, check_storage, shaped_like
from turnout._dispatch import autocast
from turnout._layers.moe import Experts, check_shared, formats_in, shared_output
from turnout._layers.state import InferenceModule
from turnout._parallel import arithmetic, terms
from turnout._parallel.exchange import Exchange, check_group, check_in_step, on_every_rank
from turnout._parallel.itinerary import Itinerary
from turnout._parallel.messages import MessageLayout, Tokens, quantize_rows
from turnout._parallel.trip import Leg, Trip
from turnout._weights.formats import FLOAT_FORMATS

_serials = itertools.count()


class ExpertParallel(InferenceModule):
    """`Experts` over a process group. Each rank has its own tokens, and the next run of experts.

    Building it and calling it are collective. `capacity`, the most tokens on one rank, fixes every
    size so that a CUDA graph can hold the call. `same_bits=False` sends back one row for each rank
    and not for each route, and gives up equality with one process. `overlap` runs this rank's own
    routes while the others' travel. `shared` is as in `MoE`.
    """

    _KINDS: ClassVar[tuple[type, ...]] = (Experts,)
    _lanes: Tensor
    _local_ids: Tensor
    _fixed_lanes: Tensor | None

    def __init__(
        self,
        local_experts: Experts,
        num_experts: int,
        group: dist.ProcessGroup | None = None,
        *,
        capacity: int | None = None,
        same_bits: bool = True,
        overlap: bool = True,
        shared: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self._exchange = exchange = Exchange(check_group(group))

        def offer() -> terms.Offer:
            if not isinstance(local_experts, self._KINDS):
                raise TypeError(
                    f"local_experts is of type {type(local_experts).__name__}; pass a "
                    "turnout.Experts"
                )
            terms.check_options(num_experts, capacity, shared)
            check_shared(shared, None, local_experts.hidden_size)
            settings = {
                "num_experts": num_experts,
                "capacity": capacity,
                "same_bits": bool(same_bits),
                "hidden_size": local_experts.hidden_size,
                "the type of device": local_experts.device.type,
                "weights_on_input": local_experts.weights_on_input,
            }
            kind = isinstance(local_experts, Experts), terms.quantization_of(local_experts)
            floats = next(filter(None, map(FLOAT_FORMATS.get, formats_in(local_experts))), None)
            return terms.Offer(next(_serials), local_experts.num_experts, settings, *kind, floats)

        offers = on_every_rank(exchange.group, offer)
        terms.check_offers(offers, num_experts)
        self.local_experts, self.shared, self.num_experts = local_experts, shared, num_experts
        self._capacity, self._by_route, self._serial = capacity, same_bits, offers[0].serial
        self._all_fused = all(each.is_fused for each in offers)
        kinds = {each.quantization for each in offers}
        self._quantization = kinds.pop() if len(kinds) == 1 else None
        self._float_type = next(filter(None, (each.float_type for each in offers)), None)
        self._settled: tuple[int, torch.dtype] | None = None
        self._fixed_legs: tuple[Leg, ...] = ()
        counts = [each.experts for each in offers]
        self._share = sum(counts[: exchange.rank]), sum(counts[: exchange.rank + 1])
        self._add_tables(counts, overlap)

    def _placement(self) -> dict[str, Tensor]:
        return {"expert_range": torch.tensor(self._share, device=self._lanes.device)}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> ExpertParallel:
        super()._apply(fn, recurse)
        if self._float_type is not None:  # Every rank converts its weights alike.
            self._float_type = fn(self._lanes.new_empty(0, dtype=self._float_type)).dtype
        return self

    def _add_tables(self, counts: list[int], overlap: bool) -> None:
        """By global id, with a last entry for every id out of range."""
        lanes = list(range(len(counts)))
        if overlap:
            lanes[self._exchange.rank] = len(counts)
        tables = {
            "_lanes": [lane for lane, n in zip(lanes, counts, strict=True) for _ in range(n)]
            + [-1],
            "_local_ids": [index for count in counts for index in range(count)] + [-1],
            "_fixed_lanes": sorted(lanes) if self._capacity else None,
        }
        device = self.local_experts.device
        for name, values in tables.items():
            table = None if values is None else torch.tensor(values, device=device)
            self.register_buffer(name, table, persistent=False)

    def _checked(self, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows = as_rows("x", x)
        ids, weights = as_rows_of("ids", ids, x), as_rows_of("weights", weights, x)
        if x.dtype not in FLOAT_TYPES:
            raise TypeError(f"x has type {x.dtype}; it must be bfloat16, float16 or float32")
        if not len(rows) == len(ids) == len(weights):
            raise ValueError(
                f"x, ids and weights have {len(rows)}, {len(ids)} and {len(weights)} tokens; they "
                "must have the same number"
            )
        for name, tensor in (("x", rows), ("ids", ids), ("weights", weights)):
            check_storage(name, tensor)
        return rows, ids, weights

    def _padded(self, rows: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if self._settled not in (None, (ids.shape[1], rows.dtype)):
            raise ValueError(
                f"top_k and the type of x are {(ids.shape[1], rows.dtype)}; with a capacity they "
                f"must stay {self._settled}, as in the first call"
            )
        if self._capacity is None:
            return rows, ids, weights
        if len(rows) > self._capacity:
            raise ValueError(
                f"x has {len(rows)} tokens, over the capacity of {self._capacity}; split the batch "
                "or build the layer with a larger capacity"
            )
        pad, spare = nn.functional.pad, (0, 0, 0, self._capacity - len(rows))
        return pad(rows, spare), pad(ids, spare, value=-1), pad(weights, spare)

    def _keeps_fp32(self) -> bool:
        exact = self._by_route and self._all_fused
        return exact and not arithmetic.rounds_each_route(self._lanes.device)

    def _serve(self, messages: Tensor, layout: MessageLayout, dtype: torch.dtype) -> Tensor:
        tokens = layout.view(messages)
        if not self._by_route:
            return arithmetic.run(self.local_experts, tokens, dtype)
        ids, weights = tokens.ids.flatten(), tokens.weights.flatten()
        if self._capacity is None:
            routes = (ids >= 0).nonzero()[:, 0]
        else:
            routes = torch.arange(len(ids), device=ids.device)
        tokens = layout.view(messages[routes // tokens.ids.shape[1]])
        tokens = tokens._replace(ids=ids[routes, None], weights=weights[routes, None])
        if self._keeps_fp32():
            return arithmetic.run_unrounded(self.local_experts, tokens)
        return arithmetic.run(self.local_experts, tokens, dtype)

    def _write(
        self, x: Tensor, ids: Tensor, weights: Tensor, itinerary: Itinerary
    ) -> tuple[Tensor, MessageLayout]:
        scales = weights[:, :0]
        if self._quantization is not None:
            x, scales = quantize_rows(x, *self._quantization)
        tokens = Tokens(x, scales, self._local_ids[ids].int(), weights)
        layout = MessageLayout(tokens)
        senders, slots = itinerary.messages()
        messages = layout.write(tokens)[senders]
        layout.view(messages).ids.masked_fill_(~slots, -1)
        return messages, layout

    @torch.no_grad()
    def _dispatch(
        self, trip: Trip, x: Tensor, ids: Tensor, weights: Tensor, itinerary: Itinerary
    ) -> tuple[Tensor, Tensor]:
        """The results for the messages that stay, and for those that arrive."""
        messages, layout = self._write(x, ids, weights, itinerary)
        if not trip.legs:
            result_bytes = x.shape[1] * (4 if self._keeps_fp32() else x.itemsize)
            row_bytes = layout.row_bytes, result_bytes
            trip.agree(itinerary.counts()[:-1], ids.shape[1], x.dtype, row_bytes)
            if self._capacity is not None:
                self._settled = ids.shape[1], x.dtype
                self._fixed_legs = trip.legs if self._exchange.stays_on_gpu(x.device) else ()
        leaving = sum(trip.legs[0].sends)
        arrived = messages.new_empty((sum(trip.legs[0].receives), layout.row_bytes))
        wait = trip.start(arrived, messages[:leaving])
        own = self._serve(messages[leaving:], layout, x.dtype)
        wait()
        return own, self._serve(arrived, layout, x.dtype)

    def _run(self, trip: Trip, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        rows, ids, weights = self._checked(x, ids, weights)
        if wanted := autocast.type_for(x):
            rows = rows.to(
                wanted if self._float_type in (None, torch.float32) else self._float_type
            )
        with autocast.off(x):
            # A call on no tokens makes every other check, and its output refuses derivatives.
            nothing = self.local_experts(rows[:0], ids[:0], weights[:0])
            tokens, dtype = len(rows), rows.dtype
            rows, ids, weights = self._padded(rows.detach(), ids, weights.detach())
            ids, weights = ids.clamp(-1, self.num_experts), weights.float()
            lanes = self._lanes[ids]
            itinerary = Itinerary(lanes, self._exchange.size + 1, self._by_route, self._fixed_lanes)
            own, answers = self._dispatch(trip, rows, ids, weights, itinerary)

        returning = sum(trip.legs[1].receives)
        results = own.new_empty((returning + len(own) + 1, own.shape[1]))
        # As bytes, because not every transport takes bfloat16.
        wait = trip.start(results[:returning].view(torch.uint8), answers.view(torch.uint8))
        results[returning:-1] = own
        results[-1].zero_()
        addend = None if self.shared is None else shared_output(self.shared, x)
        wait()

        factors = None
        if self._keeps_fp32() and not self.local_experts.weights_on_input:
            factors = weights.masked_fill(lanes < 0, 0)[:tokens]
        places = itinerary.result_rows(len(results) - 1)[:tokens]  # Less a capacity's padding.
        total = arithmetic.add_routes(results, places, factors)
        if addend is not None:
            total = total + addend
        if nothing.requires_grad:
            total = total - nothing.sum()  # Subtracting zero changes no bit.
        return shaped_like(total.to(dtype).to(wanted or dtype), x)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """As `Experts`, with global ids. Every rank must call, even with zero tokens."""
        check_in_step(self._exchange.group)
        trip = Trip(self._exchange, self._lanes.device, self._serial, self._fixed_legs)
        try:
            return trip.finish(self._run(trip, x, ids, weights))
        except BaseException as error:
            trip.abandon(error)
            raise

    def extra_repr(self) -> str:
        exchange = self._exchange
        return (
            f"{self.num_experts} experts, rank {exchange.rank} of {exchange.size}, "
            f"capacity={self._capacity}, same_bits={self._by_route}"
        )
