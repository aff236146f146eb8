import sys
from functools import cache
from pathlib import Path

import pytest
import torch

sys.path.insert(0, str(Path(__file__).parent))
pytest.register_assert_rewrite("kit")


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives the folder of a family's tiny model, which tests must not change."""
    from kit.models import tiny_model, tiny_tokenizer

    @cache
    def save(family="qwen3_moe", dtype=torch.float32):
        folder = tmp_path_factory.mktemp(family)
        tiny_model(family).to(dtype).save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
        return folder

    return save


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `turnout`, and gives its status, its output and its messages."""
    from turnout._cli import main

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["turnout", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
