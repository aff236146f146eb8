"""The arguments that several commands share."""

from typing import Annotated

import torch
import typer
from typer import Option

from turnout._base.devices import default_device, usable_device

Model = Annotated[str, typer.Argument(help="A folder, or a model's name on the Hugging Face Hub.")]
Runnable = Annotated[
    str, typer.Argument(help="A folder, a GGUF file, or a model's name on the Hugging Face Hub.")
]
GgufFile = Annotated[str | None, Option(help="The GGUF file to take from that folder or model.")]
Device = Annotated[str, Option(help="cpu, cuda, cuda:1, or auto for a GPU if Turnout runs on it.")]
Compute = Annotated[str, Option(help="The activations' type: auto, none, int8, int8_group or fp8.")]


def pick_device(name: str) -> torch.device:
    return default_device() if name.lower() == "auto" else usable_device(name.lower())


def pick_compute(name: str) -> str | None:
    return None if name.lower() == "none" else name.lower().replace("-", "_")
