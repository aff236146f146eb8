"""What surrounds the shader: its documented interface, imports, the example and the benchmark."""

import os
import re
import runpy
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from turnout import vulkan
from turnout.vulkan import _plan

ROOT = Path(__file__).parents[2]

# From the SPIR-V specification.
OP_NAME, OP_CAPABILITY, OP_DECORATE = 5, 17, 71
CAPABILITY_SHADER, DECORATION_BINDING, DECORATION_SET = 1, 33, 34


def instructions(spirv):
    words, at = struct.unpack(f"<{len(spirv) // 4}I", spirv), 5
    while at < len(words):
        length, opcode = divmod(words[at], 1 << 16)
        yield opcode, words[at + 1 : at + length]
        at += length


def test_the_spirv_has_the_documented_bindings_and_needs_no_feature(device, tmp_path):
    options = {"dump_intermediates": True, "dump_intermediates_prefix": f"{tmp_path}/"}
    session = device.create_slang_session(options)
    for name in ("count", "scan", "place"):
        device.create_compute_pipeline(session.load_program(str(vulkan.shader_path()), [name]))
    bindings, capabilities, sets = set(), set(), set()
    for path in tmp_path.glob("*.spv"):
        names = {}
        for opcode, operands in instructions(path.read_bytes()):
            if opcode == OP_CAPABILITY:
                capabilities.add(operands[0])
            elif opcode == OP_NAME:
                text = struct.pack(f"<{len(operands) - 1}I", *operands[1:])
                names[operands[0]] = text.rstrip(b"\0").decode()
            elif opcode == OP_DECORATE and operands[1] == DECORATION_BINDING:
                bindings.add((str(operands[2]), names[operands[0]]))
            elif opcode == OP_DECORATE and operands[1] == DECORATION_SET:
                sets.add(operands[2])
    table = (ROOT / "docs/vulkan.md").read_text().split("| Binding |")[1].split("\n\n")[0]
    assert bindings == set(re.findall(r"^\| (\d) \| `(\w+)` \|", table, re.MULTILINE))
    assert (len(bindings), sets, capabilities) == (8, {0}, {CAPABILITY_SHADER})


def test_slangpy_is_imported_late_and_whatever_is_missing_is_named(tmp_path):
    pytest.importorskip("slangpy")
    program = """
import sys, torch, turnout.vulkan
assert "slangpy" not in sys.modules
sys.modules["slangpy"] = None
for error in (ImportError, RuntimeError):
    try:
        turnout.vulkan.plan(torch.tensor([[0]]), 1)
    except error as failure:
        print(failure)
    del sys.modules["slangpy"]
"""
    no_driver = dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], f"{tmp_path}/none.json")
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, env=os.environ | no_driver, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "pip install 'turnout[vulkan]'" in result.stdout
    assert "mesa-vulkan-drivers" in result.stdout


@pytest.mark.parametrize(
    ("need", "name"),
    [("_THREADS", "threads in a workgroup"), ("_STORAGE_BUFFERS", "storage buffers")],
)
def test_a_device_below_the_shaders_needs_is_refused(device, monkeypatch, need, name):
    monkeypatch.setattr(_plan, need, 2**32)
    monkeypatch.setattr(_plan, "_compiled", {})
    with pytest.raises(RuntimeError, match=rf"allows \d+ {name}, and the plan's shader needs"):
        vulkan.plan(torch.tensor([[0]]), 1)


def test_example(device, capsys):
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(str(ROOT / "examples/vulkan_gather.py"), run_name="__main__")
    assert not ended.value.code and "1200 of 1200 rows" in capsys.readouterr().out
