"""Experts are shared among NUMA nodes, which the tests pretend to have."""

from pathlib import Path

import pytest
import torch
from support.checks import assert_same_bits
from support.layers import ids_with_counts, random_layer
from support.weights import INT4, random_weight

import turnout
from turnout import _native

pytestmark = pytest.mark.backends("cpu")

# Nodes without work, nodes without a thread, more nodes than experts, and experts of two blocks.
COUNTS = ([1, 0, 0, 0, 0], [0, 0, 0, 0, 3], [9, 1, 0, 200, 2])


def on_nodes(backend, nodes):
    return _native.tuning(f"{backend.base_tuning} cpu_nodes={nodes}")


@pytest.mark.parametrize("counts", COUNTS)
def test_nodes_change_no_bit_of_a_grouped_gemm(backend, counts):
    packed = backend.once(turnout.prepack, random_weight(INT4, (5, 200, 64)))
    rows, offsets = torch.randn(sum(counts), 64), torch.tensor([0, *counts]).cumsum(0)
    expected = backend.once(turnout.grouped_linear, rows, packed, offsets)
    for nodes in (2, 3, 16):
        with on_nodes(backend, nodes):
            assert_same_bits(backend.run(turnout.grouped_linear, rows, packed, offsets), expected)


# With 1,400 routes, the down projection takes two sweeps.
@pytest.mark.parametrize("counts", [*COUNTS, [700, 0, 1, 99, 600]])
def test_nodes_change_no_bit_of_a_layer(backend, counts):
    layer = random_layer(INT4, shape=(5, 832, 64))
    experts, (x, _, weights) = layer.build(backend), layer.inputs(sum(counts), top_k=1)
    inputs = x, ids_with_counts(counts), weights
    expected = backend.once(experts, *inputs)
    layer.check(expected, *inputs)
    for nodes in (2, 3, 16):
        with on_nodes(backend, nodes):
            assert_same_bits(backend.run(experts, *inputs), expected)


def policy_at(address):
    ranges = (line.split()[:2] for line in Path("/proc/self/numa_maps").read_text().splitlines())
    return [policy for start, policy in ranges if int(start, 16) <= address][-1]


@pytest.mark.skipif(not isinstance(_native.library, _native._Library), reason="another process")
@pytest.mark.skipif(
    not Path("/proc/self/numa_maps").exists()
    or "Seccomp:\t0" not in Path("/proc/self/status").read_text(),
    reason="this system has no memory policies, or may forbid them",
)
def test_each_expert_is_placed_on_a_node(backend):
    with on_nodes(backend, 2):
        data = turnout.prepack(torch.zeros(3, 1024, 1536))._data
    middles = [expert.data_ptr() + expert.nbytes // 2 for expert in data]
    assert all(policy_at(middle).startswith("prefer:") for middle in middles)
    assert policy_at(id(data)) == "default"
