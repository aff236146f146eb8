"""Under autocast a call takes any float type, and gives autocast's, as nn.Linear does."""

import pytest
import torch
from torch import nn

import turnout

HALVES = (torch.bfloat16, torch.float16)


def calls(small, kind):
    """Functions of `x`, on weights of a 16-bit type or quantized ones."""

    def convert(weight):
        return turnout.quantize(weight, "int4", 32) if kind == "int4" else weight.to(kind)

    up, down, router = map(convert, (small.up, small.down, small.router))
    experts, shared = turnout.Experts(up, down), turnout.Experts(up[0], down[0])
    dense, stack = turnout.prepack(up[0]), turnout.prepack(up)
    offsets = turnout.plan(small.ids[:, :1], 4).offsets
    return {
        "linear": lambda x, **more: turnout.linear(x, dense, small.up[0, :, 0], **more),
        "grouped_linear": lambda x, **more: turnout.grouped_linear(x, stack, offsets, **more),
        "experts": lambda x: experts(x, small.ids, small.weights),
        "layer": turnout.MoE(router, experts, 2, shared, shared_gate=convert(small.router[:1])),
    }


@pytest.mark.parametrize("wanted", HALVES, ids=str)
@pytest.mark.parametrize("kind", ["int4", *HALVES], ids=str)
def test_any_input_gives_autocasts_type(small, kind, wanted):
    values = torch.randn(5, 64, device=small.device)
    for name, call in calls(small, kind).items():
        for x in (values, values.bfloat16(), values.half()):
            options = {"out_dtype": wanted} if "linear" in name else {}
            expected = call(x.to(wanted if kind == "int4" else kind), **options).to(wanted)
            with torch.autocast(small.device.type, wanted):
                actual = call(x)
            assert actual.dtype == wanted and torch.equal(actual, expected), (name, x.dtype)


def test_a_layer_takes_the_type_of_its_only_16_bit_weight(small):
    experts = turnout.Experts(*(turnout.quantize(w, "int8") for w in (small.up, small.down)))
    layer = turnout.MoE(small.router, experts, 2)
    with torch.autocast(small.device.type, torch.float16):
        actual = layer(small.x.float())
    assert torch.equal(actual, layer(small.x).half())


def test_a_shared_module_runs_under_autocast(small):
    shared = nn.Linear(64, 64, device=small.device).requires_grad_(False)
    layer = turnout.MoE(small.router, small.experts, 2, shared)
    routed = turnout.MoE(small.router, small.experts, 2)(small.x).float()
    with torch.autocast(small.device.type, torch.float16):
        actual, addend = layer(small.x.float()), shared(small.x)
    torch.testing.assert_close(actual.bfloat16(), (routed + addend).bfloat16(), rtol=0, atol=2**-6)


def test_explicit_types_are_kept(small):
    w8a8, codes = turnout.prepack(turnout.quantize(small.up[0], "int8"), "int8"), small.x.char()
    functions = (
        lambda: turnout.linear(small.x, small.dense, out_dtype=torch.float32),
        lambda: turnout.linear(codes, w8a8, x_scales=small.weights[:, :1]),
        lambda: small.experts(small.x, small.ids, small.weights, out=torch.empty_like(small.x)),
        lambda: turnout.route(small.logits, 2)[1],
    )
    for function in functions:
        with torch.autocast(small.device.type, torch.float16):
            actual = function()
        torch.testing.assert_close(actual, function(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["int4", torch.bfloat16], ids=str)
def test_it_compiles_to_one_graph(small, kind):
    torch.compiler.reset()
    functions, x = list(calls(small, kind).values()), small.x.float()

    def everything(x):
        return [function(x) for function in functions]

    with torch.autocast(small.device.type, torch.float16):
        actual = torch.compile(everything, fullgraph=True, backend="aot_eager")(x)
        torch.testing.assert_close(actual, everything(x), rtol=0, atol=0)
