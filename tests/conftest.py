"""Runs one table of cases on every back end. Select with -m cpu, -m emulated or -m gpu."""

import os
import sys
from pathlib import Path

import pytest
import torch

sys.path.insert(0, str(Path(__file__).parent))
pytest.register_assert_rewrite("support")

from support.backend import Backend, cpu_instruction_sets, runs_hopper, why_no_gpu  # noqa: E402
from support.runner import Runner  # noqa: E402

from turnout import _native  # noqa: E402

MARKERS = (
    "cpu: runs on the CPU back end, once for each instruction set",
    "emulated: runs the CUDA kernels on the host, as on Hopper and as on Ada",
    "gpu: needs a GPU",
    "hopper: on a GPU, real or emulated, needs the kernels or the tile layer for Hopper",
    "large: needs the memory and speed of an H100",
    "sanitize: a quick subset that launches every kernel, for compute-sanitizer",
    "backends(*kinds): gives the `backend` fixture only these of cpu, emulated and gpu",
)


def pytest_addoption(parser):
    parser.addoption("--real-layer", type=Path, help="a file from examples/real_layer.py --save")
    parser.addoption("--runner", help="with -m cpu: a command that starts tests/cpu/runner.cpp")
    parser.addoption(
        "--no-guards",
        action="store_true",
        help="allocate buffers at their exact size, so that a sanitizer sees stray reads",
    )


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    if command := config.getoption("--runner"):
        _native.library = Runner(command)
        config.add_cleanup(_native.library.close)
    # The cases are small, and parallel workers that each took every core would only wait.
    torch.set_num_threads(
        min(torch.get_num_threads(), 2 if "PYTEST_XDIST_WORKER" in os.environ else 4)
    )


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    marker = metafunc.definition.get_closest_marker("backends")
    choices = [("cpu", isa) for isa in cpu_instruction_sets()]
    choices += [("emulated", ""), ("emulated", "ada"), ("gpu", "")]
    if metafunc.definition.get_closest_marker("hopper"):
        choices.remove(("emulated", "ada"))
    params = [
        pytest.param((kind, isa), id=f"{kind}-{isa}".strip("-"), marks=getattr(pytest.mark, kind))
        for kind, isa in choices
        if marker is None or kind in marker.args
    ]
    metafunc.parametrize("backend", params, indirect=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and why_no_gpu():
        pytest.skip(why_no_gpu())
    if item.get_closest_marker("gpu") and item.get_closest_marker("hopper") and not runs_hopper():
        pytest.skip("this GPU does not run Hopper's kernels")
    if item.get_closest_marker("large") and torch.cuda.mem_get_info()[1] < 70e9:
        pytest.skip("the GPU has less than 70 GB of memory")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except ValueError as refusal:
        if item.get_closest_marker("gpu") and "FP8 products need" in str(refusal):
            assert not _native.has_fp8("cuda")
            pytest.skip("this GPU has no FP8 products")
        raise


@pytest.fixture
def backend(request):
    """One back end, with guarded buffers. Random numbers start from the same seed in every test."""
    torch.manual_seed(0)
    guard_bytes = 0 if request.config.getoption("--no-guards") else 1024
    with Backend(*request.param, guard_bytes).active() as chosen:
        yield chosen
