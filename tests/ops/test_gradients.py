"""Backward passes and LoRA, row by row against FP64 autograd on the dequantized weights."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from support.backend import one_thread
from support.blocks import GPU_TYPES, TYPES, random_gguf
from support.checks import TIGHT, assert_equal, assert_rows_close, assert_same_bits
from support.gradients import (
    TOLERANCE,
    adapted,
    exact_experts,
    exact_gradients,
    gradients,
    random_factors,
)
from support.layers import ACTIVATIONS, Layer, random_layer
from support.stock import LAYOUTS, FusedStockExperts, stacked
from support.weights import (
    FLOAT,
    INT4,
    PAIRS,
    VARIANTS,
    W8A8,
    Format,
    each_format,
    integer_weight,
    random_weight,
    values_of,
)

import turnout
from turnout import _reference
from turnout._training import parts

SHAPE = 10, 200, 76


def routes(layer, tokens=13, dtype=torch.bfloat16):
    """Top 8 of 10. Expert 1 is empty, some ids are skipped, and one token has an id twice."""
    x, _, weights = layer.inputs(tokens, 8, dtype)
    ids = torch.rand(tokens, layer.experts).index_fill(1, torch.tensor(1), -1).topk(8).indices
    ids[::4, 1], ids[1::5, 2], ids[2], ids[3, 0] = -1, layer.experts, -1, ids[3, 7]
    return x, ids, weights


def assert_close(found, expected, tolerance=TOLERANCE):
    """A row of a factor's gradient is one expert's rank."""
    for name, value in expected.items():
        rows = (found[name].mT, value.mT) if name.endswith("_b") else (found[name], value)
        try:
            assert_rows_close(*rows, tolerance)
        except AssertionError as error:
            raise AssertionError(f"in {name}, {error}") from None


def check_experts(backend, layer, x, ids, weights, factors=None, build=None):
    experts, gradient = (build or layer.build)(backend), torch.randn_like(x)
    inputs = {"x": x, "weights": weights, **(factors or {})}

    def run(ids, gradient, **inputs):
        return gradients(
            lambda x, weights, **own: adapted(experts, own)(x, ids, weights), gradient, **inputs
        )

    found = backend.once(run, ids, gradient, **inputs)
    rounds = layer.format.compute != "int8_group" or backend.scales_groups
    exact = partial(exact_experts, layer, ids=ids, rounds=rounds)
    expected = exact_gradients(exact, gradient, **inputs)
    tolerance = _reference.ROW_TOLERANCE[layer.format.compute]
    assert_rows_close(found["y"], expected.pop("y"), tolerance)
    assert_close(found, expected)
    with one_thread():
        again = backend.once(run, ids, gradient, **inputs)
    assert_same_bits(tuple(again.values()), tuple(found.values()))


@each_format([*PAIRS, replace(INT4, compute="int8_group")])
def test_experts_in_every_format(backend, format):
    layer = random_layer(format, shape=SHAPE, biases=True)
    check_experts(backend, layer, *routes(layer))


@pytest.mark.parametrize("compute", [None, "int8_group"])
def test_experts_in_gguf_formats_that_differ(backend, compute):
    if compute and backend.kind != "cpu":
        pytest.skip("a GPU multiplies these formats by 16-bit activations")
    types = {"up": "Q4_K", "gate": "Q5_K" if backend.kind == "cpu" else "Q4_K", "down": "Q6_K"}
    weights = {role: random_gguf(type, (10, 256, 256)) for role, type in types.items()}
    layer = Layer(Format("gguf", compute), **weights)
    check_experts(backend, layer, *routes(layer), random_factors(layer, 4, torch.bfloat16))


def transposed(backend, weight, compute, dtype=torch.bfloat16):
    """The gradient of each unit vector is a row of the weight."""
    experts, outputs, inputs = weight.shape
    offsets = torch.arange(experts + 1) * outputs

    def run(weight, offsets, gradient, x):
        packed = turnout.prepack(weight, compute)
        return gradients(lambda x: turnout.grouped_linear(x, packed, offsets), gradient, x=x)["x"]

    units = torch.eye(outputs).repeat(experts, 1)
    found = backend.once(run, weight, offsets, units, torch.zeros(len(units), inputs, dtype=dtype))
    return found.view(weight.shape)


def test_every_layout_of_scales_is_transposed_exactly(backend):
    for format in VARIANTS:
        weight = integer_weight(format, (2, 70, 290))
        assert_equal(transposed(backend, weight, format.compute), values_of(weight))


def test_every_gguf_format_is_transposed(backend):
    on_cpu = backend.kind == "cpu"
    types, dtype, tolerance = (
        (TYPES, torch.float32, 1e-6) if on_cpu else (GPU_TYPES, torch.bfloat16, TIGHT)
    )
    for type in types:
        weight = random_gguf(type, (2, 70, 512))
        assert_rows_close(transposed(backend, weight, None, dtype), values_of(weight), tolerance)


@pytest.mark.backends("emulated", "gpu")
@pytest.mark.sanitize
@pytest.mark.parametrize("scratch", [1, 100_000, 250_000])
def test_a_weight_is_expanded_in_parts_that_fit_the_scratch(backend, monkeypatch, scratch):
    monkeypatch.setattr(parts, "SCRATCH_BYTES", scratch)
    weight = integer_weight(INT4, (3, 70, 420))
    assert_equal(transposed(backend, weight, None), values_of(weight))


@pytest.mark.parametrize("activation", sorted(ACTIVATIONS.keys() - {"swiglu", "geglu"}))
def test_activations_beyond_their_limits(backend, activation):
    """Pre-activations are exact and lie between integers, so that none meets a limit."""
    gated = activation not in ("relu2", "gelu")
    layer = random_layer(shape=SHAPE, gated=gated, activation=activation)
    for role in layer.parts.keys() - {"down"}:
        layer.parts[role] = integer_weight(FLOAT, layer.parts[role].shape, largest=1) / 2
        layer.parts[f"{role}_bias"] = torch.full(layer.parts[role].shape[:2], 0.25)
    x, ids, weights = routes(layer)
    check_experts(backend, layer, torch.randint_like(x, -1, 2), ids, weights)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("format", "dtype", "rank", "roles", "options"),
    [
        (INT4, torch.bfloat16, 16, ("up", "down"), {"biases": True}),
        (INT4, torch.float16, 20, ("up", "down"), {"gated": False, "activation": "gelu"}),
        (FLOAT, torch.bfloat16, 4, ("down",), {}),
        (FLOAT, torch.float16, 8, ("up",), {"biases": True, "weights_on_input": True}),
        (
            W8A8,
            torch.bfloat16,
            8,
            ("up", "down"),
            {"up_static_scales": torch.linspace(0.03, 0.05, 10)},
        ),
    ],
)
def test_lora(backend, format, dtype, rank, roles, options):
    layer = random_layer(format, dtype, SHAPE, **options)
    factors = random_factors(layer, rank, dtype, roles)
    check_experts(backend, layer, *routes(layer, dtype=dtype), factors)


@pytest.mark.large
@pytest.mark.backends("gpu")
@pytest.mark.parametrize("tokens", [3, 4096])
def test_lora_on_a_real_layer_with_skewed_routes(backend, tokens):
    shapes = {"up": (128, 768, 2048), "gate": (128, 768, 2048), "down": (128, 2048, 768)}
    with torch.device("cuda"):
        floats = ((role, random_weight(FLOAT, shape)) for role, shape in shapes.items())
        layer = Layer(INT4, **{role: turnout.quantize(weight, "int4") for role, weight in floats})
        ids, weights = turnout.route(torch.randn(tokens, 128) + 2 * torch.randn(128), 8)
        x, gradient = torch.randn(2, tokens, 2048).bfloat16()
        inputs = {"x": x, "weights": weights, **random_factors(layer, 16, torch.bfloat16)}
    experts = layer.on_gpu()

    def run(x, weights, **factors):
        return adapted(experts, factors)(x, ids, weights)

    found, *others = (gradients(run, gradient, **inputs) for _ in range(5))
    for again in others:
        assert_same_bits(tuple(again.values()), tuple(found.values()))
    expected = exact_gradients(partial(exact_experts, layer, ids=ids), gradient, **inputs)
    # A token's eight sums for its route weights may all cancel, and no 16-bit product keeps the
    # rest within 2% of itself. Such tokens are rare, and their error is as small as the others'.
    exact = expected.pop("weights")
    errors, sizes = (found["weights"] - exact).norm(dim=1), exact.norm(dim=1)
    assert (errors > TOLERANCE * sizes).sum() <= tokens // 500
    assert (errors <= TOLERANCE * sizes.clamp(min=sizes.median())).all()
    for name, value in expected.items():  # A factor's row is an expert here.
        assert_rows_close(found[name].flatten(1), value.flatten(1), TOLERANCE)


def test_lora_is_batch_invariant_and_the_same_with_gradients(backend):
    layer = random_layer(INT4, shape=(4, 576, 72))
    experts, factors = layer.build(backend), random_factors(layer, 16, torch.bfloat16)

    def run(x, ids, weights, factors):
        return adapted(experts, factors)(x, ids, weights).detach()

    inputs = layer.inputs(40)
    whole = backend.once(run, *inputs, factors)
    for tokens in (slice(0, 1), slice(5, 9)):
        assert_same_bits(backend.once(run, *(t[tokens] for t in inputs), factors), whole[tokens])
    trained = backend.once(lambda x, *rest: run(x.requires_grad_(), *rest), *inputs, factors)
    assert_same_bits(trained, whole)


def test_route_weights_on_the_input(backend):
    layer = random_layer(INT4, shape=SHAPE, biases=True, weights_on_input=True)
    check_experts(backend, layer, *routes(layer))


@pytest.mark.parametrize("layout", LAYOUTS[:3], ids=str)
def test_weights_in_place(backend, layout):
    layer = random_layer(shape=(10, 200, 72))
    tensors = backend.put(stacked(layout, layer.parts))
    check_experts(
        backend, layer, *routes(layer), build=lambda _: FusedStockExperts(layout, tensors, "silu")
    )


@pytest.mark.parametrize(
    ("router_type", "routing"),
    [
        (torch.bfloat16, {}),
        (torch.float32, {"renormalize": False}),
        (torch.bfloat16, {"scoring": "sigmoid", "scale": 2.5, "num_groups": 2, "top_groups": 1}),
        (torch.bfloat16, {"scoring": "sqrt_softplus", "renormalize": False}),
    ],
)
def test_a_whole_layer_with_a_gated_shared_expert(backend, router_type, routing):
    routed, shared = (random_layer(INT4, shape=(n, 200, 76), biases=True) for n in (8, 1))
    router, gate = (random_weight(FLOAT, (n, 200), router_type, gain=2) for n in (8, 1))
    x, router_bias = torch.randn(19, 200).bfloat16(), torch.randn(8)
    gradient, experts = torch.randn_like(x), [each.build(backend) for each in (routed, shared)]

    def run(router, gate, gradient, **inputs):
        options = {"router_bias": inputs["router_bias"], "shared_gate": gate, **routing}
        layer = turnout.MoE(router, experts[0], 3, experts[1], **options)
        return gradients(
            lambda x, **bias: torch.func.functional_call(layer, bias, x), gradient, **inputs
        )

    def exact(x, router_bias):
        ids, weights = _reference.route(x @ router.double().T + router_bias, 3, **routing)
        factor = (x @ gate.double().T).sigmoid()
        y = exact_experts(routed, x, ids, weights)
        return y + exact_experts(shared, x, torch.zeros(len(x), 1), factor)

    inputs = {"x": x, "router_bias": router_bias}
    assert_close(
        backend.once(run, router, gate, gradient, **inputs),
        exact_gradients(exact, gradient, **inputs),
    )


def test_grouped_linear_with_rows_of_no_expert(backend):
    weight, offsets = random_weight(INT4, (3, 72, 136)), torch.tensor([2, 9, 5, 17])
    inputs = {"x": torch.randn(20, 136).bfloat16(), "bias": torch.randn(3, 72)}
    gradient = torch.randn(20, 72).bfloat16()

    def run(weight, offsets, gradient, **inputs):
        packed = turnout.prepack(weight)
        return gradients(
            lambda x, bias: turnout.grouped_linear(x, packed, offsets, bias), gradient, **inputs
        )

    def exact(x, bias):
        y = x.new_zeros(20, 72)
        for expert, rows in ((0, slice(2, 9)), (2, slice(9, 17))):
            y[rows] = x[rows] @ values_of(weight)[expert].T + bias[expert]
        return y

    found = backend.once(run, weight, offsets, gradient, **inputs)
    assert_close(found, exact_gradients(exact, gradient, **inputs))
