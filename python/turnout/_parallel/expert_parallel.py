"""A layer whose experts are spread over the ranks of a process group."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from turnout._base.arguments import (
    FLOAT_TYPES,
    as_rows,
    as_rows_of,
    check_storage,
    choose,
    refuse_derivative,
    shaped_like,
)
from turnout._dispatch import autocast
from turnout._layers.moe import Experts, check_shared, formats_in, shared_output
from turnout._layers.state import InferenceModule
from turnout._parallel import messages, peers
from turnout._parallel.exchange import Collectives, Exchange, Splits, check_group, on_every_rank
from turnout._parallel.messages import MessageLayout, Tokens
from turnout._weights.formats import FLOAT_FORMATS

_CODE_TYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}

_serials = itertools.count()


class _RankConfig(NamedTuple):
    """What each rank tells the others when the layer is built. All `settings` must be equal."""

    serial: int  # Tells this layer from the others that the rank has built.
    experts: int
    settings: Mapping[str, object]
    is_fused: bool
    quantization: tuple[str, int] | None  # The compute type, and the inputs that share a scale.
    float_type: torch.dtype | None  # Of the rank's weights that are not quantized, if it has any.


def _quantization_of(experts: nn.Module) -> tuple[str, int] | None:
    """How tokens are quantized before the dispatch. None leaves that to the experts' rank.

    Static scales differ by expert, so routes could not share codes; and the kernels take no codes
    with a scale for each group.
    """
    if not isinstance(experts, Experts) or experts.compute is None:
        return None
    quantization = experts._layouts["_up"].activation_quantization
    if not quantization.takes_given_scales or experts._buffers["up_static_scales"] is not None:
        return None
    return experts.compute, quantization.group or experts.hidden_size


def _check_options(num_experts: int, capacity: int | None) -> None:
    if not isinstance(num_experts, int):
        raise TypeError(f"num_experts is {num_experts!r}; pass an int")
    if capacity is not None and not isinstance(capacity, int):
        raise TypeError(f"capacity is {capacity!r}; pass an int, or None for exact sizes")
    if capacity is not None and capacity < 1:
        raise ValueError(
            f"capacity is {capacity}; pass the most tokens that one rank has in a call"
        )


def _check_transport(transport: str, capacity: int | None, same_bits: bool, timeout: float) -> None:
    is_peer = choose("transport", transport, {"collective": False, "peer": True})
    if is_peer and capacity is None:
        raise ValueError('transport is "peer", whose buffers have a fixed size; pass a capacity')
    if is_peer and not same_bits:
        raise ValueError(
            'transport is "peer", which always returns a row for each route; leave out same_bits'
        )
    if not isinstance(timeout, int | float):
        raise TypeError(f"timeout is {timeout!r}; pass a number of seconds")
    if not 0 < timeout <= 1e9:
        raise ValueError(f"timeout is {timeout}; pass seconds above 0 and at most 1e9")


def _check_configs(configs: Sequence[_RankConfig], num_experts: int) -> None:
    for rank, config in enumerate(configs):
        for name, value in config.settings.items():
            if value != (first := configs[0].settings[name]):
                raise ValueError(
                    f"{name} is {value!r} on rank {rank}, but {first!r} on rank 0; every rank must "
                    "give the same"
                )
    counts = [config.experts for config in configs]
    if sum(counts) != num_experts:
        raise ValueError(
            f"the ranks hold {counts} experts, but num_experts is {num_experts}; give each rank "
            "only its own, such as those of turnout.expert_range"
        )


class _AcrossRanks(torch.autograd.Function):
    """Gives an output its place in the graph. Only the shared expert's part has a derivative."""

    @staticmethod
    def forward(ctx: Any, call: Callable[[], Tensor], addend: Any, routed: Tensor) -> Tensor:
        ctx.addend_type = None if addend is None else addend.dtype
        return call()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.needs_input_grad[2]:
            raise RuntimeError(
                "ExpertParallel has no derivative across ranks; detach its inputs, or train a "
                "whole copy of the experts on each rank"
            )
        return None, gradient.to(ctx.addend_type), None


def _plain(tensor: Tensor) -> Tensor:
    return tensor.detach().resolve_neg()


def _output(
    run: Callable[[Tensor | None], Tensor], x: Tensor, addend: Tensor | None, nothing: Tensor
) -> Tensor:
    """`run` takes the shared expert's output, and gives the rows of the layer's."""
    plain = None if addend is None else _plain(addend)
    rows = _AcrossRanks.apply(lambda: run(plain), addend, nothing)
    return shaped_like(rows.to(autocast.type_for(x) or rows.dtype), x)


