"""These tests need the real vLLM: `make test-vllm`. They run on loopback, and most on the CPU."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
from support.ranks import Ranks

sys.path[:0] = str(Path(__file__).parent), str(Path(__file__).parents[1] / "checkpoint")
pytest.register_assert_rewrite("serving")

ON_THE_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",  # Also keeps Triton, which the CPU platform insists on.
}
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
}
PRELOAD = ("vllm.engine.arg_utils", "vllm.model_executor.model_loader")


@pytest.fixture(scope="session")
def environment(tmp_path_factory):
    # This folder's own name would count as a namespace package, which has no origin.
    if getattr(find_spec("vllm"), "origin", None) is None:
        pytest.skip("vLLM is not installed; run make test-vllm")
    return {"VLLM_CACHE_ROOT": str(tmp_path_factory.mktemp("cache"))} | os.environ | ENVIRONMENT


@pytest.fixture(scope="session")
def ranks(environment, tmp_path_factory):
    """vLLM keeps global state, so it is imported only in these processes."""
    pool = Ranks(tmp_path_factory.mktemp("ranks"), PRELOAD)
    with mock.patch.dict(os.environ, environment | ON_THE_CPU):
        pool._start(1)  # Later ranks are forks of the server that this starts.
    yield pool
    pool.stop()
