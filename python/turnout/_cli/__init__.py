"""The `turnout` command.

The commands on models import transformers only when they run. They print text from a download, so
their output is escaped.
"""

import platform
import resource
import sys
import traceback
from pathlib import Path
from typing import Annotated

import torch
import typer
from typer import Option

from turnout import _native
from turnout._base import VERSION
from turnout._base.devices import default_device, usable_device
from turnout._base.saving import exit_on_signals
from turnout._base.terminal import escaping_output
from turnout._bench.catalog import compute_types
from turnout._checkpoint import require_transformers
from turnout._cli.bench import bench
from turnout._tools.progress import reporting

app = typer.Typer(
    help="Mixture-of-experts layers on quantized weights.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Model = Annotated[str, typer.Argument(help="A folder, or a model's name on the Hugging Face Hub.")]
Device = Annotated[str, Option(help="cpu, cuda, cuda:1, or auto for a GPU if Turnout runs on it.")]
Compute = Annotated[str, Option(help="The activations' type: auto, none, int8, int8_group or fp8.")]


def _pick_device(name: str) -> torch.device:
    return default_device() if name.lower() == "auto" else usable_device(name.lower())


def _pick_compute(name: str) -> str | None:
    return None if name.lower() == "none" else name.lower().replace("-", "_")


def _describe(device: torch.device) -> str:
    try:
        return _native.describe(device)
    except (RuntimeError, ValueError) as failure:
        return f"not usable: {failure}"


@app.command()
def info() -> None:
    """Show the versions, the devices and the formats."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    rows = {
        "turnout": VERSION,
        "torch": f"{torch.__version__}, Python {platform.python_version()}",
        "cpu": _describe(torch.device("cpu")),
        **({str(gpu): _describe(gpu) for gpu in gpus} or {"cuda": "torch sees no GPU"}),
    }
    for label, text in rows.items():
        print(f"{label:<11}{text}")
    print("\nformat     compute")
    for format, types in compute_types().items():
        print(f"{format:<11}{', '.join(types)}")


app.command()(bench)


def _memory(device: torch.device) -> str:
    host = f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB"
    if device.type == "cpu":
        return host
    return f"{host}, and {torch.cuda.max_memory_allocated(device) / 1e9:.2f} GB on the GPU"


@app.command()
@escaping_output()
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
    from turnout._checkpoint.streaming import TimedStreamer, answer, encode_prompt
    from turnout._checkpoint.text import load_tokenizer
    from turnout._model.load import Loader, check_formats, describe, open_checkpoint

    target, formats = _pick_device(device), (quantize and quantize.lower(), _pick_compute(compute))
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


@app.command()
@escaping_output()
def quantize(
    model: Model,
    out: Annotated[Path, typer.Argument(help="The folder to write.")],
    format: Annotated[str, Option(help="int4, int8 (W8A8), fp8, fp8_block or mxfp4.")] = "int4",
    group_size: Annotated[
        int | None,
        Option(help="For int4: 32, 64, 128, or 0 for a row. By default the largest that fits."),
    ] = None,
    asymmetric: Annotated[bool, Option("--asymmetric", help="Give int4 zero points.")] = False,
    calibration: Annotated[
        Path | None, Option(help="A text file: apply SmoothQuant to int8.", dir_okay=False)
    ] = None,
    tokens: Annotated[int, Option(min=2, help="How much of that text to use.")] = 4096,
    shard_mb: Annotated[float, Option(min=0, help="The size of each file, in MB.")] = 2000,
    device: Device = "auto",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a checkpoint in OUT.")] = False,
) -> None:
    """Quantize a model's experts, and write it as a new checkpoint."""
    require_transformers()
    from turnout._tools.write import Recipe, write_quantized

    format = format.lower().replace("-", "_").replace("w8a8", "int8")
    sizes = tokens, int(shard_mb * 1e6)
    recipe = Recipe(format, group_size, not asymmetric, calibration, *sizes, _pick_device(device))
    with exit_on_signals(), reporting() as report:
        size = write_quantized(model, out, recipe, overwrite, report)
    print(f"Wrote {out}: {size / 1e6:,.1f} MB")


@app.command()
@escaping_output()
def verify(
    model: Model,
    against: Annotated[
        str | None, Option(help="The original model: compare weights and perplexity.")
    ] = None,
    text: Annotated[
        Path | None,
        Option(help="A text file for perplexity. By default, Python's reference.", dir_okay=False),
    ] = None,
    tokens: Annotated[int, Option(min=2, help="How much of that text to use.")] = 2048,
    compute: Compute = "auto",
    device: Device = "auto",
) -> None:
    """Check every tensor of a checkpoint, run it briefly, and say what is wrong."""
    require_transformers()
    from turnout._tools.verify import verify_checkpoint

    options = tokens, _pick_compute(compute), _pick_device(device)
    with reporting() as report:
        verify_checkpoint(model, against, text, *options, report)


def main() -> None:
    try:
        app(prog_name="turnout")
    except Exception as failure:
        with escaping_output():
            if isinstance(failure, ValueError | TypeError | RuntimeError | OSError | ImportError):
                print(f"error: {failure}", file=sys.stderr)
            else:
                traceback.print_exc()
        sys.exit(2 if isinstance(failure, ValueError) else 1)
