"""Loads and stores of tiles and vectors, at every kind of edge and alignment."""

import struct

import pytest
import torch
from support.checks import assert_equal, assert_same_bits

pytestmark = [pytest.mark.backends("emulated", "gpu"), pytest.mark.hopper]

KERNELS = "tests/tile/kernels/moves.cu"
BF16, F16, F32, E4M3 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
MARGIN = 512


def index(*coordinates):
    return struct.pack("4i", *coordinates)


def padded(tensor):
    return torch.nn.functional.pad(tensor.double(), (MARGIN,) * 4)


def cut(tensor, at, shape):
    batch, depth, row, column = at
    if not (0 <= batch < tensor.shape[0] and 0 <= depth < tensor.shape[1]):
        return torch.zeros(shape, dtype=torch.float64)
    return padded(tensor[batch, depth])[MARGIN + row :, MARGIN + column :][: shape[0], : shape[1]]


def paste(tensor, at, tile):
    batch, depth, row, column = at
    if 0 <= batch < tensor.shape[0] and 0 <= depth < tensor.shape[1]:
        whole = padded(tensor[batch, depth])
        whole[MARGIN + row :, MARGIN + column :][: len(tile), : tile.shape[1]] = tile
        tensor[batch, depth] = whole[MARGIN:-MARGIN, MARGIN:-MARGIN]


def random(dtype, *shape):
    return (torch.randn(shape) * 30).clamp(-120, 120).to(dtype)


# Where the tile is read and written, in tensors of [2, 3, 140, 288] unless a view cuts them.
PLACES = {
    "inside": ((1, 2, 5, 16), (0, 1, 3, 32)),
    "reads past the end": ((0, 1, 135, 272), (1, 0, 0, 0)),
    "writes past the end": ((1, 1, 0, 0), (1, 2, 137, 272)),
    "reads before the start": ((0, 0, -3, -16), (0, 0, 0, 0)),
    "reads no matrix": ((0, 3, 0, 0), (1, 1, 0, 0)),
    "writes no matrix": ((0, 0, 0, 0), (2, 0, 0, 0)),
}
UNDESCRIBED_PLACES = {
    "odd columns": ((1, 0, 1, 3), (0, 2, 2, 5)),
    "odd and before the start": ((1, 0, -1, -3), (0, 2, -2, -5)),
}
VIEWS = {
    "dense": lambda whole: whole,
    "ragged rows": lambda whole: whole[..., :277],
}
UNDESCRIBED_VIEWS = {
    "odd start": lambda whole: whole[..., 3:],
    "odd stride": lambda whole: whole.as_strided(whole.shape, (3 * 140 * 287, 140 * 287, 287, 1))[
        ..., :285
    ],
}
MOVES = {
    # The tile's shape, and the types that it has from input to output.
    "through_shared<bf16, 24, 128>": ((24, 128), [BF16]),
    "through_shared<float, 64, 32>": ((64, 32), [F32]),
    "through_shared<s8, 8, 256>": ((8, 256), [torch.int8]),
    "through_pipeline<bf16, 72, 128>": ((72, 128), [BF16]),
    "through_tma<bf16, 128, 128>": ((128, 128), [BF16]),
    "through_tma<float, 64, 32>": ((64, 32), [F32]),
    "through_registers<float, float, float, 24>": ((64, 24), [F32]),
    "through_registers<bf16, float, f16, 64>": ((64, 64), [F16, F32, BF16]),
    "through_registers<float, bf16, float, 32>": ((64, 32), [F32, BF16, F32]),
    "through_registers<int32_t, int32_t, s8, 8>": ((64, 8), [torch.int8, torch.int32]),
    "registers_then_shared<bf16, float, 128>": ((64, 128), [F32, BF16]),
    "registers_then_shared<e4m3, f16, 128>": ((64, 128), [F16, E4M3]),
    "shared_then_registers<float, float, 64>": ((64, 64), [F32]),
    "shared_then_registers<f16, f16, 128>": ((64, 128), [F16]),
    "through_vectors<PerRow<float>>": ((2, 64), [BF16, F16, F32]),
    "through_vectors<PerColumn<float, 200>>": ((2, 200), [BF16, F16, F32]),
}


@pytest.mark.parametrize("name", MOVES)
def test_a_tile_arrives_and_nothing_else_changes(launch, name):
    shape, types = MOVES[name]
    views, places = VIEWS, PLACES
    if "tma" not in name:
        views, places = views | UNDESCRIBED_VIEWS, places | UNDESCRIBED_PLACES
    source, before = random(types[0], 2, 3, 140, 288), random(types[-1], 2, 3, 140, 288)
    for view_name, view in views.items():
        for place, (read_at, write_at) in places.items():
            tile = cut(view(source), read_at, shape)
            for dtype in types:
                tile = tile.to(dtype)
            out, expected = before.clone(), before.clone()
            # TMA stores only to rows of whole 16 bytes.
            target = (lambda whole: whole[..., :280]) if "tma" in name else view
            paste(target(expected), write_at, tile.double())
            launch(KERNELS, name, target(out), index(*write_at), view(source), index(*read_at))
            assert_same_bits(out, expected, f"for {view_name}, {place}")


def test_a_kernel_builds_layouts_from_raw_pointers(launch):
    source, out = torch.randn(2, 3, 4, 5), torch.zeros(3, 2, 4, 5)
    facts = torch.zeros(10, dtype=torch.int64)
    launch(KERNELS, "from_raw_pointers<3, 5>", out, facts, source, 2, 4, grid=6)
    assert_equal(out[:, :, :2], source.transpose(0, 1)[:, :, :2])
    assert not out[:, :, 2:].any()
    assert facts.tolist() == [*source.shape, *source.stride()[:3], source.numel() - 1, 4, 0]


def test_threads_reach_single_elements_of_shared_memory(launch):
    square, vector, out = torch.randn(64, 64), torch.randn(64), torch.zeros(64, 64)
    launch(KERNELS, "shared_elements<64>", out, square, vector, threads=256)
    assert_equal(out, square.T + vector)


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize("matrices", [1, 3, 11])
@pytest.mark.parametrize("skipped", [0, 1])
def test_each_consumer_gets_every_stage_in_order(launch, stages, matrices, skipped):
    first = torch.randn(matrices, 64, 32)
    second = torch.randn(matrices, 64, 36)[..., skipped : skipped + 32]
    out = torch.zeros(2, matrices, 64, 64)
    launch(KERNELS, f"relay<{stages}>", out, first, second, threads=384)
    assert_equal(out, torch.cat([first, second], -1).expand_as(out))
