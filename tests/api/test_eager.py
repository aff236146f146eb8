"""The short way through an eager call gives the bits of the general way, or leaves it the call."""

import copy
import pickle

import pytest
import torch

import turnout
from turnout import _native
from turnout._dispatch import calls as _calls

LEADING_SHAPES = [(), (5,), (1, 5), (5, 1), (2, 1, 3, 1, 2), (0,), (2, 0)]


def in_general(call):
    """A hook on the allocator closes the short way."""

    def allocate(shape, dtype, device, role):
        return torch.empty(shape, dtype=dtype, device=device)

    with _native.use_allocator(allocate):
        return call()


def in_short(call):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_calls, "layer", lambda *_, **__: pytest.fail("took the general way"))
        return call()


def assert_same(actual, expected):
    assert actual.is_contiguous()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("leading", LEADING_SHAPES, ids=str)
@pytest.mark.parametrize("routes", ["shaped", "flat", "sliced"])
def test_experts(small, leading, routes):
    int4 = [turnout.quantize(w, "int4", 32) for w in (small.up, small.down, small.gate)]
    experts = turnout.Experts(*int4, "oai", "int8", down_bias=small.normal(4, 64))
    x = small.normal(*leading, 64)
    ids, weights = turnout.route(small.normal(*leading, 4), 3)
    if routes == "flat":
        ids, weights = ids.view(-1, 3), weights.view(-1, 3)
    if routes == "sliced":
        ids, weights = ids[..., ::2], weights[..., 1:]
    expert_map = torch.tensor([2, -1, 0, 1], device=small.device)

    def call():
        return experts(x, ids, weights, expert_map)

    assert_same(in_short(call), in_general(call))


@pytest.mark.parametrize("leading", LEADING_SHAPES, ids=str)
@pytest.mark.parametrize("shared", ["none", "plain", "gated"])
@pytest.mark.parametrize("given", ["nothing", "logits", "buffers"])
def test_layer(small, leading, shared, given):
    layer = turnout.MoE(
        small.router,
        small.experts,
        2,
        None if shared == "none" else turnout.Experts(small.up[0], small.down[0]),
        shared_gate=small.router[:1] if shared == "gated" else None,
        router_bias=small.normal(4),
        bias=small.normal(4),
        scoring="sigmoid",
        scale=2.5,
    )
    x, options = small.normal(*leading, 64), {}
    if given == "logits":
        options["logits"] = small.normal(*leading, 4)
    expected = in_general(lambda: layer(x, **options))
    if given == "buffers":
        size = small.experts.workspace_bytes(x.numel() // 64, 2, x.dtype)
        options = {"out": x, "workspace": x.new_empty(size, dtype=torch.uint8)}
    version = x._version
    actual = in_short(lambda: layer(x, **options))
    assert_same(actual, expected)
    assert (actual is x) == (x._version > version) == (given == "buffers")


def test_rows_without_one_stride_are_left_to_the_general_way(small):
    x = small.normal(2, 3, 64)
    ids, weights = turnout.route(small.normal(2, 3, 4), 2)
    expected = small.experts(x, ids, weights)
    uneven = [t.transpose(0, 1).contiguous().transpose(0, 1) for t in (x, ids, weights)]
    assert_same(small.experts(uneven[0], ids, weights), expected)
    assert_same(small.experts(x, *uneven[1:]), expected)
    assert torch.equal(small.experts(x, ids, weights, out=uneven[0]), expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_it_follows_a_module_that_changes(small, duplicate):
    experts = duplicate(small.experts).half()
    experts.down_bias = small.normal(4, 64)

    def call():
        return experts(small.x.half(), small.ids, small.weights)

    assert_same(in_short(call), in_general(call))
