"""`turnout info`."""

import ctypes
import os
import platform
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from turnout import _native
from turnout._base import VERSION
from turnout._bench.catalog import compute_types
from turnout._bench.check import SHAPES, Result, run
from turnout._bench.running import reason
from turnout._weights.formats import format_of
from turnout._weights.quantized import gguf_formats

_ROW = "{:<17}{:<11}{:<9}{:<8}{:>6}{:>8}  {:<8}{}"
_FOLDERS = re.compile(r"(?<![\w./])/(?:[^\s/]+/)+")
_DRIVER_FILE = Path("/proc/driver/nvidia/version")


def _say(line: str) -> None:
    """The report is for sharing, so a path in an error's text keeps only its file's name."""
    if home := os.path.expanduser("~").rstrip("/"):
        line = line.replace(home, "/~/~")
    print(_FOLDERS.sub("", line).rstrip(), flush=True)


def _driver() -> str:
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return "none"
    release = None
    with suppress(OSError):  # The rest of the file names the host that built the driver.
        release = re.search(r"\s(\d{3,}\.[\d.]+)\s", _DRIVER_FILE.read_text())
    cuda = f"CUDA {version.value // 1000}.{version.value % 1000 // 10}"
    return f"{release[1]}, {cuda}" if release else cuda


def _show_versions() -> None:
    kernels = "with" if _native.built_with_cuda() else "without"
    runtime = f"CUDA runtime {torch.version.cuda}" if torch.version.cuda else "no CUDA runtime"
    system = " ".join((platform.system(), platform.machine(), *platform.libc_ver()))
    for label, text in (
        ("turnout", f"{VERSION}, {kernels} GPU kernels"),
        ("torch", f"{torch.__version__}, {runtime}"),
        ("python", f"{platform.python_version()}, {system}"),
        ("driver", _driver()),
    ):
        _say(f"{label:<11}{text}")


def _show_device(device: torch.device) -> bool:
    """Returns whether Turnout runs on it."""
    try:
        text = _native.describe(device)
    except (RuntimeError, ValueError) as failure:
        _say(f"{device!s:<11}not usable: {reason(failure)}")
        return False
    _say(f"{device!s:<11}{text}")
    return True


def _kernel_name(kernel: dict[str, Any]) -> str:
    return ":".join(str(kernel[key]) for key in ("kernel", "schedule") if key in kernel)


def _row(result: Result) -> str:
    spec = result.spec
    dtype = format_of(spec.dtype)
    format = dtype if spec.format == "bf16" else spec.format
    format += f" g{spec.group_size}" * bool(spec.group_size) + " zeros" * spec.zero_points
    error = "-" if result.worst is None else f"{result.worst:.2%}"
    families = "/".join(dict.fromkeys(kernel["family"] for kernel in result.kernels))
    kernels = " ".join([families, *dict.fromkeys(map(_kernel_name, result.kernels))])
    verdict = "FAILED" if result.failure else "-" if result.left_out else "ok"
    details = "; ".join(filter(None, (kernels, result.failure, result.left_out)))
    compute = spec.compute_argument or "none"
    return _ROW.format(format, compute, dtype, spec.name, result.tokens, error, verdict, details)


def _check(devices: list[torch.device]) -> None:
    # The layers are small, and on a busy machine many threads would only wait for each other.
    torch.set_num_threads(min(torch.get_num_threads(), 4))
    results = []
    for device in devices:
        shape = SHAPES[device.type]
        _say(
            f"\n{device}: {shape.top_k} of {shape.experts} experts, {shape.hidden} x {shape.inner}"
        )
        _say(
            _ROW.format(
                "format", "compute", "dtype", "layer", "tokens", "error", "verdict", "kernels"
            )
        )
        for result in run(device):
            _say(_row(result))
            results.append(result)
    failed = sum(result.failure is not None for result in results)
    left_out = sum(result.left_out is not None for result in results)
    _say(f"\n{len(results) - failed - left_out} passed, {failed} failed, {left_out} left out")
    if failed:
        raise typer.Exit(1)


def info(
    check: Annotated[
        bool,
        typer.Option(
            "--check", help="Check small layers on each device. The exit status is 1 if one fails."
        ),
    ] = False,
) -> None:
    """Show the versions, the devices and the formats."""
    _show_versions()
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    usable = [device for device in (torch.device("cpu"), *gpus) if _show_device(device)]
    if not gpus:
        _say(f"{'cuda':<11}torch sees no GPU")
    if check:
        _check(usable)
        return
    print("\nformat     compute")
    for format, types in compute_types().items():
        print(f"{format:<11}{', '.join(types)}")
    for title, on_gpu in (("GGUF", True), ("  CPU only", False)):
        names = (name for name, row in gguf_formats().items() if row.runs_on_gpu == on_gpu)
        print(f"{title:<11}bf16, int8_group: {', '.join(names)}")
