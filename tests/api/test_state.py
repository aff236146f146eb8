"""Copies, conversions and loads leave every module right, or raise and leave it as it was."""

import copy
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from support.checks import assert_same_bits
from torch import nn

import turnout


def layer_of(small, factor=1.0, shared=None):
    down = turnout.quantize(small.down * factor, "int4", 32, symmetric=False)
    experts = turnout.Experts(small.up * factor, down, down_bias=small.normal(4, 64))
    shared = shared or turnout.Experts(small.up[0] * factor, small.down[0])
    return turnout.MoE(small.router * factor, experts, 2, shared, router_bias=small.normal(4))


def test_a_shallow_copy_shares_its_weights_as_that_of_a_linear_does(small):
    layer, other = layer_of(small), layer_of(small, 2)
    for module in (layer.experts, layer):
        copy.copy(module).half()
        assert_same_bits(layer.state_dict()["experts.up.weight"], small.up.half())
    x = small.x.half()
    assert_same_bits(layer(x), copy.deepcopy(layer)(x))
    copy.copy(layer).load_state_dict(other.state_dict())
    assert_same_bits(layer(x), other.half()(x))


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("experts.down.codes", lambda t: t[1:], r"experts.down.codes is torch.uint8 \[3,"),
        ("experts.down.zeros", lambda t: t + 16, "zero points are 0 to 15"),
        ("experts.down.scales", lambda t: t.float(), "experts.down.scales is torch.float32"),
        ("experts.down.scales", lambda t: t.to("meta"), "experts.down.scales is on meta"),
        ("experts.down_bias", lambda t: t.T, r"experts.down_bias has shape \[64, 4\]"),
        ("experts.down_bias", lambda t: t.tolist(), "experts.down_bias is of type list"),
        ("shared.bias", lambda t: t[1:], r"shared.bias has shape \[63\]"),
        ("experts.down.zeros", None, r"Missing key\(s\) \['experts.down.zeros'\]"),
        ("experts.up_bias", lambda t: torch.ones(4, 96), r"Unexpected key\(s\) \['experts.up_bias"),
    ],
)
def test_a_refused_state_changes_nothing(small, key, change, message):
    layer, other = (layer_of(small, factor, nn.Linear(64, 64).to(small.x)) for factor in (1, 2))
    state, before = other.state_dict(), layer(small.x)
    value = state.pop(key, None)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state | ({key: change(value)} if change else {}))
    assert_same_bits(layer(small.x), before)


def test_assign_takes_the_states_float_type_and_writes_to_no_old_memory(small):
    layer, source = layer_of(small), layer_of(small, 1.01).half()
    old = [(buffer, buffer.clone()) for buffer in layer.buffers()]
    state = source.state_dict()
    state["router_bias"] = nn.Parameter(state["router_bias"])
    layer.load_state_dict(state, assign=True)
    assert_same_bits(layer(small.x.half()), source(small.x.half()))
    assert_same_bits(*zip(*old, strict=True))


def test_to_empty_and_then_a_state(small):
    layer, source = layer_of(small).to_empty(device=small.device), layer_of(small, 2)
    layer.load_state_dict(source.state_dict())
    assert_same_bits(layer(small.x), source(small.x))


def test_the_meta_device_is_refused_before_anything_moves(small):
    layer = layer_of(small)
    before = layer(small.x)
    with pytest.raises(ValueError, match="meta"):
        layer.to("meta")
    assert_same_bits(layer(small.x), before)


def test_a_copy_made_in_inference_mode_takes_a_state_outside_it(small):
    with torch.inference_mode():
        layer = copy.deepcopy(layer_of(small))
    source = layer_of(small, 2)
    layer.load_state_dict(source.state_dict())
    assert_same_bits(layer(small.x), source(small.x))


@pytest.mark.parametrize("device", [torch.device("cpu")], ids=["cpu"])
def test_shared_memory_carries_new_weights_to_another_process(small):
    layer, source = layer_of(small).share_memory(), layer_of(small, 2)
    assert all(buffer.is_shared() for buffer in layer.buffers())
    received = pickle.loads(ForkingPickler.dumps(layer))  # As a queue or a spawned process would.
    layer.load_state_dict(source.state_dict())
    assert_same_bits(received(small.x), source(small.x))


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cpu")], ids=["cpu"])
def test_packed_bytes_that_were_moved_behind_the_modules_back_are_refused(small):
    layer = layer_of(small)
    for module in layer.modules():  # As accelerate's offloading does.
        for name, buffer in module.named_buffers(recurse=False):
            module._buffers[name] = buffer.cuda()
    x, ids, weights = small.x.cuda(), small.ids.cuda(), small.weights.cuda()
    for call in (lambda: layer(x), lambda: layer.experts(x, ids, weights), layer.state_dict):
        with pytest.raises(ValueError, match="each device has its own layout"):
            call()
