"""The experts of one layer."""

from __future__ import annotations

from array import array
from typing import Any

import torch
from torch import Tensor, get_num_threads

from turnout import _native
from turnout._base.arguments import (
    as_rows,
    as_rows_of,
    check_device,
    check_optional,
    check_tensor,
    optional_rows_of,
    output_type,
)
from turnout._dispatch import autocast as _autocast
from turnout._dispatch import calls as _calls
from turnout._dispatch import eager as _eager
from turnout._dispatch import ops as _ops
from turnout._layers.activation import Activation, as_activation
from turnout._layers.module import PackedModule
from turnout._weights.packed import Layout, layout_of
from turnout._weights.quantized import Weight, as_stack


def _check_shapes(up: Weight, down: Weight) -> None:
    experts, inner, hidden = up.shape
    if down.shape != (experts, hidden, inner):
        raise ValueError(
            f"down has shape {list(down.shape)}; with up of shape {list(up.shape)} it must be "
            f"{[experts, hidden, inner]}: weights are [experts, out, in]"
        )


class Experts(PackedModule):
    """`down(activation(gate x) * up x)`, or `down(activation(up x))` without a gate, per route.

    Weights are float tensors or QuantizedWeights, [experts, out, in], or [out, in] for one expert.
    They are packed for `compute` (None, "int8", "int8_group" or "fp8") on `device`, by default that
    of `up`, and the originals are not kept. Biases are [experts, out]. With "int8" or "fp8", static
    scales, float32 [experts], replace the scale that each row of a projection's input would get.
    `weights_on_input` makes route weights multiply an expert's input instead of its output.
    """

    def __init__(
        self,
        up: Weight,
        down: Weight,
        gate: Weight | None = None,
        activation: str | Activation = "silu",
        compute: str | None = None,
        device: torch.device | str | int | None = None,
        up_bias: Tensor | None = None,
        gate_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        *,
        weights_on_input: bool = False,
        up_static_scales: Tensor | None = None,
        down_static_scales: Tensor | None = None,
    ) -> None:
        super().__init__()
        self._activation = as_activation(activation)
        kind, self._activation_floats = self._activation._arguments()
        self._flags = kind, int(bool(weights_on_input))

        first = {"up": as_stack("up", up)}
        if gate is not None:
            first["gate"] = as_stack("gate", gate)
        second = {"down": as_stack("down", down)}
        _check_shapes(first["up"], second["down"])
        device = up.device if device is None else check_device(device)
        layouts = [layout_of(list(stacks.values()), compute) for stacks in (first, second)]
        for name, layout in zip(("up", "down"), layouts, strict=True):
            layout.expert_bytes(device, name)  # Refuses either weight before the other is packed.

        for name, tensor, rank in (
            ("up_bias", up_bias, 2),
            ("gate_bias", gate_bias, 2),
            ("down_bias", down_bias, 2),
            ("up_static_scales", up_static_scales, 1),
            ("down_static_scales", down_static_scales, 1),
        ):
            if tensor is not None and check_tensor(name, tensor).dim() == rank - 1:
                tensor = tensor[None] if len(up.shape) == 2 else tensor
            self._add_tensor(name, tensor, device)
        self._add_packed("_up", first, layouts[0], device)
        self._add_packed("_down", second, layouts[1], device)
        _native.library.check_experts(*_calls.flat_experts(self._arguments()))

    def _set_packed(self, buffer: str, data: Tensor, layout: Layout) -> None:
        super()._set_packed(buffer, data, layout)
        if "_down" in self._integers:
            integers = self._integers["_up"] + self._integers["_down"] + self._flags
            self._bundles["experts"] = array("d", integers + self._activation_floats).tobytes()

    @property
    def num_experts(self) -> int:
        return self._layouts["_up"].specs[0].experts

    @property
    def hidden_size(self) -> int:
        return self._layouts["_up"].specs[0].in_features

    @property
    def inner_size(self) -> int:
        return self._layouts["_up"].specs[0].out_features

    @property
    def activation(self) -> Activation:
        return self._activation

    @property
    def compute(self) -> str | None:
        return self._layouts["_up"].compute

    @property
    def weights_on_input(self) -> bool:
        return bool(self._flags[1])

    @property
    def device(self) -> torch.device:
        return self.get_buffer("_up").device

    @property
    def nbytes(self) -> int:
        """The memory that the packed weights, biases and static scales take."""
        return sum(buffer.nbytes for buffer in self.buffers())

    def _arguments(self) -> tuple[Any, ...]:
        # nn.Module's attribute lookup would cost more than the rest of a call.
        buffers, integers = self._buffers, self._integers
        return (
            self._packed("_up"),
            self._packed("_down"),
            buffers["up_bias"],
            buffers["gate_bias"],
            buffers["down_bias"],
            buffers["up_static_scales"],
            buffers["down_static_scales"],
            integers["_up"] + integers["_down"] + self._flags,
            self._activation_floats,
        )

    def _compact_arguments(self) -> tuple[Any, ...]:
        """As `_arguments`, with all numbers in one `bytes`, which the binding reads faster."""
        buffers = self._buffers
        return (
            buffers["_up"],
            buffers["_down"],
            buffers["up_bias"],
            buffers["gate_bias"],
            buffers["down_bias"],
            buffers["up_static_scales"],
            buffers["down_static_scales"],
            self._bundles["experts"],
        )

    def workspace_bytes(self, tokens: int, top_k: int, dtype: torch.dtype) -> int:
        """The size of the `workspace` that a call needs, for an output of `dtype`."""
        flat = _calls.flat_experts(self._arguments())
        return _calls.experts_workspace_bytes(flat, tokens, top_k, dtype)

    def forward(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        expert_map: Tensor | None = None,
        out: Tensor | None = None,
        *,
        x_scales: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
        workspace: Tensor | None = None,
    ) -> Tensor:
        """The sum over j of `weights[..., j] * expert[ids[..., j]](x)`, for `x` [..., hidden].

        `expert_map` gives each id's local index. An id outside [0, experts), before or after the
        map, adds exactly zero. `out` may be `x`. `x_scales` and `out_dtype` are for an `x` that is
        already quantized, as in `linear`; on the CPU any `x` may have a float32 output, which is
        the sum before it is narrowed. `workspace` is a tensor without gaps of at least
        `workspace_bytes`; without it, one is taken from torch's allocator.
        """
        if _autocast.is_on() and out is None and (wanted := _autocast.type_for(x)):
            x = x.to(self._required_type() or wanted)
            options: dict[str, Any] = {"x_scales": x_scales, "workspace": workspace}
            with _autocast.off(x):
                output = Experts.forward(
                    self, x, ids, weights, expert_map, out_dtype=out_dtype, **options
                )
            return output.to(out_dtype or wanted)
        if x_scales is None and out_dtype is None and _eager.serves(x):
            packed = self._compact_arguments()
            plain = _eager.are_plain(x, ids, weights, expert_map, out, workspace, *packed[2:7])
            if plain and x.is_cuda is self._on_gpu["_up"]:
                rest = workspace, get_num_threads(), ids, weights, expert_map
                result = _eager.run(_native.library.eager_experts, x, out, packed + rest)
                if result is not None:
                    return result
        experts = self._arguments()
        arguments = (
            as_rows("x", x),
            output_type(x, out, out_dtype),
            as_rows_of("ids", ids, x),
            as_rows_of("weights", weights, x),
            None,
            (),
            1.0,
            check_optional("expert_map", expert_map),
            None,
            optional_rows_of("x_scales", x_scales, x),
            *experts,
        )
        workspace = check_optional("workspace", workspace)
        watched = _ops.is_watched(
            x, ids, weights, expert_map, x_scales, out, workspace, *experts[:7]
        )
        return _ops.run(_ops.layer, _calls.layer, arguments, watched, x, out, workspace=workspace)

    def extra_repr(self) -> str:
        up, down = self._layouts["_up"].specs, self._layouts["_down"].specs
        formats = "/".join(dict.fromkeys((up[0].format, down[0].format)))
        return (
            f"{self.num_experts} experts, hidden_size={self.hidden_size}, "
            f"inner_size={self.inner_size}, {formats}, compute={self.compute!r}, "
            f"{'gated ' if len(up) == 2 else ''}{self.activation.kind}"
        )
