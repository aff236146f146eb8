"""The `weight` of a packed linear layer, for models that read it instead of calling the layer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from turnout._dispatch.registry import define
from turnout._weights.formats import TYPE_CODES
from turnout._weights.packed import Layout, PackedWeight, unpack
from turnout._weights.quantized import Spec, compute_numbers, format_table


def _dequantize(data: Tensor, layout: Sequence[int], order: Tensor | None, dtype: Any) -> Tensor:
    """`layout` is as `Layout.integers` gives it."""
    number, experts, outputs, inputs, group_size, scale_code, has_zeros, compute, _ = layout
    rules = next(row for row in format_table().values() if row.number == number)
    coded = (each for each in rules.scale_types if TYPE_CODES.get(each) == scale_code)
    scale_type = next(coded, rules.scale_types[0])
    spec = Spec(rules.name, experts, outputs, inputs, group_size, scale_type, bool(has_zeros))
    name = next(name for name, each in compute_numbers().items() if each == compute)
    (stack,) = unpack(data, Layout((spec,), name))
    values = stack.dequantize()[0]
    return (values if order is None else values[:, order[0].argsort()]).to(dtype).contiguous()


_dequantize_op = define(
    "_dequantize(Tensor data, int[] layout, Tensor? order, ScalarType dtype) -> Tensor",
    _dequantize,
    lambda data, layout, order, dtype: data.new_empty(layout[2:4], dtype=dtype),
)


def _refuse_writing(*_: object) -> NoReturn:
    raise RuntimeError(
        "the weight of a quantized layer is read-only; give new values to the model's "
        "load_state_dict, which quantizes them"
    )


class LazyWeight(Tensor):
    """Has a shape, a type and a device, and computes its values for each operation on them.

    Its views are lazy too, so that writing through one raises instead of changing a copy.
    """

    _values: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    data = property(Tensor.detach, _refuse_writing)

    @staticmethod
    def __new__(cls: Any, values: Callable[[], Tensor], like: Tensor, device: Any) -> Any:
        self: Any = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )
        self._values = values
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._values())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._values().__reduce_ex__(protocol)

    def tolist(self) -> Any:
        return self._values().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._values().numpy(force=force)

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def run(convert: Callable[[LazyWeight], Tensor]) -> Any:
            positional, named = tree_map_only(cls, convert, (args, kwargs or {}))
            return op(*positional, **named)

        def computed() -> Any:
            return run(lambda lazy: lazy._values())

        for place, argument in enumerate(op._schema.arguments):
            given = args[place] if place < len(args) else (kwargs or {}).get(argument.name)
            if argument.is_write and any(isinstance(each, cls) for each in tree_leaves(given)):
                _refuse_writing()
        if not (op.is_view and isinstance(args[0], cls)):
            return computed()
        device = args[0].device
        likes = run(
            lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")
        )
        if isinstance(likes, Tensor):
            return cls(computed, likes, device)
        return [cls(lambda i=i: computed()[i], like, device) for i, like in enumerate(likes)]  # type: ignore[misc]


def lazy_weight(packed: PackedWeight, order: Tensor | None, dtype: torch.dtype) -> Tensor:
    """[out, in]. A compiled graph gets the op itself, and drops it if the values are unused."""
    arguments = packed._data, packed._integers, order, dtype
    values: Tensor
    if torch.compiler.is_compiling():
        values = _dequantize_op(*arguments)
    else:
        like = torch.empty(packed.shape[1:], dtype=dtype, device="meta")
        values = cast(Tensor, LazyWeight(lambda: _dequantize_op(*arguments), like, packed.device))
    return values
