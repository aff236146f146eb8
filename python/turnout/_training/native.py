"""The calls of src/core/training.h, and the layout of the rows that they take."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads
from torch.nn.functional import pad

from turnout import _native

ROW_PADDING, RANK_PADDING = 64, 16


class Layout(NamedTuple):
    """How a back end holds the rows between two steps."""

    run: int  # This and the next are a turnout::GateOrder.
    gate_first: bool
    is_wide: bool  # They are float32, and not of the type of x.

    def interleaved(self, gate: Tensor, up: Tensor, dim: int) -> Tensor:
        """Both projections' channels along `dim`, in the order of pre-activations."""
        parts = [gate, up] if self.gate_first else [up, gate]
        if spare := -up.shape[dim] % self.run:
            parts = [pad(part, (0, 0) * (up.dim() - 1 - dim) + (0, spare)) for part in parts]
        runs = [part.unflatten(dim, (-1, self.run)) for part in parts]
        return torch.stack(runs, dim + 1).flatten(dim, dim + 2)

    def separated(self, rows: Tensor, channels: int) -> tuple[Tensor, Tensor]:
        """The gate's columns, and up's."""
        runs = rows.unflatten(1, (-1, 2, self.run)).unbind(2)
        first, second = (each.flatten(1)[:, :channels] for each in runs)
        return (first, second) if self.gate_first else (second, first)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _layout_numbers(device: torch.device) -> tuple[int, ...]:
    return tuple(map(int, _native.library.training_layout(device.type, device.index or 0).split()))


def layout_for(device: torch.device) -> Layout:
    run, gate_first, is_wide = _layout_numbers(device)
    return Layout(run, bool(gate_first), bool(is_wide))


def between_type(x: Tensor) -> torch.dtype:
    return torch.float32 if layout_for(x.device).is_wide else x.dtype


def padded_width(columns: int) -> int:
    return columns + -columns % ROW_PADDING


def new_rows(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    wide = *shape[:-1], padded_width(shape[-1])
    rows = _native.allocate(wide, dtype or like.dtype, like.device, "output")
    return rows if wide == shape else rows[..., : shape[-1]]


def padded(rows: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`rows` itself if the kernels can read it, and else a copy."""
    fits = rows.is_contiguous() and not (rows.shape[-1] % ROW_PADDING or rows.data_ptr() % 16)
    if fits and dtype in (None, rows.dtype):
        return rows
    return new_rows(rows, *rows.shape, dtype=dtype).copy_(rows)


def call(name: str, out: Tensor, *arguments: Any) -> Tensor:
    getattr(_native.library, name)(out, _native.allocator_hook, get_num_threads(), *arguments)
    return out


class Rows(NamedTuple):
    """Row r is `values[gather[r]]`, or without `gather` `values[r]`. They are padded."""

    values: Tensor
    gather: Tensor | None = None

    @property
    def total(self) -> int:
        return len(self.values if self.gather is None else self.gather)

    def copied(self) -> Tensor:
        if self.gather is None:
            return self.values
        return self.values.index_select(0, self.gather.clamp(min=0))


class Groups(NamedTuple):
    """Which rows each expert has, from a plan."""

    offsets: Tensor
    row_experts: Tensor


class Lora(NamedTuple):
    """The update `b @ a` of each expert's matrix."""

    a: Tensor  # [experts, rank, in]
    b: Tensor  # [experts, out, rank]

    def with_padded_rank(self) -> "Lora":
        spare = -self.a.shape[1] % RANK_PADDING
        return Lora(pad(self.a, (0, 0, 0, spare)), pad(self.b, (0, spare))) if spare else self

    def dense(self) -> "Lora":
        """A CPU's GEMM is faster along the outputs of `b` than along its few ranks."""
        by_outputs = layout_for(self.b.device).is_wide
        return Lora(
            self.a.contiguous(), self.b.mT.contiguous().mT if by_outputs else self.b.contiguous()
        )

    def laid_out(self) -> "Lora":
        a, b = self.dense()
        return Lora(padded(a), b)

    def transposed(self) -> "Lora":
        return Lora(self.b.mT, self.a.mT)


def add_low_rank(target: Tensor, rows: Rows, lora: Lora, groups: Groups) -> Tensor:
    """Adds `rows @ a.T @ b.T` to `target`, and returns `rows @ a.T`."""
    thin = new_rows(target, len(target), lora.a.shape[1])
    call("low_rank", target, thin, *rows, *lora.laid_out(), *groups)
    return thin


def outer(thin: Tensor, rows: Rows, groups: Groups) -> Tensor:
    """`thin.T @ rows` over each expert's rows, as float32 [experts, rank, columns]."""
    experts, rank = len(groups.offsets) - 1, thin.shape[1]
    out = new_rows(thin, experts * rank, rows.values.shape[1], dtype=torch.float32)
    return call("outer", out, thin, *rows, groups.offsets).view(experts, rank, -1)
