"""One of vLLM's engines, stepped by hand in a process of its own."""

import gc
import itertools
import random
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from checkpoints import VOCABULARY
from vllm import LLM, SamplingParams
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model

CONTEXT = 64  # Of each request that decodes, at its start.
_LEAD_CYCLES = 10_000_000  # About 5 ms, in which the host can launch several layers.


def _prompt(tokens: int, seed: int) -> dict[str, list[int]]:
    return {"prompt_token_ids": random.Random(seed).choices(range(VOCABULARY), k=tokens)}


def _sampling(tokens: int, seed: int, **options: Any) -> Any:
    return SamplingParams(
        max_tokens=tokens, seed=seed, ignore_eos=True, detokenize=False, **options
    )


class Engine:
    """Times are in seconds. Engines that get the same calls get the same requests."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.llm = LLM(**options)
        self.engine = self.llm.llm_engine
        self.worker = self.engine.model_executor.driver_worker.worker
        self._numbers, self._running = itertools.count(), list[str]()

    def kernel(self) -> str:
        """The class that runs the experts."""
        methods = (
            getattr(each, "quant_method", None) for each in self.worker.get_model().modules()
        )
        kernels = (getattr(method, "moe_kernel", None) for method in methods)
        return type(next(filter(None, kernels)).fused_experts).__name__

    def _add(self, prompt_tokens: int, new_tokens: int) -> None:
        number = next(self._numbers)
        request = _prompt(prompt_tokens, number), _sampling(new_tokens, number)
        self._running.append(self.engine.add_request(str(number), *request))

    def begin(self, batch: int, steps: int) -> None:
        """Drops the running requests, and takes `batch` new ones past their prompts."""
        self.engine.abort_request(self._running, internal=True)
        self._running = []
        while self.engine.has_unfinished_requests():
            self.engine.step()
        for _ in range(batch):
            self._add(CONTEXT, steps + 16)
        answers = [self.engine.step() for _ in range(8 if batch else 0)]
        if batch and len(answers[-1]) != batch:
            raise RuntimeError(
                f"only {len(answers[-1])} of {batch} requests decode; pass more "
                "kv_cache_memory_bytes in --engine"
            )

    def decode(self, steps: int) -> list[float]:
        """The first two steps only fill the engine's pipeline again."""
        ends = []
        for _ in range(steps + 2):
            self.engine.step()
            ends.append(time.perf_counter())
        torch.accelerator.synchronize()
        return [end - start for start, end in itertools.pairwise(ends[1:])]

    def prefill(self, tokens: int, requests: int) -> list[float]:
        """From a request to its first token."""
        times = []
        for _ in range(requests):
            self._add(tokens, 1)
            start = time.perf_counter()
            while self.engine.has_unfinished_requests():
                self.engine.step()
            times.append(time.perf_counter() - start)
        return times

    @contextmanager
    def _events(self, lead_cycles: int) -> Iterator[list[list[Any]]]:
        """For each step, pairs of events. The GPU first spins, so that the host gets ahead."""
        steps: list[list[Any]] = []

        def timed(function: Callable[..., Any], is_first: bool) -> Callable[..., Any]:
            def call(work: Any, *args: Any, **kwargs: Any) -> Any:
                if is_first and not work.total_num_scheduled_tokens:
                    return function(work, *args, **kwargs)
                pair = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
                steps.extend([[]] * is_first)
                torch.cuda._sleep(lead_cycles if is_first else _LEAD_CYCLES // 2)
                pair[0].record()
                result = function(work, *args, **kwargs)
                pair[1].record()
                steps[-1].append(pair)
                return result

            return call

        with ExitStack() as stack:
            for name in ("execute_model", "sample_tokens"):
                call = timed(getattr(self.worker, name), name == "execute_model")
                stack.enter_context(patch.object(self.worker, name, call))
            yield steps
        torch.accelerator.synchronize()

    def on_gpu(self, method: str, *arguments: int) -> list[float]:
        """Calls `decode` or `prefill`, and gives the GPU's time for each step."""
        layers = self.worker.model_config.hf_text_config.num_hidden_layers
        with self._events(_LEAD_CYCLES * (layers if method == "prefill" else 1)) as steps:
            getattr(self, method)(*arguments)
        return [sum(start.elapsed_time(end) for start, end in pairs) / 1e3 for pairs in steps]

    def sample(self) -> tuple[list[list[int]], list[list[float]]]:
        """Some sequences, and the log-probability of each token but the first."""
        prompts = [_prompt(CONTEXT, seed) for seed in range(8)]
        sampling = [_sampling(CONTEXT, seed, logprobs=0, prompt_logprobs=0) for seed in range(8)]
        sequences, scores = [], []
        for answer in self.llm.generate(prompts, sampling, use_tqdm=False):
            ids = [*answer.prompt_token_ids, *answer.outputs[0].token_ids]
            tables = [*answer.prompt_logprobs[1:], *answer.outputs[0].logprobs]
            sequences.append(ids)
            scores.append([table[id].logprob for id, table in zip(ids[1:], tables, strict=True)])
        return sequences, scores

    def load(self) -> list[float]:
        """Builds and loads the model again, without a first load's imports and compilation."""
        config = self.worker.vllm_config
        with (
            patch.dict(config.compilation_config.static_forward_context, clear=True),
            patch.object(config.compilation_config, "static_all_moe_layers", []),
            set_current_vllm_config(config),
        ):
            start = time.perf_counter()
            get_model(vllm_config=config)
            torch.accelerator.synchronize()
            seconds = time.perf_counter() - start
        gc.collect()
        torch.accelerator.empty_cache()
        return [seconds]
