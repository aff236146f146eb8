"""Whole models on the CPU in Turnout, stock transformers and llama.cpp: speed, start, memory, KL.

    benchmarks/cpu/build_llama.sh ORIGINAL      # writes build/peers/Q4_0.gguf
    turnout quantize ORIGINAL QUANTIZED --group-size 128 --dense int8
    python benchmarks/generate.py ORIGINAL QUANTIZED build/peers/Q4_0.gguf

ORIGINAL runs in transformers, a GGUF file in llama-bench, and any other model in Turnout. They take
turns, each in a new process with its default options, and keep their best figures. Decoding follows
the prompt; Python's figures are from `generate`, while llama-bench samples nothing. The start is
from launching the process to the first token, with the files in the page cache. Of that, `load` is
`from_pretrained` once its libraries are imported. Memory is the peak resident size, with those
and mapped files. KL is from ORIGINAL computed in FP32, on Python's language reference.
"""

# A child's peak memory starts from its parent's, so this imports torch only after all timing.
from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

Figures = dict[str, float]
REPEATS = 3  # Within a process.
COLUMNS = {  # The heading, which of several figures is the best, and its format.
    "prompt": ("Prompt, tokens/s", max, ".0f"),
    "decoding": ("Decoding", max, ".1f"),
    "start": ("Start, s", min, ".1f"),
    "load": ("Load, s", min, ".1f"),
    "memory": ("Memory, MB", min, ",.0f"),
}


