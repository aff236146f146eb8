"""GPTQ and AWQ, which keep integer codes in `qweight`, input-major."""

from __future__ import annotations

import torch
from torch import Tensor

from turnout._base.arguments import FLOAT_TYPES
from turnout._checkpoint.patterns import Patterns
from turnout._checkpoint.settings import Settings
from turnout._checkpoint.stored import Stored, ceil_div, unpack_words
from turnout._model.projection import Projection

WORDS = (torch.int32,)
BITS, GROUP_SIZE = "bits w_bit wbits", "group_size q_group_size"


class Gptq:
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
