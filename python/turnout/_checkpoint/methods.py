"""Finds a checkpoint's quantization method, and reads one projection in whichever it uses.

The config of compressed-tensors is read here, and written in encode.py, without that
package. It needs Python 3.11, vLLM pins a release of its own, and its errors name no file and no
remedy. The tests check both directions against it.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from turnout._base.arguments import FLOAT_TYPES
from turnout._checkpoint import CheckpointError
from turnout._checkpoint.files import read_json
from turnout._checkpoint.projection import BLOCK, E4M3, Projection, Stored, ceil_div, flip_sign
from turnout._checkpoint.settings import Patterns, Settings
from turnout._weights.quantized import QuantizedWeight, format_table

WORDS = (torch.int32,)
BITS, GROUP_SIZE = "bits w_bit wbits", "group_size q_group_size"


def unpack_words(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` fields of each row of int32 words, lowest first, as bytes."""
    fields = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    if bits == 4:
        fields = torch.stack((fields & 15, fields >> 4), dim=-1).flatten(1)
    return fields[:, :count]


class Gptq:
    """Like AWQ, it keeps integer codes in `qweight`, input-major."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        settings.choose(BITS, (4, 8))
        settings.choose("pack_dtype", ("int32",), "int32")
        settings.choose("is_marlin_format", (False,), False)
        version = settings.choose("checkpoint_format format", ("gptq", "gptq_v2"), "gptq")
        self.zeros_are_lowered = version == "gptq"
        writer = settings.section("meta").fields.get("quantizer")
        self.lowered_by_word = "gptqmodel" in str(writer).lower()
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
        words = stored.read("qzeros", WORDS, (groups, ceil_div(stored.outputs * bits, 32)))
        zeros = as_stored = unpack_words(words, bits, stored.outputs)
        if self.zeros_are_lowered:
            if not self.lowered_by_word and (as_stored == 2**bits - 1).any():
                stored.fail(
                    "qzeros",
                    f"holds {2**bits - 1}, which GPTQ v1 writers other than GPTQModel use in "
                    "incompatible ways; quantize the model again as gptq_v2",
                )
            ones = 0x11111111 if bits == 4 else 0x01010101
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
        bits, group_size = settings.choose(BITS, (4, 8)), settings.get(GROUP_SIZE, int, -1)
        outputs, inputs, groups = stored.outputs, stored.inputs, stored.groups(group_size)
        words = stored.read("qweight", WORDS, (ceil_div(inputs * bits, 32), outputs))
        scales = stored.scales("scales", FLOAT_TYPES, (groups, outputs)).T
        zeros = self._zeros(stored, bits, groups, settings.get("sym", bool, False))
        order = None
        if stored.has("g_idx") or settings.get("desc_act", bool, False):
            order = stored.input_order("g_idx", group_size)
        codes = unpack_words(words.T, bits, inputs)
        return stored.integers(bits, codes, scales, zeros, group_size, order)


class Awq:
    def __init__(self, settings: Settings) -> None:
        settings.choose(BITS, (4,))
        settings.choose("version checkpoint_format format", ("gemm",), "gemm")
        self.group_size = settings.get(GROUP_SIZE, int)

    def read(self, stored: Stored) -> Projection:
        def by_output(suffix: str, rows: int) -> Tensor:
            words = stored.read(suffix, WORDS, (rows, ceil_div(stored.outputs, 8)))
            # A word's low four fields are the even outputs, and its high four the odd ones.
            fields = unpack_words(words, 4, words.shape[1] * 8).view(rows, -1, 2, 4)
            return fields.mT.flatten(1)[:, : stored.outputs].T

        groups = stored.groups(self.group_size)
        codes, zeros = by_output("qweight", stored.inputs), by_output("qzeros", groups)
        scales = stored.scales("scales", FLOAT_TYPES, (groups, stored.outputs)).T
        return stored.integers(4, codes, scales, zeros, self.group_size)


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


CONFIG_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
# A projection that has one of these is quantized, whatever the config's skip list says.
_SIGNS = ("qweight", "qzeros", "scales", "weight_packed", "weight_scale", "weight_scale_inv")


class Method(Protocol):
    def read(self, stored: Stored) -> Projection: ...


class Fp8:
    """DeepSeek's blocks, or one scale for a matrix or a row."""

    def __init__(self, settings: Settings) -> None:
        settings.choose("fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
        self.block = settings.get("weight_block_size", list, None)
        if self.block not in (None, [BLOCK, BLOCK]):
            settings.fail(f"weight_block_size is {self.block}; Turnout reads [128, 128]")
        scheme = settings.choose("activation_scheme", ("dynamic", "static"), "dynamic")
        self.static = scheme == "static"

    def read(self, stored: Stored) -> Projection:
        codes = stored.read("weight", (E4M3,), (stored.outputs, stored.inputs))
        # Despite its name, weight_scale_inv is a multiplier.
        suffix = "weight_scale" if stored.has("weight_scale") else "weight_scale_inv"
        if self.block:
            weight = stored.block_fp8(codes, suffix)
        else:
            weight = QuantizedWeight("fp8", codes, stored.row_scales(suffix))
        name = "activation_scale" if stored.has("activation_scale") else "input_scale"
        scale = stored.positive(name) if self.static else None
        return Projection(weight, compute="fp8", input_scale=scale)


class ModelOpt:
    def __init__(self, settings: Settings) -> None:
        algorithms = "nvfp4", "w4a16_nvfp4", "fp8", "fp8_per_channel_per_token", "mixed_precision"
        settings.choose("quant_algo", algorithms)

    def read(self, stored: Stored) -> Projection:
        scale = stored.positive("input_scale") if stored.has("input_scale") else None
        shape = stored.outputs, stored.inputs
        if stored.tensors.shape(f"{stored.stem}.weight") != shape:
            global_scale = stored.positive("weight_scale_2")
            return Projection(stored.fp4("nvfp4", "weight", "weight_scale", global_scale))
        codes = stored.read("weight", (E4M3,), shape)
        weight = QuantizedWeight("fp8", codes, stored.row_scales("weight_scale"))
        return Projection(weight, compute="fp8", input_scale=scale)


METHODS: dict[str, Callable[[Settings], Method | None]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "modelopt": ModelOpt,
    "mxfp4": lambda _: None,  # gpt-oss quantizes only its stacked experts.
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
    if not name:  # Older separate files name no method, so a field's name gives it away.
        hints = {"quant_algo": "modelopt", "zero_point": "awq", "desc_act": "gptq"}
        name = next((method for key, method in hints.items() if key in merged), "")
    if name not in METHODS:
        settings.fail(
            f"quant_method is {merged.get('quant_method')!r}, which Turnout does not read; use a "
            f"16-bit checkpoint or one of {', '.join(METHODS)}"
        )
    return name, METHODS[name](settings)


def is_quantized(stored: Stored) -> bool:
    return any(map(stored.has, _SIGNS))


def read_projection(method: Method | None, stored: Stored) -> Projection:
    if not is_quantized(stored):
        weight = stored.read("weight", (), (stored.outputs, stored.inputs))
        if weight.dtype in (E4M3, torch.int8) and method is not None:
            return method.read(stored)  # It raises, and names the missing scale.
        if weight.dtype not in FLOAT_TYPES:
            stored.fail("weight", f"has type {weight.dtype} but no scales; quantize it again")
        return Projection(weight)
    if method is None:
        stored.fail(
            next(filter(stored.has, _SIGNS)),
            "belongs to a quantized weight, but the config does not say how; restore "
            "quantization_config in config.json",
        )
    return method.read(stored)
