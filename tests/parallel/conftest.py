import sys
from pathlib import Path

import pytest
from support.ranks import Ranks

sys.path.insert(0, str(Path(__file__).parents[1] / "checkpoint"))


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    pool = Ranks(tmp_path_factory.mktemp("ranks"))
    yield pool
    pool.stop()
