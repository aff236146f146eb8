"""Seeded searches over shapes, strides, types, ids and skew."""

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.backend import map_tensors
from support.checks import assert_equal, assert_same_bits
from support.layers import random_layer
from support.layouts import LAYOUTS
from support.weights import (
    HALF_TYPES,
    PAIRS,
    VARIANTS,
    exact_input,
    integer_weight,
    random_weight,
    values_of,
)

import turnout
from turnout import _reference

# The fixture holds no state that one example could leave to the next.
quick = settings(
    max_examples=20,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
formats = st.sampled_from(PAIRS) | st.sampled_from(VARIANTS)
half_types = st.sampled_from(HALF_TYPES)
layouts = st.sampled_from((torch.clone, *LAYOUTS))
seeds = st.integers(0, 2**31)
skews = st.sampled_from([1.0, 3.0, 50.0])


def skewed_ids(tokens, top_k, experts, skew):
    """Crowded towards the last expert, with one in ten invalid."""
    ids = experts - 1 - (torch.rand(tokens, top_k) ** skew * experts).long()
    invalid = torch.where(torch.rand(ids.shape) < 0.5, -1 - ids, experts + ids)
    return torch.where(torch.rand(ids.shape) < 0.1, invalid, ids)


@quick
@given(st.integers(0, 90), st.integers(1, 12), st.integers(1, 300), skews, layouts, seeds)
def test_the_plan_is_a_stable_permutation(backend, tokens, top_k, experts, skew, layout, seed):
    torch.manual_seed(seed)
    ids = skewed_ids(tokens, top_k, experts, skew)
    plan = backend.run(turnout.plan, layout(ids) if tokens else ids, experts)
    assert_same_bits(plan, tuple(_reference.plan(ids, experts)))


@quick
@given(formats, st.integers(1, 3), st.integers(1, 140), st.integers(1, 300), half_types, layouts)
def test_unpack_undoes_prepack(backend, format, experts, outputs, inputs, dtype, layout):
    torch.manual_seed(inputs)
    weight = random_weight(format, (experts, outputs, inputs), dtype)
    packed = backend.once(turnout.prepack, map_tensors(layout, weight), format.compute)
    assert_same_bits(backend.once(packed.unpack), weight)


@quick
@given(formats, st.integers(1, 40), st.integers(1, 140), st.integers(1, 400), half_types, layouts)
def test_products_of_small_integers_are_exact(
    backend, format, rows, outputs, inputs, dtype, layout
):
    torch.manual_seed(inputs)
    weight = integer_weight(format, (1, outputs, inputs), dtype)[0]
    values = torch.randint(-2, 3, (rows, inputs))
    x, options = exact_input(format, values, dtype)
    packed = backend.once(turnout.prepack, weight, format.compute)
    y = backend.once(turnout.linear, layout(x), packed, out_dtype=torch.float32, **options)
    assert_equal(y, values.double() @ values_of(weight).T)


@quick
@given(
    formats,
    half_types,
    # Narrower rows have too few terms for their relative error to be bounded.
    st.tuples(st.integers(1, 5), st.integers(48, 150), st.integers(96, 150)),
    st.tuples(st.integers(1, 24), st.integers(1, 4), skews),
    st.booleans(),
    layouts,
    seeds,
)
def test_a_layer_matches_the_reference_and_each_token_alone(
    backend, format, dtype, shape, batch, gated, layout, seed
):
    torch.manual_seed(seed)
    tokens, top_k, skew = batch
    layer = random_layer(format, dtype, shape, gated, biases=True)
    experts, (x, _, weights) = layer.build(backend), layer.inputs(tokens, top_k, dtype)
    ids, token = skewed_ids(tokens, top_k, layer.experts, skew), seed % tokens
    ids[token, 0] = 0
    y = backend.once(experts, layout(x), layout(ids), layout(weights))
    layer.check(y, x, ids, weights)
    assert_same_bits(backend.once(experts, x[token], ids[token], weights[token]), y[token])
