"""The C++ library, installed and used through find_package, with no Python in the programs."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import turnout

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.skipif(not shutil.which("cmake"), reason="cmake is not on PATH")


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build(source, folder, *options):
    cache = ["-DCMAKE_CXX_COMPILER_LAUNCHER=ccache"] if shutil.which("ccache") else []
    run("cmake", "-S", source, "-B", folder, *cache, *options)
    run("cmake", "--build", folder, "--parallel", "2")


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder, installed = tmp_path_factory.mktemp("library"), tmp_path_factory.mktemp("prefix")
    build(ROOT, folder, "-DTURNOUT_CUDA=OFF", "-DTURNOUT_STRICT=ON")
    run("cmake", "--install", folder, "--prefix", installed)
    shutil.rmtree(folder)
    return installed


def test_example(prefix, tmp_path):
    build(ROOT / "examples/cpp", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    output = run(tmp_path / "layer")
    assert f"Turnout {turnout.__version__} on CPU" in output
    errors = [float(error) for error in re.findall(r"relative error (\S+)", output)]
    assert len(errors) == 5 and max(errors) < 1e-5


def test_views_pointers_and_enums(prefix, tmp_path):
    build(Path(__file__).parent / "cpp", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    run(tmp_path / "checks")


@pytest.mark.skipif(
    torch.version.cuda is not None and not shutil.which("nvcc"),
    reason="this torch is built with CUDA, so its CMake package needs nvcc on PATH",
)
def test_libtorch(prefix, tmp_path):
    packages = f"-DCMAKE_PREFIX_PATH={prefix};{torch.utils.cmake_prefix_path}"
    build(Path(__file__).parent / "libtorch", tmp_path, packages, "-DTORCH_CUDA_ARCH_LIST=9.0")
    run(tmp_path / "views")
    output = run(tmp_path / "example/torch_moe", "cpu")
    errors = {name: float(error) for name, error in re.findall(r"(\w+):.* off by (\S+),", output)}
    assert 0 < errors["BF16"] < 0.01 and 0.03 < errors["FP8"] < 0.08


def test_the_library_needs_no_python_and_exports_no_back_end(prefix):
    (library,) = prefix.rglob("libturnout.so")
    needed = re.findall(r"NEEDED.*\[(.*)\]", run("readelf", "--dynamic", library))
    assert any("libstdc++" in name for name in needed)
    assert not [name for name in needed if re.search("python|torch|tvm|cuda", name)]
    exported = run("nm", "--dynamic", "--defined-only", "--demangle", library)
    assert "turnout::run_moe" in exported and "turnout::run_layer" in exported
    assert not re.search(r"cpu_backend|set_tuning|CallCheck|CheckedLayer|turnout::cpu::", exported)
