"""The kernel that runs a few tokens in one launch gives the bits of the separate kernels."""

import pytest
import torch
from support.backend import forced
from support.checks import assert_same_bits
from support.layers import ACTIVATIONS, random_layer
from support.weights import EIGHT_BIT, INT4, PAIRS, PATHS, VARIANTS, each_format, each_half_type

import turnout
from turnout import _native

pytestmark = pytest.mark.backends("emulated", "gpu")

# An emulated GPU holds 6 CTAs and an H100 264, so in the last two some must make room.
GRIDS = {"emulated": (0, 5, 7, 23), "gpu": (0, 1, 265, 1000)}


def layer_kernels(report):
    return {kernel["kernel"] for kernel in report} - {"linear", "router"}


def both_ways(backend, function, *arguments, grids=(0,), decodes=True, **options):
    with forced(path="separate") as report:
        separate = backend.once(function, *arguments, **options)
    assert layer_kernels(report) == {"up", "down"}
    for ctas in grids:
        with forced(path="decode", decode_ctas=ctas) as report:
            result = backend.once(function, *arguments, **options)
        assert layer_kernels(report) == ({"decode"} if decodes else {"up", "down"})
        assert report[-1]["ctas"] >= ctas
        assert_same_bits(result, separate, f"in one launch of {ctas} CTAs")
    return separate


def check(backend, layer, x, ids, weights, grids=(0,), **options):
    y = both_ways(backend, layer.build(backend), x, ids, weights, grids=grids, **options)
    layer.check(y, x, ids, weights, options.get("expert_map"))


@pytest.mark.sanitize
@each_format(PAIRS)
@each_half_type
def test_each_format(backend, format, dtype):
    layer = random_layer(format, dtype, shape=(3, 328, 136), biases=dtype == torch.float16)
    check(backend, layer, *layer.inputs(1, 2, dtype))


@each_format(VARIANTS)
def test_each_layout_of_scales(backend, format):
    layer = random_layer(format)
    check(backend, layer, *layer.inputs(1))


@each_format(PATHS)
def test_any_number_of_ctas_and_more_than_the_gpu_holds(backend, format):
    layer = random_layer(format, shape=(5, 520, 200))
    check(backend, layer, *layer.inputs(2), grids=GRIDS[backend.kind])


def test_the_output_may_replace_the_input(backend):
    layer = random_layer(INT4, shape=(5, 520, 200))
    experts, inputs = layer.build(backend), layer.inputs(2)

    def in_place(x, ids, weights):
        return experts(x, ids, weights, out=x)

    layer.check(both_ways(backend, in_place, *inputs, grids=GRIDS[backend.kind]), *inputs)


@each_format(PATHS)
@each_half_type
@pytest.mark.parametrize("shape", [(2, 8, 1), (2, 16, 5), (2, 1800, 70), (2, 24, 15500)], ids=str)
def test_narrow_and_long_rows(backend, format, dtype, shape):
    layer = random_layer(format, dtype, shape=shape, gated=shape[2] < 100)
    inputs = layer.inputs(1, 1, dtype)
    # A single channel can cancel, so only a reference that rounds alike is near it.
    layer.check_tightly(both_ways(backend, layer.build(backend), *inputs), *inputs)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(backend, activation):
    gated = activation not in ("relu2", "gelu")
    layer = random_layer(INT4, gated=gated, biases=True, activation=activation)
    check(backend, layer, *layer.inputs(1))


@pytest.mark.parametrize("experts", [4, 90])
@pytest.mark.parametrize(
    ("tokens", "top_k", "decodes"),
    [(1, 32, True), (1, 33, False), (8, 16, True), (8, 17, False), (9, 2, False), (4, 32, True)],
)
def test_routes_up_to_its_limit_and_past_it(backend, tokens, top_k, decodes, experts):
    layer = random_layer(INT4, shape=(experts, 72, 40))
    check(backend, layer, *layer.inputs(tokens, top_k), decodes=decodes)


@pytest.mark.sanitize
@each_format(PAIRS)
@each_half_type
@pytest.mark.parametrize("tokens", [3, 8])
def test_tokens_that_share_experts(backend, format, dtype, tokens):
    layer = random_layer(format, dtype, shape=(6, 840, 328), biases=tokens == 3)
    x, ids, weights = layer.inputs(tokens, 3, dtype)
    check(backend, layer, x * 2.0 ** torch.arange(tokens)[:, None].to(dtype) / 16, ids, weights)


