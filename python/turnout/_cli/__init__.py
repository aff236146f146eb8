"""The `turnout` command.

Only the command that runs is imported, and those on models import transformers only when they run.
They print text from a download, so their output is escaped.
"""

import sys
import traceback
from collections.abc import Sequence
from importlib import import_module

import typer

from turnout._base.terminal import escaping_output

COMMANDS = ("info", "bench", "generate", "quantize", "verify")  # Each is a module's function.


def make_app(commands: Sequence[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        help="Mixture-of-experts layers on quantized weights.",
        callback=lambda: None,  # Without one, typer takes a lone command for the whole program.
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in commands:
        app.command()(getattr(import_module(f"{__name__}.{name}"), name))
    return app


def main() -> None:
    try:
        named = [name for name in sys.argv[1:2] if name in COMMANDS]
        make_app(named or COMMANDS)(prog_name="turnout")
    except Exception as failure:
        with escaping_output():
            if isinstance(failure, ValueError | TypeError | RuntimeError | OSError | ImportError):
                print(f"error: {failure}", file=sys.stderr)
            else:
                traceback.print_exc()
        sys.exit(2 if isinstance(failure, ValueError) else 1)
