"""Each wrapper of tile/ptx does what its contract says, emulated and on a GPU."""

import re
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent
WRAPPERS = FOLDER.parents[1] / "include/turnout/tile/ptx"


@pytest.mark.emulated
def test_emulated_wrappers_keep_their_contracts(run_program):
    probe = run_program("turnout_probe")
    assert probe.returncode == 0, probe.stdout + probe.stderr


@pytest.mark.emulated
def test_every_wrapper_is_probed():
    contracts = "".join(path.read_text() for path in WRAPPERS.glob("*.h"))
    wrappers = set(re.findall(r"^TURNOUT_DEVICE \S+ (\w+)\(", contracts, re.MULTILINE))
    assert len(wrappers) > 30
    probes = "".join(path.read_text() for path in (FOLDER / "probe").glob("*.cu"))
    assert not wrappers - set(re.findall(r"\b(?:ptx|detail)::(\w+)", probes))


@pytest.mark.gpu
@pytest.mark.hopper
def test_wrappers_give_the_same_bits_on_a_gpu(run_program):
    remedy = "build its target turnout_gpu_probe"
    on_gpu = run_program("turnout_probe_on_gpu", how_to_build=remedy)
    assert on_gpu.returncode == 0, on_gpu.stdout + on_gpu.stderr
    assert on_gpu.stdout == run_program("turnout_probe").stdout
