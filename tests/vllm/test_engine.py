"""`vllm serve` on a GPU and on loopback, beside transformers in float32."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress

import pytest
import torch
from serving import write_model

pytest.importorskip("transformers", reason="the checkpoints are written with transformers")
from kit import models

pytestmark = pytest.mark.gpu

PROMPTS = torch.randint(1, 256, (5, 12), generator=torch.Generator().manual_seed(0)).tolist()
_LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    def __init__(self, port):
        self.port = port

    def ask(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        url, headers = f"http://127.0.0.1:{self.port}/{path}", {"Content-Type": "application/json"}
        with _LOCAL.open(urllib.request.Request(url, data, headers), timeout=120) as answer:
            return json.loads(answer.read() or "null")

    def complete(self, prompts):
        """The new tokens of each prompt, and their log-probabilities."""
        request = {"prompt": prompts, "max_tokens": 16, "temperature": 0, "logprobs": 0}
        choices = self.ask("v1/completions", request | {"return_token_ids": True})["choices"]
        return [(each["token_ids"], each["logprobs"]["token_logprobs"]) for each in choices]

    def error(self, folder):
        """The median distance of a log-probability. A few tokens take another expert in 16 bits."""
        tokens, scores = zip(*self.complete(PROMPTS), strict=True)
        ids = torch.cat((torch.tensor(PROMPTS), torch.tensor(tokens)), 1)
        with torch.no_grad():
            table = models.stock(folder / "floats", dtype=torch.float32)(ids).logits.log_softmax(-1)
        expected = table[:, 11:-1].gather(2, ids[:, 12:, None])[..., 0]
        return (torch.tensor(scores) - expected).abs().median()

    def reload(self, folder):
        path = {"weights_path": str(folder / "model")}
        self.ask("collective_rpc", {"method": "reload_weights", "kwargs": path})


@pytest.fixture
def serve(environment, tmp_path):
    @contextmanager
    def serve(folder, *options, **variables):
        models.tiny_tokenizer().save_pretrained(folder / "model")
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            server = Server(free.getsockname()[1])
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder / "model"]
        command += ["--quantization=turnout", "--host=127.0.0.1", f"--port={server.port}"]
        command += ["--max-model-len=64", "--max-num-seqs=8", "--no-enable-prefix-caching"]
        command += ["--gpu-memory-utilization=0.02", "--kv-cache-memory-bytes=16M", *options]
        variables = environment | {"VLLM_SERVER_DEV_MODE": "1"} | variables
        process = subprocess.Popen(command, env=variables, start_new_session=True)
        try:
            for _ in range(1200):
                assert process.poll() is None, "the server has ended"
                with suppress(OSError):
                    server.ask("health")
                    break
                time.sleep(0.5)
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    return serve


def two_models(tmp_path, format):
    """With grouped routing, its bias and a shared expert."""
    return (write_model(tmp_path / str(n), "glm4_moe", format, seed=n) for n in (0, 1))


CLOSE = 0.03  # The two models are a hundred times as far apart.


def test_serving_reloading_and_sleeping(serve, tmp_path):
    first, second = two_models(tmp_path, "int4")
    with serve(first, "--enable-sleep-mode") as server:
        assert server.error(first) < CLOSE < 1 < server.error(second)
        server.reload(second)
        assert server.error(second) < CLOSE
        server.ask("sleep?level=1", {})
        server.ask("wake_up", {})
        assert server.error(second) < CLOSE
        server.ask("sleep?level=2", {})
        server.ask("wake_up", {})
        server.reload(first)
        assert server.error(first) < CLOSE


def test_dummy_weights_and_a_direct_reload(serve, tmp_path):
    folder = write_model(tmp_path, "glm4_moe", "int4")
    with serve(folder, "--load-format=dummy", "-cc.mode=0", VLLM_RELOAD_MODE="direct") as server:
        assert server.error(folder) > 10 * CLOSE
        overrides = {"overrides": {"load_config": {"load_format": "auto"}}}
        server.ask("collective_rpc", {"method": "update_config", "kwargs": overrides})
        server.reload(folder)
        assert server.error(folder) < CLOSE


# With the second, the experts do not have the size that the config implies.
@pytest.mark.parametrize("quantized", [None, r".*\.experts\.[0-4]\."])
def test_offloading(serve, tmp_path, quantized):
    """The shared expert stays vLLM's here, and runs on its second stream."""
    folder = write_model(tmp_path, "glm4_moe", "int4", quantized)
    with serve(folder, "--cpu-offload-gb=1", "-cc.mode=0") as server:
        assert server.error(folder) < CLOSE


def test_batch_invariance(serve, tmp_path):
    folder = write_model(tmp_path, "glm4_moe", "int4")
    with serve(folder, "-cc.mode=0", VLLM_BATCH_INVARIANT="1") as server:
        assert server.complete(PROMPTS) == [server.complete([each])[0] for each in PROMPTS]
        assert server.error(folder) < CLOSE
