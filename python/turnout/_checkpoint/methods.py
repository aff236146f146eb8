"""Finds a checkpoint's quantization method, and reads one projection in whichever it uses.

The config of compressed-tensors is read here, and written in encode.py, without that
package. It needs Python 3.11, vLLM pins a release of its own, and its errors name no file and no
remedy. The tests check both directions against it.
"""

import fnmatch
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from turnout._base.arguments import FLOAT_TYPES
from turnout._checkpoint import CheckpointError
from turnout._checkpoint.files import read_json
from turnout._checkpoint.projection import (
    BLOCK,
    E4M3,
    E8M0,
    Projection,
    Stored,
    ceil_div,
    flip_sign,
    unpack_words,
)
from turnout._checkpoint.settings import Patterns, Settings
from turnout._weights.formats import FLOAT_FORMATS
from turnout._weights.quantized import QuantizedWeight, Weight, format_table

WORDS = (torch.int32,)
BITS, GROUP_SIZE = "bits w_bit wbits", "group_size q_group_size"


WIDTHS = (2, 3, 4, 5, 6, 7, 8)
MX_BLOCK = 1, 32


def _read_gptq(
    stored: Stored,
    bits: int,
    group_size: int,
    zeros: Callable[[int], Tensor | None],
    has_order: bool,
) -> Projection:
    """`zeros` gives the zero points [out, group] for a number of groups."""
    outputs, inputs, groups = stored.outputs, stored.inputs, stored.groups(group_size)
    words = stored.read("qweight", WORDS, (ceil_div(inputs * bits, 32), outputs))
    scales = stored.scales("scales", FLOAT_TYPES, (groups, outputs)).T
    order = stored.input_order("g_idx", group_size) if has_order or stored.has("g_idx") else None
    return stored.integers(bits, words.T, scales, zeros(groups), group_size, order)


def _zero_words(stored: Stored, bits: int, groups: int, symmetric: bool) -> Tensor | None:
    """A symmetric file may leave its zero points out, or empty."""
    name = stored.name("qzeros")
    if symmetric and (name not in stored.tensors or 0 in stored.tensors.shape(name)):
        stored.skip("qzeros")
        return None
    return stored.read("qzeros", WORDS, (groups, ceil_div(stored.outputs * bits, 32)))


def _refuse_all_ones(stored: Stored, bits: int, lowered: Tensor) -> None:
    if (lowered == 2**bits - 1).any():
        stored.fail(
            "qzeros",
            f"holds {2**bits - 1}, which GPTQ v1 writers other than GPTQModel use in "
            "incompatible ways; quantize the model again as gptq_v2",
        )


