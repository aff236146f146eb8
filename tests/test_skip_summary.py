"""The lines with which `make test` ends."""

import subprocess
import sys
from pathlib import Path

CASES = """
import pytest

@pytest.mark.parametrize("number", range(14))
def test(number):
    if number:
        pytest.skip("no GPU" if number > 10 else f"reason {number}")
"""


def test_skips_are_counted_by_reason(tmp_path):
    (tmp_path / "test_cases.py").write_text(CASES)
    settings = Path(__file__).parents[1] / "pyproject.toml"
    command = sys.executable, "-m", "pytest", "-q", "-c", settings, "-p", "no:cacheprovider"
    run = subprocess.run([*command, tmp_path], capture_output=True, text=True, check=True)
    *_, heading, first, second, _, _, _, _, _, _, rest, total = run.stdout.splitlines()
    assert "skipped, by reason" in heading and "1 passed, 13 skipped" in total
    assert [first, second, rest] == [
        "     3  no GPU",
        "     1  reason 1",
        "     3  for 3 other reasons",
    ]
