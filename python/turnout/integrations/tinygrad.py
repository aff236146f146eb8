"""Tile kernels and the MoE layer on tinygrad's tensors, with no copy and no change to tinygrad."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch

try:
    from tinygrad.device import Buffer, Device
    from tinygrad.dtype import dtypes
    from tinygrad.engine.realize import capturing
    from tinygrad.tensor import Tensor
    from tinygrad.uop import Ops
    from tinygrad.uop.ops import KernelInfo, ProgramInfo, UOp
except ImportError as error:
    raise ImportError(f"{error}; run `pip install 'turnout[tinygrad]'`") from error

from turnout._layers.moe import Experts, MoE
from turnout.tile import Kernel, _driver, _kernel
from turnout.tile._kernel import Kind, Parameter, launch_grid

__all__ = ["as_torch", "custom_kernel", "forward"]

_SAME_NAMES = ("bool", "bfloat16", "float16", "float32", "float64")
_INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_TO_TORCH = {getattr(dtypes, name): getattr(torch, name) for name in _SAME_NAMES + _INTEGERS}
_TO_TORCH[dtypes.fp8e4m3] = torch.float8_e4m3fn
_FROM_TORCH = {value: key for key, value in _TO_TORCH.items()}


def _device_of(tensors: Sequence[object], kinds: Sequence[str]) -> str:
    devices = set()
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"a tensor is of type {type(tensor)}; pass a tinygrad Tensor")
        if not all(isinstance(extent, int) for extent in tensor.shape):
            raise ValueError(f"a tensor has the symbolic shape {tensor.shape}; pass a fixed one")
        devices.add(str(tensor.device))
    if len(devices) != 1 or min(devices).partition(":")[0] not in kinds:
        raise ValueError(
            f"the tensors are on {sorted(devices)}; they must share one {' or '.join(kinds)} "
            'device, so set DEV=CUDA or call .to("CUDA")'
        )
    return devices.pop()


def _gpu_index(device: str) -> int:
    return int(device.partition(":")[2] or 0)


def _check_for_tinygrad(parameters: Sequence[Parameter], arguments: Sequence[Any]) -> None:
    after_integer = False
    for parameter, value in zip(parameters, arguments, strict=True):
        if parameter.kind is Kind.VALUE and parameter.dtype in (torch.int32, torch.int64):
            _kernel.pack_value(parameter, value)
            after_integer = True
            if capturing:
                raise RuntimeError(
                    f"{parameter.label} is an int, which TinyJit would not replay; make it a "
                    "template argument of the kernel"
                )
        elif parameter.kind is not Kind.POINTER or after_integer:
            raise TypeError(
                f"{parameter.label} is not one that tinygrad can pass; take pointers first and "
                "then ints, and build each Global in the kernel"
            )
        elif not isinstance(value, Tensor):
            raise TypeError(f"{parameter.label} is of type {type(value)}; pass a tinygrad Tensor")
        elif parameter.dtype not in (None, _TO_TORCH.get(value.dtype)):
            wanted = _FROM_TORCH[parameter.dtype]
            raise TypeError(f"{parameter.label} is {value.dtype}; the kernel takes {wanted}")


def _require_hopper(tensors: Sequence[Tensor]) -> None:
    device = _device_of(tensors, ["CUDA"])
    if (architecture := Device[device].arch) != "sm_90":
        raise RuntimeError(f"device {device} is {architecture}; use a Hopper GPU (H100, H200)")


def custom_kernel(
    kernel: Kernel, *arguments: Tensor | int, grid: int | Sequence[int], threads: int
) -> list[Tensor]:
    """Puts a launch into tinygrad's graph, and returns the tensors as they are after it.

    The kernel takes pointers and then ints, and writes through those pointers that are not const.
    tinygrad launches it, lazily. Within TinyJit, the kernel takes only pointers.
    """
    if not isinstance(kernel, Kernel):
        raise TypeError(f"kernel is of type {type(kernel)}; pass what turnout.tile.compile returns")
    parameters = kernel._parameters
    _kernel.check_count(kernel.name, parameters, arguments)
    _check_for_tinygrad(parameters, arguments)
    blocks = launch_grid(grid, threads)
    tensors = [value.contiguous() for value in arguments if isinstance(value, Tensor)]
    _require_hopper(tensors)
    if 0 in blocks:
        return tensors

    # An integer reaches a kernel only as a bound variable, and a schedule has one value for a name.
    variables, bound = [], []
    for slot in range(len(tensors), len(arguments)):
        number, dtype = int(cast(int, arguments[slot])), _FROM_TORCH[parameters[slot].dtype]
        name = f"turnout_{slot}_{dtype.bitsize}_{number}".replace("-", "m")
        limits = min(number, 0), max(number, 1)
        variables.append(UOp.variable(name, *limits, dtype=dtype, param=True))
        bound.append(UOp.variable(name, *limits, dtype=dtype).bind(number))

    slots = tuple(range(len(tensors)))
    buffers = [UOp.placeholder((int(t.numel()),), t.dtype, i) for i, t in enumerate(tensors)]
    sink = UOp.sink(*buffers, *variables, arg=KernelInfo(name=kernel.symbol))
    launch = ProgramInfo(
        name=kernel.symbol,
        global_size=blocks,
        local_size=(threads, 1, 1),
        vars=tuple(variables),
        globals=slots,
        outs=tuple(slot for slot in slots if not parameters[slot].const),
        ins=slots,
    )
    steps = (
        UOp(Ops.LINEAR, src=(*buffers, sink)),
        UOp(Ops.SOURCE, arg=f"// {kernel.name}"),
        UOp(Ops.BINARY, arg=kernel.cubin),
    )
    program = UOp(Ops.PROGRAM, src=(sink, *steps), arg=launch)
    call = program.call(*(tensor.uop for tensor in tensors), *bound)
    return [Tensor(tensor.uop.after(call)) for tensor in tensors]


class _GpuBytes:
    """torch keeps this, and so the buffer, for as long as it has a view."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self.__cuda_array_interface__ = {
            "shape": (buffer.nbytes,),
            "typestr": "|u1",
            "data": (buffer._buf.value, False),
            "version": 2,
        }