class Gptq:
    """Like AWQ, it keeps integer codes in `qweight`, input-major."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        settings.choose(BITS, (2, 3, 4, 8))
        settings.choose("pack_dtype", ("int32",), "int32")
        settings.choose("is_marlin_format", (False,), False)
        version = settings.choose("checkpoint_format format", ("gptq", "gptq_v2"), "gptq")
        if (other := settings.get("format", str, version)) != version:
            settings.fail(
                f"format is {other!r}, but checkpoint_format is {version!r}; they must agree, so "
                "remove the wrong one"
            )
        self.zeros_are_lowered = version == "gptq"
        writer = str(settings.section("meta").fields.get("quantizer")).lower()
        self.is_gptqmodel = "gptqmodel" in writer
        release = re.search(r"gptqmodel:(\d{1,4})\.(\d{1,4})", writer)
        self.lowers_3_bits_by_one = bool(release and tuple(map(int, release.groups())) >= (7, 7))
        dynamic = settings.section("dynamic")
        patterns = [pattern for pattern in dynamic.fields if not pattern.startswith("-:")]
        self._patterns = Patterns(settings, (pattern.removeprefix("+:") for pattern in patterns))
        self._overrides = [dynamic.fields[pattern] for pattern in patterns]

    def _settings_of(self, stem: str) -> Settings:
        """`dynamic` overrides fields for the modules that a pattern matches. The first wins."""
        for place in self._patterns.matching(stem):
            overrides = Settings(
                self.settings.file, self._overrides[place] or {}, "an entry of dynamic"
            )
            return Settings(self.settings.file, {**self.settings.fields, **overrides.fields})
        return self.settings

    def _zeros(self, stored: Stored, bits: int, groups: int, symmetric: bool) -> Tensor | None:
        if (words := _zero_words(stored, bits, groups, symmetric)) is None:
            return None
        zeros = as_stored = unpack_words(words, bits, stored.outputs)
        if self.zeros_are_lowered and not self.is_gptqmodel:
            _refuse_all_ones(stored, bits, as_stored)
            zeros = as_stored + 1
        elif self.zeros_are_lowered and bits == 3:
            # Older releases of GPTQModel lowered 3-bit zero points by 4, and newer ones by 1.
            if not (symmetric or self.lowers_3_bits_by_one):
                stored.fail(
                    "qzeros",
                    "has 3-bit zero points, which releases of GPTQModel before 7.7 write in "
                    "incompatible ways; quantize the model again as gptq_v2",
                )
            zeros = (as_stored + (4 if symmetric and not as_stored.any() else 1)) & 7
        elif self.zeros_are_lowered:
            ones = (2**32 - 1) // (2**bits - 1)  # A 1 in each field. It borrowed across them.
            zeros = unpack_words((words.long() + ones).int(), bits, stored.outputs)
        if not symmetric:
            return zeros.T
        if (wrong := zeros != 2 ** (bits - 1)).any():
            stored.fail(
                "qzeros",
                f"holds {int(as_stored[wrong][0])}, but a symmetric GPTQ "
                f"v{2 - self.zeros_are_lowered} file holds "
                f"{2 ** (bits - 1) - self.zeros_are_lowered}; correct sym or checkpoint_format in "
                f"{self.settings.file.name}",
            )
        return None

    def read(self, stored: Stored) -> Projection:
        settings = self._settings_of(stored.stem)
        bits, group_size = settings.choose(BITS, (2, 3, 4, 8)), settings.get(GROUP_SIZE, int, -1)
        zeros = partial(self._zeros, stored, bits, symmetric=settings.get("sym", bool, False))
        return _read_gptq(stored, bits, group_size, zeros, settings.get("desc_act", bool, False))


def _by_output(stored: Stored, suffix: str, rows: int, shuffled: bool = True) -> Tensor:
    """[outputs, rows] from words [rows, outputs / 8] of 4-bit fields."""
    words = stored.read(suffix, WORDS, (rows, ceil_div(stored.outputs, 8)))
    fields = unpack_words(words, 4, words.shape[1] * 8)
    if shuffled:  # A word's low four fields are the even outputs, and its high four the odd ones.
        fields = fields.view(rows, -1, 2, 4).mT.flatten(1)
    return fields[:, : stored.outputs].T


def _read_awq(stored: Stored, group_size: int) -> Projection:
    groups = stored.groups(group_size)
    codes, zeros = (
        _by_output(stored, "qweight", stored.inputs),
        _by_output(stored, "qzeros", groups),
    )
    scales = stored.scales("scales", FLOAT_TYPES, (groups, stored.outputs)).T
    return stored.integers(4, codes, scales, zeros, group_size)


class Awq:
    def __init__(self, settings: Settings) -> None:
        settings.choose(BITS, (4,))
        settings.choose("version checkpoint_format format", ("gemm",), "gemm")
        self.group_size = settings.get(GROUP_SIZE, int)

    def read(self, stored: Stored) -> Projection:
        return _read_awq(stored, self.group_size)


def _read_int8(stored: Stored, has_zeros: bool = False) -> Projection:
    """Plain int8 codes, whose scales show how many inputs share one."""
    codes = flip_sign(stored.read("weight", (torch.int8,), (stored.outputs, stored.inputs)))
    grids = {
        size: (stored.outputs, stored.inputs // size)
        for size in (32, 64, 128, 256)
        if stored.inputs % size == 0
    }
    size = next((size for size, grid in grids.items() if stored.fits("weight_scale", grid)), 0)
    shapes = [grids[size]] if size else stored.row_shapes
    scales = stored.scales("weight_scale", FLOAT_TYPES, *shapes)
    scales, zeros = scales if size else scales.reshape(-1, 1), None
    if has_zeros:
        zeros = stored.read("weight_zero_point", (torch.int8,), *shapes).reshape(scales.shape)
    zeros = flip_sign(zeros) if zeros is not None and zeros.any() else None
    return stored.integers(8, codes, scales, zeros, size)


def _read_scaled(stored: Stored, block: Sequence[int] | None = (BLOCK, BLOCK)) -> Projection:
    """FP8, MXFP8, MXFP4, NVFP4 or INT8, which the types and shapes of their tensors tell apart.

    So a checkpoint may mix them, whatever names its config gives the layers. `block` is that of FP8
    scales that are not a row's. Activations are taken to be quantized as FP8 codes are.
    """
    outputs, inputs = stored.outputs, stored.inputs
    # Despite its name, weight_scale_inv is a multiplier.
    spellings = ("weight_scale_inv", "weight_scale")[:: 1 if block else -1]
    codes, scales = stored.first("weight", "weight_packed"), stored.first(*spellings)
    if stored.dtype(codes) == torch.int8 and stored.fits(codes, (outputs, inputs)):
        return _read_int8(stored, stored.has("weight_zero_point"))
    if stored.dtype(codes) in (torch.uint8, torch.int8):
        is_nvfp4 = stored.dtype(scales) == E4M3 or stored.has("weight_scale_2")
        return Projection(stored.fp4("nvfp4" if is_nvfp4 else "mxfp4", codes, scales))
    if stored.fits(scales, *stored.row_shapes) and stored.dtype(scales) not in E8M0:
        is_one_block = block is not None and outputs <= block[0] and inputs <= block[1]
        block = block if is_one_block and stored.fits(scales, (1, 1)) else None
    elif stored.fits(scales, (outputs, ceil_div(inputs, MX_BLOCK[1]))):
        block = MX_BLOCK
    has_scale = stored.has(stored.first("input_scale", "activation_scale"))
    weight = stored.fp8(scales, block)
    return Projection(
        weight, compute="fp8", input_scale=stored.input_scale() if has_scale else None
    )


FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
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
        self.is_float = weights.choose("type", ("int", "float"), "int") == "float"
        self.bits = weights.choose("num_bits", (4, 8) if self.is_float else WIDTHS)
        self.symmetric = weights.get("symmetric", bool, True)
        self.group_size = weights.get("group_size", int, 0)
        implied = "group" if self.group_size > 0 else "channel"
        self.strategy = weights.choose("strategy", STRATEGIES, implied)
        self.has_order = str(weights.fields.get("actorder")).lower() in ("group", "dynamic", "true")
        self.block: Sequence[int] | None = None
        if self.strategy == "block":
            block, self.block = weights.fields.get("block_structure"), (BLOCK, BLOCK)
            if block not in ([BLOCK, BLOCK], f"{BLOCK}x{BLOCK}") or not self.is_float:
                weights.fail(f"block_structure is {block!r}; Turnout reads FP8 in [128, 128]")
        elif self.is_float and self.bits == 8 and self.strategy not in ("tensor", "channel"):
            if self.group_size != MX_BLOCK[1]:
                weights.fail(
                    f"FP8 in groups of {self.group_size} is not supported; use MXFP8, or "
                    "tensor, channel or block scales"
                )
            self.block = MX_BLOCK

    def _float_weight(self, stored: Stored) -> Weight:
        if self.bits == 8:
            return stored.fp8("weight_scale", self.block)
        is_nvfp4 = self.group_size == format_table()["nvfp4"].block_inputs
        return stored.fp4("nvfp4" if is_nvfp4 else "mxfp4", "weight_packed", "weight_scale")

    def _unsigned(self, stored: Stored, suffix: str, *shapes: tuple[int, ...]) -> Tensor:
        values = stored.read(suffix, (torch.int8,), *shapes)
        if self.bits == 8:
            return flip_sign(values)
        middle = 1 << self.bits - 1
        if ((values < -middle) | (values >= middle)).any():
            stored.fail(
                suffix, f"holds values beyond {self.bits} bits; correct num_bits in the config"
            )
        return values.add(middle).view(torch.uint8)

    def _zeros(self, stored: Stored, scales: Tensor) -> Tensor:
        rows, groups = scales.shape
        packed_shape = ceil_div(rows * self.bits, 32), groups
        if rows > 1 and stored.fits("weight_zero_point", packed_shape):
            words = stored.read("weight_zero_point", (torch.int32,), packed_shape)
            return unpack_words(words.T, self.bits, rows).T
        shapes = [(rows, groups)] if scales.numel() > 1 else [(), (1,), (1, 1)]
        return self._unsigned(stored, "weight_zero_point", *shapes).reshape(rows, groups)

    def _integers(self, stored: Stored) -> Projection:
        outputs, inputs = stored.outputs, stored.inputs
        if stored.has("weight"):
            codes = self._unsigned(stored, "weight", (outputs, inputs))
        else:
            codes = stored.read("weight_packed", WORDS, (outputs, ceil_div(inputs * self.bits, 32)))
        if self.strategy in ("tensor", "channel"):
            scales = stored.row_scales("weight_scale")
        else:
            grid = outputs, stored.groups(self.group_size)
            scales = stored.scales("weight_scale", FLOAT_TYPES, grid)
        zeros = None
        if not self.symmetric or stored.has("weight_zero_point"):
            zeros = self._zeros(stored, scales)
        if self.symmetric and zeros is not None:  # Some writers store zero points of 0.
            if (zeros != 2 ** (self.bits - 1)).any():
                stored.fail("weight_zero_point", "is not zero; correct symmetric in the config")
            zeros = None
        order = None
        if self.has_order or stored.has("weight_g_idx"):
            order = stored.input_order("weight_g_idx", self.group_size)
        return stored.integers(self.bits, codes, scales, zeros, self.group_size, order)

    def _read_inputs(self, stored: Stored, projection: Projection) -> None:
        """Inputs that Turnout cannot quantize as declared get dynamic scales, or keep 16 bits."""
        if self.inputs.get("num_bits", int, 16) != 8:
            return
        is_float = self.inputs.choose("type", ("int", "float"), "int") == "float"
        projection.compute = "fp8" if is_float else "int8"
        if self.inputs.fields.get("dynamic"):
            by_group = self.inputs.fields.get("strategy") == "group"
            if not is_float and (by_group or not self.inputs.get("symmetric", bool, True)):
                projection.compute = "int8_group"  # One symmetric scale a row would be coarser.
            return
        if self.inputs.get("symmetric", bool, True):
            projection.input_scale = stored.input_scale()

    def read(self, stored: Stored) -> Projection:
        if stored.experts:  # The codes' own shape says as much.
            stored.skip("weight_shape")
        elif stored.has("weight_shape"):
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
        """A group's targets are module names in the writer's model, which may not be the file's.

        So a projection that no target matches takes the first group that its tensors fit.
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


