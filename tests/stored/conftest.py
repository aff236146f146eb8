import gzip
import io
import pickle
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

FORMAT_1 = Path(__file__).parent / "format-1"


class StandIn(torch.nn.Module):
    def __init__(self, *_):
        super().__init__()

    def __setstate__(self, state):
        super().__init__()
        vars(self).update(state if isinstance(state, dict) else {})

    def forward(self, *_, **__):
        pytest.skip(f"{type(self).__name__} was pickled, and its library no longer has it")


class Unpickler(pickle.Unpickler):
    """Stands in for classes that other libraries have moved. Turnout's own must all be found."""

    def find_class(self, module, name):
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):
            if module.partition(".")[0] in ("turnout", "torch"):
                raise
            return type(name, (StandIn,), {})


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
