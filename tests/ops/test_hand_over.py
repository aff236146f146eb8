"""On Hopper, the down GEMM starts before the up GEMM has ended, unless that reads packed rows."""

import pytest
import torch
from support.backend import forced
from support.checks import assert_same_bits
from support.layers import random_layer
from support.weights import FLOAT, FP8_BLOCK, INT4, each_format

pytestmark = pytest.mark.hopper

FORMATS = (FLOAT, INT4, FP8_BLOCK)


def one_after_the_other(run):
    with forced(input="pack") as report:
        y = run()
    assert "gathers" not in report[0]
    return y


@pytest.mark.sanitize
@pytest.mark.backends("emulated", "gpu")
@each_format(FORMATS)
@pytest.mark.parametrize("skipped", [0, 45, 59])
def test_with_any_number_and_order_of_tiles(backend, format, skipped):
    layer = random_layer(format, shape=(9, 136, 200))
    experts, (x, ids, weights) = layer.build(backend), layer.inputs(60)
    ids[:skipped] = -1
    expected = one_after_the_other(lambda: backend.once(experts, x, ids, weights))
    layer.check(expected, x, ids, weights)
    for up, down in ((1, 1), (3, 2), (1, 64)):
        with forced(**{"up.swizzle_group": up, "down.swizzle_group": down}) as report:
            assert_same_bits(backend.once(experts, x, ids, weights), expected)
        assert report[0]["gathers"]


@pytest.mark.backends("emulated", "gpu")
@pytest.mark.parametrize("inner", [40, 128, 331])
def test_every_tile_that_quantizes_gives_the_codes_of_a_separate_launch(backend, inner):
    layer = random_layer(FP8_BLOCK, shape=(2, 136, inner))
    experts, (x, ids, weights) = layer.build(backend), layer.inputs(70)
    x[5] = 0

    def run(channels, **settings):
        with forced(**{f"up.{name}": value for name, value in settings.items()}) as report:
            y = backend.once(experts, x, ids, weights)
        assert (report[0]["schedule"], report[0]["tile_channels"]) == (
            settings["schedule"],
            channels,
        )
        return y

    expected = run(128, schedule="streaming", warpgroups=2)
    layer.check(expected, x, ids, weights)
    assert_same_bits(run(256, schedule="streaming", warpgroups=4), expected)
    assert_same_bits(run(256, schedule="wide"), expected)


@pytest.mark.gpu
@each_format(FORMATS)
@pytest.mark.parametrize("tokens", [24, 300, 5000])
def test_no_row_is_read_before_it_is_written(format, tokens):
    """Long up tiles, short down tiles and a busy expert give the down GEMM the longest lead."""
    torch.manual_seed(0)
    layer = random_layer(format, shape=(40, 4096, 128))
    experts = layer.on_gpu()
    x, ids, weights = (each.cuda() for each in layer.inputs(tokens, 8))
    ids[:, 0] = 0
    expected = one_after_the_other(lambda: experts(x, ids, weights))
    workspace = x.new_empty(experts.workspace_bytes(tokens, 8, x.dtype), dtype=torch.uint8)
    for _ in range(30):
        assert_same_bits(experts(x, ids, weights, workspace=workspace.fill_(255)), expected)