def _buffer_of(tensor: Tensor) -> Buffer | None:
    if tensor.dtype not in _TO_TORCH:
        raise TypeError(f"a tensor is {tensor.dtype}, which torch does not have; cast it")
    if 0 in tensor.shape:
        return None
    return cast(Buffer, tensor.realize().contiguous().realize().uop.buffer).ensure_allocated()


def _view(tensor: Tensor, buffer: Buffer | None, device: torch.device) -> torch.Tensor:
    dtype, shape = _TO_TORCH[tensor.dtype], cast(tuple[int, ...], tensor.shape)
    if buffer is None:
        return torch.empty(shape, dtype=dtype, device=device)
    if device.type == "cuda":
        flat = torch.as_tensor(_GpuBytes(buffer), device=device)
    else:
        memory: Any = (ctypes.c_uint8 * buffer.nbytes).from_buffer(
            buffer.as_memoryview(force_zero_copy=True)
        )
        memory.buffer = buffer
        flat = torch.frombuffer(memory, dtype=torch.uint8)
    return flat.view(dtype).view(shape)


def _order(first: tuple[int, int], then: tuple[int, int]) -> None:
    """Makes one stream wait for another, each given with its context. The host does not wait."""
    with _driver.current(first[0]):
        event = _driver.call("cuEventCreate", 2)  # With no timing.
        _driver.call("cuEventRecord", event, first[1])
    with _driver.current(then[0]):
        _driver.call("cuStreamWaitEvent", then[1], event, 0)
    _driver.call("cuEventDestroy", event)


@contextmanager
def _on_torch_stream(device: str) -> Iterator[None]:
    """tinygrad has a CUDA context of its own, and works on its default stream."""
    index = _gpu_index(device)
    theirs = ctypes.cast(cast(Any, Device[device]).context, ctypes.c_void_p).value or 0, 0
    context = _driver.primary_context(index)
    with _driver.current(context):
        ours = context, torch.cuda.current_stream(index).cuda_stream
        _order(theirs, ours)
        try:
            yield
        finally:
            _order(ours, theirs)


@contextmanager
def as_torch(*tensors: Tensor) -> Iterator[list[torch.Tensor]]:
    """Realizes the tensors and gives torch views of them. Do only torch's work inside the block.

    That work follows all that tinygrad has started, and precedes all that it starts later. A tensor
    that is not contiguous is copied first, so writes to its view are lost. With no tensors, the
    block serves any other work of torch's on the first GPU.
    """
    name = _device_of(tensors, ["CUDA", "CPU"]) if tensors else "CUDA"
    if capturing:
        raise RuntimeError("TinyJit cannot replay torch's work; call this between jitted functions")
    buffers = [_buffer_of(tensor) for tensor in tensors]
    with ExitStack() as stack:
        if name.startswith("CUDA"):
            stack.enter_context(_on_torch_stream(name))
            device = torch.device("cuda", _gpu_index(name))
        else:
            Device[name].synchronize()
            device = torch.device("cpu")
        yield [_view(*pair, device) for pair in zip(tensors, buffers, strict=True)]


def forward(layer: MoE | Experts, x: Tensor, *more: Tensor, **options: Tensor) -> Tensor:
    """`layer(x, *more, **options)` for tinygrad tensors. It writes straight into a new one."""
    if not isinstance(layer, MoE | Experts):
        raise TypeError(f"layer is of type {type(layer)}; pass a turnout.MoE or turnout.Experts")
    device = _device_of([x, *more, *options.values()], ["CUDA", "CPU"])
    if "out" not in options:
        options["out"] = Tensor.empty(*x.shape, dtype=x.dtype, device=device)
    elif not options["out"].realize().uop.has_buffer_identity(after_ok=True):
        raise ValueError("out is a view, which would be written to a copy; pass a whole tensor")
    with as_torch(x, *more, *options.values()) as views:
        named = dict(zip(options, views[1 + len(more) :], strict=True))
        layer(*views[: 1 + len(more)], **named)
    return options["out"]
