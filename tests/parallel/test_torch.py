"""ExpertParallel among torch's other features."""

import pytest
import torch
from support.checks import assert_same_bits
from support.layers import random_layer
from support.spread import experts_of, own_inputs, spread
from support.weights import FLOAT, HALF_TYPES, INT4, W8A8
from torch.autograd import forward_ad

import turnout

SHAPE = (4, 64, 32)


def no_derivative(rank, size):
    layer = random_layer(shape=SHAPE)
    for sharded in (spread(layer), spread(layer, capacity=8)):
        inputs = own_inputs(layer, (6, 5))
        expected = experts_of(layer)(*inputs)
        for place in (0, 2):
            changed = list(inputs)
            changed[place] = inputs[place].clone().requires_grad_()
            output = sharded(*changed)
            assert_same_bits(output.detach(), expected)
            with pytest.raises(RuntimeError, match="no derivative across ranks"):
                (output.sum() + changed[place].sum()).backward()
            with forward_ad.dual_level(), pytest.raises(RuntimeError, match="derivative"):
                changed[place] = forward_ad.make_dual(inputs[place], inputs[place].clone())
                sharded(*(changed if rank else inputs))
        assert not sharded(*inputs).requires_grad


def test_derivatives_are_refused(ranks):
    ranks.run(2, no_derivative)


def trained_shared(rank, size):
    layer, shared = random_layer(shape=SHAPE), torch.nn.Linear(SHAPE[1], SHAPE[1]).bfloat16()
    inputs = own_inputs(layer, (6, 5))
    (expected,) = torch.autograd.grad(shared(inputs[0]).sum(), shared.weight)
    (found,) = torch.autograd.grad(spread(layer, shared=shared)(*inputs).sum(), shared.weight)
    assert_same_bits(found, expected)


def test_a_shared_module_keeps_its_gradient(ranks):
    ranks.run(2, trained_shared)


def autocast(rank, size):
    for format in (FLOAT, INT4, W8A8):
        layer = random_layer(format, shape=SHAPE)
        inputs = own_inputs(layer, (6, 5), dtype=torch.float32)
        pair = spread(layer), experts_of(layer)
        for wanted in (*HALF_TYPES, torch.bfloat16):
            with torch.autocast("cpu", wanted):
                actual, expected = (module(*inputs) for module in pair)
            assert actual.dtype == wanted
            assert_same_bits(actual, expected, f"for {format} under {wanted}")
            if wanted == torch.float16:
                pair = [module.half() for module in pair]


def test_autocast_gives_the_bits_of_one_process(ranks):
    ranks.run(2, autocast)


def states(rank, size):
    layer = random_layer(shape=SHAPE)
    source, inputs = spread(layer), own_inputs(layer, (6, 5))
    state, expected = source.state_dict(), source(*inputs)
    assert state["expert_range"].tolist() == [2 * rank, 2 * rank + 2]
    first_release = {key: value for key, value in state.items() if key != "expert_range"}
    for each in (state, first_release):
        target = spread(random_layer(shape=SHAPE)).to_empty(device="cpu")
        target.load_state_dict(each)
        assert_same_bits(target(*inputs), expected)


def test_a_state_loads_with_or_without_its_range(ranks):
    ranks.run(2, states)


def distributed_tensors(rank, size):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    weight = torch.randn(8, 64)
    sharded = distribute_tensor(weight, init_device_mesh("cpu", (size,)), [Shard(0)])
    for call in (
        turnout.prepack,
        lambda w: turnout.quantize(w, "int8"),
        lambda w: turnout.Experts(w, weight.T),
        lambda x: turnout.linear(x, turnout.prepack(weight)),
        turnout.MoE(weight[:1], turnout.Experts(weight, weight.T), 1),
    ):
        with pytest.raises(TypeError, match="is a DTensor; pass its full_tensor"):
            call(sharded)


def test_a_dtensor_is_refused_by_name(ranks):
    ranks.run(2, distributed_tensors)