@pytest.mark.parametrize("ids", [[[-1, 2], [9, 0]], [[-1, 4], [2, 2]], [[1, 0], [3, 1]]], ids=str)
@pytest.mark.parametrize("expert_map", [None, [3, -1, 0, 1, 7]], ids=str)
def test_skipped_routes(backend, ids, expert_map):
    layer = random_layer(INT4)
    x, _, weights = layer.inputs(2)
    options = {} if expert_map is None else {"expert_map": torch.tensor(expert_map).int()}
    check(backend, layer, x, torch.tensor(ids), weights, GRIDS[backend.kind][::3], **options)


def test_no_route_at_all(backend):
    layer = random_layer(INT4)
    x, ids, weights = layer.inputs(2)
    grids = GRIDS[backend.kind]
    assert not both_ways(backend, layer.build(backend), x, ids + 4, weights, grids=grids).any()


@each_format(EIGHT_BIT)
def test_static_scales_and_weights_on_the_input(backend, format):
    scales = {f"{side}_static_scales": 0.01 + torch.rand(4) / 50 for side in ("up", "down")}
    layer = random_layer(format, weights_on_input=True, **({} if format.block else scales))
    inputs = layer.inputs(4)
    layer.check_tightly(both_ways(backend, layer.build(backend), *inputs), *inputs)


@each_format(PATHS)
@each_half_type
def test_input_that_looks_unwritten_spoils_only_its_own_token(backend, format, dtype):
    layer = random_layer(format, dtype)
    x, ids, weights = layer.inputs(2, 2, dtype)
    x[0].view(torch.int16).fill_(-1)
    weights[0].view(torch.int32).fill_(-1)
    with forced(path="decode") as report:
        y = backend.once(layer.build(backend), x, ids, weights)
    assert layer_kernels(report) == {"decode"}
    assert y[0].isnan().all()
    layer.check(y[1:], x[1:], ids[1:], weights[1:])


@pytest.mark.parametrize(
    "routing", [{}, {"scoring": "sigmoid", "num_groups": 4, "top_groups": 2, "scale": 2.5}], ids=str
)
@pytest.mark.parametrize("shared_inner", [40, 48])
def test_routing_and_a_shared_expert(backend, routing, shared_inner):
    layer, shared = (random_layer(INT4, shape=s) for s in ((40, 72, 40), (1, 72, shared_inner)))
    router = torch.randn(40, 72).bfloat16()
    moe = backend.once(
        turnout.MoE, router, layer.build(backend), 3, shared.build(backend), **routing
    )
    x = torch.randn(40, 72).bfloat16()
    y = both_ways(backend, moe, x[:3], grids=GRIDS[backend.kind])
    assert_same_bits(y, backend.once(moe, x)[:3])


@pytest.mark.gpu
def test_launches_that_share_the_gpu_all_end():
    """Six streams, of which the GPU holds two grids, beside a GEMM that takes whole SMs."""
    torch.manual_seed(0)
    layer = random_layer(INT4, shape=(16, 2048, 768))
    experts = layer.on_gpu()
    inputs = [[t.cuda() for t in layer.inputs(1, 8)] for _ in range(6)]
    with _native.kernel_report() as report:
        expected = [experts(*own) for own in inputs]
    assert layer_kernels(report) == {"decode"}
    big = torch.randn(4096, 4096, device="cuda").bfloat16()
    streams = [torch.cuda.Stream(priority=-(index % 2)) for index in range(len(inputs))]
    torch.cuda.synchronize()
    results = []
    for _ in range(50):
        torch.mm(big, big)
        for stream, own in zip(streams * 4, inputs * 4, strict=True):
            with torch.cuda.stream(stream):
                results.append(experts(*own))
    torch.cuda.synchronize()
    assert_same_bits(torch.cat(results), torch.cat(expected * 200))


@pytest.mark.parametrize("byte", [0x00, 0xFF, 0x5A])
def test_a_workspace_may_hold_anything_and_be_used_again(backend, byte):
    layer = random_layer(INT4)
    experts, (x, ids, weights) = layer.build(backend), layer.inputs(3)
    workspace = torch.full((experts.workspace_bytes(1, 2, x.dtype),), byte, dtype=torch.uint8)

    def token_by_token(x, ids, weights, workspace):
        parts = zip(x.split(1), ids.split(1), weights.split(1), strict=True)
        return torch.cat([experts(*part, workspace=workspace) for part in parts])

    layer.check(both_ways(backend, token_by_token, x, ids, weights, workspace), x, ids, weights)
