"""Strides, alignment, and which memory a call may read or write."""

import pytest
import torch
from support.backend import map_tensors
from support.checks import assert_same_bits
from support.guards import GuardedMemory
from support.layers import Layer, random_layer
from support.layouts import LAYOUTS
from support.weights import PAIRS, PATHS, W8A8, each_format, random_weight

import turnout
from turnout import _reference

each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.__name__)
SHAPE = (3, 72, 64)


def check_layout(backend, layout, function, *arguments, **options):
    """Gives every tensor argument the layout, and expects the bits that plain ones give."""
    expected = backend.once(function, *arguments, **options)
    moved = backend.once(function, *map_tensors(layout, arguments), **map_tensors(layout, options))
    assert_same_bits(moved, expected)
    return expected


@each_layout
def test_route_and_plan(backend, layout):
    logits, bias = torch.randn(5, 60), torch.randn(60)
    ids, _ = check_layout(backend, layout, turnout.route, logits, 4, "sigmoid", bias=bias)
    assert check_layout(backend, layout, turnout.plan, ids, 60)[0].sum() == 20


@each_layout
@each_format(PAIRS)
def test_prepack(backend, format, layout):
    weight = random_weight(format, (2, 9, 136))
    packed = backend.once(turnout.prepack, map_tensors(layout, weight), format.compute)
    assert_same_bits(backend.once(packed.unpack), weight)


@each_layout
@pytest.mark.parametrize("name", ["int4", "fp8_block", "nvfp4"])
def test_quantize(backend, name, layout):
    w = torch.randn(2, 5, 136).bfloat16()
    assert check_layout(backend, layout, turnout.quantize, w, name).dequantize().any()


@pytest.mark.sanitize
@each_layout
@each_format(PATHS)
def test_grouped_linear(backend, format, layout):
    packed = backend.once(turnout.prepack, random_weight(format, (2, 24, 144)), format.compute)
    x, rest = torch.randn(7, 144).bfloat16(), (packed, torch.tensor([0, 3, 7]), torch.randn(2, 24))
    assert check_layout(backend, layout, turnout.grouped_linear, x, *rest).all()
    if format.compute:
        codes, scales = _reference.quantize_rows(x, format.compute, format.block)
        check_layout(backend, layout, turnout.grouped_linear, codes, *rest, x_scales=scales)


@each_layout
def test_int8_linear(backend, layout):
    a, w = torch.randint(-128, 128, (2, 5, 32), dtype=torch.int8)
    assert check_layout(backend, layout, turnout.int8_linear, a, w).any()


@pytest.mark.sanitize
@each_layout
@each_format(PATHS)
def test_experts(backend, format, layout):
    layer = random_layer(format, shape=SHAPE, biases=True)
    inputs = (*layer.inputs(6), torch.tensor([2, 0, 1]))
    y = check_layout(backend, layout, layer.build(backend), *inputs)
    layer.check(y, *inputs)
    moved = Layer(format, **map_tensors(layout, layer.parts))
    assert_same_bits(backend.once(moved.build(backend), *inputs), y)


@each_layout
def test_logits(backend, layout):
    layer = random_layer(shape=SHAPE)
    moe = backend.once(turnout.MoE, torch.zeros(3, 72).bfloat16(), layer.build(backend), 2)
    assert check_layout(backend, layout, moe, layer.inputs(6)[0], logits=torch.randn(6, 3)).any()


@each_layout
@each_format([PATHS[0], W8A8])
def test_output_is_written_in_place_and_nowhere_between(backend, format, layout):
    layer = random_layer(format, shape=SHAPE)
    experts, inputs = layer.build(backend), layer.inputs(6)
    packed = backend.once(turnout.prepack, random_weight(format, (1, 72, 72))[0], format.compute)
    for function, arguments in ((experts, inputs), (turnout.linear, (inputs[0], packed))):
        expected = backend.once(function, *arguments)
        assert expected.any()
        out = backend.put(layout(torch.zeros_like(expected)))
        function(*backend.put(arguments), out=out)
        assert_same_bits(out.cpu(), expected)
        whole = torch.empty(0, dtype=torch.uint8, device=out.device).set_(out.untyped_storage())
        out.view(torch.int16).fill_(-1)
        assert (whole == 0xFF).all()


