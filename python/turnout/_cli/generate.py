"""`turnout generate`."""

import resource
import sys
from typing import Annotated

import torch
import typer
from typer import Option

from turnout._base.terminal import escaping_output
from turnout._checkpoint import require_transformers
from turnout._cli.options import Compute, Device, Model, pick_compute, pick_device


def _memory(device: torch.device) -> str:
    host = f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB"
    if device.type == "cpu":
        return host
    return f"{host}, and {torch.cuda.max_memory_allocated(device) / 1e9:.2f} GB on the GPU"


@escaping_output()
def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="What to ask or to continue.")],
    max_tokens: Annotated[int, Option(min=1, help="The most tokens to write.")] = 256,
    temperature: Annotated[float, Option(min=0, help="0 takes the likeliest token.")] = 0,
    seed: Annotated[int, Option(help="For sampling.")] = 0,
    raw: Annotated[bool, Option("--raw", help="Leave out the chat template.")] = False,
    quantize: Annotated[str | None, Option(help="Quantize the experts while loading.")] = None,
    dense: Annotated[
        str | None, Option(help="Also quantize attention, shared experts, MLPs and the head.")
    ] = None,
    compute: Compute = "auto",
    device: Device = "auto",
) -> None:
    """Write a model's answer to a prompt, and report speed and memory."""
    if not prompt.strip():
        raise ValueError("the prompt is empty; pass some text")
    require_transformers()
    from turnout._checkpoint.streaming import TimedStreamer, answer, encode_prompt
    from turnout._checkpoint.text import load_tokenizer
    from turnout._model.load import Loader, check_formats, describe, open_checkpoint

    target = pick_device(device)
    formats = quantize and quantize.lower(), pick_compute(compute), dense and dense.lower()
    check_formats(*formats)
    checkpoint = open_checkpoint(model, target)
    if not checkpoint.model.can_generate():
        raise ValueError(f"{model} is a {type(checkpoint.model).__name__}, which writes no text")
    tokenizer = load_tokenizer(checkpoint.folder, checkpoint.model.config)
    ids = encode_prompt(tokenizer, prompt, raw)
    print(f"Loading {model} on {target}", file=sys.stderr)
    loaded = Loader(checkpoint, target, *formats).fill()
    print(describe(loaded), file=sys.stderr)

    streamer = TimedStreamer(tokenizer)
    torch.manual_seed(seed)
    answer(loaded, tokenizer, ids, max_tokens, temperature, streamer)
    print(f"{streamer.summary(ids.shape[1])}; {_memory(target)}", file=sys.stderr)