class ExpertParallel(InferenceModule):
    """`Experts` over a process group. Each rank has its own tokens, and a range of the experts.

    Building it and calling it are collective. `capacity`, the most tokens on one rank, fixes every
    size so that a CUDA graph can hold the call. `same_bits=False` sends back one row for each rank
    and not for each route, and gives up equality with one process. `overlap` runs this rank's own
    routes while the others' travel. `shared` is as in `MoE`. With `transport="peer"` and a
    `capacity`, the kernels write to the other GPUs' memory, and wait `timeout` seconds for a rank.
    """

    _KINDS: ClassVar[tuple[type, ...]] = (Experts,)
    _places: Tensor  # See turnout::ExpertPlace.
    _own_places: Tensor  # The same for local ids, which all have destination 0.
    _fixed_messages: Tensor | None  # The token and the destination of each.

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
        transport: str = "collective",
        timeout: float = 60.0,
    ) -> None:
        super().__init__()
        self._exchange = exchange = Exchange(check_group(group))

        def own_config() -> _RankConfig:
            if not isinstance(local_experts, self._KINDS):
                raise TypeError(
                    f"local_experts is of type {type(local_experts).__name__}; pass a "
                    "turnout.Experts"
                )
            _check_options(num_experts, capacity)
            _check_transport(transport, capacity, same_bits, timeout)
            check_shared(shared, None, local_experts.hidden_size)
            settings = {
                "num_experts": num_experts,
                "capacity": capacity,
                "same_bits": bool(same_bits),
                "transport": transport,
                "hidden_size": local_experts.hidden_size,
                "the type of device": local_experts.device.type,
                "weights_on_input": local_experts.weights_on_input,
            }
            kind = isinstance(local_experts, Experts), _quantization_of(local_experts)
            floats = next(filter(None, map(FLOAT_FORMATS.get, formats_in(local_experts))), None)
            return _RankConfig(next(_serials), local_experts.num_experts, settings, *kind, floats)

        configs = on_every_rank(exchange.group, own_config)
        _check_configs(configs, num_experts)
        self.local_experts, self.shared, self.num_experts = local_experts, shared, num_experts
        self._capacity, self._by_route, self._serial = capacity, same_bits, configs[0].serial
        self._all_fused = all(each.is_fused for each in configs)
        kinds = {each.quantization for each in configs}
        self._quantization = kinds.pop() if len(kinds) == 1 else None
        self._float_type = next(filter(None, (each.float_type for each in configs)), None)
        self._first_call: tuple[int, torch.dtype] | None = None
        self._fixed_splits: tuple[Splits, ...] = ()
        self._counts = counts = [each.experts for each in configs]
        self._share = sum(counts[: exchange.rank]), sum(counts[: exchange.rank + 1])
        self._add_tables(counts, overlap)
        self._transport, self._timeout = transport, float(timeout)
        self._peers: peers.PeerLayer | None = None
        if transport == "peer":
            self._map_peers(top_k=1)  # Only to fail now. The first call brings the real size.

    def _placement(self) -> dict[str, Tensor]:
        return {"expert_range": torch.tensor(self._share, device=self._places.device)}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> ExpertParallel:
        super()._apply(fn, recurse)
        if self._float_type is not None:  # Every rank converts its weights alike.
            self._float_type = fn(self._places.new_empty(0, dtype=self._float_type)).dtype
        return self

    def _add_tables(self, counts: list[int], overlap: bool) -> None:
        """A destination is a rank, or after the last rank the place of the routes that stay."""
        targets = list(range(len(counts)))
        if overlap:
            targets[self._exchange.rank] = len(counts)
        capacity, order = self._capacity or 0, sorted(targets)
        places = [
            (target, index, order.index(target) * capacity)
            for target, count in zip(targets, counts, strict=True)
            for index in range(count)
        ]
        fixed = [[*range(capacity)] * len(order), [each for each in order for _ in range(capacity)]]
        tables = {
            "_places": places,
            "_own_places": [(0, 0, 0)] * self.local_experts.num_experts,
            "_fixed_messages": fixed if capacity else None,
        }
        device = self.local_experts.device
        for name, values in tables.items():
            table = torch.tensor(values, dtype=torch.int32, device=device) if values else None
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

    def _check_sizes(self, tokens: int, top_k: int, dtype: torch.dtype) -> None:
        if self._first_call not in (None, (top_k, dtype)):
            raise ValueError(
                f"top_k and the type of x are {(top_k, dtype)}; with a capacity they must stay "
                f"{self._first_call}, as in the first call"
            )
        if self._capacity is not None and tokens > self._capacity:
            raise ValueError(
                f"x has {tokens} tokens, over the capacity of {self._capacity}; split the batch "
                "or build the layer with a larger capacity"
            )

    def _prepare(self, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tokens, Tensor]:
        """The rank's tokens, and an empty output that needs a gradient if the real one would."""
        rows, ids, weights = self._checked(x, ids, weights)
        if wanted := autocast.type_for(x):
            rows = rows.to(
                wanted if self._float_type in (None, torch.float32) else self._float_type
            )
        refuse_derivative("x", rows)
        refuse_derivative("weights", weights)
        with autocast.off(x):  # A call on zero tokens checks the other arguments.
            nothing = self.local_experts(rows[:0], ids[:0], weights[:0])
        self._check_sizes(len(ids), ids.shape[1], rows.dtype)
        return Tokens(_plain(rows), None, ids, _plain(weights)), nothing

    def _addend(self, x: Tensor) -> Tensor | None:
        return None if self.shared is None else shared_output(self.shared, x)

    def _keeps_fp32(self) -> bool:
        exact = self._by_route and self._all_fused
        return exact and not messages.rounds_each_route(self._places.device)

    def _weighs_in_combine(self) -> bool:
        return self._keeps_fp32() and not self.local_experts.weights_on_input

    def _run_experts(
        self, rows: Tensor, layout: MessageLayout, results: int, dtype: torch.dtype
    ) -> Tensor:
        """Runs this rank's experts on messages: a row for each route, or a sum for each message."""
        tokens = layout.view(rows)
        if self._by_route:
            if self._capacity is None:
                present = messages.address(tokens.ids, self._own_places, True).results
                routes = messages.in_order(present, 1).routes[:results]
            else:
                routes = torch.arange(results, dtype=torch.int32, device=rows.device)
            single = layout._replace(slots=1)
            tokens = single.view(single.pack(tokens, routes // layout.slots, routes))
        x, scales, ids, weights = tokens
        options: dict[str, Any] = {} if scales is None else {"x_scales": scales, "out_dtype": dtype}
        if self._keeps_fp32():
            options["out_dtype"] = torch.float32
        if self._weighs_in_combine():
            weights = torch.ones_like(weights)
        result: Tensor = self.local_experts(x, ids, weights, **options)
        return result

    def _message_layout(self, tokens: Tokens) -> MessageLayout:
        hidden, top_k = tokens.x.shape[1], tokens.ids.shape[1]
        if self._quantization is None:
            return MessageLayout(tokens.x.dtype, hidden, 0, top_k)
        compute, block = self._quantization
        return MessageLayout(_CODE_TYPES[compute], hidden, -(-hidden // block), top_k)

    def _lay_out(self, tokens: Tokens) -> tuple[Tokens, Tensor, Tensor, Tensor]:
        """The tokens, each message's token and destination, each slot's result, and the counts.

        Those are [destination, messages or results]. With a capacity, every token and slot has a
        place at every rank, so that no size depends on the ids.
        """
        (count, top_k), destinations = tokens.ids.shape, self._exchange.size + 1
        addresses = messages.address(tokens.ids, self._places, self._by_route)
        if self._capacity is None or self._fixed_messages is None:
            sent, results = (messages.in_order(each, destinations) for each in addresses[:2])
            counts = torch.stack((sent.counts, results.counts), dim=1)
            listed = torch.stack((sent.tokens, sent.destinations))
            return tokens, listed, results.rows.view(count, top_k), counts
        pad, spare = nn.functional.pad, (0, 0, 0, self._capacity - count)
        ids = pad(tokens.ids, spare, value=-1)
        padded = Tokens(pad(tokens.x, spare), None, ids, pad(tokens.weights, spare))
        numbers = torch.arange(destinations, device=ids.device)[:, None]
        each = (numbers == self._fixed_messages[1]).sum(1)
        counts = torch.stack((each, each * (top_k if self._by_route else 1)), dim=1)
        return padded, self._fixed_messages, addresses.fixed_rows, counts

    @torch.no_grad()
    def _dispatch(self, call: Collectives, tokens: Tokens) -> tuple[Tensor, Tensor, Tensor]:
        """The results for the messages that stay and for those that arrive, and each slot's row."""
        layout, dtype = self._message_layout(tokens), tokens.x.dtype
        tokens, listed, rows, counts = self._lay_out(tokens)
        if not call.splits:
            result_bytes = layout.hidden * (4 if self._keeps_fp32() else dtype.itemsize)
            call.agree(counts[:-1].long(), layout.slots, dtype, (layout.row_bytes, result_bytes))
            if self._capacity is not None:
                self._first_call = layout.slots, dtype
                self._fixed_splits = call.splits if self._exchange.stays_on_gpu(rows.device) else ()
        leaving = sum(call.splits[0].sends)
        if self._capacity is None:
            staying, own_results = counts[-1].tolist()
        else:
            staying = listed.shape[1] - leaving
            own_results = staying * layout.slots
        senders, destinations = listed[:, : leaving + staying]
        packed = layout.pack(tokens, senders, destinations, self._places)
        arrived = packed.new_empty((sum(call.splits[0].receives), layout.row_bytes))
        wait = call.start(arrived, packed[:leaving])
        own = self._run_experts(packed[leaving:], layout, own_results, dtype)
        wait()
        return own, self._run_experts(arrived, layout, sum(call.splits[1].sends), dtype), rows

    def _by_collectives(self, call: Collectives, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        tokens, nothing = self._prepare(x, ids, weights)
        with autocast.off(x):
            own, answers, rows = self._dispatch(call, tokens)
        returning = sum(call.splits[1].receives)
        results = own.new_empty((returning + len(own), own.shape[1]))
        # As bytes, because not every transport takes bfloat16.
        wait = call.start(results[:returning].view(torch.uint8), answers.view(torch.uint8))
        results[returning:] = own
        addend = self._addend(x)
        wait()
        factors = tokens.weights if self._weighs_in_combine() else None
        return _output(
            lambda plain: messages.combine(results, rows, factors, plain, tokens.x.dtype),
            x,
            addend,
            nothing,
        )

    def _map_peers(self, top_k: int) -> peers.PeerLayer:
        exchange, capacity, experts = self._exchange, self._capacity or 0, self.local_experts
        size = peers.buffer_bytes(exchange.size, capacity, top_k, experts.hidden_size)
        mapped = peers.map_buffers(exchange.group, size, experts.device)
        return peers.PeerLayer(mapped, self._counts, exchange.rank, capacity, self._timeout)

    def _connect(self, x: Tensor, ids: Tensor, weights: Tensor) -> peers.PeerLayer:
        """The first call is the only one in which the ranks' hosts talk."""

        def own_call() -> tuple[int, int, torch.dtype]:
            tokens, _ = self._prepare(x, ids, weights)
            return self._serial, tokens.ids.shape[1], tokens.x.dtype

        calls = on_every_rank(self._exchange.group, own_call)
        if len(set(calls)) > 1:
            raise ValueError(
                f"the ranks' layers, top_k and types are {calls}; every rank must call the same "
                "layers in the same order, with the same top_k and type"
            )
        self._peers, self._first_call = self._map_peers(calls[0][1]), calls[0][1:]
        return self._peers

    def _by_peers(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        layer = self._peers or self._connect(x, ids, weights)
        (rows, _, ids, weights), nothing = self._prepare(x, ids, weights)
        run = partial(layer, self.local_experts, rows, ids, weights)
        return _output(run, x, self._addend(x), nothing)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """As `Experts`, with global ids. Every rank must call, even with zero tokens."""
        run = torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run
        output: Tensor = run(x, ids, weights)
        return output

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if self._transport == "peer":
            return self._by_peers(x, ids, weights)
        call = Collectives(self._exchange, self._places.device, self._serial, self._fixed_splits)
        try:
            return call.finish(self._by_collectives(call, x, ids, weights))
        except BaseException as error:
            call.abandon(error)
            raise

    def synchronize(self) -> None:
        """Waits for the GPU, and raises if a call or a graph's replay was missing a peer."""
        if self._places.is_cuda:
            torch.cuda.synchronize(self._places.device)
        if self._peers is not None:
            self._peers.check()

    def extra_repr(self) -> str:
        exchange = self._exchange
        return (
            f"{self.num_experts} experts, rank {exchange.rank} of {exchange.size}, "
            f"capacity={self._capacity}, same_bits={self._by_route}, transport={self._transport!r}"
        )
