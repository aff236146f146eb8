"""Reads compressed-tensors."""

from __future__ import annotations

import torch
from torch import Tensor

from turnout._base.arguments import FLOAT_TYPES
from turnout._checkpoint import CheckpointError
from turnout._checkpoint.patterns import Patterns
from turnout._checkpoint.settings import Settings
from turnout._checkpoint.stored import BLOCK, E4M3, Stored, ceil_div, flip_sign, unpack_words
from turnout._model.projection import Projection
from turnout._weights.quantized import QuantizedWeight, format_table

FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
    "dense",
)
STRATEGIES = ("tensor", "channel", "group", "block", "tensor_group")


class _Group:
    """One entry of `config_groups`."""

    def __init__(self, group: Settings) -> None:
        self.inputs = group.section("input_activations")
        self.scheme = repr([group.fields.get(name) for name in ("weights", "input_activations")])
        self.targets = [str(target) for target in group.get("targets", list, [])]
        group.choose("format", FORMATS, "dense")
        weights = group.section("weights")
        self.bits = weights.choose("num_bits", (4, 8))
        self.is_float = weights.choose("type", ("int", "float"), "int") == "float"
        self.symmetric = weights.get("symmetric", bool, True)
        self.group_size = weights.get("group_size", int, 0)
        implied = "group" if self.group_size > 0 else "channel"
        self.strategy = weights.choose("strategy", STRATEGIES, implied)
        self.has_order = str(weights.fields.get("actorder")).lower() in ("group", "dynamic", "true")
        if self.strategy == "block":
            block = weights.fields.get("block_structure")
            if block not in ([BLOCK, BLOCK], f"{BLOCK}x{BLOCK}") or not self.is_float:
                weights.fail(f"block_structure is {block!r}; Turnout reads FP8 in [128, 128]")
        elif self.is_float and self.bits == 8 and self.strategy not in ("tensor", "channel"):
            weights.fail("FP8 in groups is not supported; use tensor, channel or block scales")

    def _float_weight(self, stored: Stored) -> QuantizedWeight:
        if self.bits == 4:
            if self.group_size != format_table()["nvfp4"].block_inputs:
                return stored.fp4("mxfp4", "weight_packed", "weight_scale")
            scale = 1 / stored.positive("weight_global_scale")  # The file holds its reciprocal.
            return stored.fp4("nvfp4", "weight_packed", "weight_scale", scale)
        codes = stored.read("weight", (E4M3,), (stored.outputs, stored.inputs))
        if self.strategy == "block":
            return stored.block_fp8(codes, "weight_scale")
        return QuantizedWeight("fp8", codes, stored.row_scales("weight_scale"))

    def _unsigned(self, stored: Stored, suffix: str, *shapes: tuple[int, ...]) -> Tensor:
        values = stored.read(suffix, (torch.int8,), *shapes)
        if self.bits == 8:
            return flip_sign(values)
        if ((values < -8) | (values > 7)).any():
            stored.fail(suffix, "holds values beyond 4 bits; correct num_bits in the config")
        return (values + 8).view(torch.uint8)

    def _zeros(self, stored: Stored, scales: Tensor) -> Tensor:
        rows, groups = scales.shape
        packed_shape = ceil_div(rows * self.bits, 32), groups
        if rows > 1 and stored.tensors.shape(f"{stored.stem}.weight_zero_point") == packed_shape:
            words = stored.read("weight_zero_point", (torch.int32,), packed_shape)
            return unpack_words(words.T, self.bits, rows).T
        shapes = [(rows, groups)] if scales.numel() > 1 else [(), (1,), (1, 1)]
        return self._unsigned(stored, "weight_zero_point", *shapes).reshape(rows, groups)

    def _integers(self, stored: Stored) -> Projection:
        outputs, inputs = stored.outputs, stored.inputs
        if stored.has("weight"):
            codes = self._unsigned(stored, "weight", (outputs, inputs))
        else:
            shape = outputs, ceil_div(inputs * self.bits, 32)
            words = stored.read("weight_packed", (torch.int32,), shape)
            codes = unpack_words(words, self.bits, inputs)
        if self.strategy in ("tensor", "channel"):
            scales = stored.row_scales("weight_scale")
        else:
            grid = outputs, stored.groups(self.group_size)
            scales = stored.scales("weight_scale", FLOAT_TYPES, grid)
        zeros = None if self.symmetric else self._zeros(stored, scales)
        order = None
        if self.has_order or stored.has("weight_g_idx"):
            order = stored.input_order("weight_g_idx", self.group_size)
        return stored.integers(self.bits, codes, scales, zeros, self.group_size, order)

    def _read_inputs(self, stored: Stored, projection: Projection) -> None:
        """Inputs that Turnout cannot quantize as declared get dynamic scales, or keep 16 bits."""
        if stored.has("input_global_scale"):
            stored.positive("input_global_scale")
        if self.inputs.get("num_bits", int, 16) != 8:
            return
        is_float = self.inputs.choose("type", ("int", "float"), "int") == "float"
        projection.compute = "fp8" if is_float else "int8"
        if self.inputs.fields.get("dynamic"):
            by_group = self.inputs.fields.get("strategy") == "group"
            if not is_float and (by_group or not self.inputs.get("symmetric", bool, True)):
                projection.compute = "int8_group"  # One symmetric scale a row would be coarser.
            return
        scale = stored.positive("input_scale")
        if self.inputs.get("symmetric", bool, True):
            projection.input_scale = scale
        else:
            stored.read("input_zero_point", (), (), (1,))

    def read(self, stored: Stored) -> Projection:
        if stored.has("weight_shape"):
            shape = stored.read("weight_shape", (torch.int64, torch.int32), (2,)).tolist()
            if shape != (expected := [stored.outputs, stored.inputs]):
                stored.fail("weight_shape", f"is {shape}, but the config implies {expected}")
        result = Projection(self._float_weight(stored)) if self.is_float else self._integers(stored)
        self._read_inputs(stored, result)
        return result


class CompressedTensors:
    def __init__(self, settings: Settings) -> None:
        settings.choose("format", FORMATS, "dense")
        if any(settings.section("transform_config").fields.values()):
            settings.fail("transform_config is not supported; use a checkpoint without rotations")
        settings.section("sparsity_config").choose("format", ("dense",), "dense")
        groups = settings.section("config_groups")
        sections = [groups.section(name) for name in groups.fields]
        self.groups = [_Group(group) for group in sections if group.get("weights", dict, None)]
        self.settings = settings
        self._distinct = list({group.scheme: group for group in self.groups}.values())
        self._by_name: dict[str, list[int]] = {}
        self._by_pattern: list[tuple[str, int]] = []
        for number, group in enumerate(self.groups):
            for target in group.targets:
                if target.startswith("re:"):
                    self._by_pattern.append((target[3:], number))
                else:
                    self._by_name.setdefault(target, []).append(number)
        self._patterns = Patterns(settings, (pattern for pattern, _ in self._by_pattern))

    def read(self, stored: Stored) -> Projection:
        """Targets name modules as their writer's model did, which need not be as the file does.

        So if none names this one, it takes the first group that its tensors fit.
        """
        numbers = {self._by_pattern[place][1] for place in self._patterns.matching(stored.stem)}
        numbers.update(self._by_name.get(stored.stem, ()))
        errors = []
        for group in [self.groups[number] for number in sorted(numbers)] or self._distinct:
            try:
                return group.read(stored)
            except CheckpointError as error:
                errors.append(error)
        if not errors:
            self.settings.fail(f"{stored.stem} is quantized, but config_groups has no weights")
        raise errors[0]
