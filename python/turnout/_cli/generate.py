"""`turnout generate`."""

import os
import re
import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

import torch
import typer
from typer import Option

from turnout._base.collector import paused_gc
from turnout._base.terminal import escaping_output
from turnout._checkpoint import require_transformers
from turnout._cli.options import Compute, Device, GgufFile, Runnable, pick_compute, pick_device


def _memory(device: torch.device) -> str:
    host = f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB"
    if device.type == "cpu":
        return host
    return f"{host}, and {torch.cuda.max_memory_allocated(device) / 1e9:.2f} GB on the GPU"


def _check_text(text: str) -> None:
    if not text.strip():
        raise ValueError("the prompt is empty; pass some text")
    if re.search("[\0\udc80-\udcff]", text):  # Python's stand-ins for bytes that it cannot decode.
        raise ValueError(
            f"the prompt is not text in {sys.getfilesystemencoding()}; convert it, or set LANG to "
            "its encoding"
        )


def _share(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text.lower()


def _lines() -> Iterator[str]:
    """What is typed, or each line of a pipe, until it ends."""
    if not sys.stdin.isatty():
        for line in sys.stdin.buffer:
            yield os.fsdecode(line).removeprefix("\ufeff").rstrip("\r\n")
        return
    with suppress(ImportError):
        import readline  # noqa: F401  It gives input() editing keys and a history.
    print("Ctrl-C stops an answer, and Ctrl-D ends the chat.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            yield input("\n> ")
    print()


def _converse(chat: Any, new_streamer: Callable[[], Any]) -> None:
    """At a terminal, a turn that fails costs only that turn."""
    for text in filter(str.strip, _lines()):
        try:
            _check_text(text)
            read = chat.turn(text, streamer := new_streamer())
            print(streamer.summary(read), file=sys.stderr)
        except (KeyboardInterrupt, ValueError, torch.OutOfMemoryError) as failure:
            if not sys.stdin.isatty():
                raise
            print(f"\n{str(failure) or 'Stopped'}. This turn is forgotten.", file=sys.stderr)


@escaping_output()
def generate(
    model: Runnable,
    prompt: Annotated[
        str | None, typer.Argument(help="What to ask or to continue. Leave it out to chat.")
    ] = None,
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
    gguf_file: GgufFile = None,
    offload_experts: Annotated[
        str | None,
        Option(help="The share of the experts that the CPU runs, 0 to 1, or auto to fill the GPU."),
    ] = None,
    expert_cache: Annotated[
        bool, Option(help="Let the GPU's experts follow use. Without it, answers repeat exactly.")
    ] = True,
) -> None:
    """Write a model's answer to a prompt, or chat with it, and report speed and memory."""
    if prompt is not None:
        _check_text(prompt)
    elif raw:
        raise ValueError("--raw leaves out the template that a chat needs; pass a prompt too")
    require_transformers()
    share = None if offload_experts is None else _share(offload_experts)
    needs_gpu = share is not None and device.lower() == "auto"
    target = pick_device("cuda" if needs_gpu else device)
    formats = quantize and quantize.lower(), pick_compute(compute), dense and dense.lower()
    with paused_gc():
        from turnout._checkpoint.chat import Chat
        from turnout._checkpoint.streaming import (
            TimedStreamer,
            answer,
            encode_prompt,
            formats_chats,
        )
        from turnout._checkpoint.text import load_tokenizer
        from turnout._generation.fusing import fuse
        from turnout._model.adapter_files import open_with_adapter
        from turnout._model.load import (
            Loader,
            auto_device,
            check_formats,
            describe,
            open_checkpoint,
        )
        from turnout._model.offloading import check_offloading, load_offloaded

        check_formats(*formats)
        check_offloading(share, expert_cache, target)
        options = {"device": target, "gguf_file": gguf_file}
        checkpoint, apply_adapter = open_with_adapter(open_checkpoint, model, options)
    if share is None and device.lower() == "auto":
        target = auto_device(checkpoint, target)
    if not checkpoint.model.can_generate():
        raise ValueError(f"{model} is a {type(checkpoint.model).__name__}, which writes no text")
    tokenizer = load_tokenizer(checkpoint.folder, checkpoint.model.config)
    if prompt is None and (
        checkpoint.model.config.is_encoder_decoder or not formats_chats(tokenizer)
    ):
        raise ValueError(f"{model} has no chat template, so it cannot chat; pass a prompt")
    ids = encode_prompt(tokenizer, prompt or "Hello", raw)  # A bad template fails before loading.
    print(f"Loading {model} on {target}", file=sys.stderr)
    loader = Loader(checkpoint, target, *formats, offloads=share is not None)
    if share is None:
        loaded = loader.fill()
    else:
        report = partial(print, file=sys.stderr)
        loaded = loader.fill(None, partial(load_offloaded, loader, share, expert_cache, report))
    fuse(loaded)
    apply_adapter(loaded)
    print(describe(loaded), file=sys.stderr)

    torch.manual_seed(seed)
    if prompt is None:
        _converse(
            Chat(loaded, tokenizer, max_tokens, temperature), lambda: TimedStreamer(tokenizer)
        )
        print(_memory(target), file=sys.stderr)
        return
    streamer = TimedStreamer(tokenizer)
    answer(loaded, tokenizer, ids, max_tokens, temperature, streamer)
    print(f"{streamer.summary(ids.shape[1])}; {_memory(target)}", file=sys.stderr)
