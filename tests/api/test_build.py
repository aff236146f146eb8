"""Which kernels a source build compiles, and what it says when it leaves them out."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(not shutil.which("cmake"), reason="cmake is not on PATH")


def configure(folder, choice, gpus, arch_list):
    """Returns CMake's output and the compiler's commands, where nvidia-smi prints `gpus`."""
    program = folder / "nvidia-smi"
    program.write_text(f"#!/bin/sh\nprintf '{gpus}'\n")
    program.chmod(0o755)
    changes = {"PATH": f"{folder}:{os.environ['PATH']}", "TORCH_CUDA_ARCH_LIST": arch_list}
    options = [f"-DTURNOUT_CUDA={choice}", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"]
    command = ["cmake", "-S", ROOT, "-B", folder / "build", *options]
    output = subprocess.check_output(command, env=os.environ | changes, text=True)
    return output, (folder / "build/compile_commands.json").read_text()


@pytest.mark.parametrize(
    ("choice", "gpus", "arch_list", "reason"),
    [
        ("AUTO", "", "", "nvidia-smi listed no GPU of compute capability 8.0"),
        ("AUTO", "7.5\\n6.1\\n", "", "nvidia-smi listed no GPU of compute capability 8.0"),
        ("AUTO", "9.0\\n", "7.0;7.5+PTX", "TORCH_CUDA_ARCH_LIST listed no GPU"),
        ("OFF", "9.0\\n", "9.0", "TURNOUT_CUDA was OFF"),
    ],
)
def test_kernels_that_nobody_wants_are_left_out(tmp_path, choice, gpus, arch_list, reason):
    output, commands = configure(tmp_path, choice, gpus, arch_list)
    assert f"CPU only, because {reason}" in output
    assert reason in commands  # For the error that a GPU tensor then gets.
    assert "src/cuda" not in commands


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on PATH")
@pytest.mark.parametrize(
    ("choice", "gpus", "arch_list", "sm80", "sm90"),
    [
        ("AUTO", "7.5\\n8.6\\n8.6\\n", "", ["80,sm_86"], []),
        ("AUTO", "8.0\\n", "9.0a+PTX", [], ["90a,sm_90a"]),
        ("ON", "", "Hopper;8.9+PTX", ["89,sm_89", "89,compute_89"], ["90a,sm_90a"]),
        (
            "ON",
            "9.0\\n",
            "",
            ["80,sm_80", "80,sm_86", "89,sm_89", "90,sm_100", "90,sm_120", "90,compute_90"],
            ["90a,sm_90a"],
        ),
    ],
)
def test_kernels_that_are_wanted_are_compiled(tmp_path, choice, gpus, arch_list, sm80, sm90):
    output, commands = configure(tmp_path, choice, gpus, arch_list)
    assert "CPU only" not in output

    def targets(file):
        found = [each["command"] for each in json.loads(commands) if each["file"].endswith(file)]
        pairs = re.findall(r"arch=compute_(\w+),code=(\w+)", "".join(found))
        return [",".join(pair) for pair in pairs]

    assert targets("sm80/instances/int4.cu") == sm80
    assert targets("sm90/instances/int4.cu") == sm90
    assert targets("router.cu") == sm80 + sm90
