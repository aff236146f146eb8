"""Trains LoRA on the attention and the INT4 experts of a MoE model, on the CPU or a GPU.

python examples/finetune.py [--model NAME] [--steps 12] [--out adapter] [--compare]

The text is a timetable of made-up trains. `--compare` then trains stock transformers with PEFT on
the dequantized weights, from the same start, and loads Turnout's adapter there.
"""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor

import turnout

TOWNS = ("Ashby", "Brill", "Corfe", "Dunster", "Eyam", "Fowey", "Goole", "Hythe")
LOGIT_TOLERANCE = 0.05  # For the median token, since rounding may send one to another expert.


def timetable() -> str:
    return "".join(
        f"The train to {town} leaves from platform {(5 * place + 2) % 9 + 1}.\n"
        for place, town in enumerate(TOWNS)
    )


def with_lora(model: Any) -> Any:
    config = peft.LoraConfig(
        r=8,
        lora_alpha=16,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    torch.manual_seed(0)
    return peft.get_peft_model(model, config)


def train(model: Any, ids: Tensor, steps: int) -> list[float]:
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer, losses = torch.optim.AdamW(trained, lr=3e-4, fused=True), []
    for step in range(steps):
        start = time.perf_counter()
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(
            f"step {step:2}: loss {losses[-1]:.4f}, {time.perf_counter() - start:.1f} s", flush=True
        )
    model.eval()
    return losses


@torch.no_grad()
def dequantized(name: str, like: Any) -> Any:
    """The stock model, with the values that the INT4 experts have."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name).to(like.device)
    for key, weight in model.named_parameters():
        if ".experts." in key and weight.dim() == 3:
            values = turnout.quantize(weight, "int4").dequantize()
            weight.data = values.to(like.dtype)
    return model.to(like.dtype)


def compare(options: Any, model: Any, ids: Tensor, losses: list[float]) -> None:
    print("Stock transformers with PEFT:")
    stock = with_lora(dequantized(options.model, model))
    apart = max(abs(a - b) for a, b in zip(losses, train(stock, ids, options.steps), strict=True))
    stock.load_adapter(options.out, "turnout")
    stock.set_adapter("turnout")
    with torch.no_grad():
        found, expected = (each(ids).logits.float() for each in (model, stock.eval()))
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
    print(f"The losses are at most {apart:.1e} apart.")
    print(f"The saved adapter's logits differ by {errors.median():.1e} (worst {errors.max():.1e}).")
    if not errors.median() < LOGIT_TOLERANCE:
        sys.exit("error: the adapter gives other logits in transformers")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--out", type=Path, default=Path("adapter"))
    parser.add_argument("--compare", action="store_true", help="takes about 13 GB on the CPU")
    options = parser.parse_args()
    if options.out.exists():
        sys.exit(f"error: {options.out} exists; remove it, or name another folder with --out")

    # Most CPUs have no 16-bit products, so torch's own layers are much faster in float32.
    place = {"device": "cuda"} if torch.cuda.is_available() else {"dtype": torch.float32}
    model = with_lora(turnout.from_pretrained(options.model, "int4", compute=None, **place))
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer(timetable(), return_tensors="pt").input_ids.to(model.device)
    losses = train(model, ids, options.steps)
    model.save_pretrained(options.out)

    prompt = ids[:, : ids.shape[1] // 2]
    written = model.generate(prompt, max_new_tokens=24, do_sample=False)[0, prompt.shape[1] :]
    print(f"The adapter is in {options.out}. It goes on: {tokenizer.decode(written)!r}")
    if options.compare:
        compare(options, model, ids, losses)


if __name__ == "__main__":
    main()
