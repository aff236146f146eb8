"""INT8 activations with a scale for every 32 inputs."""

import pytest
import torch
from support.checks import assert_equal, assert_rows_close, assert_same_bits
from support.layers import ids_with_counts, random_layer
from support.weights import Format, each_format, integer_weight, random_weight, values_of

import turnout
from turnout import _reference

FORMATS = [
    Format(name, "int8_group", group_size, zeros)
    for name in ("int4", "int8")
    for group_size in (32, 64, 128, 0)
    for zeros in (False, True)
]
USUAL = FORMATS[4], FORMATS[14]


@pytest.fixture
def quantizes(backend, format):
    if not (backend.kind == "cpu" or (backend.scales_groups and format.name == "int4")):
        pytest.skip("this GPU leaves the activations of these weights as they are")


where_quantized = pytest.mark.usefixtures("quantizes")


def product(x, weight, compute="int8_group"):
    return turnout.linear(x, turnout.prepack(weight[0], compute), out_dtype=torch.float32)


def rounded(x):
    return _reference.dequantize_rows(*_reference.quantize_rows(x, "int8_group"), 32)


@where_quantized
@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@each_format(FORMATS)
def test_a_product_is_that_of_the_rounded_rows(backend, format, dtype):
    if dtype == torch.float32 and backend.kind != "cpu":
        pytest.skip("only the CPU takes float32")
    weight = random_weight(format, (1, 70, 1100))
    x = (torch.randn(15, 1100) * torch.randn(15, 1100).exp()).to(dtype)
    y = backend.run(product, x, weight)
    assert_rows_close(y, rounded(x) @ values_of(weight)[0].T, 2e-5)
    for rows in (1, 2, 3, 4, 5, 7):
        assert_same_bits(backend.once(product, x[:rows], weight), y[:rows])


@where_quantized
@each_format(FORMATS)
def test_groups_of_very_different_sizes_each_keep_their_codes(backend, format):
    weight, codes = integer_weight(format, (1, 40, 256)), torch.randint(-128, 128, (8, 256))
    codes[:, 5::32] = -128
    # Each row has one group that is not zero, so that every sum is exact in float32.
    sizes = torch.diag(torch.tensor([1.0, -1.0] * 4) * 2.0 ** torch.arange(-60, 60, 15))
    x = (codes * sizes.repeat_interleave(32, 1)).bfloat16()
    assert_equal(backend.once(product, x, weight), x.double() @ values_of(weight)[0].T)


@where_quantized
@pytest.mark.parametrize("outlier", [1, 30, 1000, 100_000])
@each_format(USUAL)
def test_an_outlier_costs_no_more_than_in_blocks_of_32_with_127_codes(backend, format, outlier):
    """Such blocks are what ggml multiplies its Q4_0 and Q8_0 weights by."""
    x, w = torch.randn(256, 2048), torch.randn(1, 64, 2048)
    x[:, 77::700] *= outlier
    x = x if backend.kind == "cpu" else x.bfloat16()
    w[..., 77::700] /= outlier
    weight = turnout.quantize(w, format.name)
    matrix, blocks = values_of(weight)[0].T, x.double().view(256, -1, 32)
    scales = blocks.abs().amax(-1, keepdim=True) / 127
    peer, expected = ((blocks / scales).round() * scales).flatten(1) @ matrix, x.double() @ matrix
    ours, theirs, by_row = (
        _reference.row_errors(y, expected).mean()
        for y in (backend.once(product, x, weight), peer, backend.once(product, x, weight, "int8"))
    )
    assert ours < 1.01 * theirs
    assert ours < by_row / (1.4 if outlier == 1 else 3)


@where_quantized
@each_format(USUAL)
def test_zeros_stay_zero_and_what_is_not_finite_spoils_only_its_token(backend, format):
    weight, x = random_weight(format, (1, 70, 300)), torch.randn(5, 300).bfloat16()
    x[0], x[1, 290], x[2, 3], x[3, 130] = 0, torch.nan, torch.inf, -torch.inf
    y = backend.once(product, x, weight)
    assert not y[0].any() and y[1:4].isnan().all()
    assert_same_bits(y[4:], backend.once(product, x[4:], weight))


@where_quantized
@each_format([*USUAL, FORMATS[1], FORMATS[13]])
def test_a_layer(backend, format):
    layer, ids = random_layer(format, biases=True), ids_with_counts([1, 0, 6, 40])
    x, _, weights = layer.inputs(len(ids), 1)
    y = backend.run(layer.build(backend), x, ids, weights)
    assert_rows_close(y, layer.reference()(x, ids, weights), _reference.ROW_TOLERANCE["int8_group"])
    alike = _reference.Experts(**layer.parts, compute="int8_group", block=32)
    assert_rows_close(y, alike(x, ids, weights), 0.008)


@pytest.mark.backends("emulated", "gpu")
@pytest.mark.parametrize("tokens", [1, 20])
@each_format(USUAL)
def test_other_gpus_and_formats_leave_activations_as_they_are(backend, format, tokens):
    if backend.scales_groups and format.name == "int4":
        pytest.skip("this GPU quantizes the activations of these weights")
    layer = random_layer(format)
    inputs = layer.inputs(tokens)
    grouped, native = (
        backend.once(turnout.Experts, **layer.parts, compute=each) for each in ("int8_group", None)
    )
    assert_same_bits(backend.once(grouped, *inputs), backend.once(native, *inputs))
    assert_same_bits(*(each.state_dict()["up.codes"] for each in (grouped, native)))


def test_the_callers_own_scales_and_other_formats_are_refused():
    packed, x = (
        turnout.prepack(random_weight(USUAL[0], (1, 8, 64)), "int8_group"),
        torch.ones(1, 64),
    )
    with pytest.raises(ValueError, match="static scales need int8 or fp8 compute"):
        turnout.linear(x, packed, static_scales=torch.ones(1))
    with pytest.raises(ValueError, match="x_scales was given, but the weights have int8_group"):
        turnout.linear(x, packed, x_scales=torch.ones(1, 1))
    with pytest.raises(ValueError, match=r"int4, int8, mxfp4, q4_0, .* with int8_group"):
        turnout.prepack(random_weight(Format("nvfp4"), (1, 8, 64)), "int8_group")