@each_format(PATHS)
def test_strides_of_zero(backend, format):
    layer = random_layer(format, shape=SHAPE)
    x, ids, weights = layer.inputs(1)
    inputs = x.expand(9, -1), ids.expand(9, -1), weights[:, :1].expand(9, 2)
    layer.check(backend.run(layer.build(backend), *inputs), *inputs)


def test_one_int8_row_with_a_stride_of_zero(backend):
    a, w = torch.randint(-128, 128, (2, 4, 32), dtype=torch.int8)
    y = backend.run(turnout.int8_linear, a[0].as_strided((1, 32), (0, 1)), w)
    assert_same_bits(y, a[:1].int() @ w.int().T)


@pytest.mark.parametrize("interleaved", [False, True])
def test_gate_and_up_as_parts_of_one_tensor(backend, interleaved):
    both = (torch.randn(3, 128, 72) / 8).bfloat16()
    gate, up = (both[:, ::2], both[:, 1::2]) if interleaved else both.chunk(2, dim=1)
    layer = Layer(gate=gate, up=up, down=(torch.randn(3, 72, 64) / 8).bfloat16())
    inputs = layer.inputs(5)
    layer.check(backend.once(layer.build(backend), *inputs), *inputs)


@each_format(PATHS)
def test_inputs_are_left_alone_unless_out_is_x(backend, format):
    layer = random_layer(format, shape=SHAPE)
    experts, inputs = layer.build(backend), layer.inputs(20)
    given = backend.put(inputs)
    y = experts(*given).cpu()
    layer.check(y, *inputs)
    assert_same_bits(map_tensors(torch.Tensor.cpu, given), inputs)
    assert_same_bits(backend.run(lambda x, *rest: experts(x, *rest, out=x), *inputs), y)


@each_format(PAIRS)
def test_bits_do_not_depend_on_what_the_buffers_held(backend, format):
    layer = random_layer(format, shape=(3, 72, 88), biases=True)
    x, ids, weights = layer.inputs(5)
    ids[1], ids[3, 0] = -1, -1
    y = backend.once(layer.build(backend), x, ids, weights)
    layer.check(y, x, ids, weights)
    for backend.memory.fill in (0, 0x7B):
        assert_same_bits(backend.once(layer.build(backend), x, ids, weights), y)


@each_format(PATHS)
def test_one_workspace_serves_calls_of_any_smaller_size(backend, format):
    layer = random_layer(format, shape=SHAPE)
    experts = layer.build(backend)
    size = experts.workspace_bytes(40, 2, torch.bfloat16)
    workspace = backend.memory.allocate((size,), torch.uint8, backend.device, "workspace")
    for tokens in (40, 1, 17):
        inputs = layer.inputs(tokens)
        layer.check(experts(*backend.put(inputs), workspace=workspace).cpu(), *inputs)
    with pytest.raises(ValueError, match="workspace"):
        experts(*backend.put(layer.inputs(40)), workspace=workspace[: size // 2])


@each_format(PATHS)
def test_workspace_grows_linearly(backend, format):
    experts = random_layer(format, shape=SHAPE).build(backend)
    for tokens in (512, 16_384):
        small, large = (
            experts.workspace_bytes(n, 8, torch.bfloat16) for n in (tokens, 10 * tokens)
        )
        assert 0 < large <= 11 * small


@pytest.mark.parametrize("place", [-1, 4])
def test_the_guards_notice_a_stray_write(place):
    memory = GuardedMemory(64)
    inside = memory.allocate((4,), torch.uint8, "cpu", "output")
    inside.as_strided((1,), (1,), inside.storage_offset() + place).zero_()
    with pytest.raises(AssertionError, match="written"):
        memory.check()
