"""Chooses the device for a model or a command."""

import torch

from turnout import _native
from turnout._base.arguments import check_device


def usable_device(device: torch.device | str | int) -> torch.device:
    """Raises ValueError, with the reason, unless Turnout's kernels run on `device`."""
    device = check_device(device)
    try:
        _native.describe(device)
    except RuntimeError as error:
        raise ValueError(f"device is {device}, which Turnout cannot use: {error}") from error
    return device


def default_device() -> torch.device:
    """The current GPU if Turnout's kernels run on it, and otherwise the CPU."""
    try:
        return usable_device("cuda")
    except (ValueError, RuntimeError):  # torch raises the latter if the driver is too old for it.
        return torch.device("cpu")


def has_fp8(device: torch.device) -> bool:
    """Whether `compute="fp8"` runs on `device`. Weights in FP8 run everywhere."""
    return device.type != "cuda" or _native.has_fp8(device)
