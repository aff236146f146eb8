"""A compiled kernel, the bytes that Python's values become for its parameters, and its launch."""

import enum
import numbers
import operator
import re
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from turnout._base.arguments import check_tensor
from turnout.tile import _driver
from turnout.tile._nvrtc import Binary

# In the order of `type_code` in turnout/tile/detail/signature.h.
_TYPES = (
    *(None, torch.float32, torch.int32, torch.bfloat16, torch.float16, torch.float8_e4m3fn),
    *(torch.int8, torch.float64, torch.bool, torch.int8, torch.uint8, torch.int16, torch.uint16),
    *(torch.uint32, torch.int64, torch.int64, torch.uint64, torch.uint64),
)
_CODES_EACH = 8
_AXES = ("batches", "depth", "rows", "columns")
_DYNAMIC = -1
_MOST = 2**31 - 1

# Takes an address, and the extents and strides of [batch, depth, row, byte], in bytes.
Encoder = Callable[[int, Sequence[int], Sequence[int]], bytes]


class Kind(enum.Enum):
    VALUE = 0
    POINTER = 1
    GLOBAL = 2
    TMA = 3


@dataclass(frozen=True)
class Parameter:
    label: str
    kind: Kind
    dtype: torch.dtype | None  # None for a type that is not in _TYPES.
    const: bool
    size: int
    extents: tuple[int, ...]


def read_signature(kernel: str, symbol: str) -> tuple[Parameter, ...]:
    codes = [int(code.replace("n", "-")) for code in re.findall(r"Li(n?\d+)E", symbol)]
    groups = [codes[at : at + _CODES_EACH] for at in range(0, len(codes), _CODES_EACH)]
    return tuple(
        Parameter(
            f"argument {i} of {kernel}", Kind(kind), _TYPES[code], bool(const), size, (*rest,)
        )
        for i, (kind, code, const, size, *rest) in enumerate(groups)
    )


def check_count(kernel: str, parameters: Sequence[Parameter], arguments: Sequence[object]) -> None:
    if len(arguments) != len(parameters):
        raise TypeError(f"{kernel} takes {len(parameters)} arguments, and got {len(arguments)}")


def pack_value(parameter: Parameter, value: object) -> bytes:
    dtype, label, given = parameter.dtype, parameter.label, type(value).__name__
    if dtype is None:
        if not isinstance(value, bytes) or len(value) != parameter.size:
            raise TypeError(f"{label} is a struct; pass it as {parameter.size} bytes")
        return value
    if dtype.is_floating_point:
        if not isinstance(value, numbers.Real):
            raise TypeError(f"{label} is of type {given}; pass a float")
        if dtype == torch.float32 and abs(float(value)) < 1e38:
            return struct.pack("f", value)  # Much quicker than a tensor.
        number = torch.tensor([float(value)], dtype=torch.float64, device="cpu").to(dtype)
        return number.view(torch.uint8).numpy().tobytes()
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"{label} is of type {given}; pass an int")
    least, most = (
        (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    )
    if not least <= int(value) <= most:
        raise ValueError(f"{label} is {value}; it must be from {least} to {most}")
    return int(value).to_bytes(parameter.size, "little", signed=least < 0)


def _layout(parameter: Parameter, tensor: Tensor) -> tuple[list[int], list[int]]:
    """Four extents, and the strides of the first three."""
    label, shape = parameter.label, list(tensor.shape)
    if len(shape) > 4:
        raise ValueError(f"{label} has shape {shape}; reshape it to four dimensions or fewer")
    extents = [1] * (4 - len(shape)) + shape
    strides = [0] * (4 - len(shape)) + list(tensor.stride())
    for axis, extent, fixed in zip(_AXES, extents, parameter.extents, strict=True):
        if fixed not in (_DYNAMIC, extent):
            raise ValueError(f"{label} has shape {shape}; the kernel fixes its {axis} at {fixed}")
    if max(extents) > _MOST or (
        parameter.kind is Kind.TMA and extents[3] * tensor.itemsize > _MOST
    ):
        raise ValueError(f"{label} has shape {shape}; reshape it to extents below 2**31")
    if strides[3] != 1 and extents[3] > 1 and tensor.numel() > 0:
        raise ValueError(
            f"{label} has a last stride of {strides[3]}; it must be 1, so call .contiguous()"
        )
    return extents, [s if n > 1 else 0 for n, s in zip(extents[:3], strides, strict=False)]


def _pack_descriptor(parameter: Parameter, tensor: Tensor, encode: Encoder) -> bytes:
    extents, strides = _layout(parameter, tensor)
    # The driver checks even a stride that is never taken.
    steps = [s * tensor.itemsize if n > 1 else 16 for n, s in zip(extents, strides, strict=False)]
    if tensor.numel() == 0 or any(n % 16 for n in (tensor.data_ptr(), *steps)):
        raise ValueError(
            f"{parameter.label} has shape {list(tensor.shape)}, strides {list(tensor.stride())} "
            f"and an address of {tensor.data_ptr() % 16} modulo 16; a Tma needs a tensor that is "
            "not empty, with an address and strides that are multiples of 16 bytes, so pad its "
            "rows or take a Global"
        )
    if not parameter.const and extents[3] * tensor.itemsize % 16 != 0:
        raise ValueError(
            f"{parameter.label} has rows of {extents[3] * tensor.itemsize} bytes, and TMA would "
            "store past their end; pad them to a multiple of 16, or take a const Tma or a Global"
        )
    description = encode(tensor.data_ptr(), [*extents[:3], extents[3] * tensor.itemsize], steps)
    return (description + struct.pack("4i", *extents)).ljust(parameter.size, b"\0")


def pack(parameter: Parameter, value: object, encode: Encoder) -> bytes:
    label = parameter.label
    if parameter.kind is Kind.VALUE:
        return pack_value(parameter, value)
    if parameter.kind is Kind.POINTER and value is None:
        return struct.pack("Q", 0)
    if not isinstance(value, Tensor):
        raise TypeError(f"{label} is of type {type(value).__name__}; pass a torch tensor")
    if parameter.dtype not in (None, check_tensor(label, value).dtype):
        raise TypeError(f"{label} is {value.dtype}; the kernel takes {parameter.dtype}")
    if value.is_conj():
        raise ValueError(f"{label} is a view that torch conjugates lazily; pass its resolve_conj()")
    if parameter.kind is Kind.TMA:
        return _pack_descriptor(parameter, value, encode)
    if parameter.kind is Kind.GLOBAL:
        extents, strides = _layout(parameter, value)
        return struct.pack("Q4i3q", value.data_ptr(), *extents, *strides)
    if not value.is_contiguous():
        raise ValueError(
            f"{label} has strides {list(value.stride())}, which a pointer cannot carry; call "
            ".contiguous(), or take a Global"
        )
    return struct.pack("Q", value.data_ptr())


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
        self._parameters = read_signature(name, binary.signature)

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
        check_count(self.name, self._parameters, arguments)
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
                pack(parameter, value, _driver.encode)
                for parameter, value in zip(self._parameters, arguments, strict=True)
            ]
            function.launch(blocks, threads, shared_bytes, packed, stream)
