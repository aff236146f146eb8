"""The whole layer: router, routed experts and shared expert."""

import pytest
import torch
from support.checks import assert_rows_close, assert_same_bits
from support.layers import random_layer
from support.weights import INT4, PATHS, each_format, each_half_type

import turnout
from turnout import _reference
from turnout._layers.moe import shared_output

ROUTERS = {
    "qwen": {},
    "olmoe": {"renormalize": False},
    "deepseek-v2": {"renormalize": False, "num_groups": 4, "top_groups": 2, "scale": 16.0},
    "deepseek-v3": {"scoring": "sigmoid", "num_groups": 4, "top_groups": 2, "scale": 2.5},
    "deepseek-v4": {"scoring": "sqrt_softplus", "scale": 1.5},
}


def random_router(layer, dtype=torch.bfloat16):
    return (torch.randn(layer.experts, layer.hidden) * layer.hidden**-0.5).to(dtype)


@pytest.mark.sanitize
@pytest.mark.parametrize("tokens", [1, 9, 40])
@pytest.mark.parametrize("name", ROUTERS)
def test_equals_route_and_then_experts(backend, name, tokens):
    layer = random_layer(INT4, shape=(8, 64, 32))
    options = ROUTERS[name] | ({"bias": torch.randn(8) / 4} if "scoring" in ROUTERS[name] else {})
    experts, x, logits = layer.build(backend), layer.inputs(tokens)[0], torch.randn(tokens, 8)
    moe = backend.once(turnout.MoE, random_router(layer), experts, 3, **options)
    y = (backend.run if name in ("qwen", "deepseek-v3") else backend.once)(moe, x, logits=logits)
    layer.check(y, x, *_reference.route(logits, 3, **options))
    routes = backend.once(turnout.route, logits, 3, **options)
    assert_same_bits(y, backend.once(experts, x, *routes))


@pytest.mark.sanitize
@each_half_type
@each_format(PATHS)
def test_router_with_a_bias(backend, format, dtype):
    layer = random_layer(format, dtype, (6, 136, 96))
    router, bias, x = random_router(layer, dtype), torch.randn(6), layer.inputs(10, 2, dtype)[0]
    moe = backend.once(turnout.MoE, router, layer.build(backend), 2, router_bias=bias)
    y = backend.once(moe, x.view(2, 5, 136))
    assert y.shape == (2, 5, 136)
    layer.check(y.view(10, 136), x, *_reference.route(x.double() @ router.double().T + bias, 2))


@pytest.mark.sanitize
@pytest.mark.parametrize("gated", [False, True])
def test_shared_expert(backend, gated):
    layer, shared = random_layer(INT4, shape=(4, 72, 40)), random_layer(shape=(1, 72, 100))
    router, x = random_router(layer), layer.inputs(7)[0]
    gate = random_router(shared) if gated else None
    experts = layer.build(backend)
    moe = backend.once(turnout.MoE, router, experts, 2, shared.build(backend), shared_gate=gate)
    share = (x.double() @ gate.double().T).sigmoid() if gated else torch.ones(7, 1)
    expected = layer.reference()(x, *_reference.route(x.double() @ router.double().T, 2))
    expected += shared.reference()(x, torch.zeros(7, 1), share)
    assert_rows_close(backend.run(moe, x), expected, 0.015)


@pytest.mark.parametrize("tokens", [1, 7])
def test_a_shared_expert_without_a_gate_has_the_weight_one(backend, tokens):
    """Its logit is the first element of x, whatever that holds."""
    shared = random_layer(INT4, shape=(1, 72, 40))
    experts, x = shared.build(backend), shared.inputs(tokens, 1)[0]
    for first in (0.0, -1e-39, -3e38, 7.0, torch.inf, -torch.inf, torch.nan):
        x[0, 0] = first
        expected = backend.once(experts, x, torch.zeros(tokens, 1).int(), torch.ones(tokens, 1))
        torch.testing.assert_close(
            backend.once(shared_output, experts, x), expected, rtol=0, atol=0, equal_nan=True
        )


def test_the_whole_layer_runs_between_guard_bytes(backend):
    layer, shared = random_layer(shape=(4, 16, 8)), random_layer(shape=(1, 16, 8))
    moe = backend.once(
        turnout.MoE, random_router(layer), layer.build(backend), 2, shared.build(backend)
    )
    backend.memory.roles.clear()
    backend.once(moe, layer.inputs(3)[0])
    assert backend.memory.roles == {"input", "output", "workspace"}


@each_format(PATHS)
def test_padding_rows_with_non_finite_logits_spare_the_others(backend, format):
    layer = random_layer(format, shape=(8, 72, 64))
    moe = backend.once(turnout.MoE, random_router(layer), layer.build(backend), 3)
    x, logits = layer.inputs(6)[0], torch.randn(6, 8)
    clean = backend.once(moe, x, logits=logits)
    layer.check(clean, x, *_reference.route(logits, 3))
    logits[1], logits[2], logits[4, :2], x[1] = torch.nan, -torch.inf, torch.inf, torch.nan
    assert_same_bits(backend.once(moe, x, logits=logits)[[0, 3, 5]], clean[[0, 3, 5]])


@pytest.mark.backends("cpu", "gpu")
@pytest.mark.parametrize("tokens", [1, 8, 33, 64, 512, 5000])
@pytest.mark.parametrize(("experts", "top_k"), [(128, 8), (896, 16)])
def test_many_experts_at_every_batch_size(backend, tokens, experts, top_k):
    layer = random_layer(shape=(experts, 32, 16))
    moe = backend.once(turnout.MoE, random_router(layer), layer.build(backend), top_k)
    x, logits = layer.inputs(tokens)[0], torch.randn(tokens, experts)
    layer.check(backend.once(moe, x, logits=logits), x, *_reference.route(logits, top_k))


def test_zero_tokens(backend):
    layer = random_layer(shape=(4, 16, 8))
    moe = backend.once(turnout.MoE, random_router(layer), layer.build(backend), 2)
    assert backend.once(moe, torch.empty(3, 0, 16).bfloat16()).shape == (3, 0, 16)