class Fp8:
    """DeepSeek's blocks, or one scale for a matrix or a row. DeepSeek V4's experts are in FP4.

    GPTQModel writes the same tensors, but its `weight_scale_inv` divides the codes.
    """

    def __init__(self, settings: Settings) -> None:
        settings.choose("fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
        self.block = settings.get("weight_block_size", list, None)
        if self.block not in (None, [BLOCK, BLOCK], [1, 32], [32, 32]):
            settings.fail(
                f"weight_block_size is {self.block}; Turnout reads [128, 128], and with powers of "
                "two for scales [1, 32] or [32, 32]"
            )
        scheme = settings.choose("activation_scheme", ("dynamic", "static"), "dynamic")
        self.static, self.is_mixed = scheme == "static", "quantized_layers" in settings.fields
        self.divides = bool({"weight_scale_semantics", "weight_scale_method"} & {*settings.fields})
        settings.choose("weight_scale_semantics", ("inverse",), "inverse")
        dynamic = settings.section("dynamic")
        for entry in map(dynamic.section, dynamic.fields if self.divides else ()):
            entry.choose("weight_block_size", ([BLOCK, BLOCK],), [BLOCK, BLOCK])
        _check_algorithms(settings)

    def _read_divided(self, stored: Stored) -> Projection:
        """`dynamic` may give each module other blocks, which the shape of its scales shows."""
        suffix = "weight_scale_inv"
        block = None if stored.fits(suffix, *stored.row_shapes) else (BLOCK, BLOCK)
        weight = stored.fp8(suffix, block)
        assert isinstance(weight, QuantizedWeight)
        scales = 1 / weight.scales.float()
        if not ((scales > 0) & scales.isfinite()).all():
            stored.fail(suffix, "holds a divisor that is not positive; quantize it again")
        return Projection(replace(weight, scales=scales), compute="fp8")

    def read(self, stored: Stored) -> Projection:
        if self.divides:
            return self._read_divided(stored)
        if self.block and not self.is_mixed and stored.dtype("weight") == E4M3:
            weight = stored.fp8(stored.first("weight_scale_inv", "weight_scale"), self.block)
            projection = Projection(weight, compute="fp8")
        else:
            projection = _read_scaled(stored, self.block)
        is_static = self.static and projection.compute is not None
        return replace(projection, input_scale=stored.input_scale() if is_static else None)


class Scaled:
    """A method whose tensors say all that there is to know."""

    def __init__(self, settings: Settings) -> None:
        pass

    def read(self, stored: Stored) -> Projection:
        return _read_scaled(stored)


_ALGORITHMS = (
    *("nvfp4", "w4a16_nvfp4", "w4a8_nvfp4_fp8", "mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8"),
    *("fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "mxfp8", "w8a16", "int8_pb_wo"),
    "mixed_precision",
)


def _check_algorithms(settings: Settings) -> None:
    """ModelOpt's, for the whole model and for single layers."""
    layers = settings.section("quantized_layers")
    for each in (settings, *map(layers.section, layers.fields)):
        if each.choose("quant_algo", _ALGORITHMS, "fp8") == "fp8_pb_wo":
            each.choose("group_size", (BLOCK,), BLOCK)


class ModelOpt(Scaled):
    def __init__(self, settings: Settings) -> None:
        settings.choose("quant_algo", _ALGORITHMS)
        _check_algorithms(settings)


def _refuse_rotations(settings: Settings, field: str) -> NoReturn:
    settings.fail(
        f"{field} rotates activations, which is not supported; use a checkpoint without rotations"
    )


class AutoRound:
    """GPTQ's, AWQ's or compressed-tensors' tensors, as `packing_format` says.

    `extra_config` sets other widths and groups for layers that it names in several ways. So each
    projection takes, among those that the config mentions, the ones that its tensors fit.
    """

    def __init__(self, settings: Settings) -> None:
        for field in ("rotation_config", "hadamard_config", "transform_config"):
            if settings.fields.get(field):
                _refuse_rotations(settings, field)
        packing = settings.get("packing_format backend", str, "auto_round:auto_gptq")
        if "marlin" in packing or "mlx" in packing or "gguf" in packing:
            settings.fail(
                f"packing_format is {packing!r}, which Turnout does not read; export the model "
                "as auto_round:auto_gptq"
            )
        self.is_awq = "awq" in packing
        self.zeros_are_lowered = "gptq" in packing and "gptqmodel" not in packing
        extra = settings.section("extra_config")
        entries = [settings, *map(extra.section, extra.fields)]
        self.widths = {settings.choose("bits", WIDTHS)}
        self.widths |= {entry.get("bits", int, 16) for entry in entries} & {*WIDTHS}
        sizes = [entry.fields.get("group_size") for entry in entries]
        self.group_sizes = {size for size in sizes if type(size) is int} or {-1}
        if wrong := [size for size in sizes if type(size) is list and size != [BLOCK, BLOCK]]:
            settings.fail(f"group_size is {wrong[0]}; Turnout reads FP8 in [128, 128]")

    def _zeros(self, stored: Stored, bits: int, groups: int) -> Tensor | None:
        words = stored.read("qzeros", WORDS, (groups, ceil_div(stored.outputs * bits, 32)))
        zeros = unpack_words(words, bits, stored.outputs).T
        if self.zeros_are_lowered:
            _refuse_all_ones(stored, bits, zeros)
            zeros = zeros + 1
        return zeros if (zeros != 2 ** (bits - 1)).any() else None

    def read(self, stored: Stored) -> Projection:
        if not stored.has("qweight") and not stored.has("qzeros"):
            return _read_scaled(stored)
        outputs, inputs = stored.outputs, stored.inputs
        sizes = [s for s in self.group_sizes if stored.fits("scales", (stored.groups(s), outputs))]
        if len(sizes) > 1 and stored.groups(sizes[0]) > 1:
            stored.fail("scales", f"fits groups of {sizes}; use a checkpoint with one of them")
        size = (sizes or sorted(self.group_sizes))[0]
        if self.is_awq:
            return _read_awq(stored, size)
        widths = sorted(self.widths)
        fitting = (b for b in widths if stored.fits("qweight", (ceil_div(inputs * b, 32), outputs)))
        bits = next(fitting, widths[0])
        return _read_gptq(stored, bits, size, partial(self._zeros, stored, bits), False)


class _QuarkLayer:
    """One entry of Quark's config. A list of stages quantizes the scales too, as NVFP4 does."""

    def __init__(self, entry: Settings) -> None:
        def first_stage(name: str) -> Settings:
            stages = entry.fields.get(name) or {}
            return Settings(entry.file, stages[0] if isinstance(stages, list) else stages, name)

        weight, self.inputs = first_stage("weight"), first_stage("input_tensors")
        types = "fp8_e4m3", "fp4", "int4", "uint4", "int8", "bfloat16", "float16"
        self.type = weight.choose("dtype", types, "bfloat16")
        if isinstance(entry.fields.get("weight"), list) and self.type != "fp4":
            entry.fail(
                f"weight has {self.type} in several stages, which Turnout does not read; use a "
                "checkpoint with one"
            )
        if entry.fields.get("bias"):
            entry.fail("bias is quantized, which Turnout does not read; export it in 16 bits")
        if self.type in ("int4", "uint4"):
            weight.choose("qscheme", ("per_group",))
        elif self.type == "int8":
            weight.choose("qscheme", ("per_channel", "per_tensor"))
        if weight.fields.get("qscheme") == "per_block" and weight.fields.get("block_size") != [
            BLOCK,
            BLOCK,
        ]:
            entry.fail(f"block_size is {weight.fields.get('block_size')}; Turnout reads [128, 128]")
        self.group_size = weight.get("group_size", int, -1)


class Quark:
    def __init__(self, settings: Settings) -> None:
        export = settings.section("export")
        export.choose("weight_format", ("real_quantized",), "real_quantized")
        self.shuffled = export.choose("pack_method", ("reorder", "order"), "reorder") == "reorder"
        for step in settings.get("algo_config", list, []):
            if any(
                map(
                    Settings(settings.file, step, "algo_config").fields.get,
                    ("online_r1_rotation", "r4"),
                )
            ):
                _refuse_rotations(settings, "algo_config")
        layers, types = map(settings.section, ("layer_quant_config", "layer_type_quant_config"))
        self._patterns = Patterns(settings, map(fnmatch.translate, layers.fields))
        self._layers = [_QuarkLayer(layers.section(name)) for name in layers.fields]
        usual = types.section("Linear")
        self._usual = _QuarkLayer(
            usual if usual.fields else settings.section("global_quant_config")
        )

    def _int4(self, stored: Stored, layer: _QuarkLayer) -> Projection:
        if layer.type not in ("int4", "uint4"):
            stored.fail(
                "weight", f"holds packed integers, but the config says {layer.type}; correct it"
            )
        groups = stored.groups(layer.group_size)
        sign = 8 if layer.type == "int4" else 0  # Signed fields are in two's complement.
        codes = _by_output(stored, "weight", stored.inputs, self.shuffled) ^ sign
        scales = stored.scales("weight_scale", FLOAT_TYPES, (groups, stored.outputs)).T
        zeros = None
        if not sign or stored.has("weight_zero_point"):
            zeros = _by_output(stored, "weight_zero_point", groups, self.shuffled) ^ sign
        zeros = zeros if zeros is not None and (zeros != 8).any() else None
        return stored.integers(4, codes, scales, zeros, layer.group_size)

    def read(self, stored: Stored) -> Projection:
        place = next(self._patterns.matching(stored.stem), None)
        layer = self._usual if place is None else self._layers[place]
        if stored.dtype("weight") == torch.int32:
            return self._int4(stored, layer)
        projection, inputs = _read_scaled(stored), layer.inputs.fields
        if inputs.get("dtype") == "int8":
            projection.compute = "int8" if inputs.get("symmetric", True) else "int8_group"
        elif inputs.get("dtype") != "fp8_e4m3":
            projection.compute = projection.input_scale = None
        return projection


class BitsAndBytes:
    """LLM.int8's rows, or 4-bit indices into a table, such as NF4's."""

    def __init__(self, settings: Settings) -> None:
        pass

    def _state(self, stored: Stored) -> dict[str, Any]:
        """The JSON in one of the tensors, checked."""
        suffix = stored.first(
            *(f"weight.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4"))
        )
        data = stored.tensors.read(stored.name(suffix), (), (torch.uint8,))
        try:
            state = dict(json.loads(bytes(data.tolist())))
            state["dtype"] = FLOAT_FORMATS[state["dtype"]]
            sizes = state["blocksize"], state.setdefault("nested_blocksize", 1)
            float(state.setdefault("nested_offset", 0))
            if not all(type(size) is int and size > 0 for size in sizes):
                raise ValueError(f"its blocks are {sizes}")
        except (ValueError, TypeError, KeyError) as error:
            stored.fail(suffix, f"is not a state of bitsandbytes ({error!r}); quantize it again")
        matrix = (stored.outputs, stored.inputs)[:: -1 if stored.transposed else 1]
        if state.get("shape") != (shape := [stored.experts] * bool(stored.experts) + [*matrix]):
            stored.fail(suffix, f"has shape {state.get('shape')}, but the config implies {shape}")
        return state

    def _block_scales(self, whole: Stored, state: dict[str, Any], blocks: int) -> Tensor:
        if not whole.has("weight.nested_absmax"):
            return whole.scales("weight.absmax", FLOAT_TYPES, (blocks,)).float()
        size = state["nested_blocksize"]
        codes = whole.read("weight.absmax", (torch.uint8,), (blocks,))
        table = whole.scales("weight.nested_quant_map", FLOAT_TYPES, (256,))
        scales = whole.scales("weight.nested_absmax", FLOAT_TYPES, (ceil_div(blocks, size),))
        return table[codes.int()] * scales[torch.arange(blocks) // size] + float(
            state["nested_offset"]
        )

    def read(self, stored: Stored) -> Projection:
        outputs, inputs = stored.outputs, stored.inputs
        if stored.dtype("weight") == torch.int8:
            codes = stored.read("weight", (), (outputs, inputs))
            if stored.has("weight_format") and stored.read("weight_format", (), (), (1,)).any():
                stored.fail(
                    "weight_format", "is not by rows; save the model with a newer bitsandbytes"
                )
            return Projection(
                QuantizedWeight("int8", codes, stored.row_scales("SCB").float() / 127)
            )
        # The whole tensor is one run of values, whose blocks take no notice of rows or experts.
        state, whole = self._state(stored), replace(stored, experts=0, transposed=False)
        count, size = outputs * inputs, state["blocksize"]
        start, total = count * stored.expert, count * max(stored.experts, 1)
        per_item = 2 * (stored.dtype("weight") or torch.uint8).itemsize
        items = slice(start // per_item, ceil_div(start + count, per_item))
        data = stored.tensors.read(
            stored.name("weight"), [(ceil_div(total, per_item), 1)], (), items
        )
        data = data.flatten().view(torch.uint8)
        codes = torch.stack((data >> 4, data & 15), 1).flatten()[start % per_item :][:count]
        scales = self._block_scales(whole, state, ceil_div(total, size))
        scales = scales[start // size : ceil_div(start + count, size)]
        values = whole.scales("weight.quant_map", FLOAT_TYPES, (16,)).float()[codes.int()]
        values *= scales.repeat_interleave(min(size, total))[start % size :][:count]
        # No packed format has these tables. This is the matrix that bitsandbytes multiplies by.
        values = values.to(state["dtype"])
        return Projection(
            values.view(inputs, -1).T if stored.transposed else values.view(-1, inputs)
        )


CONFIG_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
# A projection that has one of these is quantized, whatever the config's skip list says.
_SIGNS = ("qweight", "qzeros", "scales", "weight_packed", "weight_scale", "weight_scale_inv")
_OF_BITSANDBYTES = ("weight.absmax", "weight.quant_map", "SCB")
# These say how to quantize activations, which Turnout may always leave in 16 bits instead.
_OF_ACTIVATIONS = (
    *("input_scale", "input_scale_2", "input_scale_ub", "input_global_scale", "input_zero_point"),
    *("activation_scale", "output_scale", "output_zero_point"),
)


class Method(Protocol):
    def read(self, stored: Stored) -> Projection: ...


METHODS: dict[str, Callable[[Settings], Method]] = {
    "gptq": Gptq,
    "awq": Awq,
    "auto-round": AutoRound,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "fbgemm-fp8": Scaled,
    "mxfp8": Scaled,
    "mxfp4": Scaled,
    "modelopt": ModelOpt,
    "quark": Quark,
    "bitsandbytes": BitsAndBytes,
}


def find_method(folder: Path, fields: Any) -> tuple[str | None, Method | None]:
    """`fields` is the config's quantization_config. A separate file fills in what that lacks."""
    file = folder / "config.json"
    merged = dict(Settings(file, {} if fields is None else fields).fields)
    separate = next((folder / name for name in CONFIG_FILES if (folder / name).exists()), None)
    if separate is not None:
        extra = Settings(separate, read_json(separate))
        file = file if merged else separate
        merged = {**extra.fields, **extra.section("quantization").fields, **merged}
    if not merged:
        return None, None
    settings = Settings(file, merged)
    name = settings.get("quant_method method", str, "").replace("_", "-")
    name = "modelopt" if name.startswith("modelopt") else name.removeprefix("intel/")
    if not name:  # Older configs name no method, so a field's name gives it away.
        hints = {"quant_algo": "modelopt", "zero_point": "awq", "desc_act": "gptq"}
        hints |= {"load_in_4bit": "bitsandbytes", "load_in_8bit": "bitsandbytes"}
        name = next((method for key, method in hints.items() if key in merged), "")
    if not name and {"bits", "group_size"} <= merged.keys():
        settings.fail(
            "the quantization config names no method, as MLX's does not; Turnout does not read "
            "MLX checkpoints, so use the model that this one was converted from"
        )
    if name not in METHODS:
        settings.fail(
            f"quant_method is {merged.get('quant_method')!r}, which Turnout does not read; use a "
            f"16-bit checkpoint or one of {', '.join(METHODS)}"
        )
    # GPTQModel's, in any of its methods. No tensor beside the weights gives them away.
    if merged.get("rotation"):
        _refuse_rotations(settings, "rotation")
    if merged.get("adapter"):
        settings.fail(
            f"adapter is {merged['adapter']!r}, but Turnout applies no EoRA or LoRA adapter; "
            "remove the field to load the weights without it"
        )
    return name, METHODS[name](settings)


def is_quantized(stored: Stored) -> bool:
    return any(map(stored.has, (*_SIGNS, *_OF_BITSANDBYTES)))


def read_projection(method: Method | None, stored: Stored) -> Projection:
    stored.skip(*_OF_ACTIVATIONS)
    if not is_quantized(stored):
        if stored.has_bytes("weight") and method is not None:
            return method.read(stored)  # It raises, and names the missing scale.
        weight = stored.read("weight", (), (stored.outputs, stored.inputs))
        if weight.dtype not in FLOAT_TYPES:
            stored.fail("weight", f"has type {weight.dtype} but no scales; quantize it again")
        return Projection(weight)
    if method is None:
        stored.fail(
            stored.first(*_SIGNS, *_OF_BITSANDBYTES),
            "belongs to a quantized weight, but the config does not say how; restore "
            "quantization_config in config.json",
        )
    return method.read(stored)
