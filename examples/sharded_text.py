"""Generates text with a model whose experts are spread over the processes.

torchrun --standalone --nproc-per-node 2 examples/sharded_text.py MODEL PROMPT [PROMPT ...]

The ranks take the prompts in turn. With plain `python`, one process holds the whole model.
"""

from __future__ import annotations

import argparse
import json

import torch
import torch.distributed as dist
import transformers

import turnout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--quantize")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tokens", type=int, default=32)
    options = parser.parse_args()

    model = turnout.from_pretrained(
        options.model,
        options.quantize,
        device=options.device,
        expert_parallel=dist.is_torchelastic_launched(),
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    held = sum(each.nbytes for each in model.modules() if isinstance(each, turnout.Experts))
    # Every rank must generate equally often, so a last round is filled from the start.
    for first in range(0, len(options.prompts), size):
        prompt = options.prompts[(first + rank) % len(options.prompts)]
        ids = torch.tensor([tokenizer(prompt).input_ids], device=model.device)
        output = model.generate(ids, max_new_tokens=options.tokens, do_sample=False)
        text = tokenizer.decode(output[0], skip_special_tokens=True)
        print(json.dumps({"rank": rank, "expert_bytes": held, "text": text}) + "\n", end="")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
