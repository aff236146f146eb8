"""A layer whose experts are spread over the ranks of a process group."""

from __future__ import annotations

import itertools
import weakref
from typing import ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from turnout._arguments import FLOAT_TYPES, as_rows, as_rows_of, shaped_like
from turnout._experts import Experts
from turnout._moe import _check_shared
from turnout._parallel import arithmetic, terms
from turnout._parallel.exchange import Exchange, check_group, on_every_rank
from turnout._parallel.itinerary import Itinerary
from turnout._parallel.messages import MessageLayout, Tokens, quantize_rows

_serials = itertools.count()
# Groups in which this rank refused a call unseen. Its next call would answer the one it missed.
_out_of_step: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


class _Header(NamedTuple):
    """What a rank tells each other before it sends. A `top_k` of 0 is a refusal."""

    messages: int
    results: int
    top_k: int
    dtype: int
    serial: int


class _Sizes(NamedTuple):
    """Rows by rank."""

    messages_out: list[int]
    results_in: list[int]
    messages_in: list[int]
    results_out: list[int]


class ExpertParallel(nn.Module):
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
            _check_shared(shared, None, local_experts.hidden_size)
            settings = {
                "num_experts": num_experts,
                "capacity": capacity,
                "same_bits": bool(same_bits),
                "hidden_size": local_experts.hidden_size,
                "the type of device": local_experts.device.type,
                "weights_on_input": local_experts.weights_on_input,
            }
            kind = isinstance(local_experts, Experts), terms.quantization_of(local_experts)
            return terms.Offer(next(_serials), local_experts.num_experts, settings, *kind)

        offers = on_every_rank(exchange.group, offer)
        terms.check_offers(offers, num_experts)
        self.local_experts, self.shared, self.num_experts = local_experts, shared, num_experts
        self._capacity, self._by_route, self._serial = capacity, same_bits, offers[0].serial
        self._all_fused = all(each.is_fused for each in offers)
        kinds = {each.quantization for each in offers}
        self._quantization = kinds.pop() if len(kinds) == 1 else None
        self._settled: tuple[int, torch.dtype] | None = None
        self._add_tables([each.experts for each in offers], overlap)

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
        self.local_experts(rows[:0], ids[:0], weights[:0])  # Makes every other check.
        if self._settled not in (None, (ids.shape[1], x.dtype)):
            raise ValueError(
                f"top_k and the type of x are {(ids.shape[1], x.dtype)}; with a capacity they must "
                f"stay {self._settled}, as in the first call"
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

    def _refuse(self, error: Exception) -> None:
        """Tells the other ranks if they are listening. If not, they wait out the timeout."""
        exchange = self._exchange
        if self._settled is not None:
            if exchange.size > 1:
                _out_of_step.add(exchange.group)
            return
        exchange.swap_headers(self._lanes.new_zeros((exchange.size, len(_Header._fields))))
        exchange.share_refusal(error, self._lanes.device)

    def _agree(self, itinerary: Itinerary, top_k: int, dtype: torch.dtype) -> _Sizes:
        exchange, counts = self._exchange, itinerary.counts()[:-1]
        call = [top_k, FLOAT_TYPES.index(dtype), self._serial]
        mine = torch.cat((counts, counts.new_tensor(call).expand(exchange.size, -1)), dim=1)
        headers = [_Header(*row) for row in exchange.swap_headers(mine)]
        if any(header.top_k == 0 for header in headers):
            exchange.share_refusal(None, counts.device)
        for rank, header in enumerate(headers):
            if header.serial != self._serial:
                raise RuntimeError(
                    f"rank {rank} called another layer; every rank must call the same layers in "
                    "the same order, with zero tokens if it has none"
                )
            if list(header[2:]) != call:
                raise ValueError(
                    f"rank {rank} has top_k {header.top_k} and {FLOAT_TYPES[header.dtype]}, but "
                    f"rank {exchange.rank} has {top_k} and {dtype}; every rank must have the same"
                )
        messages, results = counts.T.tolist()
        return _Sizes(
            messages, results, [h.messages for h in headers], [h.results for h in headers]
        )

    def _sizes(self, itinerary: Itinerary, top_k: int, dtype: torch.dtype) -> _Sizes:
        if self._settled is None:
            sizes = self._agree(itinerary, top_k, dtype)
            if self._capacity is not None:
                self._settled, self._fixed_sizes = (top_k, dtype), sizes
            return sizes
        return self._fixed_sizes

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

    def _dispatch(
        self, messages: Tensor, layout: MessageLayout, sizes: _Sizes, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """The results for the messages that stay, and for those that arrive."""
        leaving = sum(sizes.messages_out)
        arrived = messages.new_empty((sum(sizes.messages_in), layout.row_bytes))
        wait = self._exchange.start(
            arrived, messages[:leaving], sizes.messages_in, sizes.messages_out
        )
        own = self._serve(messages[leaving:], layout, dtype)
        wait()
        return own, self._serve(arrived, layout, dtype)

    def _shared_output(self, x: Tensor) -> Tensor | None:
        if isinstance(self.shared, Experts):
            ones = x.new_ones((*x.shape[:-1], 1), dtype=torch.float32)
            return as_rows("x", self.shared(x, torch.zeros_like(ones, dtype=torch.int32), ones))
        return (
            None if self.shared is None else as_rows_of("the output of shared", self.shared(x), x)
        )

    @torch.no_grad()
    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """As `Experts`, with global ids. Every rank must call, even with zero tokens."""
        exchange = self._exchange
        if exchange.group in _out_of_step:
            raise RuntimeError(
                "this rank refused a call of fixed capacity that the others may still be waiting "
                "in; build the layers again on a new process group"
            )
        try:
            rows, ids, weights = self._checked(x, ids, weights)
        except Exception as error:
            self._refuse(error)
            raise
        ids, weights, dtype = ids.clamp(-1, self.num_experts), weights.float(), x.dtype
        lanes = self._lanes[ids]
        itinerary = Itinerary(lanes, exchange.size + 1, self._by_route, self._fixed_lanes)
        sizes = self._sizes(itinerary, ids.shape[1], dtype)
        own, answers = self._dispatch(*self._write(rows, ids, weights, itinerary), sizes, dtype)

        returning = sum(sizes.results_in)
        results = own.new_empty((returning + len(own) + 1, own.shape[1]))
        # As bytes, because not every transport takes bfloat16.
        sides = results[:returning].view(torch.uint8), answers.view(torch.uint8)
        wait = exchange.start(*sides, sizes.results_in, sizes.results_out)
        try:
            results[returning:-1] = own
            results[-1].zero_()
            addend = self._shared_output(x)
        finally:
            wait()

        tokens, factors = x.shape[:-1].numel(), None  # Less the padding of a capacity.
        if self._keeps_fp32() and not self.local_experts.weights_on_input:
            factors = weights.masked_fill(lanes < 0, 0)[:tokens]
        places = itinerary.result_rows(len(results) - 1)[:tokens]
        total = arithmetic.add_routes(results, places, factors)
        return shaped_like((total if addend is None else total + addend).to(dtype), x)

    def extra_repr(self) -> str:
        exchange = self._exchange
        return (
            f"{self.num_experts} experts, rank {exchange.rank} of {exchange.size}, "
            f"capacity={self._capacity}, same_bits={self._by_route}"
        )
