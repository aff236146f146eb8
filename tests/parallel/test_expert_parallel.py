"""Each case runs on every rank, which compares its own output with one process's."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.backend import EMULATED_DIR, cpu_instruction_sets
from support.checks import assert_equal, assert_rows_close, assert_same_bits
from support.layers import Layer, random_layer
from support.spread import assert_as_one_process, experts_of, own_inputs, spread
from support.weights import FLOAT, FP8_BLOCK, HALF_TYPES, INT4, PAIRS, PATHS, W8A8

import turnout
from turnout import _native
from turnout._parallel import messages

COUNTS = (9, 14, 1, 5)
SHAPE = (7, 200, 136)
MODES = ({}, {"capacity": 14}, {"overlap": False}, {"capacity": 16, "overlap": False})
each_size = pytest.mark.parametrize("size", [2, 3, 4])


def every_format(rank, size):
    for format in PAIRS:
        for dtype in (*HALF_TYPES, torch.float32):
            layer = random_layer(format, dtype, SHAPE, biases=True)
            inputs = own_inputs(layer, COUNTS[:size], dtype=dtype)
            for mode in MODES if format in PATHS else MODES[:1]:
                assert_as_one_process(layer, inputs, **mode)


@each_size
def test_every_format_has_the_bits_of_one_process(ranks, size):
    ranks.run(size, every_format)


def grouped_scales(rank, size):
    layer = random_layer(replace(INT4, compute="int8_group"), shape=SHAPE, biases=True)
    for dtype in (*HALF_TYPES, torch.float32):
        inputs = own_inputs(layer, COUNTS[:size], dtype=dtype)
        for mode in MODES:
            assert_as_one_process(layer, inputs, **mode)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        spread(layer)(*inputs)
    assert spy.call_args_list[1].args[1].shape[1] >= 4 * layer.hidden


def test_rows_with_a_scale_for_each_group_travel_unquantized(ranks):
    ranks.run(2, grouped_scales)


def each_instruction_set(rank, size):
    for isa in cpu_instruction_sets():
        with _native.tuning(f"cpu_isa={isa}"):
            for format in PATHS:
                for dtype in (torch.bfloat16, torch.float32):
                    layer = random_layer(format, dtype, SHAPE)
                    assert_as_one_process(layer, own_inputs(layer, COUNTS[:size], dtype=dtype))


def test_each_instruction_set_keeps_its_bits(ranks):
    ranks.run(2, each_instruction_set)


def emulated_kernels(rank, size):
    rounding = mock.patch.object(messages, "rounds_each_route", lambda device: True)
    with _native.use_library(EMULATED_DIR), rounding:
        for index, format in enumerate(PAIRS):
            dtype = HALF_TYPES[index % 2]
            layer = random_layer(format, dtype, (3, 200, 72), biases=index % 3 == 0)
            inputs = own_inputs(layer, (4, 3), dtype=dtype)
            assert_as_one_process(layer, inputs, **MODES[format in PATHS])


@pytest.mark.emulated
def test_the_cuda_kernels_keep_their_bits(ranks):
    if not (EMULATED_DIR / _native.FILE_NAME).is_file():
        pytest.skip(f"{EMULATED_DIR} has no emulated build; run make test-emulated")
    ranks.run(2, emulated_kernels)


def options_and_odd_values(rank, size):
    scales = {
        name: 0.02 + torch.rand(7) / 50 for name in ("up_static_scales", "down_static_scales")
    }
    for format, options in (
        (W8A8, scales),
        (W8A8, {"weights_on_input": True}),
        (FLOAT, {"weights_on_input": True, "gated": False, "activation": "relu2"}),
        (FP8_BLOCK, {}),
    ):
        layer = random_layer(format, shape=SHAPE, **options)
        x, ids, weights = own_inputs(layer, (12, 12), top_k=9)
        assert_as_one_process(layer, (x.T.contiguous().T, ids.long(), weights.bfloat16()))
        assert_as_one_process(layer, [each.unflatten(0, (3, 4)) for each in (x, ids, weights)])
        x[3], x[4, 5], x[5, 6] = 0, torch.nan, torch.inf
        assert_equal(spread(layer)(x, ids, weights), experts_of(layer)(x, ids, weights))


def test_options_shapes_and_values_that_are_not_finite(ranks):
    ranks.run(2, options_and_odd_values)


def idle(rank, size):
    layer = random_layer(W8A8, shape=SHAPE)
    for mode in MODES:
        for counts in ((0, 5), (0, 0)):
            assert_as_one_process(layer, own_inputs(layer, counts), **mode)
        x, ids, weights = layer.inputs(5)
        assert_as_one_process(layer, (x, ids % 4, weights), **mode)  # Rank 1 receives nothing.
        assert not spread(layer, **mode)(x, torch.full_like(ids, -1), weights).any()


def test_idle_ranks_take_part(ranks):
    ranks.run(2, idle)


def skewed(rank, size):
    layer = random_layer(W8A8, shape=(8, 256, 64))
    x, ids, weights = layer.inputs(40, top_k=3)
    inputs, sharded = (x, ids % 2 + 6, weights), spread(layer)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        assert_same_bits(sharded(*inputs), experts_of(layer)(*inputs))
    (arrived, sent, *_), (returned, answered, *_) = (c.args for c in spy.call_args_list[1:3])
    # A token goes once for its three routes, in a byte an input.
    rows = [len(each) for each in (sent, arrived, answered, returned)]
    assert rows == ([0, 120, 360, 0] if rank == 3 else [40, 0, 0, 120])
    assert sent.shape[1] == 256 + 32
    assert_as_one_process(layer, inputs, capacity=40)


def test_every_route_goes_to_one_rank(ranks):
    ranks.run(4, skewed)


def global_ids(rank, size):
    layer = random_layer(shape=(8, 64, 32))
    x, _, weights = layer.inputs(3)
    inputs = x, torch.tensor([[2, 3], [0, 5], [2, 7]]), weights
    assert_as_one_process(layer, inputs)
    layer.check(spread(layer)(*inputs), *inputs)


def test_ids_are_global(ranks):
    ranks.run(4, global_ids)


def uneven(rank, size):
    layer = random_layer(INT4, shape=(30, 64, 32))
    assert spread(layer).local_experts.num_experts == [4, 4, 4, 4, 4, 4, 3, 3][rank]
    assert_as_one_process(layer, own_inputs(layer, [20] * size))
    # Any consecutive runs will do, in a group that is not the whole world.
    group = dist.new_group([5, 2])
    inputs = own_inputs(layer, [20] * size)
    if rank in (2, 5):
        local = experts_of(layer, slice(29, 30) if group.rank() else slice(29))
        sharded = turnout.ExpertParallel(local, 30, group)
        assert_same_bits(sharded(*inputs), experts_of(layer)(*inputs))


def test_uneven_shares(ranks):
    ranks.run(8, uneven)


def added_once(rank, size):
    zeros = torch.zeros(4, 8, 8)
    layer = Layer(up=zeros, down=zeros, down_bias=torch.ones(4, 8))
    inputs = torch.randn(3, 8), torch.tensor([[0, 3]] * 3), torch.tensor([[0.25, 0.75]] * 3)
    for mode in ({}, {"capacity": 4}, {"same_bits": False}):
        assert_equal(spread(layer, **mode)(*inputs), torch.ones(3, 8))
        sharded = spread(Layer(up=zeros, down=zeros), shared=experts_of(layer, slice(1)), **mode)
        assert_equal(sharded(*inputs), torch.ones(3, 8))

    layer, logits = random_layer(INT4, shape=SHAPE), torch.randn(size, 6, 7)[rank]
    x, router = layer.inputs(6)[0], torch.zeros(7, 200)
    for shared in (experts_of(layer, slice(1)), torch.nn.Tanh()):
        expected = turnout.MoE(router, experts_of(layer), 2, shared)(x, logits=logits)
        assert_same_bits(spread(layer, shared=shared)(x, *turnout.route(logits, 2)), expected)


def test_biases_and_shared_experts_count_once(ranks):
    ranks.run(2, added_once)


def summed_by_rank(rank, size):
    for format in PATHS:
        layer = random_layer(format, shape=SHAPE, biases=True)
        inputs = own_inputs(layer, COUNTS[:size], top_k=5)
        outputs = [spread(layer, same_bits=False, **mode)(*inputs) for mode in MODES]
        # Two outputs rounded to bfloat16, and the ranks' sums rounded too.
        assert_rows_close(outputs[0], experts_of(layer)(*inputs), 3 * 2**-9)
        for output in outputs[1:]:
            assert_same_bits(output, outputs[0])


@each_size
def test_the_cheaper_sum_differs_only_by_rounding(ranks, size):
    ranks.run(size, summed_by_rank)


def overlapping(rank, size):
    layer, events = random_layer(shape=SHAPE), []
    sharded = spread(layer)
    start = sharded._exchange.start

    def watched_start(*arguments):
        wait = start(*arguments)
        events.append("start")
        return lambda: (events.append("wait"), wait())

    sharded._exchange.start = watched_start
    sharded.local_experts.register_forward_hook(
        lambda _, inputs, output: events.append("work") if len(output) else None
    )
    sharded(*layer.inputs(20))
    assert events[2:-2] == ["start", "work", "wait", "work", "start", "wait"]


def test_local_routes_run_while_the_others_travel(ranks):
    ranks.run(2, overlapping)


@pytest.mark.parametrize("isa", cpu_instruction_sets())
def test_the_combine_rounds_as_its_instruction_set_does(isa):
    # The exact sum is just below a tie. Rounding the product first, to 1, would land on that tie.
    results = torch.tensor([[2.0**24 + 2], [1 + 2.0**-23]]).repeat(1, 70)
    weights = torch.tensor([[1, torch.nan, 1 - 2.0**-23]])
    with _native.tuning(f"cpu_isa={isa}"):
        total = messages.combine(
            results, torch.tensor([[0, -1, 1]]).int(), weights, None, torch.float32
        )
    assert_equal(total, torch.full((1, 70), 2.0**24 + (4 if isa == "portable" else 2)))
