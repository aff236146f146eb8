import gzip
import io
import pickle
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

FORMAT_1 = Path(__file__).parent / "format-1"


class Unpickler(pickle.Unpickler):
    """Stands in for classes that transformers has moved since. Turnout's own must all be found."""

    def find_class(self, module, name):
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):
            if not module.startswith("transformers."):
                raise
            return type(name, (torch.nn.Module,), {})


@pytest.fixture(scope="session")
def stored():
    """Gives a file's cases by name."""

    @cache
    def read(name):
        data = io.BytesIO(gzip.decompress((FORMAT_1 / f"{name}.pt.gz").read_bytes()))
        unpickling = SimpleNamespace(__name__="pickle", Unpickler=Unpickler, load=pickle.load)
        return torch.load(data, pickle_module=unpickling, weights_only=False)

    return read


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield
