"""The audit in `make wheel`, on a wheel that holds the installed binding."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest

from turnout import _native

MAKEFILE = Path(__file__).parents[2] / "Makefile"
TAG = f"py3-none-linux_{platform.machine()}"
pytest.importorskip("auditwheel")
pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="make is not on PATH")


def audit(folder, *settings):
    """Returns make's result, and the wheels that it left in dist/."""
    (plain := folder / "build/wheel/plain").mkdir(parents=True)
    files = {
        "turnout/libturnout_ffi.so": _native._default_path().read_bytes(),
        "turnout-0.dist-info/METADATA": "Metadata-Version: 2.1\nName: turnout\nVersion: 0\n",
        "turnout-0.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {TAG}\n",
    }
    record = "turnout-0.dist-info/RECORD"
    files[record] = "".join(f"{name},,\n" for name in (*files, record))
    with ZipFile(plain / f"turnout-0-{TAG}.whl", "w") as wheel:
        for name, content in files.items():
            wheel.writestr(name, content)
    command = ["make", "-f", MAKEFILE, "--old-file=plain-wheel", "wheel", *settings]
    command.append(f"BIN={Path(sys.executable).parent}")
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return result, list(folder.glob("dist/*"))


def test_the_wheel_is_manylinux_and_brings_no_second_openmp(tmp_path):
    result, wheels = audit(tmp_path)
    assert result.returncode == 0, result.stderr
    (wheel,) = wheels
    assert "-py3-none-manylinux" in wheel.name
    libraries = [name for name in ZipFile(wheel).namelist() if ".so" in name]
    assert libraries == ["turnout/libturnout_ffi.so"]


def test_a_wheel_over_the_limit_is_refused(tmp_path):
    result, wheels = audit(tmp_path, "WHEEL_BYTES_LIMIT=1000")
    assert result.returncode != 0 and "must stay under 1000" in result.stderr
    assert not wheels
