"""The emulated build's programs."""

import subprocess

import pytest
from support.backend import EMULATED_DIR


@pytest.fixture
def run_program():
    def run(name, *arguments, how_to_build="run make test-emulated"):
        if not (EMULATED_DIR / name).is_file():
            pytest.skip(f"{EMULATED_DIR} has no {name}; {how_to_build}")
        command = [EMULATED_DIR / name, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    return run
