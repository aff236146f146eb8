"""Trouble on one rank reaches the others as an error."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from support.checks import assert_same_bits
from support.layers import random_layer
from support.spread import experts_of, spread

import turnout

SHAPE = (6, 64, 32)
SPOILERS = (
    (lambda x, ids, weights: (x[:, 1:], ids, weights), ValueError, "x has shape"),
    (lambda x, ids, weights: (x, ids[1:], weights), ValueError, "same number"),
    (lambda x, ids, weights: (x, ids.float(), weights), TypeError, "ids"),
    (lambda x, ids, weights: (x, ids, weights[:, 1:]), ValueError, "weights"),
    (lambda x, ids, weights: (None, ids, weights), TypeError, "x is of type"),
)


def one_refuses(rank, size):
    layer = random_layer(shape=SHAPE)
    inputs = layer.inputs(5)
    for sharded in (spread(layer), spread(layer, capacity=5)):
        for spoil, error, message in SPOILERS:
            expected = (error, message) if rank == 1 else (RuntimeError, f"rank 1 .*{message}")
            with pytest.raises(expected[0], match=expected[1]):
                sharded(*(spoil(*inputs) if rank == 1 else inputs))
        with pytest.raises(ValueError, match="every rank must have the same"):
            sharded(*layer.inputs(5, top_k=2 + (rank == 1)))
        assert_same_bits(sharded(*inputs), experts_of(layer)(*inputs))
    layers = spread(layer), spread(layer)
    with pytest.raises(RuntimeError, match="called another layer"):
        layers[rank == 1](*inputs)


def test_a_bad_argument_on_one_rank_fails_the_call_everywhere(ranks):
    ranks.run(3, one_refuses)


def built_wrongly(rank, size):
    layer = random_layer(shape=SHAPE)
    half = experts_of(layer, slice(3))
    with pytest.raises(ValueError, match=r"hold \[6, 6\] experts"):
        turnout.ExpertParallel(experts_of(layer), 6)
    with pytest.raises(ValueError, match="capacity is 5 on rank 1, but 4 on rank 0"):
        turnout.ExpertParallel(half, 6, capacity=4 + rank)
    with pytest.raises(TypeError if rank else RuntimeError, match=r"pass a turnout\.Experts"):
        turnout.ExpertParallel(None if rank else half, 6)
    with pytest.raises(ValueError, match="capacity is 0"):
        turnout.ExpertParallel(half, 6, capacity=0)


def test_ranks_must_agree_on_the_layer(ranks):
    ranks.run(2, built_wrongly)


def over_capacity(rank, size):
    layer = random_layer(shape=SHAPE)
    sharded, fits, too_many = spread(layer, capacity=5), layer.inputs(5), layer.inputs(6)
    sharded(*fits)
    if rank == 1:
        with pytest.raises(ValueError, match="over the capacity of 5"):
            sharded(*too_many)
    with pytest.raises(RuntimeError, match="new process group" if rank == 1 else "Timed out"):
        sharded(*fits)


def test_a_refusal_at_fixed_capacity_times_the_others_out(ranks):
    ranks.run(2, over_capacity, timeout=5)


def one_dies(rank, size, capacity, midway):
    layer = random_layer(shape=SHAPE)
    sharded, inputs = spread(layer, capacity=capacity), layer.inputs(30)
    sharded(*inputs)
    dist.barrier()

    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    if rank == 1 and midway:  # It has the others' tokens, and owes them results.
        sharded._exchange.start = _after(sharded._exchange.start, 1 if capacity else 2, die)
    elif rank == 1:
        die()
    with pytest.raises(RuntimeError):
        sharded(*inputs)


def _after(function, calls, instead):
    choices = iter([function] * calls)
    return lambda *arguments: next(choices, instead)(*arguments)


@pytest.mark.parametrize("capacity", [None, 30])
@pytest.mark.parametrize("midway", [False, True])
def test_killing_a_rank_gives_the_others_an_error(ranks, capacity, midway):
    ranks.run(3, one_dies, capacity, midway, timeout=5, dying=[1])


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        turnout.ExpertParallel(turnout.Experts(torch.ones(2, 2), torch.ones(2, 2)), 1)
