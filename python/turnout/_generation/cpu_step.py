"""A CPU's decoding step in few calls: the norm and attention of src/core/step.h.

Between two GEMMs the caches are cold, so any torch operation takes 5 to 50 µs, whatever its size.
These modules belong to one generation, in which shapes and weights do not change.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, get_num_threads, nn

from turnout import _native
from turnout._dispatch import ops
from turnout._generation.attention import additive
from turnout._generation.joining import Linear, _packed_linear
from turnout._generation.norms import FusedNorm

_WIDTHS = range(32, 257, 32)


class _Norm(nn.Module):
    def __init__(self, norm: Any) -> None:
        super().__init__()
        vars(self).update(norm=norm, settings=(norm.weight, norm.epsilon_in_use(), norm.OFFSET))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.norm, name)

    def __call__(self, x: Tensor, *others: Any, **named: Any) -> Any:
        if others or named or x.dtype != self.settings[0].dtype or not x.is_contiguous():
            return self.norm(x, *others, **named)
        out = torch.empty_like(x)
        _native.library.rms_norm(x, out, *self.settings, get_num_threads())
        return out


def norm_for_decoding(module: nn.Module) -> nn.Module:
    is_fused = isinstance(module, FusedNorm) and module._parameters.get("weight") is not None
    return _Norm(module) if is_fused else module


def _bound(linear: Linear, x: Tensor) -> Linear:
    """For inputs like `x`. A packed layer then writes each result over the one before."""
    if not (isinstance(linear, partial) and linear.func is _packed_linear):
        return linear
    data, layout, bias = linear.args
    out, workspace = ops.linear_buffers(x, data, layout, None, x.dtype)
    rest = _native.allocator_hook, data, *layout, None, bias, None, None, workspace

    def run(x: Tensor) -> Tensor:
        _native.library.linear(out, x, *rest, get_num_threads())
        return out

    return run


class NativeAttention:
    """Goes in front of StepAttention, and is made from one. Its cache keeps the model's type."""

    def __init__(self: Any, general: nn.Module) -> None:
        vars(self).update(vars(general), attended=None)
        vars(self)["norms"] = list(map(norm_for_decoding, vars(self)["norms"]))

    def _prepare(self: Any, x: Tensor) -> None:
        attended = x.new_empty(len(x), self.heads[0] * self.width)
        vars(self).update(
            attended=attended,
            project=_bound(self.project, x),
            project_back=_bound(self.project_back, attended),
            like_rotation=x.new_empty(len(x), 0, self.width, dtype=torch.float32),
        )

    def _mask(self: Any, mask: Tensor) -> Tensor:
        known = self.shared._known
        if (key := (id(mask), NativeAttention)) not in known:
            rows = additive(mask).flatten(1)
            known[key] = mask, rows.expand(len(self.attended), -1)
        return known[key][1]  # type: ignore[no-any-return]

    def __call__(
        self: Any,
        hidden_states: Tensor,
        *,
        position_embeddings: Any = None,
        attention_mask: Tensor | None = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        x, slot, rotation = hidden_states.squeeze(1), self.slot, None
        if self.attended is None:
            self._prepare(x)
        heads = self.project(x)
        if self.norms:
            parts = heads.view(x.shape[0], -1, self.width).split_with_sizes(self.heads, 1)
            for norm, part in zip(self.norms, parts, strict=False):
                part.copy_(self._normalized(norm, part.contiguous()))
        if self.rotate is not None and position_embeddings is not None:
            rotation = self.shared.rotation(self.rotate, position_embeddings, self.like_rotation)
        _native.library.attend(
            self.attended,
            heads,
            rotation,
            slot.keys,
            slot.values,
            None if attention_mask is None else self._mask(attention_mask),
            self.sinks,
            slot.get_mask_sizes(1)[1],
            slot.length,
            self.scale,
            get_num_threads(),
        )
        return self.project_back(self.attended).unsqueeze(1), None


def suits_kernel(attention: Any) -> bool:
    _, keys, values = attention.heads
    return attention.width in _WIDTHS and keys == values and attention.scale is not None
