"""A pretrained layer on its own activations, from `examples/real_layer.py --save FILE`."""

import json

import pytest
import torch
from support.checks import assert_rows_close, assert_same_bits
from support.layers import Layer

import turnout
from turnout import _reference


@pytest.fixture(scope="module")
def saved(request):
    path = request.config.getoption("--real-layer")
    if path is None:
        pytest.skip("pass --real-layer=FILE, made by examples/real_layer.py --save FILE")
    with pytest.importorskip("safetensors").safe_open(path, "pt") as file:
        return {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118


@pytest.mark.parametrize("format", ["bf16", "int4"])
@pytest.mark.parametrize("tokens", [1, 8, 64, 512])
def test_every_row_is_close_to_fp64(backend, saved, format, tokens):
    if backend.kind == "emulated" and tokens > 64:
        pytest.skip("the emulation is too slow for this many tokens at real widths")
    parts, metadata = dict(saved[0]), saved[1]
    x, router = parts.pop("x")[-tokens:], parts.pop("router").bfloat16()
    assert len(x) == tokens
    if format == "int4":
        for name in parts.keys() & {"up", "gate", "down"}:
            parts[name] = backend.once(turnout.quantize, parts[name], "int4")
    layer, routing = (
        Layer(activation=metadata["activation"], **parts),
        json.loads(metadata["routing"]),
    )
    experts = layer.build(backend)
    packed_router = backend.once(turnout.prepack, router)
    logits = backend.once(turnout.linear, x, packed_router, out_dtype=torch.float32)
    assert torch.allclose(logits.double(), x.double() @ router.double().T, rtol=1e-4, atol=1e-4)
    y = backend.once(backend.once(turnout.MoE, router, experts, **routing), x)
    assert_rows_close(y, layer.reference()(x, *_reference.route(logits, **routing)), 0.015)

    # A split dense layer sends every token to every expert, so try a sparse routing as well.
    ids, weights = backend.once(
        turnout.route, torch.randn(tokens, layer.experts), 1 + (len(router) > 1)
    )
    assert_same_bits(
        backend.once(turnout.plan, ids, len(router)), tuple(_reference.plan(ids, len(router)))
    )
    y = backend.once(experts, x, ids, weights)
    assert_rows_close(y, layer.reference()(x, ids, weights), 0.015)
    assert_same_bits(backend.once(experts, x[-1], ids[-1], weights[-1]), y[-1])
