"""Random blocks in each of GGUF's formats, and their values by the gguf package."""

import gguf
import numpy
import pytest
import torch

import turnout

# Where each type has float16 scales.
HALVES = {
    "Q4_0": (0,),
    "Q4_1": (0, 2),
    "Q5_0": (0,),
    "Q5_1": (0, 2),
    "Q8_0": (0,),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    "IQ4_NL": (0,),
    "IQ4_XS": (0,),
    "MXFP4": (),
    "NVFP4": (),
}
TYPES = tuple(HALVES)
GPU_TYPES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "MXFP4")
each_type = pytest.mark.parametrize("type", TYPES)


def block_size(type):
    """Its inputs and its bytes."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]]


def values_by_gguf(blocks, type):
    with numpy.errstate(all="ignore"):
        return torch.from_numpy(gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[type]))


def random_bytes(type, shape):
    """uint8 [..., blocks, bytes] for values of `shape`. Some of its scales are not finite."""
    inputs, size = block_size(type)
    return torch.randint(256, (*shape[:-1], shape[-1] // inputs, size), dtype=torch.uint8)


def random_blocks(type, shape):
    """Every code and sub-scale occurs, and the matrices roughly keep the size of their input."""
    blocks = random_bytes(type, shape)
    grid = (*blocks.shape[:-1], 1)

    def fill(size):
        for offset in HALVES[type]:
            scales = size * (0.5 + torch.rand(grid)) * (torch.randint(2, grid) * 2 - 1)
            blocks[..., offset : offset + 2] = scales.half().view(torch.uint8)

    if type == "MXFP4":
        blocks[..., :1] = torch.randint(120, 123, grid)
    elif type == "NVFP4":
        blocks[..., :4] &= 0x87  # Subnormal scales, with or without the unused sign.
        blocks[..., :2] |= 0x08
    else:
        fill(1.0)
        fill(shape[-1] ** -0.5 / values_by_gguf(blocks.flatten(-2), type).std())
    return blocks.flatten(-2)


def short_blocks(type, shape):
    """Every code occurs, with scales so short that a bfloat16 holds each value exactly."""
    blocks = random_bytes(type, shape)
    for offset in HALVES[type]:
        signs = torch.randint(2, (*blocks.shape[:-1], 1)) * 2 - 1
        blocks[..., offset : offset + 2] = (signs / 64).half().view(torch.uint8)
    if type == "MXFP4":
        blocks[..., 0] = blocks[..., 0] % 3 + 121
    elif type == "Q6_K":
        blocks[..., 192:208] = blocks[..., 192:208] % 5 - 2
    elif type.endswith("_K"):
        blocks[..., 4:12] &= 0x03
        blocks[..., 12:16] &= 0x33
    return blocks.flatten(-2)


def random_gguf(type, shape):
    return turnout.QuantizedWeight.from_gguf(random_blocks(type, shape), type)
