"""A layer's one call: alone and within its op, on any leading shape, and after any change."""

import copy
import pickle

import pytest
import torch
from support.checks import assert_same_bits
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import turnout

LEADING_SHAPES = [(), (5,), (1, 5), (5, 1), (2, 1, 3, 1, 2), (0,), (2, 0)]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        self.ops += [op.name()] if op.namespace == "turnout" else []
        return op(*arguments, **options or {})


def through_the_op(call):
    with Recorder() as recorder:
        result = call()
    assert recorder.ops == ["turnout::_layer"]
    return result


def assert_same(actual, expected):
    assert actual.is_contiguous()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def full_layer(small, shared="gated"):
    return turnout.MoE(
        small.router,
        small.experts,
        2,
        None if shared == "none" else turnout.Experts(small.up[0], small.down[0]),
        shared_gate=small.router[:1] if shared == "gated" else None,
        router_bias=small.logits[0],
        bias=small.logits[1],
        scoring="sigmoid",
        scale=2.5,
    )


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
    rows = [each.reshape(-1, each.shape[-1]).clone() for each in (x, ids, weights)]
    expected = experts(*rows, expert_map).view(x.shape)
    assert_same(experts(x, ids, weights, expert_map), expected)
    assert_same(through_the_op(lambda: experts(x, ids, weights, expert_map)), expected)


@pytest.mark.parametrize("leading", LEADING_SHAPES, ids=str)
@pytest.mark.parametrize("shared", ["none", "plain", "gated"])
@pytest.mark.parametrize("given", ["nothing", "logits", "buffers"])
def test_layer(small, leading, shared, given):
    layer, x, options = full_layer(small, shared), small.normal(*leading, 64), {}
    if given == "logits":
        options["logits"] = small.normal(*leading, 4)
    expected = through_the_op(lambda: layer(x, **options))
    if given == "buffers":
        size = small.experts.workspace_bytes(x.numel() // 64, 2, x.dtype)
        options = {"out": x, "workspace": x.new_empty(size, dtype=torch.uint8)}
    version = x._version
    actual = layer(x, **options)
    assert_same(actual, expected)
    assert (actual is x) == (x._version > version) == (given == "buffers")


def test_a_plain_call_goes_around_the_dispatcher(small):
    layer = full_layer(small)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(small.x.clone().requires_grad_())
    assert "turnout::_layer" in [event.name for event in profile.events()]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(small.x)
    assert "turnout::_layer" not in [event.name for event in profile.events()]


def test_rows_without_one_stride(small):
    x = small.normal(2, 3, 64)
    ids, weights = turnout.route(small.normal(2, 3, 4), 2)
    expected = small.experts(x, ids, weights)
    uneven = [t.transpose(0, 1).contiguous().transpose(0, 1) for t in (x, ids, weights)]
    assert_same(small.experts(uneven[0], ids, weights), expected)
    assert_same(small.experts(x, *uneven[1:]), expected)
    assert_same(through_the_op(lambda: small.experts(*uneven)), expected)
    assert torch.equal(small.experts(x, ids, weights, out=uneven[0]), expected)


def other_experts(small, count):
    up, down = (turnout.quantize(w[:count], "int8") for w in (small.gate, small.down))
    return turnout.Experts(up, down, activation="relu")


def new_storage(tensor):
    tensor.data = tensor.flip(0)


CHANGES = {
    "experts": lambda layer, s: setattr(layer, "experts", other_experts(s, 4)),
    "shared": lambda layer, s: setattr(layer, "shared", other_experts(s, 1)),
    "a shared module": lambda layer, s: setattr(layer, "shared", nn.Tanh()),
    "no shared": lambda layer, s: setattr(layer, "shared", None),
    "no bias": lambda layer, s: setattr(layer, "router_bias", None),
    "a new bias": lambda layer, s: setattr(layer.shared, "down_bias", s.x[:1]),
    "a child's state": lambda layer, s: layer.experts.load_state_dict(
        {"up.weight": s.gate}, strict=False, assign=True
    ),
    "a bias's storage": lambda layer, s: new_storage(layer.router_bias),
    "packed storage": lambda layer, s: new_storage(layer.experts._up),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_layer_that_has_run_follows_a_change(small, change):
    """Unpickling builds a layer anew from its weights, so it has nothing that could be stale."""
    layer = full_layer(small)
    twin, before = copy.copy(layer), layer(small.x)
    CHANGES[change](layer, small)
    expected = pickle.loads(pickle.dumps(layer))(small.x)
    assert not torch.equal(expected, before)
    assert_same_bits(layer(small.x), expected)
    assert_same_bits(twin(small.x), expected)


def test_a_shared_expert_that_no_longer_fits_is_refused(small):
    layer = full_layer(small)
    layer.shared = small.experts
    with pytest.raises(ValueError, match="shared has 4 experts"):
        layer(small.x)


def test_a_copy_outlives_its_original(small):
    layer = full_layer(small)
    expected, copied = layer(small.x), copy.deepcopy(layer)
    for buffer in layer.buffers():
        buffer.zero_().untyped_storage().resize_(0)
    assert_same_bits(copied(small.x), expected)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_weights_on_the_meta_device_are_named(small, requires_grad):
    layer = full_layer(small)
    layer.shared._buffers["_down"] = layer.shared._down.to("meta")  # As offloading leaves them.
    with pytest.raises(ValueError, match=r"shared\.down is on meta"):
        layer(small.x.requires_grad_(requires_grad))


def test_a_workspace_that_does_not_fit_raises_torchs_error(small):
    """Its input and output take 128 MiB, and its workspace over 100 TiB."""
    wide = small.x.new_zeros(1, 2**20, 1)
    experts = turnout.Experts(wide, wide.mT)
    x = small.x[:1, :1].expand(2**26, 1)
    with pytest.raises(torch.OutOfMemoryError, match="allocate"):
        experts(x, small.ids[:1].expand(2**26, 2), small.weights[:1].expand(2**26, 2))


@pytest.mark.parametrize("strict", [False, True])
def test_export(small, strict):
    layer, x = full_layer(small), small.normal(2, 7, 64)
    tokens = ({1: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(
        layer, (small.normal(2, 3, 64),), dynamic_shapes=tokens, strict=strict
    )
    assert_same(program.module()(x), layer(x))
