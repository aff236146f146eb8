"""Which kernels each real card gets, and that their configurations fit it.

The emulation refuses a launch with more shared memory than the card has, and any instruction or
kind of launch that the card lacks.
"""

import ctypes
from contextlib import contextmanager

import pytest
import torch
from support.backend import Card, emulated_library
from support.checks import assert_rows_close, assert_same_bits
from support.layers import random_layer
from support.weights import FLOAT, FP8_BLOCK, INT4, PAIRS, W8A8, Format, each_format

import turnout
from turnout import _native, _reference

pytestmark = pytest.mark.emulated

CARDS = {
    "A100": (Card(80, 108, 163), "sm_80"),
    "RTX 3090": (Card(86, 82, 99), "sm_80"),
    "Jetson Orin": (Card(87, 16, 163), "sm_80"),
    "RTX 4090": (Card(89, 128, 99), "sm_89"),
    "L40S": (Card(89, 142, 99), "sm_89"),
    "H100": (Card(90, 132, 227), "sm_90a"),
    "B200": (Card(100, 148, 227), "sm_90"),
    "B300": (Card(103, 160, 227), "sm_90"),
    "RTX 5090": (Card(120, 170, 99), "sm_90"),
    "DGX Spark": (Card(121, 48, 99), "sm_90"),
    "a later one, through PTX": (Card(130, 64, 99), "sm_90"),
}
# The largest blocks of each width of code and of token, and those with scales for their tokens.
LARGEST = (
    FLOAT,
    Format("int4", None, 32, zeros=True, scale_type=torch.float32),
    Format("int8", None, 32, zeros=True, scale_type=torch.float32),
    Format("int4", "int8_group", 32, zeros=True, scale_type=torch.float32),
    W8A8,
    FP8_BLOCK,
)


@contextmanager
def on(card):
    with _native.use_library(emulated_library(card)):
        yield
    ctypes.CDLL(str(emulated_library(card))).turnout_emulation_release_memory()


@pytest.mark.parametrize("name", CARDS)
def test_a_card_gets_its_kernels_and_every_size_of_tile_fits(name):
    card, target = CARDS[name]
    torch.manual_seed(0)
    with on(card):
        described = f"capability {card.capability / 10}, {card.sm_count} SMs, using {target}"
        assert _native.describe("cpu").endswith(described)
        assert _native.has_fp8("cpu") == (card.capability >= 89)
        for format in LARGEST[: None if _native.has_fp8("cpu") else -1]:
            layer = random_layer(format, shape=(2, 128, 128))
            reference, tolerance = layer.reference(), _reference.ROW_TOLERANCE[format.compute]
            experts = turnout.Experts(**layer.parts, compute=format.compute)
            # The decode kernel's own CTAs would take long to emulate on so many SMs.
            for tokens, width in ((8, 0), (20, 0), (20, 32), (20, 192)):
                inputs = layer.inputs(tokens)
                with _native.tuning(f"up.width={width} down.width={width} decode_ctas=2"):
                    assert_rows_close(experts(*inputs), reference(*inputs), tolerance)


@pytest.mark.parametrize("weight_type", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("tile", [8, 16, 32])
def test_the_router_fits_the_least_shared_memory(tile, weight_type):
    torch.manual_seed(0)
    layer, x = random_layer(FLOAT, shape=(4, 2200, 8)), torch.randn(33, 2200).bfloat16()
    router, outputs = (torch.randn(4, 2200) / 47).to(weight_type), []
    for card in (None, Card(86), Card(120)):
        with on(card), _native.tuning(f"router_tile={tile}"):
            outputs.append(turnout.MoE(router, turnout.Experts(**layer.parts), 2)(x))
    assert_same_bits(tuple(outputs[1:]), (outputs[0],) * 2)


def test_routing_among_the_most_experts_fits_the_least_shared_memory():
    logits = torch.stack([torch.randperm(4096) / 1024 for _ in range(5)])
    with on(Card(86)):
        ids, _ = turnout.route(logits, 64, num_groups=4096, top_groups=64, group_score="best")
        counts = turnout.plan(ids.repeat(16, 1), 4096).counts
    assert_same_bits(ids.long(), logits.topk(64).indices)
    assert_same_bits(counts.long(), ids.flatten().bincount(minlength=4096) * 16)


@pytest.mark.parametrize("tokens", [3, 50])
@each_format([format for format in PAIRS if format.compute != "fp8"])
def test_both_families_give_the_same_bits(format, tokens):
    torch.manual_seed(0)
    layer = random_layer(format, biases=True)
    inputs, outputs = layer.inputs(tokens), []
    for card in (None, Card(80)):
        with on(card):
            outputs.append(turnout.Experts(**layer.parts, compute=format.compute)(*inputs))
    assert_same_bits(*outputs)


def test_fp8_products_are_refused_where_the_chip_has_none():
    layer = random_layer(FP8_BLOCK)
    with on(Card(86)), pytest.raises(ValueError, match=r"capability 8\.9; leave compute at None"):
        turnout.Experts(**layer.parts, compute="fp8")


def test_an_older_gpu_is_refused():
    refusal = pytest.raises(RuntimeError, match=r"capability 7\.5; use a GPU of 8\.0 \(Ampere\)")
    with on(Card(75, 40, 64)), refusal:
        turnout.Experts(**random_layer(INT4).parts)
