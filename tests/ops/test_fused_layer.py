"""On a GPU, the router has a kernel of its own, and the shared expert joins the routed ones."""

import pytest
import torch
from support.backend import forced
from support.checks import assert_rows_close, assert_same_bits
from support.layers import random_layer
from support.weights import FLOAT, FP8_BLOCK, INT4, PAIRS, each_format, each_half_type

import turnout
from turnout import _reference

pytestmark = pytest.mark.backends("emulated", "gpu")

GROUPED = {"scoring": "sigmoid", "num_groups": 4, "top_groups": 2, "scale": 2.5}


def kernels(report):
    return [kernel["kernel"] for kernel in report]


class Model:
    """A layer with a router and a shared expert, and its reference."""

    def __init__(self, format, dtype, shape, gated=True, shared=None, top_k=3, **routing):
        experts, hidden, inner = shape
        self.routed = random_layer(format, dtype, shape)
        self.shared = shared or random_layer(format, dtype, (1, hidden, inner))
        self.router = (torch.randn(experts, hidden) * hidden**-0.5).to(dtype)
        self.gate = (torch.randn(1, hidden) * hidden**-0.5).to(dtype) if gated else None
        self.router_bias, self.top_k, self.routing = torch.randn(experts) / 4, top_k, routing

    def build(self, backend):
        parts = self.router, self.routed.build(backend), self.top_k, self.shared.build(backend)
        options = {"shared_gate": self.gate, "router_bias": self.router_bias, **self.routing}
        return backend.once(turnout.MoE, *parts, **options)

    def check(self, y, x):
        logits = x.double() @ self.router.double().T + self.router_bias
        share = torch.ones(len(x), 1)
        if self.gate is not None:
            share = (x.double() @ self.gate.double().T).sigmoid()
        routes = _reference.route(logits, self.top_k, **self.routing)
        expected = self.routed.reference()(x, *routes)
        expected += self.shared.reference()(x, torch.zeros(len(x), 1), share)
        compute = self.routed.format.compute or self.shared.format.compute
        assert_rows_close(y, expected, _reference.ROW_TOLERANCE[compute])


@pytest.mark.sanitize
@each_half_type
@pytest.mark.parametrize(("experts", "hidden"), [(3, 8), (37, 3400), (72, 264)])
def test_every_router_kernel_gives_the_same_bits(backend, dtype, experts, hidden):
    model = Model(FLOAT, dtype, (experts, hidden, 8), top_k=2)
    moe, x = model.build(backend), torch.randn(41, hidden).to(dtype)
    with forced(router_tile=64) as report:
        y = backend.once(moe, x)
    assert kernels(report)[:2] == ["linear", "linear"]
    model.check(y, x)
    for tile in (8, 16, 32):
        with forced(router_tile=tile) as report:
            assert_same_bits(backend.once(moe, x), y, f"in tiles of {tile}")
        assert report[0]["kernel"] == "router" and report[0]["tile_tokens"] == tile


@pytest.mark.sanitize
@each_half_type
@pytest.mark.parametrize("shape", [(3, 8), (37, 3400), (9, 203), (72, 96)], ids=str)
def test_float32_weights_keep_their_precision(backend, dtype, shape):
    weight, bias, x = torch.randn(shape), torch.randn(shape[0]), torch.randn(41, shape[1]).to(dtype)

    def logits(x, weight, bias):
        return turnout.linear(x, turnout.prepack(weight), bias, out_dtype=torch.float32)

    y = backend.once(logits, x, weight, bias)
    assert_rows_close(y, x.double() @ weight.double().T + bias, 3e-6)
    assert_same_bits(backend.once(logits, x[:1], weight, bias), y[:1])
    assert_same_bits(backend.once(lambda w: turnout.prepack(w).unpack(), weight), weight)
    for tile in (16, 32):
        with forced(router_tile=tile):
            assert_same_bits(backend.once(logits, x, weight, bias), y, f"in tiles of {tile}")


@pytest.mark.parametrize("gate_type", [torch.float32, torch.bfloat16], ids=str)
def test_a_float32_router_tells_apart_what_bfloat16_cannot(backend, gate_type):
    model = Model(INT4, torch.bfloat16, (8, 136, 72))
    first = model.router[:1].float()
    model.router = first * (1 + torch.arange(8.0)[:, None] / 2**13)
    assert model.router.bfloat16().eq(first).all()
    model.gate, model.router_bias = model.gate.to(gate_type), torch.zeros(8)
    moe, x = model.build(backend), torch.randn(20, 136).bfloat16()
    x = x[(x.float() @ first[0]).abs() > 0.2]
    y = backend.once(moe, x)
    model.check(y, x)
    assert_same_bits(backend.once(moe, x[:2]), y[:2])


