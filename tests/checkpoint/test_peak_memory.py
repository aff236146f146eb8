"""Loading takes the packed size and at most one more layer in 16 bits."""

import json
import subprocess
import sys

import pytest
import torch
from kit import folders, formats
from kit.models import tiny_model

EXPERTS, HIDDEN, INNER = 64, 256, 128
LAYER_BYTES = 3 * EXPERTS * HIDDEN * INNER * 2

PROGRAM = """
import ctypes, gc, json, re, sys, turnout

def resident(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

for folder, quantize in json.loads(sys.argv[1]):
    model = None
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # Resets the peak.
    before = resident("VmRSS")
    model = turnout.from_pretrained(folder, quantize)
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    print(size, resident("VmHWM") - before)
"""


def repeated(folder, config, tensors, layers):
    copies = {
        name.replace("layers.0.", f"layers.{layer}."): tensor
        for name, tensor in tensors.items()
        for layer in range(layers)
    }
    return str(folders.write(folder, config | {"num_hidden_layers": layers}, copies))


def test_peak_memory_while_loading(tmp_path):
    try:
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")
    except OSError:
        pytest.skip("this kernel cannot reset a process's peak memory")
    shape = {"hidden_size": HIDDEN, "num_hidden_layers": 1}
    apart = tiny_model(**shape, num_experts=EXPERTS, moe_intermediate_size=INNER)
    stacked = tiny_model("granitemoe", **shape, num_local_experts=EXPERTS, intermediate_size=INNER)
    apart.to(torch.bfloat16).save_pretrained(tmp_path / "apart")
    stacked.to(torch.bfloat16).save_pretrained(tmp_path / "stacked")
    gptq = folders.quantized(tmp_path / "apart", *formats.gptq())[:2]
    loads = []
    for layers in (1, 10):
        floats = repeated(tmp_path / f"bf16-{layers}", *folders.read(tmp_path / "stacked"), layers)
        loads += [(repeated(tmp_path / f"gptq-{layers}", *gptq, layers), None)]
        loads += [(floats, None), (floats, "int4")]
    # The first round pays for imports.
    command = [sys.executable, "-c", PROGRAM, json.dumps(loads[:3] + loads)]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    for (folder, quantize), line in zip(loads, lines[3:], strict=True):
        size, peak = map(int, line.split())
        print(f"{folder[-7:]}, {quantize}: {size / 1e6:.1f} MB packed, {peak / 1e6:.1f} MB at peak")
        assert size / 2 < peak <= size + LAYER_BYTES
