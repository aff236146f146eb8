"""Adds an adapter's updates to packed weights, one matrix at a time."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from turnout._model.inventory import Slot, as_held
from turnout._weights.formats import FLOAT_FORMATS
from turnout._weights.quantized import format_table


def check_mergeable(slots: Sequence[Slot], undoes: bool) -> None:
    for name in sorted({spec.format for slot in slots for spec in slot.layout.specs}):
        if format_table()[name].gguf_type:
            raise RuntimeError(
                f"an adapter cannot be merged into {name}, since Turnout does not write GGUF's "
                "formats; keep it unmerged, or load the model with quantize and quantize_dense"
            )
        if undoes and name not in FLOAT_FORMATS:
            raise RuntimeError(
                f"an adapter cannot be unmerged from {name}, since merging rounded the sums; load "
                "the model again"
            )


def values_in(slot: Slot, role: str) -> Tensor:
    """float32 [out, in]."""
    return slot.read()[role].dequantize().float()


@torch.no_grad()
def rewrite(slot: Slot, roles: Sequence[str], change: Callable[[str, Tensor], Tensor]) -> None:
    """Gives those of `roles` that the slot holds the values `change(role, old values)`."""
    held = [role for role in roles if role in slot.roles]
    if held:
        slot.write(
            {role: as_held(slot, role, change(role, values_in(slot, role))) for role in held}
        )
