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
    format: Annotated[
        str, Option(help="For the experts: int4, int8 (W8A8), fp8, fp8_block, mxfp4 or nvfp4.")
    ] = "int4",
    group_size: Annotated[
        int | None,
        Option(help="For int4: 32 (the default), 64, 128, or 0 for a row."),
    ] = None,
    asymmetric: Annotated[bool, Option("--asymmetric", help="Give int4 zero points.")] = False,
    dense: Annotated[
        str | None, Option(help="int8 or int4, for attention, shared experts, MLPs and the head.")
    ] = None,
    embeddings: Annotated[
        bool, Option("--embeddings", help="With --dense: store the embedding in int8, for Turnout.")
    ] = False,
    method: Annotated[
        str | None,
        Option(help="rtn; with --calibration, gptq or smoothquant, which is the default for int8."),
    ] = None,
    calibration: Annotated[
        Path | None, Option(help="A text file like the model's future input.", dir_okay=False)
    ] = None,
    tokens: Annotated[
        int | None,
        Option(min=2, help="How much of it to use: 32,768 for gptq, 4,096 for smoothquant."),
    ] = None,
    text: Annotated[
        Path | None, Option(help="A text file, for KL from the original.", dir_okay=False)
    ] = None,
    shard_mb: Annotated[float, Option(min=0, help="The size of each file, in MB.")] = 2000,
    device: Device = "auto",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a checkpoint in OUT.")] = False,
) -> None:
    """Quantize a model, and write it as a new checkpoint."""
    require_transformers()
    from turnout._tools.recipe import Recipe
    from turnout._tools.write import write_quantized

    recipe = Recipe(
        format=format.lower().replace("-", "_").replace("w8a8", "int8"),
        group_size=group_size,
        symmetric=not asymmetric,
        dense=dense and dense.lower(),
        embeddings=embeddings,
        method=method and method.lower(),
        calibration=calibration,
        tokens=tokens,
        text=text,
        shard_bytes=int(shard_mb * 1e6),
        device=pick_device(device),
    )
    with exit_on_signals(), reporting() as report:
        write_quantized(model, out, recipe, overwrite, report)
