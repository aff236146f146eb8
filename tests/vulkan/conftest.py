import pytest
import torch

from turnout.vulkan._plan import default_device


@pytest.fixture
def device():
    torch.manual_seed(0)
    try:
        return default_device()
    except (ImportError, RuntimeError) as failure:
        pytest.skip(str(failure))
