"""A GPU unpacks what the CPU has packed."""

from dataclasses import replace

import pytest
import torch
from support.blocks import each_type, random_gguf
from support.offload import assert_unpacks
from support.weights import FLOAT, PAIRS, VARIANTS, Format, each_format, random_weight

pytestmark = [pytest.mark.backends("emulated", "gpu"), pytest.mark.sanitize]

FORMATS = {
    replace(format, compute=format.compute and "int8")
    if format.name == "int4"
    else replace(format, compute=None)
    for format in (*PAIRS, *VARIANTS, Format("int4", "int8_group", 128))
    if not format.per_tensor
} | {Format("mxfp4", "int8_group")}


@each_format(sorted(FORMATS, key=str))
def test_each_format(backend, format):
    for dtype in (torch.bfloat16, torch.float16)[: 1 + (format == FLOAT)]:
        whole = [random_weight(format, (2, 64, 256), dtype) for _ in range(2)]
        assert_unpacks(backend, whole, format.compute)
        assert_unpacks(backend, [random_weight(format, (2, 133, 294), dtype)], format.compute)


@each_type
def test_each_gguf_type(backend, type):
    inputs = 512 if "_K" in type or "XS" in type else 320
    assert_unpacks(backend, [random_gguf(type, (2, 70, inputs))], "int8_group")


def test_a_gate_of_another_gguf_type(backend):
    assert_unpacks(backend, [random_gguf(type, (2, 40, 256)) for type in ("Q6_K", "Q4_K")], None)
