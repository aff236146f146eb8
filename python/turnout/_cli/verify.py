"""`turnout verify`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from turnout._base.terminal import escaping_output
from turnout._checkpoint import require_transformers
from turnout._cli.options import Compute, Device, GgufFile, Runnable, pick_compute, pick_device
from turnout._tools.progress import reporting


@escaping_output()
def verify(
    model: Runnable,
    against: Annotated[
        str | None, Option(help="The original model: compare weights, KL and perplexity.")
    ] = None,
    text: Annotated[
        Path | None,
        Option(help="A text file to run. By default, Python's reference.", dir_okay=False),
    ] = None,
    tokens: Annotated[int, Option(min=2, help="How much of that text to use.")] = 2048,
    compute: Compute = "auto",
    device: Device = "auto",
    gguf_file: GgufFile = None,
) -> None:
    """Check every tensor of a checkpoint, run it briefly, and say what is wrong."""
    require_transformers()
    from turnout._tools.verify import verify_checkpoint

    target = None if device.lower() == "auto" else pick_device(device)
    with reporting() as report:
        verify_checkpoint(
            model, against, text, tokens, pick_compute(compute), target, report, gguf_file
        )
