"""`turnout info`."""

import platform

import torch

from turnout import _native
from turnout._base import VERSION
from turnout._bench.catalog import compute_types
from turnout._weights.quantized import gguf_formats


def _describe(device: torch.device) -> str:
    try:
        return _native.describe(device)
    except (RuntimeError, ValueError) as failure:
        return f"not usable: {failure}"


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
    print(f"{'GGUF':<11}bf16, int8_group; on the CPU: {', '.join(gguf_formats())}")
