"""Times a model of Qwen3-30B-A3B's sizes with its experts in system memory.

python benchmarks/gpu/routes.py build/routes.pt
python benchmarks/gpu/offload.py build/routes.pt [--run decode --run cache] [--small]

The model is that of decode.py, at a batch of one. Its logits are compared with those of the same
model wholly on the GPU, and the command fails if they differ.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from decode import QWEN3_30B, SMALL, TOLERANCE, build, prompts
from routes import mapped
from torch import Tensor, nn

import turnout
from turnout._generation import fusing
from turnout._model import offloading
from turnout._offload import placement, worker
from turnout._offload.layer import Layer
from turnout._offload.schedule import Schedule
from turnout._offload.upload import BUFFER_BYTES

RUNS = ("decode", "cache", "prompt", "logits", "transformers")
SHORT = 96  # Tokens that suffice for a median.


def seconds(function: Callable[[], object], device: torch.device, rounds: int = 3) -> float:
    """The median, after one call that is not counted."""
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        function()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def cap(device: torch.device, gigabytes: float | None) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info(device)[1]
        torch.cuda.set_per_process_memory_fraction(gigabytes * 1e9 / total if gigabytes else 1.0)
        torch.cuda.reset_peak_memory_stats()


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.device = options, torch.empty(0, device=options.device).device
        self.fields = QWEN3_30B | (SMALL if options.small else {})
        self.model = model = build(self.fields, options.layers, self.device, packed=True)
        self.routed = [layer.mlp.experts for layer in model.model.layers]
        self.layers, self.wrong = list[Layer](), list[str]()
        first = self.routed[0].parts[0]
        (up, gate), (down,) = first._unpack("_up"), first._unpack("_down")
        host = turnout.Experts(up, down, gate, compute="int8_group", device="cpu")
        for shift, routed in enumerate(self.routed):  # Each layer has its experts in another order.
            own = copy.deepcopy(host)
            for each, name in itertools.product((own, routed.parts[0]), ("_up", "_down")):
                each._buffers[name] = each._buffers[name].roll(shift, 0)
            self.layers.append(Layer(own, self.device, None))
        fusing.fuse(model)
        self.ids, self.long = prompts(model, 1, 128), prompts(model, 1, options.prompt)
        self.expected = self._logits()
        with mock.patch.object(fusing, "_why_eager", lambda *_: "it is the control"):
            self.eager = self._logits()["decoding"]  # Other kernels, and so other rounding.
        self.whole_prompt = seconds(partial(model, self.long, logits_to_keep=1), self.device)
        self.whole_speed = self._decode()[0]

    def _offload(self, share: float | str, gigabytes: float | None) -> Schedule:
        """As `from_pretrained` does, with the layers that are already in system memory."""
        for routed, layer in zip(self.routed, self.layers, strict=True):
            routed.parts = nn.ModuleList([layer.host])
        cap(self.device, gigabytes)
        size = self.layers[0].host.nbytes
        activations = offloading.activation_bytes(self.model, self.fields["hidden_size"])
        room = placement.Room(
            placement.free_gpu_bytes(self.device), 1 << 50, activations, BUFFER_BYTES
        )
        where = placement.place(
            [placement.Size(size, size, True)] * len(self.layers), room, share, True
        )
        schedule = offloading.offload(self.routed, self.layers, where, torch.bfloat16)
        schedule.measure_streaming_rows(torch.bfloat16)
        return schedule

    def _peak(self) -> str:
        return placement.gb(torch.cuda.max_memory_reserved() if self.device.type == "cuda" else 0)

    def _decode(self, most: int | None = None) -> tuple[float, float]:
        """Tokens a second from the first new one, capture included, and the median step in ms."""
        times: list[float] = []

        def note(_: Tensor, scores: Tensor) -> Tensor:
            times.append(time.perf_counter())
            return scores

        for tokens in (4, min(self.options.tokens, most or self.options.tokens)):
            times.clear()
            self.model.generate(self.ids, max_new_tokens=tokens, logits_processor=[note])
        times[-1] = time.perf_counter()  # The last step was still under way.
        steps = [after - before for before, after in itertools.pairwise(times)]
        return len(steps) / sum(steps), 1e3 * statistics.median(steps)

    def _logits(self) -> dict[str, Tensor]:
        def scripted(ids: Tensor, scores: Tensor) -> Tensor:
            return scores.index_fill(1, self.ids[0, ids.shape[1] % 128, None], 1e4)

        options = {"output_logits": True, "return_dict_in_generate": True}
        steps = self.model.generate(
            self.ids, max_new_tokens=24, logits_processor=[scripted], **options
        )
        long = self.model(self.long, logits_to_keep=32).logits[0]
        return {"decoding": torch.cat(steps.logits).cpu(), "prompt": long.float().cpu()}

    def _cpu_alone(self, threads: int) -> float:
        """A step's experts in ms, less the cost of calling them from Python."""
        count, top_k = self.fields["num_experts"], self.fields["num_experts_per_tok"]
        x, weights = torch.randn(1, self.fields["hidden_size"]).bfloat16(), torch.rand(1, top_k)
        routes = itertools.cycle(torch.rand(997, 1, count).topk(top_k).indices)

        def step(x: Tensor, weights: Tensor, ids: Any) -> None:
            for layer in self.layers:
                layer.host(x, next(ids), weights, out_dtype=torch.float32)

        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        empty = x[:0], weights[:0], itertools.repeat(next(routes)[:0])
        times = [
            seconds(partial(step, *each), x.device, 30) for each in ((x, weights, routes), empty)
        ]
        torch.set_num_threads(before)
        return 1e3 * (times[0] - times[1])

    def decode(self) -> None:
        cpu = {n: self._cpu_alone(n) for n in (worker.thread_count(), torch.get_num_threads())}
        self._offload(1.0, self.options.cap)
        speed, step = self._decode()
        with mock.patch.object(Schedule, "_guess", lambda *_: None):
            unguessed = self._decode(SHORT)[1]
        with mock.patch.object(Schedule, "run", lambda _, layer, inputs, beside: inputs[0]):
            gpu = self._decode(SHORT)[1]
        alone = ", ".join(f"{ms:.2f} ms on {threads} threads" for threads, ms in cpu.items())
        print(f"Wholly on the GPU: {self.whole_speed:.1f} tokens/s")
        print(
            f"Every expert on the CPU: {speed:.1f} tokens/s in {self._peak()}; {step:.2f} ms a step"
        )
        print(f"  Without reading ahead: {unguessed:.2f} ms")
        print(f"  Alone, the GPU takes {gpu:.2f} ms, and the CPU {alone}")
        print(f"  A step over their sum: {step / (gpu + min(cpu.values())):.3f}")

    def _decode_with(self, name: str) -> tuple[float, float]:
        """Tokens a second, and the hit rate. Recorded routes and guesses replace the routers'."""
        both = torch.stack([mapped(self.options.routes, k)[name] for k in ("routes", "guesses")], 1)
        table = both.to(self.device) % self.fields["num_experts"]
        position, row = table.new_zeros(1), table[:1].clone()
        run, guess = Schedule.run, Schedule._guess

        def scripted(own: Schedule, layer: Layer, inputs: Any, beside: Any) -> Tensor:
            (x, _, weights), index = inputs, self.layers.index(layer)
            if len(x) > 1:  # The prompt has the routes that come before.
                position.fill_(len(x))
                return run(own, layer, (x, table[: len(x), 0, index], weights), beside)
            if not index:
                torch.index_select(table, 0, position, out=row)
                position.add_(1)
            return run(own, layer, (x, row[:, 0, index], weights), beside)

        def guessed(own: Schedule, layer: Layer, x: Tensor) -> worker.Guess | None:
            found = guess(own, layer, x)
            return found and found._replace(ids=row[:, 1, self.layers.index(found.layer)])

        def uses() -> Tensor:
            return torch.stack([layer.uses.sum(1) for layer in self.layers]).sum(0)

        def note_first_step(own: Schedule, claim: Any = Schedule.claim_cpus) -> None:
            before.copy_(uses())
            claim(own)

        before = uses()
        with mock.patch.multiple(
            Schedule, run=scripted, _guess=guessed, claim_cpus=note_first_step
        ):
            speed = self._decode()[0]
        misses, hits = (uses() - before).tolist()
        return speed, hits / (hits + misses)

    def cache(self) -> None:
        print("routes     share  tokens/s   hits  over none  GPU memory")
        limit, none = self.options.cap, 0.0
        cases: list[Any] = [("split", 1.0, limit), ("split", 0.75, None), ("joined", 0.75, None)]
        for name, share, gigabytes in (*cases, ("split", "auto", limit)):
            self._offload(share, gigabytes)
            speed, hits = self._decode_with(name)
            none = none or speed
            figures = f"{speed:>10.1f}{hits:>7.1%}{speed / none:>11.2f}"
            print(f"{name:<9}{share:>7}{figures}{self._peak():>12}")

    def prompt(self) -> None:
        sources = [tensor for layer in self.layers for tensor in layer.tensors.values()]
        size, tokens = sum(source.nbytes for source in sources), self.long.shape[1]
        target = torch.empty(max(s.nbytes for s in sources), dtype=torch.uint8, device=self.device)

        def upload() -> None:
            for source in sources:
                target[: source.nbytes].copy_(source.view(-1), non_blocking=True)

        link = seconds(upload, self.device)
        target = target.new_empty(0)
        print(f"The link: {size / link / 1e9:.1f} GB/s, or {tokens / link:,.0f} tokens/s")
        print(f"Wholly on the GPU: {tokens / self.whole_prompt:,.0f} tokens/s")
        schedule = self._offload(1.0, self.options.cap)
        taken = seconds(partial(self.model, self.long, logits_to_keep=1), self.device)
        print(f"Streamed: {tokens / taken:,.0f} tokens/s, {link / taken:.1%}, in {self._peak()}")
        rows = schedule.streaming_rows
        turn = round(rows * self.fields["num_experts"] / self.fields["num_experts_per_tok"])
        print(f"Streaming starts at {turn} tokens. Seconds on the CPU, and streamed:")
        for length in (max(1, turn // 2), turn, 2 * turn):
            times, run = [], partial(self.model, self.long[:, :length], logits_to_keep=1)
            for schedule.streaming_rows in (float("inf"), 0):
                times.append(seconds(run, self.device, 1))
            print(f"{length:>6}{times[0]:>8.3f}{times[1]:>8.3f}")

    def logits(self) -> None:
        print("share  the logits' error, median and largest")
        self._compare("0", "eager", self.eager, self.expected["decoding"])
        for share in (1.0, 0.75, 0.25):
            self._offload(share, None)
            for name, found in self._logits().items():
                self._compare(str(share), name, found, self.expected[name])

    def _compare(self, share: str, name: str, found: Tensor, expected: Tensor) -> None:
        errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
        print(f"{share:<7}{name:<10}{errors.median():>7.2%}{errors.max():>7.2%}")
        if not errors.median() < TOLERANCE:
            self.wrong.append(f"{name} at share {share}")

    def transformers(self) -> None:
        """BF16, with `device_map`'s hooks. The layers' weights overlap, to spare system memory."""
        import accelerate  # type: ignore[import-untyped]

        del self.model, self.routed
        cap(self.device, self.options.cap)
        model = build(self.fields, 1, self.device, packed=False).cpu()
        first, layers = model.model.layers[0], self.options.layers
        stores = {
            n: torch.cat((p.flatten(), p.flatten()[:64].repeat(layers)))
            for n, p in first.named_parameters()
        }
        for index in range(1, layers):
            memo = {id(model.config): model.config}
            for name, weight in first.named_parameters():
                view = stores[name][32 * index :][: weight.numel()].view_as(weight)
                memo[id(weight)] = nn.Parameter(view, requires_grad=False)
            model.model.layers.append(copy.deepcopy(first, memo))
            model.model.layers[-1].self_attn.layer_idx = index
        model.config.num_hidden_layers = layers
        places: dict[str, Any] = {f"model.layers.{index}": "cpu" for index in range(layers)}
        kept = "model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head", "model.layers.0"
        accelerate.dispatch_model(model, places | dict.fromkeys(kept, self.device.index or 0))
        start = time.perf_counter()
        model(self.ids[:, :1]).logits.cpu()
        print(f"transformers' device_map: {1 / (time.perf_counter() - start):.2f} tokens/s")
        cap(self.device, None)
        start = time.perf_counter()
        model(self.long, logits_to_keep=1).logits.cpu()
        speed = self.long.shape[1] / (time.perf_counter() - start)
        print(f"  {self.long.shape[1]} tokens: {speed:,.0f} tokens/s in {self._peak()}")


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("routes", type=Path, help="a file from routes.py")
    parser.add_argument("--run", choices=RUNS, action="append", help="all by default")
    parser.add_argument("--layers", type=int, default=48, choices=range(1, 49), metavar="N")
    parser.add_argument("--cap", type=float, default=6, help="GB of the GPU's memory")
    parser.add_argument("--prompt", type=int, default=8192, help="tokens of the long prompt")
    parser.add_argument("--tokens", type=int, default=256, help="new tokens")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true", help="narrow layers, for a quick check")
    return parser.parse_args(arguments)


@torch.no_grad()
def main() -> None:
    options = parse(sys.argv[1:])
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{torch.cuda.get_device_name(options.device)}; {options.layers} layers; {versions}")
    bench = Bench(options)
    for run in (run for run in RUNS if run in (options.run or RUNS)):
        getattr(bench, run)()
    if bench.wrong:
        sys.exit(f"error: wrong logits from {', '.join(bench.wrong)}")


if __name__ == "__main__":
    main()
