"""Tensor parallelism. The parts need no process group, so one process holds them all."""

import pytest
import torch
from support.checks import assert_equal, assert_rows_close, assert_same_bits
from support.layers import random_layer
from support.spread import experts_of
from support.weights import FLOAT, INT4, PAIRS, VARIANTS, each_format, values_of

import turnout
from turnout import _reference
from turnout._weights.packed import unpack


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def parts_of(layer, size):
    options = layer.parts | {"activation": layer.activation, "compute": layer.format.compute}
    return [turnout.split_experts(**options, rank=rank, world_size=size) for rank in range(size)]


def held(part, buffer):
    return [values_of(w) for w in unpack(part.get_buffer(buffer), part._layouts[buffer])]


def check_split(layer, size):
    parts, inputs = parts_of(layer, size), layer.inputs(6, dtype=torch.float32)
    real = [part for part in parts if held(part, "_down")[0].any()]
    for name, buffer, index, axis in (
        ("up", "_up", 0, 1),
        ("gate", "_up", 1, 1),
        ("down", "_down", 0, 2),
    ):
        joined = torch.cat([held(part, buffer)[index] for part in real], axis)
        assert_equal(joined, values_of(layer.parts[name]))

    total = sum(part(*inputs) for part in parts)
    if layer.format.compute is None or layer.format.block:
        # The same products, summed in FP32 in another order.
        assert_rows_close(total, experts_of(layer)(*inputs), 1e-5)
    else:  # Each part scales its own inner channels, so it rounds them differently.
        tolerance = _reference.ROW_TOLERANCE[layer.format.compute]
        assert_rows_close(total, experts_of(layer)(*inputs), tolerance)
        assert_rows_close(total, layer.reference()(*inputs), tolerance)


@each_format(PAIRS)
@pytest.mark.parametrize("inner", [704, 1856, 2880])
def test_parts_hold_the_same_weights_and_sum_to_the_layer(format, inner):
    layer = random_layer(format, torch.float32, (2, 136, inner), biases=True)
    for size in (2, 4, 8):
        check_split(layer, size)


@each_format([format for format in VARIANTS if format.compute is None])
def test_every_layout_of_scales_and_an_odd_width(format):
    check_split(random_layer(format, torch.float32, (2, 72, 333), biases=True), 4)


@each_format([FLOAT, INT4])
def test_more_ranks_than_channels(format):
    check_split(random_layer(format, torch.float32, (2, 72, 5), biases=True), 3)


def test_biases_and_shared_experts_count_once():
    zeros, x = torch.zeros(4, 64, 64), torch.randn(3, 64)
    total = 0
    for rank in range(2):
        place = {"rank": rank, "world_size": 2}
        experts = turnout.split_experts(zeros, zeros, down_bias=torch.ones(4, 64), **place)
        shared = turnout.split_experts(
            zeros[0], zeros[0], down_bias=torch.full((64,), 4.0), **place
        )
        total += turnout.MoE(zeros[:, 0], experts, 2, shared)(x)
    assert_same_bits(total, torch.full((3, 64), 5.0))


def test_bad_arguments():
    w = torch.zeros(2, 64, 64)
    with pytest.raises(ValueError, match="below world_size 2"):
        turnout.split_experts(w, w, rank=2, world_size=2)
    with pytest.raises(ValueError, match="gate has out_features 128"):
        turnout.split_experts(w, w, torch.zeros(2, 128, 64), rank=0, world_size=2)
    with pytest.raises(ValueError, match="for the whole layer"):
        turnout.split_experts(w, w, up_bias=torch.zeros(2, 32), rank=0, world_size=2)
    with pytest.raises(ValueError, match="too few for 8 ranks"):
        turnout.expert_range(4, 0, 8)
