"""Quantized weights as plain tensors, the same on every device and in every release."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from turnout._base.arguments import check_tensor, choose
from turnout._weights import machete as _machete
from turnout._weights.formats import FIELDS, FORMATS, check_group_size, decode_codes, decode_scales


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight:
    """One matrix [N, K], or a stack of experts [E, N, K]. docs/api.md lists each format's tensors.

    `group_size` is 32, 64 or 128 for grouped int4 and int8, and otherwise 0. `in_features` is
    needed only where 4-bit rows have an odd length.
    """

    format: str
    codes: Tensor
    scales: Tensor
    _: KW_ONLY
    zeros: Tensor | None = None
    global_scales: Tensor | None = None
    group_size: int = 0
    in_features: int = 0

    def __post_init__(self) -> None:
        rules = choose("format", self.format, FORMATS)
        self._check_type("codes", (rules.code_type,))
        if self.codes.dim() not in (2, 3):
            raise ValueError(
                f"codes has shape {list(self.codes.shape)}; it must be [out, in] or "
                "[experts, out, in]"
            )
        in_features = self.in_features or self.codes.shape[-1] * rules.codes_per_byte
        group_size = check_group_size(self.format, self.group_size, in_features)
        object.__setattr__(self, "in_features", in_features)
        object.__setattr__(self, "group_size", group_size)
        *experts, out_features, _ = self.shape
        self._check_shape("codes", (*experts, *rules.codes_shape(out_features, in_features)))

        self._check_type("scales", rules.scale_types)
        shapes = [(*experts, *rules.scales_shape(out_features, in_features, group_size))]
        if not (rules.block_inputs or group_size):
            shapes.append((*experts, 1, 1))
        self._check_shape("scales", *shapes)

        if self.zeros is not None:
            if rules.zero is None:
                raise ValueError(f"zeros was given, but {self.format} has none; leave it out")
            self._check_type("zeros", (rules.code_type,))
            self._check_shape("zeros", self.scales.shape)
        if self.format == "nvfp4":
            self._check_type("global_scales", (torch.float32,))
            self._check_shape("global_scales", experts)
        elif self.global_scales is not None:
            raise ValueError(f"global_scales was given, but {self.format} has none; leave it out")
        if rules.codes_per_byte == 2 and not self.codes.is_meta:
            self._check_halves()

    def _check_type(self, name: str, types: Sequence[torch.dtype]) -> None:
        tensor = getattr(self, name)
        found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        if found not in types:
            raise TypeError(
                f"{name} has type {found}; for {self.format} it must be a tensor of "
                f"{' or '.join(map(str, types))}"
            )
        if tensor.device != self.device:
            raise ValueError(f"{name} is on {tensor.device}; move it to {self.device}, with codes")
        if not tensor.is_meta:
            check_tensor(name, tensor)

    def _check_shape(self, name: str, *shapes: Sequence[int]) -> None:
        found = list(getattr(self, name).shape)
        if found not in map(list, shapes):
            raise ValueError(
                f"{name} has shape {found}; {self.format} weights of shape {list(self.shape)} with "
                f"group_size {self.group_size} need {' or '.join(str(list(s)) for s in shapes)}"
            )

    def _check_halves(self) -> None:
        """Prepacking keeps four bits of each code and zero point, so there must be no more."""
        if self.zeros is not None and (self.zeros > 15).any():
            raise ValueError(f"zeros holds {int(self.zeros.max())}; int4 zero points are 0 to 15")
        if self.in_features % 2 and (self.codes[..., -1] > 15).any():
            raise ValueError(
                f"codes has bits past input {self.in_features - 1}; with an odd in_features, clear "
                "the high half of each row's last byte"
            )

    @classmethod
    def from_machete(
        cls,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        *,
        group_size: int | None = None,
    ) -> QuantizedWeight:
        """int4 weights from int32 `codes` [..., K/8, N] and `scales` [..., groups, N].

        `zeros` is shaped as `scales`: integer zero points, or the floats `-zero * scale` that
        Machete's kernel takes. `group_size` is needed only if the last group is partial.
        """
        codes, scales, zeros, group_size = _machete.convert(codes, scales, zeros, group_size)
        return cls("int4", codes, scales, zeros=zeros, group_size=group_size)

    @property
    def shape(self) -> torch.Size:
        """Of the dequantized weight."""
        return torch.Size((*self.codes.shape[:-1], self.in_features))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors().values())

    def dequantize(self) -> Tensor:
        """The weight's values in float32."""
        rules = FORMATS[self.format]
        values = decode_codes(self.format, self.codes, self.in_features)
        if rules.zero is not None:
            values -= rules.zero if self.zeros is None else self._spread(self.zeros.float())
        values *= self._spread(decode_scales(self.format, self.scales))
        if self.global_scales is not None:
            values *= self.global_scales[..., None, None]
        return values

    def _spread(self, grid: Tensor) -> Tensor:
        """Repeats a value for each group or block so that it broadcasts over the weight."""
        rules = FORMATS[self.format]
        if inputs := rules.block_inputs or self.group_size:
            grid = grid.repeat_interleave(inputs, dim=-1)[..., : self.in_features]
        if rules.block_outputs > 1:
            grid = grid.repeat_interleave(rules.block_outputs, dim=-2)[..., : self.shape[-2], :]
        return grid

    def to(self, device: torch.device | str | int) -> QuantizedWeight:
        if isinstance(device, torch.dtype):
            raise TypeError(f"device is {device}; to convert the values, use dequantize()")
        return self._map(lambda tensor: tensor.to(device))

    def __getitem__(self, experts: int | slice | list[int] | Tensor) -> QuantizedWeight:
        """One expert, or a stack of several. An int or a slice shares memory with this weight."""
        if self.codes.dim() != 3:
            raise IndexError(f"a weight of shape {list(self.shape)} has no experts to index")
        if (
            experts is None
            or isinstance(experts, tuple | bool)
            or (isinstance(experts, Tensor) and experts.dim() > 1)
        ):
            raise IndexError(f"index is {experts!r}; select experts with an int, slice or list")
        return self._map(lambda tensor: tensor[experts])

    def __repr__(self) -> str:
        group = f", group_size={self.group_size}" if self.group_size else ""
        zeros = "" if self.zeros is None else ", with zeros"
        return f"QuantizedWeight({self.format}, {list(self.shape)}{group}{zeros}, {self.device})"

    def _tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in FIELDS if getattr(self, name) is not None}

    def _map(self, change: Callable[[Tensor], Tensor]) -> QuantizedWeight:
        """For changes that keep a weight valid. Checking again could wait for the device."""
        result = copy.copy(self)
        vars(result).update({name: change(tensor) for name, tensor in self._tensors().items()})
        return result

    @classmethod
    def _unchecked(cls, **fields: Any) -> QuantizedWeight:
        """For tensors that Turnout itself wrote."""
        result = object.__new__(cls)
        vars(result).update(fields)
        return result
