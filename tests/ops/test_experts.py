"""The experts of a layer, given ids and weights."""

import pytest
import torch
from support.checks import assert_equal, assert_rows_close, assert_same_bits
from support.layers import ACTIVATIONS, Layer, ids_with_counts, random_layer
from support.weights import (
    EIGHT_BIT,
    FLOAT,
    INT4,
    PAIRS,
    PATHS,
    VARIANTS,
    W8A8,
    each_format,
    each_half_type,
    integer_weight,
    random_weight,
)

import turnout
from turnout import _reference

SMALL = (4, 72, 64)


def run_checked(run, backend, layer, *inputs):
    y = run(layer.build(backend), *inputs)
    assert y.dtype == inputs[0].dtype
    layer.check(y, *inputs)
    return y


@pytest.mark.sanitize
@each_half_type
@each_format(PAIRS)
def test_matches_the_reference(backend, format, dtype):
    layer = random_layer(format, dtype, (3, 200, 136))
    run_checked(backend.run, backend, layer, *layer.inputs(12, 2, dtype))


@each_format(VARIANTS)
def test_every_layout_of_scales(backend, format):
    layer = random_layer(format, shape=(2, 200, 136), biases=True)
    run_checked(backend.once, backend, layer, *layer.inputs(8, 2))


@pytest.mark.sanitize
@pytest.mark.parametrize("gated", [False, True])
@each_format(PAIRS)
def test_biases(backend, format, gated):
    layer = random_layer(format, shape=SMALL, gated=gated, biases=True)
    run_checked(backend.once, backend, layer, *layer.inputs(10))


@pytest.mark.parametrize("gated", [False, True])
@each_format([format for format in PAIRS if not (format.compute and format.block)])
def test_small_integers_are_exact(backend, format, gated):
    # Two inputs of 1 keep every value between the products within FP8's four significant bits.
    shapes = {"up": (3, 72, 136), "down": (3, 136, 72)} | ({"gate": (3, 72, 136)} if gated else {})
    parts = {name: integer_weight(format, shape, largest=1) for name, shape in shapes.items()}
    if format.compute:
        parts |= {"up_static_scales": torch.ones(3), "down_static_scales": torch.ones(3)}
    layer = Layer(format, "relu", **parts)
    x = (torch.rand(13, 136).argsort(-1) < 2).bfloat16()
    ids, weights = torch.randint(3, (13, 3)), 2.0 ** torch.randint(-2, 2, (13, 3))
    y = backend.run(layer.build(backend), x, ids, weights)
    assert_equal(y, layer.reference()(x, ids, weights).bfloat16())


@pytest.mark.backends("cpu", "gpu")
@each_format(PAIRS)
def test_many_tiles(backend, format):
    shape, tokens = ((6, 1088, 576), 700) if backend.kind == "gpu" else ((5, 320, 192), 300)
    layer = random_layer(format, shape=shape)
    experts, inputs = layer.build(backend), layer.inputs(tokens, 4)
    y = backend.run(experts, *inputs)
    layer.check(y, *inputs)
    for few in (1, 64):
        assert_same_bits(backend.run(experts, *(part[:few] for part in inputs)), y[:few])


@pytest.mark.backends("cpu")
@each_format([FLOAT, INT4])
def test_float32_on_the_cpu(backend, format):
    layer = random_layer(format, torch.float32, biases=True)
    inputs = layer.inputs(9, 3, torch.float32)
    assert_rows_close(backend.run(layer.build(backend), *inputs), layer.reference()(*inputs), 1e-5)


def identity_layer(activation, gated):
    """Its output is the activation of its input's two halves, element by element."""
    eye = torch.eye(128, dtype=torch.float16)[None]
    gate = {"gate": eye[:, :64]} if gated else {}
    return Layer(FLOAT, activation, up=eye[:, 64:], down=eye[:, :, :64], **gate)


def check_activation(backend, layer, formula):
    x = torch.randn(12, 128) * torch.logspace(-1, 1.3, 12)[:, None]  # Up to well past every limit.
    x = x.clamp(-35, 35).half()  # Its cube must fit.
    y = backend.once(layer.build(backend), x, torch.zeros(12, 1).int(), torch.ones(12, 1))
    halves = x.double().chunk(2, dim=-1)
    expected = formula(*halves) if "gate" in layer.parts else formula(halves[1])
    # One rounding to bfloat16, and the absolute error of a GPU's approximate tanh.
    slack = 2.0**-10 * halves[0].abs() * halves[1].abs() if "gate" in layer.parts else 2.0**-9
    assert ((y[:, :64] - expected).abs() <= 2.0**-7 * expected.abs() + slack + 1e-6).all()
    assert_rows_close(y[:, :64], expected, 0.005)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_gated_activation(backend, name):
    check_activation(backend, identity_layer(name, gated=True), ACTIVATIONS[name])


