"""A compiled kernel, and its launch on torch tensors."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from turnout.tile import _driver, _parameters
from turnout.tile._cache import Binary

_MOST_BLOCKS = (2**31 - 1, 65535, 65535)


def launch_grid(grid: int | Sequence[int], threads: int) -> tuple[int, ...]:
    """Checks both, and returns three extents."""
    try:
        extents = [operator.index(n) for n in (grid if isinstance(grid, Sequence) else [grid])]
        operator.index(threads)
    except TypeError:
        raise TypeError(f"grid is {grid!r} and threads is {threads!r}; pass integers") from None
    fits = all(0 <= n <= most for n, most in zip(extents, _MOST_BLOCKS, strict=False))
    if not (1 <= len(extents) <= 3 and fits):
        raise ValueError(f"grid is {grid}; pass one to three extents, from 0 to {_MOST_BLOCKS}")
    if not 1 <= threads <= 1024:
        raise ValueError(f"threads is {threads}; it must be from 1 to 1024")
    return (*extents, 1, 1)[:3]


class Kernel:
    """What `compile` returns. `cubin` and `symbol` serve other launchers, and `log` is NVRTC's."""

    def __init__(self, name: str, binary: Binary) -> None:
        self.name = name
        self.cubin = binary.cubin
        self.symbol = binary.symbol
        self.log = binary.log
        self._parameters = _parameters.read_signature(name, binary.signature)

    def __repr__(self) -> str:
        return f"Kernel({self.name!r})"

    def _device(self, arguments: Sequence[object]) -> int:
        devices = {str(value.device) for value in arguments if isinstance(value, Tensor)}
        if len(devices) > 1 or not all(device.startswith("cuda") for device in devices):
            raise ValueError(
                f"the tensors for {self.name} are on {' and '.join(sorted(devices))}; move them "
                "all to one GPU"
            )
        return torch.device(devices.pop()).index if devices else torch.cuda.current_device()

    def __call__(
        self, *arguments: object, grid: int | Sequence[int], threads: int, shared_bytes: int = 0
    ) -> None:
        """Launches on torch's current stream. `shared_bytes` is for `extern __shared__` only.

        A pointer, a Global or a Tma takes a tensor of its type. An empty grid does nothing.
        """
        _parameters.check_count(self.name, self._parameters, arguments)
        blocks, index = launch_grid(grid, threads), self._device(arguments)
        if 0 in blocks:
            return
        stream = torch.cuda.current_stream(index).cuda_stream
        context = _driver.context_of(index, stream)
        function = _driver.load(self.cubin, self.symbol, context)
        if threads > function.most_threads:
            raise ValueError(
                f"threads is {threads}; the launch bounds or registers of {self.name} allow "
                f"{function.most_threads}"
            )
        if not 0 <= shared_bytes <= function.most_shared_bytes:
            raise ValueError(
                f"shared_bytes is {shared_bytes}; beside its static shared memory, {self.name} "
                f"may have 0 to {function.most_shared_bytes}"
            )
        with _driver.current(context):
            packed = [
                _parameters.pack(parameter, value, _driver.encode)
                for parameter, value in zip(self._parameters, arguments, strict=True)
            ]
            function.launch(blocks, threads, shared_bytes, packed, stream)
