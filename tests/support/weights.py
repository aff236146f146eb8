"""The table of formats, and random weights in each that owe nothing to `turnout.quantize`."""

from dataclasses import dataclass, replace

import pytest
import torch

import turnout

FP8 = torch.float8_e4m3fn
HALF_TYPES = (torch.bfloat16, torch.float16)
E2M1_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


@dataclass(frozen=True)
class Format:
    name: str
    compute: str | None = None
    group_size: int = 0
    zeros: bool = False
    per_tensor: bool = False
    scale_type: torch.dtype | None = None  # None follows the activations.

    def __str__(self):
        marks = {
            f"g{self.group_size}": self.group_size,
            "zeros": self.zeros,
            "tensor": self.per_tensor,
            type_name(self.scale_type): self.scale_type,
            f"a{self.compute}": self.compute,
        }
        return "_".join([self.name, *(mark for mark, wanted in marks.items() if wanted)])

    @property
    def block(self):
        """The inputs that share an activation scale, or None for a whole row."""
        return 128 if self.name == "fp8_block" else None

    def scales_shape(self, experts, outputs, inputs):
        if self.per_tensor:
            return experts, 1, 1
        fixed = {"fp8_block": 128, "mxfp4": 32, "nvfp4": 16}
        group = fixed.get(self.name) or self.group_size or inputs
        return experts, -(-outputs // (self.block or 1)), -(-inputs // group)


FLOAT = Format("float")
INT4 = Format("int4", group_size=128)
W8A8 = Format("int8", "int8", scale_type=torch.float32)
FP8_FP8 = Format("fp8", "fp8", scale_type=torch.float32)
FP8_BLOCK = Format("fp8_block", "fp8", scale_type=torch.float32)

# Each pair of format and compute, as checkpoints usually have it.
PAIRS = (
    FLOAT,
    *(replace(INT4, compute=compute) for compute in (None, "int8", "fp8")),
    *(replace(f, compute=c) for f in (W8A8, FP8_FP8, FP8_BLOCK) for c in (None, f.compute)),
    Format("mxfp4"),
    Format("nvfp4"),
)
# Every other way to lay out scales and zero points.
VARIANTS = (
    *(
        Format("int4", compute, group_size, zeros)
        for compute in (None, "int8", "fp8")
        for group_size in (32, 64, 128, 0)
        for zeros in (False, True)
        if (group_size, zeros) != (128, False)
    ),
    *(
        Format("int8", None, group_size, zeros)
        for group_size, zeros in ((32, True), (64, False), (128, False), (128, True), (0, True))
    ),
    *(replace(f, compute=c, per_tensor=True) for f in (W8A8, FP8_FP8) for c in (None, f.compute)),
    *(replace(INT4, scale_type=dtype) for dtype in (torch.float32, torch.float16)),
    replace(FP8_BLOCK, scale_type=None),
)
# One of each way in which activations reach a GEMM.
PATHS = (FLOAT, INT4, W8A8, FP8_BLOCK)
EIGHT_BIT = tuple(format for format in PAIRS if format.compute)


def type_name(dtype):
    return str(dtype).removeprefix("torch.")


def each_format(formats):
    return pytest.mark.parametrize("format", formats, ids=str)


each_half_type = pytest.mark.parametrize("dtype", HALF_TYPES, ids=type_name)


def pack_nibbles(codes):
    codes = torch.nn.functional.pad(codes, (0, codes.shape[-1] % 2))
    return (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)


def assemble(format, codes, scales, dtype, zeros=None, global_scales=None):
    """From one integer code an element (or FP8 values), and scales as float32 values."""
    experts, _, inputs = codes.shape
    if format.name == "mxfp4":
        scales = (scales.log2().round() + 127).to(torch.uint8)
    else:
        scales = scales.to(FP8 if format.name == "nvfp4" else format.scale_type or dtype)
    if format.name == "nvfp4" and global_scales is None:
        global_scales = torch.ones(experts)
    if format.name.endswith("4"):
        codes = pack_nibbles(codes)
    else:
        codes = codes.to(torch.int8 if format.name == "int8" else FP8)
    return turnout.QuantizedWeight(
        format.name,
        codes,
        scales,
        zeros=None if zeros is None else zeros.to(codes.dtype),
        global_scales=global_scales,
        group_size=format.group_size,
        in_features=inputs,
    )


def random_weight(format, shape, dtype=torch.bfloat16, gain=1.0):
    """[experts, out, in] over all codes, with uneven scales, keeping the size of its input."""
    size = gain * shape[-1] ** -0.5
    if format.name == "float":
        return (torch.randn(shape) * size).to(dtype)
    grid = format.scales_shape(*shape)
    scales = size * 2 ** (2 * torch.rand(grid) - 1)
    if format.name == "int4":
        zeros = torch.randint(16, grid) if format.zeros else None
        return assemble(format, torch.randint(16, shape), scales / 5, dtype, zeros)
    if format.name == "int8":
        zeros = torch.randint(-128, 128, grid) if format.zeros else None
        return assemble(format, torch.randint(-128, 128, shape), scales / 80, dtype, zeros)
    if format.name == "mxfp4":
        return assemble(format, torch.randint(16, shape), scales / 3, dtype)
    if format.name == "nvfp4":
        outer = size / 300 * (1 + torch.rand(shape[0]))
        return assemble(format, torch.randint(16, shape), scales / size * 70, dtype, None, outer)
    return assemble(format, (torch.randn(shape) * 128).clamp(-448, 448), scales / 128, dtype)


def encode(format, values, dtype=torch.bfloat16, scales=None):
    """A weight whose codes stand for `values`, times `scales`. They must fit the format."""
    if format.name == "float":
        return values.to(dtype)
    grid = format.scales_shape(*values.shape)
    scales = torch.ones(grid) if scales is None else scales
    if format.name in ("mxfp4", "nvfp4"):
        codes = torch.bucketize(values.abs().float(), torch.tensor(E2M1_MAGNITUDES))
        return assemble(format, codes + 8 * (values < 0), scales, dtype)
    if format.name not in ("int4", "int8"):
        return assemble(format, values, scales, dtype)
    middle = 8 if format.name == "int4" else 0
    if not format.zeros:
        return assemble(format, values.long() + middle, scales, dtype)
    zeros, inputs = torch.randint(-4, 4, grid) + middle, values.shape[-1]
    spread = zeros.repeat_interleave(format.group_size or inputs, dim=-1)[..., :inputs]
    return assemble(format, values.long() + spread, scales, dtype, zeros)


def integer_weight(format, shape, dtype=torch.bfloat16, largest=4):
    """Integers up to `largest`, at most 4, times scales of 1 or 2: every sum of them is exact."""
    scales = torch.randint(1, 3, format.scales_shape(*shape)).float()
    return encode(format, torch.randint(-largest, largest + 1, shape), dtype, scales)


def values_of(weight):
    return (weight if isinstance(weight, torch.Tensor) else weight.dequantize()).double()


def exact_input(format, values, dtype=torch.bfloat16):
    """`x` and the options with which small integers reach a GEMM unrounded."""
    if format.compute is None:
        return values.to(dtype), {}
    rows, inputs = values.shape
    scales = torch.ones(rows, -(-inputs // (format.block or inputs)))
    return values.to(torch.int8 if format.compute == "int8" else FP8), {"x_scales": scales}