@pytest.mark.parametrize("name", ["identity", "relu", "relu2", "silu", "gelu", "gelu_tanh"])
def test_every_ungated_activation(backend, name):
    check_activation(backend, identity_layer(name, gated=False), ACTIVATIONS[name])


def test_activation_parameters(backend):
    limits = {"gate_limit": 5.0, "output_limit": 3.0, "up_limit": 2.0, "up_offset": -0.5}
    check_activation(
        backend,
        identity_layer(turnout.Activation("silu", alpha=0.1, **limits), gated=True),
        lambda g, u: (
            (g.clamp(max=5) * (0.1 * g.clamp(max=5)).sigmoid()).clamp(max=3)
            * (u.clamp(-2, 2) - 0.5)
        ),
    )
    check_activation(
        backend,
        identity_layer(turnout.Activation("situ", gate_softcap=2.0, up_softcap=6.0), gated=True),
        lambda g, u: 2 * (g / 2).tanh() * g.sigmoid() * 6 * (u / 6).tanh(),
    )


@pytest.mark.parametrize("name", ["relu", "relu2", "clamped", "oai", "step"])
def test_nan_passes_through_every_limit(backend, name):
    layer = random_layer(shape=SMALL, activation=name, biases=True)
    layer.parts["gate_bias"][0, 5] = layer.parts["up_bias"][1, 60] = torch.nan
    x, _, weights = layer.inputs(3, 1)
    y = backend.once(layer.build(backend), x, torch.tensor([[0], [1], [2]]), weights)
    assert y[:2].isnan().all()
    assert y[2].isfinite().all()


def test_two_linear_relu_linear_experts_of_four_channels(backend):
    dtype = torch.float32 if backend.kind == "cpu" else torch.bfloat16
    layer = random_layer(FLOAT, dtype, (2, 2, 4), gated=False, biases=True, activation="relu")
    x, ids, weights = layer.inputs(8, 2, dtype)
    y = backend.run(layer.build(backend), *(part.view(2, 4, 2) for part in (x, ids, weights)))
    assert y.shape == (2, 4, 2)
    # A row of two elements can cancel to nearly nothing, so the error is set against them all.
    expected = layer.reference()(x, ids, weights)
    assert_rows_close(y.flatten(), expected.flatten(), 1e-5 if backend.kind == "cpu" else 0.008)


@each_format(PATHS)
@pytest.mark.parametrize(("hidden", "inner"), [(33, 88), (257, 41), (64, 360)])
def test_odd_widths(backend, format, hidden, inner):
    layer = random_layer(format, shape=(2, hidden, inner), biases=True)
    run_checked(backend.run, backend, layer, *layer.inputs(5))


@each_format(PATHS)
@pytest.mark.parametrize("counts", [[0, 5, 0, 0, 1, 0], [1, 63, 65, 129], [0, 0, 161]], ids=str)
def test_rows_per_expert(backend, format, counts):
    layer = random_layer(format, shape=(len(counts), 64, 64), biases=True)
    x, _, weights = layer.inputs(sum(counts), 1)
    run_checked(backend.run, backend, layer, x, ids_with_counts(counts), weights)


def test_one_expert_takes_every_route(backend):
    layer = random_layer(shape=(4, 32, 32))
    x, ids, weights = layer.inputs(1000)
    run_checked(backend.once, backend, layer, x, torch.full_like(ids, 3), weights)


@pytest.mark.parametrize(("experts", "top_k"), [(1025, 22), (4096, 64)])
def test_many_experts_and_routes(backend, experts, top_k):
    layer = random_layer(shape=(experts, 32, 16))
    x, ids, weights = layer.inputs(2, top_k)
    ids[:, -1] = experts - 1
    run_checked(backend.once, backend, layer, x, ids, weights)


