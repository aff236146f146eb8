"""`turnout generate`."""

from __future__ import annotations

import io
import resource
import sys
from typing import Annotated

import torch
import typer
from typer import Option

from turnout._checkpoint import from_pretrained, require_transformers
from turnout._cli.progress import Compute, Device, Model, pick_compute, pick_device


def _memory(device: str) -> str:
    host = f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB"
    if device == "cpu":
        return host
    return f"{host}, and {torch.cuda.max_memory_allocated(device) / 1e9:.2f} GB on the GPU"


def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="What to ask or to continue.")],
    max_tokens: Annotated[int, Option(min=1, help="The most tokens to write.")] = 256,
    temperature: Annotated[float, Option(min=0, help="0 takes the likeliest token.")] = 0,
    seed: Annotated[int, Option(help="For sampling.")] = 0,
    raw: Annotated[bool, Option("--raw", help="Leave out the chat template.")] = False,
    quantize: Annotated[str | None, Option(help="Quantize the experts while loading.")] = None,
    compute: Compute = "auto",
    device: Device = "auto",
) -> None:
    """Write a model's answer to a prompt, and report speed and memory."""
    if not prompt.strip():
        raise ValueError("the prompt is empty; pass some text")
    require_transformers()
    from turnout._checkpoint.files import find_folder
    from turnout._checkpoint.load import describe
    from turnout._checkpoint.streaming import TimedStreamer, encode_prompt
    from turnout._checkpoint.text import load_tokenizer

    device, folder = pick_device(device), find_folder(model)
    print(f"Loading {model} on {device}", file=sys.stderr)
    loaded = from_pretrained(
        folder, quantize and quantize.lower(), pick_compute(compute), device=device
    )
    if not loaded.can_generate():
        raise ValueError(f"{model} is a {type(loaded).__name__}, which writes no text")
    tokenizer = load_tokenizer(folder)
    print(describe(loaded), file=sys.stderr)

    inputs = encode_prompt(tokenizer, prompt, raw).to(device)
    streamer = TimedStreamer(tokenizer)
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack some of the model's letters.
        sys.stdout.reconfigure(errors="replace")
    torch.manual_seed(seed)
    sampling = {"temperature": temperature} if temperature else {}
    loaded.generate(
        input_ids=inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=max_tokens,
        do_sample=bool(temperature),
        num_beams=1,
        streamer=streamer,
        **sampling,
    )
    print(f"{streamer.summary(inputs.shape[1])}; {_memory(device)}", file=sys.stderr)
