"""The `turnout` command."""

from __future__ import annotations

import sys
import traceback

import typer

from turnout._base.terminal import escaping_output
from turnout._cli.bench import bench
from turnout._cli.generate import generate
from turnout._cli.info import info
from turnout._cli.quantize import quantize
from turnout._cli.verify import verify

app = typer.Typer(
    help="Mixture-of-experts layers on quantized weights.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(info)
app.command()(bench)
for command in (generate, quantize, verify):  # These read what strangers wrote.
    app.command()(escaping_output()(command))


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
