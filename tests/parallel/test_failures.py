"""Trouble on one rank reaches the others as an error."""

import itertools
import os
import signal
from contextlib import contextmanager
from traceback import walk_stack

import pytest
import torch
import torch.distributed as dist
from support.checks import assert_rows_close, assert_same_bits
from support.layers import random_layer
from support.spread import experts_of, spread
from torch.utils._python_dispatch import TorchDispatchMode

import turnout

SHAPE = (6, 64, 32)
OWN_STEPS = ("agree", "start", "finish", "wait")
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
    with pytest.raises(ValueError if rank else RuntimeError, match="over the capacity of 5"):
        sharded(*(too_many if rank else fits))
    assert_same_bits(sharded(*fits), experts_of(layer)(*fits))

    other = spread(layer, capacity=7)
    other(*fits)
    with pytest.raises(RuntimeError, match="called another layer"):
        (other if rank else sharded)(*fits)


def test_a_capacity_keeps_every_check_after_the_first_call(ranks):
    ranks.run(2, over_capacity)


def in_a_collective():
    """A failure there is left to `broken_off`."""
    return any(frame.f_code.co_name in OWN_STEPS for frame, _ in walk_stack(None))


@contextmanager
def failing_at(step, error):
    """Raises `error` in place of torch's `step`th operation. Gives a list that then holds it."""
    counter, raised = itertools.count(), []

    class Failing(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            if step >= 0 and not (raised or in_a_collective()) and next(counter) == step:
                raised.append(error)
                raise error
            return op(*arguments, **options or {})

    with Failing():
        yield raised


def fails_anywhere(rank, size, capacity, as_with_nccl):
    layer = random_layer(shape=SHAPE)
    shared, whole = torch.nn.Tanh(), experts_of(layer)
    sharded = spread(layer, capacity=capacity, shared=shared, same_bits=False)
    sharded._exchange.stays_on_gpu = lambda device: as_with_nccl
    inputs = layer.inputs(5)
    expected = sharded(*inputs)
    assert_rows_close(expected, whole(*inputs).float() + shared(inputs[0]), 3 * 2**-9)
    for step in itertools.count():
        error = (MemoryError, KeyboardInterrupt)[step % 2]("stands for any failure")
        with failing_at(step if rank == step % size else -1, error) as raised:
            try:
                outcome = sharded(*inputs)
            except (MemoryError, KeyboardInterrupt, RuntimeError) as found:
                outcome = found
        failures = torch.tensor(len(raised))
        dist.all_reduce(failures)
        if not failures:
            break
        if raised:
            assert outcome is error
        elif as_with_nccl:
            assert outcome.isnan().all()
        else:
            assert f"rank {step % size} could not go on" in str(outcome)
        assert_same_bits(sharded(*inputs), expected, f"after a failure at step {step}")
    assert step > 50


@pytest.mark.parametrize(("capacity", "as_with_nccl"), [(None, False), (6, False), (6, True)])
def test_a_failure_at_any_step_reaches_every_rank_and_the_next_call_works(
    ranks, capacity, as_with_nccl
):
    ranks.run(2, fails_anywhere, capacity, as_with_nccl, timeout=60)


def unread_and_out_of_order(rank, size):
    layer = random_layer(shape=SHAPE)
    inputs, layers = layer.inputs(5), [spread(layer, capacity=5) for _ in range(2)]
    for each in layers:
        each._exchange.stays_on_gpu = lambda device: True
        each(*inputs)
    assert layers[rank](*inputs).isnan().all()
    assert_same_bits(layers[0](*inputs), experts_of(layer)(*inputs))


def test_where_the_host_reads_nothing_another_layer_gives_nan(ranks):
    ranks.run(2, unread_and_out_of_order)


def broken_off(rank, size):
    layer = random_layer(shape=SHAPE)
    sharded, inputs = spread(layer), layer.inputs(5)

    def fail(*_):
        raise MemoryError

    if rank == 1:
        sharded._exchange.start = _after(sharded._exchange.start, 2, fail)
    with pytest.raises(MemoryError if rank else RuntimeError):
        sharded(*inputs)
    for again in (lambda: sharded(*inputs), lambda: spread(layer)):
        with pytest.raises(RuntimeError, match="new process group"):
            again()


def test_after_a_collective_breaks_off_no_rank_starts_another(ranks):
    ranks.run(2, broken_off, timeout=3)


def one_dies(rank, size, capacity, midway):
    layer = random_layer(shape=SHAPE)
    sharded, inputs = spread(layer, capacity=capacity), layer.inputs(30)
    sharded(*inputs)
    dist.barrier()

    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    if rank == 1 and midway:  # It has the others' tokens, and owes them results.
        sharded._exchange.start = _after(sharded._exchange.start, 2, die)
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
