"""Times generation on the CPU as `turnout generate` does, taking turns with stock transformers.

python benchmarks/generate.py ORIGINAL [QUANTIZED ...]

ORIGINAL runs in both libraries, and each further checkpoint in Turnout. Each keeps its best round.
"""

from __future__ import annotations

import argparse
import contextlib
import io
from typing import Any

import torch
import transformers
from torch import Tensor

import turnout
from turnout._checkpoint.streaming import TimedStreamer
from turnout._checkpoint.text import default_text, load_tokenizer
from turnout._model.checkpoint import Checkpoint

PROMPT_TOKENS = 256
NEW_TOKENS = 32
ROUNDS = 3


def tokens_a_second(model: Any, tokenizer: Any, prompt: Tensor) -> tuple[float, float]:
    """For the prompt, and for decoding."""
    streamer = TimedStreamer(tokenizer)
    with contextlib.redirect_stdout(io.StringIO()):
        model.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            min_new_tokens=NEW_TOKENS,
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            streamer=streamer,
        )
    start, first, *rest = streamer.times
    return prompt.shape[1] / (first - start), len(rest) / (rest[-1] - first)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time generation beside stock transformers.")
    parser.add_argument("original")
    parser.add_argument("quantized", nargs="*")
    options = parser.parse_args()
    folder = Checkpoint(options.original).folder
    tokenizer = load_tokenizer(folder)
    prompt = tokenizer(default_text()[: 20 * PROMPT_TOKENS], return_tensors="pt").input_ids
    models = {"transformers": transformers.AutoModelForCausalLM.from_pretrained(folder)}
    for name in (options.original, *options.quantized):
        models[f"turnout {name}"] = turnout.from_pretrained(name)
    rounds = [
        [tokens_a_second(model, tokenizer, prompt[:, :PROMPT_TOKENS]) for model in models.values()]
        for _ in range(ROUNDS)
    ]
    print(f"transformers {transformers.__version__}, {torch.get_num_threads()} threads\n")
    print("| model | prompt, tokens/s | decoding, tokens/s |\n| --- | --- | --- |")
    for name, best in zip(models, torch.tensor(rounds).amax(0).tolist(), strict=True):
        print(f"| {name} | {best[0]:.0f} | {best[1]:.1f} |")


if __name__ == "__main__":
    main()