class Clock:
    """A streamer that notes when the prompt and each token arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: Any) -> None:
        self.times.append(time.monotonic())

    def end(self) -> None:
        pass


def loader(stock: bool) -> Any:
    from transformers import AutoModelForCausalLM, PreTrainedModel  # noqa: F401

    if stock:
        return AutoModelForCausalLM.from_pretrained
    import turnout

    turnout._native.built_with_cuda()  # Imports tvm_ffi.
    return turnout.from_pretrained


def work(name: str, stock: bool, launched: float, new_tokens: int, ids: list[int]) -> Figures:
    """The child process of `time_python`."""
    import torch

    load, before = loader(stock), time.monotonic()
    model = load(name)
    figures = {"load": time.monotonic() - before}
    model.generation_config.eos_token_id = None  # As in llama-bench, no token ends the text.

    def times(prompt: list[int], count: int) -> list[float]:
        clock, batch = Clock(), torch.tensor([prompt])
        mask = torch.ones_like(batch)
        model.generate(
            batch, attention_mask=mask, do_sample=False, streamer=clock, max_new_tokens=count
        )
        return clock.times

    figures["start"] = times(ids[:1], 1)[-1] - launched
    runs = [times(ids, new_tokens + 1) for _ in range(1 if stock else REPEATS)]
    figures["prompt"] = max(len(ids) / (run[1] - run[0]) for run in runs)
    figures["decoding"] = max(new_tokens / (run[-1] - run[1]) for run in runs)
    return figures


def run(command: list[Any], threads: int) -> tuple[Any, float]:
    """What it prints, as JSON, and its peak memory in MB."""
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, env=environment
    ) as child:
        assert child.stdout is not None
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{command[0]} failed with status {os.waitstatus_to_exitcode(status)}")
    return json.loads(output), usage.ru_maxrss * 1024 / 1e6


def in_child(function: str, arguments: list[Any], threads: int) -> tuple[Any, float]:
    return run([sys.executable, __file__, "--child", function, json.dumps(arguments)], threads)


def time_python(name: str, stock: bool, ids: list[int], options: Any) -> Figures:
    arguments = [name, stock, time.monotonic(), options.new_tokens, ids]
    figures, memory = in_child("work", arguments, options.threads)
    return {**figures, "memory": memory}


def time_llama(file: str, options: Any) -> Figures:
    def bench(*arguments: Any) -> tuple[float, float]:
        command = [options.llama / "llama-bench", "-m", file, "-t", options.threads, "-o", "json"]
        (result,), memory = run(
            [*command, *options.llama_options.split(), *arguments], options.threads
        )
        return max(result["samples_ts"]), memory

    launched = time.monotonic()
    bench("-p", 0, "-n", 1, "-r", 1, "--no-warmup")
    start = time.monotonic() - launched
    prompt, first = bench("-p", options.prompt_tokens, "-n", 0, "-r", REPEATS)
    lengths = "-p", 0, "-d", options.prompt_tokens, "-n", options.new_tokens
    decoding, second = bench(*lengths, "-r", REPEATS)
    return {"start": start, "prompt": prompt, "decoding": decoding, "memory": max(first, second)}


def text_windows(original: str, tokens: int) -> list[list[int]]:
    from turnout._checkpoint.text import default_text, windows
    from turnout._model.checkpoint import Checkpoint

    pieces = windows(default_text(), Checkpoint(original).folder, tokens)
    return [piece[0].tolist() for piece in pieces]


def divergences(names: list[str], windows: list[list[int]], options: Any) -> list[str]:
    """Each model's mean KL, with its standard error over the tokens."""
    import torch

    def logits(name: str, stock: bool, **settings: Any) -> list[torch.Tensor]:
        if name.endswith(".gguf"):
            command = [options.llama / "llama_logits", name, str(options.threads)]
            lines = "".join(" ".join(map(str, ids)) + "\n" for ids in windows).encode()
            output = subprocess.run(command, input=lines, stdout=subprocess.PIPE, check=True).stdout
            values = torch.frombuffer(bytearray(output), dtype=torch.float32)
            return list(values.view(sum(map(len, windows)), -1).split(list(map(len, windows))))
        model = loader(stock)(name, **settings)
        with torch.no_grad():
            return [model(torch.tensor([ids]), use_cache=False).logits[0] for ids in windows]

    torch.set_num_threads(options.threads)
    truths = [each.log_softmax(-1) for each in logits(names[0], True, dtype=torch.float32)]
    results = []
    for index, name in enumerate(names):
        pairs = zip(truths, logits(name, index == 0), strict=True)
        kl = torch.cat([(p.exp() * (p - q.float().log_softmax(-1))).sum(-1) for p, q in pairs])
        results.append(f"{kl.mean():.3f} ± {kl.std() / len(kl) ** 0.5:.3f}")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("original")
    parser.add_argument("models", nargs="*")
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--kl-tokens", type=int, default=2048, help="0 leaves KL out")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--llama", type=Path, default=Path("build/peers/llama/bin"))
    parser.add_argument("--llama-options", default="", help="more options for llama-bench")
    options = parser.parse_args()
    names = [options.original, *options.models]
    if (
        any(name.endswith(".gguf") for name in names)
        and not (options.llama / "llama-bench").exists()
    ):
        parser.error(f"{options.llama} has no llama-bench; run benchmarks/cpu/build_llama.sh")

    tokens = max(options.prompt_tokens, options.kl_tokens)
    windows, _ = in_child("text_windows", [options.original, tokens], options.threads)
    ids = [token for window in windows for token in window][: options.prompt_tokens]
    if len(ids) < options.prompt_tokens:
        parser.error(f"--prompt-tokens is {options.prompt_tokens}; the text has only {len(ids)}")
    rounds: list[list[Figures]] = [[] for _ in names]
    for _ in range(options.rounds):
        for index, name in enumerate(names):
            is_gguf = name.endswith(".gguf")
            found = (
                time_llama(name, options) if is_gguf else time_python(name, not index, ids, options)
            )
            print(name, {key: round(value, 1) for key, value in found.items()}, file=sys.stderr)
            rounds[index].append(found)
    kls = divergences(names, windows, options) if options.kl_tokens else [""] * len(names)

    print(f"transformers {version('transformers')}, {options.threads} threads\n")
    print("| |", " | ".join(heading for heading, _, _ in COLUMNS.values()), "| KL |")
    print("|---" * (len(COLUMNS) + 2) + "|")
    for index, (name, runs, kl) in enumerate(zip(names, rounds, kls, strict=True)):
        engine = "llama.cpp" if name.endswith(".gguf") else "Turnout" if index else "transformers"
        cells = [
            format(best(run[key] for run in runs), spec) if runs and key in runs[0] else ""
            for key, (_, best, spec) in COLUMNS.items()
        ]
        print(f"| {engine}, {Path(name).name} |", " | ".join(cells), f"| {kl} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        function: Any = {"work": work, "text_windows": text_windows}[sys.argv[2]]
        print(json.dumps(function(*json.loads(sys.argv[3]))))
    else:
        main()
