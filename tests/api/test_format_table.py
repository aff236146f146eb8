"""The format table as Python reads it, against what the documentation promises."""

import subprocess
import sys

import pytest
import torch
from support.blocks import TYPES

import turnout
from turnout._weights.quantized import format_table, gguf_formats, quantized_formats

E4M3, U8, F32 = torch.float8_e4m3fn, torch.uint8, torch.float32

# For a weight [2, 200, 333] with the default group size: the type and last two sizes of the codes
# and of the scales, and for each 8-bit compute type the inputs that share an activation scale.
DOCUMENTED = {
    "int4": ((U8, 200, 167), (F32, 200, 3), {"int8": 0, "fp8": 0, "int8_group": 32}),
    "int8": ((torch.int8, 200, 333), (F32, 200, 1), {"int8": 0, "int8_group": 32}),
    "fp8": ((E4M3, 200, 333), (F32, 200, 1), {"fp8": 0}),
    "fp8_block": ((E4M3, 200, 333), (F32, 2, 3), {"fp8": 128}),
    "mxfp4": ((U8, 200, 167), (U8, 200, 11), {"int8_group": 32}),
    "nvfp4": ((U8, 200, 167), (E4M3, 200, 21), {}),
}


def test_the_table_has_the_documented_formats():
    assert list(gguf_formats()) == list(TYPES)
    blocks = [row.name for row in gguf_formats().values()]
    assert list(format_table()) == ["float32", "bfloat16", "float16", *DOCUMENTED, *blocks]
    assert list(quantized_formats()) == list(DOCUMENTED)


@pytest.mark.parametrize("name", DOCUMENTED)
def test_a_row_gives_the_documented_tensors_and_compute_types(name):
    codes, scales, groups = DOCUMENTED[name]
    weight = turnout.quantize(torch.randn(2, 200, 333), name)
    assert (weight.codes.dtype, *weight.codes.shape[1:]) == codes
    assert (weight.scales.dtype, *weight.scales.shape[1:]) == scales
    assert (weight.global_scales is not None) == (name == "nvfp4")
    computes = format_table()[name].computes
    assert {compute: row.group for compute, row in computes.items() if compute} == groups
    for compute in ("int8", "fp8", "int8_group"):
        if compute in groups:
            assert turnout.prepack(weight, compute).compute == compute
        else:
            with pytest.raises(ValueError, match="supported pairs"):
                turnout.prepack(weight, compute)


def test_torch_compile_reads_the_table_as_a_constant():
    weight = turnout.quantize(torch.randn(8, 64), "mxfp4")
    scaled = torch.compile(lambda x: x * weight.dequantize(), backend="eager", fullgraph=True)
    assert torch.equal(scaled(torch.tensor(2.0)), 2 * weight.dequantize())


def test_importing_the_package_and_its_commands_does_not_open_the_library(tmp_path, monkeypatch):
    monkeypatch.setenv("TURNOUT_LIBRARY_DIR", str(tmp_path))
    program = (
        "import turnout._cli, torch; print('imported'); turnout.quantize(torch.ones(2, 2), 'fp8')"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "imported\n"
    assert "compiled part must be built" in result.stderr