def test_a_router_takes_any_strides_and_width(backend):
    model = Model(FLOAT, torch.bfloat16, (9, 200, 8))
    moe, x = model.build(backend), torch.randn(5, 208).bfloat16()
    y = backend.once(moe, x[:, :200].contiguous())
    model.check(y, x[:, :200])
    x[:, 200:] = torch.nan
    with forced() as report:
        assert_same_bits(backend.once(lambda x: moe(x[:, :200]), x), y)
    assert kernels(report)[0] == "router"


@pytest.mark.sanitize
@each_format(PAIRS)
@each_half_type
def test_a_shared_expert_of_the_same_layout_takes_no_launch(backend, format, dtype):
    model = Model(format, dtype, (8, 264, 136), gated=dtype == torch.bfloat16)
    moe, x = model.build(backend), torch.randn(40, 264).to(dtype)
    with forced(router_tile=16) as report:
        y = backend.once(moe, x)
    assert kernels(report) == ["router", "up", "down"]
    model.check(y, x)
    for tokens in (1, 8):
        with forced() as report:
            assert_same_bits(backend.once(moe, x[:tokens]), y[:tokens])
        assert kernels(report) == ["router", "decode"]


@pytest.mark.parametrize("tokens", [9, 150])
@each_format((INT4, FP8_BLOCK))
def test_a_shared_expert_has_the_same_bits_in_launches_of_its_own(backend, format, tokens):
    """A workspace for the routed experts has no room for it."""
    model = Model(format, torch.bfloat16, (8, 264, 136), bias=torch.randn(8) / 4, **GROUPED)
    moe, x = model.build(backend), torch.randn(tokens, 264).bfloat16()
    workspace = torch.empty(moe.experts.workspace_bytes(tokens, 3, x.dtype), dtype=torch.uint8)
    with forced() as report:
        apart = backend.once(moe, x, workspace=workspace)
    assert kernels(report).count("up") == 2
    model.check(apart, x)
    assert_same_bits(backend.run(moe, x), apart)


DIFFERENCES = {
    "16-bit": {"format": FLOAT},
    "wider": {"shape": (1, 136, 328)},
    "biases": {"biases": True},
    "activation": {"activation": "geglu"},
    "ungated": {"gated": False},
    "weighted-first": {"weights_on_input": True},
    "8-bit": {"format": FP8_BLOCK},
}


@pytest.mark.sanitize
@each_half_type
@pytest.mark.parametrize("name", DIFFERENCES)
def test_a_shared_expert_that_differs_keeps_its_own_arithmetic(backend, dtype, name):
    options = {"format": INT4, "dtype": dtype, "shape": (1, 136, 72), **DIFFERENCES[name]}
    model = Model(INT4, dtype, (8, 136, 72), shared=random_layer(**options))
    moe, x = model.build(backend), torch.randn(20, 136).to(dtype)
    y = backend.once(moe, x)
    model.check(y, x)
    # The last grid is more than the GPU holds.
    for tokens, ctas in ((1, 0), (8, 0), (3, 1), (3, 23 if backend.kind == "emulated" else 300)):
        with forced(decode_ctas=ctas) as report:
            assert_same_bits(backend.once(moe, x[:tokens]), y[:tokens])
        assert kernels(report) == ["router"] + ["decode"] * (2 if name == "8-bit" else 1)


@each_format(PAIRS)
def test_each_format_beside_a_wider_shared_expert(backend, format):
    shared = random_layer(format if format.compute else FLOAT, shape=(1, 200, 520))
    model = Model(format, torch.bfloat16, (8, 200, 72), shared=shared)
    moe, x = model.build(backend), torch.randn(12, 200).bfloat16()
    with forced() as report:
        y = backend.once(moe, x[:5])
    assert kernels(report) == ["router", "decode"]
    model.check(y, x[:5])
    assert_same_bits(y, backend.once(moe, x)[:5])


def test_given_logits_leave_only_the_gate_to_the_router_kernel(backend):
    model = Model(INT4, torch.bfloat16, (8, 136, 72))
    moe, x = model.build(backend), torch.randn(4, 136).bfloat16()
    logits = x.float() @ model.router.float().T + model.router_bias
    with forced() as report:
        model.check(backend.once(moe, x, logits=logits), x)
    assert kernels(report) == ["router", "decode"] and report[0]["ctas"] == 1


@pytest.mark.backends("gpu")
@each_format((INT4, FP8_BLOCK))
@pytest.mark.parametrize(("shape", "routing"), [((256, 2008, 128), {}), ((64, 7168, 128), GROUPED)])
def test_a_token_has_the_same_bits_in_every_batch(backend, format, shape, routing):
    model = Model(format, torch.bfloat16, shape, top_k=8, **routing)
    moe, x = model.build(backend), torch.randn(8192, shape[1], device="cuda").bfloat16()
    y = moe(x)
    for tokens in (*range(1, 35), 63, 64, 65, 128, 129, 300, 513, 1024, 2009, 4096):
        assert_same_bits(moe(x[-tokens:]), y[-tokens:], f"among {tokens} tokens")
