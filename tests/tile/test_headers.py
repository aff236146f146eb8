"""The headers: as they are installed, each on its own, and under nvcc."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import turnout
from turnout.tile import _headers, _nvrtc

pytestmark = pytest.mark.hopper
ROOT = Path(__file__).parents[2]
LAYER = ROOT / "include/turnout/tile"
NVCC = shutil.which("nvcc") or shutil.which("nvcc", path=f"{os.environ.get('CUDA_HOME')}/bin")


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.mark.parametrize("name", sorted({h.name for h in LAYER.glob("*.h")} - {"describe.h"}))
def test_nvrtc_takes_each_header_alone_with_no_other_option(name):
    pytest.importorskip("cuda.bindings.nvrtc")
    source = f"""#include "turnout/tile/{name}"
#include "turnout/tile/detail/signature.h"
__global__ void nothing() {{}}"""
    options = ["--std=c++20", f"-I{turnout.include_dir()}"]
    assert _nvrtc.build(source, "alone.cu", "nothing", options).log == ""


@pytest.mark.skipif(not shutil.which("cmake"), reason="cmake is not on PATH")
def test_a_wheel_has_the_headers_where_include_dir_looks(tmp_path, monkeypatch):
    build, package = tmp_path / "build", tmp_path / "site/turnout"
    run("cmake", "-S", ROOT, "-B", build, "-DSKBUILD=2", "-DTURNOUT_CUDA=OFF")
    run("cmake", "--install", build, "--prefix", package.parent)
    monkeypatch.setattr(_headers, "__file__", str(package / "tile/_headers.py"))
    monkeypatch.setattr(sys.modules["turnout"], "__path__", [str(package)])
    installed = Path(turnout.include_dir())
    assert installed == package / "include"
    for header in LAYER.rglob("*.h"):
        text = (installed / header.relative_to(ROOT / "include")).read_text()
        assert all((installed / name).is_file() for name in re.findall(r'#include "(.*)"', text))


@pytest.fixture(scope="module")
def nvcc():
    if not NVCC:
        pytest.skip("nvcc is not on PATH or under CUDA_HOME")
    target = "-gencode=arch=compute_90a,code=sm_90a"
    flags = "-std=c++20", target, f"-I{turnout.include_dir()}", "-Xptxas=--warn-on-spills"
    return lambda file, *more: run(NVCC, *flags, ROOT / "examples/tile" / file, *more)


@pytest.mark.parametrize("file", ["matmul.cu", "grouped_epilogue.cu", "from_cpp.cu"])
def test_nvcc_compiles_the_examples_in_silence(nvcc, tmp_path, file):
    assert nvcc(file, "-c", "-o", tmp_path / "example.o") == ""


@pytest.mark.gpu
def test_a_cpp_program_describes_and_launches(nvcc, tmp_path):
    nvcc("from_cpp.cu", "-o", tmp_path / "program")
    assert run(tmp_path / "program") == "0 of 40000 are wrong\n"