@pytest.mark.backends("cpu", "gpu")
@each_format([FLOAT, W8A8])
@pytest.mark.parametrize(("tokens", "top_k"), [(513, 8), (300_000, 1)])
def test_no_hidden_cap_on_tokens(backend, format, tokens, top_k):
    layer = random_layer(format, shape=(3, 32, 32), gated=False, biases=True, activation="identity")
    run_checked(backend.once, backend, layer, *layer.inputs(tokens, top_k))


@each_format(PATHS)
def test_invalid_ids_add_exactly_zero(backend, format):
    layer = random_layer(format, shape=SMALL, biases=True)
    experts = layer.build(backend)
    x, ids, weights = layer.inputs(6, 2)
    invalid = torch.tensor([[-1], [-7], [4], [2**32 + 1], [-(2**63)], [2**31]])
    poison = torch.tensor([[torch.nan], [torch.inf]]).repeat(3, 1)
    mixed_ids = torch.cat([invalid, ids[:, :1], invalid, ids[:, 1:]], dim=1)
    mixed_weights = torch.cat([poison, weights[:, :1], poison, weights[:, 1:]], dim=1)
    y = backend.run(experts, x, mixed_ids, mixed_weights)
    layer.check(y, x, ids, weights)
    assert_same_bits(y, backend.once(experts, x, ids, weights))
    assert_equal(backend.run(experts, x * torch.nan, invalid, poison), torch.zeros(6, 72))


@pytest.mark.sanitize
@pytest.mark.parametrize("map_type", [torch.int32, torch.int64])
def test_expert_map(backend, map_type):
    layer = random_layer(INT4, shape=SMALL, biases=True)
    huge = 2**32 + 2 if map_type == torch.int64 else 2**31 - 1
    expert_map = torch.tensor([-1, 3, 0, 4, 1, -9, 2, 3, huge], dtype=map_type)
    x, _, weights = layer.inputs(13, 3)
    ids = torch.arange(39).view(13, 3) % 13 - 2
    run_checked(backend.run, backend, layer, x, ids, weights, expert_map)


@each_format(PATHS)
def test_zero_tokens(backend, format):
    layer = random_layer(format, shape=SMALL)
    assert backend.once(layer.build(backend), *layer.inputs(0)).shape == (0, 72)
    run_checked(backend.once, backend, layer, *layer.inputs(1))


@each_format(PATHS)
def test_route_weights_on_the_input(backend, format):
    layer = random_layer(format, shape=SMALL, biases=True, weights_on_input=True)
    run_checked(backend.run, backend, layer, *layer.inputs(9))


@pytest.mark.sanitize
@each_format([format for format in EIGHT_BIT if not format.block])
@pytest.mark.parametrize("sides", [["up"], ["down"], ["up", "down"]], ids="+".join)
def test_static_scales_differ_by_expert(backend, format, sides):
    # The smallest clip many values, which a dynamic scale or another expert's would not.
    scales = torch.tensor([1.0, 5.0, 2.0, 3.0]) / (127 if format.compute == "int8" else 448)
    static = {f"{side}_static_scales": scales.roll(len(side) // 4) for side in sides}
    layer = random_layer(format, shape=SMALL, **static)
    inputs = layer.inputs(12)
    layer.check_tightly(backend.once(layer.build(backend), *inputs), *inputs)


@each_half_type
@each_format(EIGHT_BIT)
def test_quantized_input_equals_quantizing_inside(backend, format, dtype):
    layer = random_layer(format, dtype, (2, 200, 64))
    experts, (x, ids, weights) = layer.build(backend), layer.inputs(8, 2, dtype)
    codes, scales = _reference.quantize_rows(x, format.compute, format.block)
    y = backend.once(experts, codes, ids, weights, x_scales=scales, out_dtype=dtype)
    layer.check(y, x, ids, weights)
    assert_same_bits(y, backend.once(experts, x, ids, weights))


@each_format(PAIRS[1:])
def test_gate_and_up_keep_their_own_scales(backend, format):
    layer = random_layer(format, shape=(2, 136, 136))
    layer.parts["up"] = random_weight(format, (2, 136, 136), gain=8.0)
    run_checked(backend.once, backend, layer, *layer.inputs(8))


def test_up_and_down_may_have_different_formats(backend):
    layer = random_layer(INT4, shape=SMALL)
    layer.parts["down"] = random_weight(FLOAT, (4, 72, 64))
    run_checked(backend.run, backend, layer, *layer.inputs(6))
