"""Loading the package and its binary, and the private hooks."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import turnout
from turnout import _native

ROOT = Path(__file__).parents[2]


def run_python(program):
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_one_version():
    assert f'version = "{turnout.__version__}"' in (ROOT / "pyproject.toml").read_text()
    assert f"turnout VERSION {turnout.__version__} " in (ROOT / "CMakeLists.txt").read_text()


def undocumented(names, manual):
    """Those that no code block and no `span` has. In prose, "plan" or "route" is only a word."""
    code = " ".join(match[0] for match in re.finditer(r"```.*?```|`[^`]+`", manual, re.DOTALL))
    code = re.sub(r"(#|//) .*|`[\w/]+\.(h|md)`", "", code)
    return [name for name in names if not re.search(rf"\b{name}\b", code)]


def test_a_name_counts_only_as_code():
    manual = "A plan, `plan.h`, `route(x)`.\n```python\nMoE(x)  # linear\n```\nlinear `y`"
    assert undocumented(["plan", "route", "MoE", "linear"], manual) == ["plan", "linear"]


def test_every_public_name_is_documented():
    python_part = (ROOT / "docs/api.md").read_text().partition("\n## C++")[0]
    assert not undocumented(turnout.__all__ + turnout.compat.__all__, python_part)


def test_the_tile_manual_has_every_python_name():
    assert not undocumented(turnout.tile.__all__, (ROOT / "docs/tile.md").read_text())


def test_import_needs_no_extra():
    run_python("""
import sys
sys.modules["tinygrad"] = sys.modules["cuda.bindings"] = None
import turnout
assert turnout.tile.compile and turnout.include_dir()
""")


def test_import_and_cpu_work_never_ask_about_cuda():
    run_python("""
import torch
def forbidden(): raise SystemExit("asked about CUDA")
torch.cuda.is_available = torch.cuda._lazy_init = forbidden
import turnout
turnout.linear(torch.ones(1, 2), turnout.prepack(torch.ones(3, 2)))
""")


@pytest.mark.gpu
def test_a_forked_child_can_use_the_gpu():
    run_python("""
import os, torch, turnout
torch.set_num_threads(1)
turnout.route(torch.ones(1, 2), 1)
if os.fork() == 0:
    os._exit(turnout.route(torch.tensor([0.0, 1.0], device="cuda"), 1)[0].item() + 6)
assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
""")


def test_tuning_nests_and_is_checked():
    best = _native.describe("cpu")
    with _native.tuning("cpu_isa=portable"):
        with _native.tuning(""):
            assert _native.describe("cpu") == best
        for text, message in (("up.size=1", "no setting"), ("up.width=wide", "whole number")):
            with pytest.raises(ValueError, match=message), _native.tuning(text):
                pass
        assert "using portable" in _native.describe("cpu")
    assert _native.describe("cpu") == best


def test_two_builds_load_side_by_side(tmp_path):
    shutil.copy(_native._default_path(), tmp_path)
    with _native.tuning("cpu_isa=no_such_set"):
        with _native.use_library(tmp_path):
            assert "using" in _native.describe("cpu")
        with pytest.raises((ValueError, RuntimeError), match="no_such_set"):
            _native.describe("cpu")
