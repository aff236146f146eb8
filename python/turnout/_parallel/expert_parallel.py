"""A layer whose experts are spread over the ranks of a process group."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from turnout import _native
from turnout._base.arguments import FLOAT_TYPES, as_rows, as_rows_of, check_storage, shaped_like
from turnout._dispatch import autocast
from turnout._layers.moe import Experts, check_shared, formats_in, shared_output
from turnout._layers.state import InferenceModule
from turnout._parallel.exchange import Collectives, Exchange, Splits, check_group, on_every_rank
from turnout._weights.formats import FLOAT_FORMATS

_CODES = {"int8": (torch.int8, 127.0), "fp8": (torch.float8_e4m3fn, 448.0)}
_ALIGNMENT = 16  # The GPU kernels read rows in place only at this alignment.


class DispatchLayout:
    """What each rank is sent and sends back, both ordered by destination, then token, then slot.

    A token goes once to each rank that has one of its experts, as a message. A destination is a
    rank, or, after the last rank, the place of the routes that stay here and skip the all-to-all.
    """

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


class ExpertParallel(InferenceModule):
    """`Experts` over a process group. Each rank has its own tokens, and a range of the experts.

    Building it and calling it are collective. `capacity`, the most tokens on one rank, fixes every
    size so that a CUDA graph can hold the call. `same_bits=False` sends back one row for each rank
    and not for each route, and gives up equality with one process. `overlap` runs this rank's own
    routes while the others' travel. `shared` is as in `MoE`.
    """

    _KINDS: ClassVar[tuple[type, ...]] = (Experts,)
    _destinations: Tensor
    _local_ids: Tensor
    _fixed_destinations: Tensor | None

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

        def own_config() -> _RankConfig:
            if not isinstance(local_experts, self._KINDS):
                raise TypeError(
                    f"local_experts is of type {type(local_experts).__name__}; pass a "
                    "turnout.Experts"
                )
            _check_options(num_experts, capacity)
            check_shared(shared, None, local_experts.hidden_size)
            settings = {
                "num_experts": num_experts,
                "capacity": capacity,
                "same_bits": bool(same_bits),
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
        counts = [each.experts for each in configs]
        self._share = sum(counts[: exchange.rank]), sum(counts[: exchange.rank + 1])
        self._add_tables(counts, overlap)

    def _placement(self) -> dict[str, Tensor]:
        return {"expert_range": torch.tensor(self._share, device=self._destinations.device)}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> ExpertParallel:
        super()._apply(fn, recurse)
        if self._float_type is not None:  # Every rank converts its weights alike.
            self._float_type = fn(self._destinations.new_empty(0, dtype=self._float_type)).dtype
        return self

    def _add_tables(self, counts: list[int], overlap: bool) -> None:
        """Two tables are indexed by global id. Their last entry serves every id out of range."""
        targets = list(range(len(counts)))
        if overlap:
            targets[self._exchange.rank] = len(counts)
        tables = {
            "_destinations": [targets[r] for r, count in enumerate(counts) for _ in range(count)]
            + [-1],
            "_local_ids": [index for count in counts for index in range(count)] + [-1],
            "_fixed_destinations": sorted(targets) if self._capacity else None,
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
        if self._first_call not in (None, (ids.shape[1], rows.dtype)):
            raise ValueError(
                f"top_k and the type of x are {(ids.shape[1], rows.dtype)}; with a capacity they "
                f"must stay {self._first_call}, as in the first call"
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
        return exact and not rounds_each_route(self._destinations.device)

    def _weighs_in_combine(self) -> bool:
        return self._keeps_fp32() and not self.local_experts.weights_on_input

    def _run_experts(self, messages: Tensor, layout: MessageLayout, dtype: torch.dtype) -> Tensor:
        """Runs this rank's experts on messages: a row for each route, or a sum for each message."""
        x, scales, ids, weights = layout.view(messages)
        if self._by_route:
            top_k, ids, weights = ids.shape[1], ids.reshape(-1, 1), weights.reshape(-1, 1)
            if self._capacity is None:
                routes = (ids >= 0).nonzero()[:, 0]
            else:
                routes = torch.arange(len(ids), device=ids.device)
            x, scales, *_ = layout.view(messages[routes // top_k])
            ids, weights = ids[routes], weights[routes]
        options: dict[str, Any] = (
            {"x_scales": scales, "out_dtype": dtype} if scales.shape[1] else {}
        )
        if self._keeps_fp32():
            options["out_dtype"] = torch.float32
        if self._weighs_in_combine():
            weights = torch.ones_like(weights)
        result: Tensor = self.local_experts(x, ids, weights, **options)
        return result

    def _pack_messages(
        self, x: Tensor, ids: Tensor, weights: Tensor, routes: DispatchLayout
    ) -> tuple[Tensor, MessageLayout]:
        scales = weights[:, :0]
        if self._quantization is not None:
            x, scales = quantize_rows(x, *self._quantization)
        tokens = Tokens(x, scales, self._local_ids[ids].int(), weights)
        layout = MessageLayout(tokens)
        senders, slots = routes.messages()
        messages = layout.write(tokens)[senders]
        layout.view(messages).ids.masked_fill_(~slots, -1)
        return messages, layout

    @torch.no_grad()
    def _dispatch(
        self, call: Collectives, x: Tensor, ids: Tensor, weights: Tensor, routes: DispatchLayout
    ) -> tuple[Tensor, Tensor]:
        """The results for the messages that stay, and for those that arrive."""
        messages, layout = self._pack_messages(x, ids, weights, routes)
        if not call.splits:
            result_bytes = x.shape[1] * (4 if self._keeps_fp32() else x.itemsize)
            row_bytes = layout.row_bytes, result_bytes
            call.agree(routes.counts()[:-1], ids.shape[1], x.dtype, row_bytes)
            if self._capacity is not None:
                self._first_call = ids.shape[1], x.dtype
                self._fixed_splits = call.splits if self._exchange.stays_on_gpu(x.device) else ()
        leaving = sum(call.splits[0].sends)
        arrived = messages.new_empty((sum(call.splits[0].receives), layout.row_bytes))
        wait = call.start(arrived, messages[:leaving])
        own = self._run_experts(messages[leaving:], layout, x.dtype)
        wait()
        return own, self._run_experts(arrived, layout, x.dtype)

    def _run(self, call: Collectives, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        rows, ids, weights = self._checked(x, ids, weights)
        if wanted := autocast.type_for(x):
            rows = rows.to(
                wanted if self._float_type in (None, torch.float32) else self._float_type
            )
        with autocast.off(x):
            # A call on zero tokens checks the other arguments, and gives the autograd node
            # that refuses a backward pass.
            nothing = self.local_experts(rows[:0], ids[:0], weights[:0])
            tokens, dtype = len(rows), rows.dtype
            rows, ids, weights = self._padded(rows.detach(), ids, weights.detach())
            ids, weights = ids.clamp(-1, self.num_experts), weights.float()
            routes = DispatchLayout(
                self._destinations[ids],
                self._exchange.size + 1,
                self._by_route,
                self._fixed_destinations,
            )
            own, answers = self._dispatch(call, rows, ids, weights, routes)

        returning = sum(call.splits[1].receives)
        results = own.new_empty((returning + len(own) + 1, own.shape[1]))
        # As bytes, because not every transport takes bfloat16.
        wait = call.start(results[:returning].view(torch.uint8), answers.view(torch.uint8))
        results[returning:-1] = own
        results[-1].zero_()
        addend = None if self.shared is None else shared_output(self.shared, x)
        wait()

        places = routes.result_rows(len(results) - 1)[:tokens]  # Without a capacity's padding.
        factors = weights[:tokens] if self._weighs_in_combine() else None
        total = combine(results, places, factors)
        if addend is not None:
            total = total + addend
        if nothing.requires_grad:
            total = total - nothing.sum()  # Attaches that node, and changes no bit.
        return shaped_like(total.to(dtype).to(wanted or dtype), x)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """As `Experts`, with global ids. Every rank must call, even with zero tokens."""
        call = Collectives(
            self._exchange, self._destinations.device, self._serial, self._fixed_splits
        )
        try:
            return call.finish(self._run(call, x, ids, weights))
        except BaseException as error:
            call.abandon(error)
            raise

    def extra_repr(self) -> str:
        exchange = self._exchange
        return (
            f"{self.num_experts} experts, rank {exchange.rank} of {exchange.size}, "
            f"capacity={self._capacity}, same_bits={self._by_route}"
        )
