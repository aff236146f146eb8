"""`turnout quantize`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from turnout._base.saving import exit_on_signals
from turnout._base.terminal import escaping_output
from turnout._checkpoint import require_transformers
from turnout._cli.options import Device, Model, pick_device
from turnout._tools.progress import reporting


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
    recipe = Recipe(format, group_size, not asymmetric, calibration, *sizes, pick_device(device))
    with exit_on_signals(), reporting() as report:
        size = write_quantized(model, out, recipe, overwrite, report)
    print(f"Wrote {out}: {size / 1e6:,.1f} MB")
