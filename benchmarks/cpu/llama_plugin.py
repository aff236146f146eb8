"""Runs llama.cpp's own llama-bench and llama-perplexity with and without the plugin, in turns.

    benchmarks/cpu/build_llama.sh MODEL_FOLDER && make ggml-plugin
    python benchmarks/cpu/llama_plugin.py build/peers/Q4_K_M.gguf

Each side keeps its best speed over the rounds. Memory is llama-bench's peak resident set, and the
text for perplexity is the Python language reference.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

from turnout._checkpoint.text import default_text

BUILD = Path(__file__).parents[2] / "build"


def run(command: list[object], plugin: Path | None) -> tuple[str, str, int]:
    """Its output, its messages and its peak memory in bytes."""
    environment = {key: value for key, value in os.environ.items() if key != "GGML_BACKEND_PATH"}
    if plugin:
        environment |= {"GGML_BACKEND_PATH": str(plugin), "LLAMA_ARG_OVERRIDE_TENSOR": "^$=CPU"}
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=log, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        out.seek(0)
        log.seek(0)
        output, messages = out.read(), log.read()
    if status or ("Turnout: the experts run fused" in messages) != bool(plugin):
        raise SystemExit(f"{command[0]} failed, or did not use the plugin:\n{messages[-2000:]}")
    return output, messages, usage.ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--programs", type=Path, default=BUILD / "peers/llama/bin")
    parser.add_argument("--plugin", type=Path, default=BUILD / "ggml/libggml-turnout.so")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--chunks", type=int, default=16, help="of 512 tokens, for perplexity")
    options, more = parser.parse_known_args()  # Others go to both programs.
    common = ["-m", options.model, "-t", options.threads, "-v", *more]
    sides = {"llama.cpp": None, "with the plugin": options.plugin}

    best = {name: [0.0, 0.0, 0.0] for name in sides}
    for _ in range(options.rounds):
        for name, plugin in sides.items():
            bench = [options.programs / "llama-bench", "-p", 512, "-n", 64, "-r", 2, "-o", "json"]
            output, _, memory = run([*bench, *common], plugin)
            speeds = [max(test["samples_ts"]) for test in json.loads(output)]
            best[name] = list(map(max, best[name], [*speeds, memory / 1e6]))

    print("| | prompt, tokens/s | decoding, tokens/s | peak memory, MB | perplexity |")
    print("|---" * 5 + "|")
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as text:
        print(default_text(), file=text, flush=True)
        for name, plugin in sides.items():
            scoring = [options.programs / "llama-perplexity", "-f", text.name, "-c", 512]
            output, messages, _ = run([*scoring, "--chunks", options.chunks, *common], plugin)
            perplexity = re.findall(r"Final estimate: PPL = (\S+)", output + messages)[0]
            prompt, decoding, peak = best[name]
            print(f"| {name} | {prompt:.0f} | {decoding:.1f} | {peak:,.0f} | {perplexity} |")


if __name__ == "__main__":
    main()
