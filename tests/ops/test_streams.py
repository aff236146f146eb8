"""Graphs, streams, threads, processes and the compiler."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.backend import map_tensors
from support.checks import assert_same_bits
from support.layers import random_layer
from support.weights import FP8_BLOCK, INT4, PATHS, each_format

import turnout
from turnout import _native, _reference

gpu = pytest.mark.gpu
SHAPE = (16, 512, 256)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def on_gpu(value):
    return map_tensors(torch.Tensor.cuda, value)


def moe_on_gpu(layer, top_k=4):
    router = (torch.randn(layer.experts, layer.hidden) * layer.hidden**-0.5).bfloat16()
    return turnout.MoE(router, layer.on_gpu(), top_k)


def capture(function, *arguments, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(*arguments, **options)
    return graph, result


@gpu
@each_format(PATHS)
@pytest.mark.parametrize("tokens", [1, 8, 600])
def test_a_graph_follows_another_routing(format, tokens):
    layer = random_layer(format, shape=SHAPE)
    experts, (x, ids, weights) = layer.on_gpu(), on_gpu(layer.inputs(tokens, 4))
    graph, y = capture(experts, x, ids, weights)
    for routing in (
        torch.full_like(ids, 15),
        torch.full_like(ids, -1),
        torch.randint_like(ids, 16),
    ):
        ids.copy_(routing)
        graph.replay()
        assert_same_bits(y, experts(x, ids, weights))
    layer.check(y.cpu(), x.cpu(), ids.cpu(), weights.cpu())


@gpu
def test_a_graph_survives_larger_calls_and_other_allocations():
    layer = random_layer(INT4, shape=SHAPE)
    experts, inputs = layer.on_gpu(), layer.inputs(8)
    given = on_gpu(inputs)
    graph, y = capture(experts, *given)
    experts(*on_gpu(layer.inputs(4096)))
    others = [torch.full((1 << power,), 7, device="cuda") for power in range(8, 22)]
    graph.replay()
    layer.check(y.cpu(), *inputs)
    assert_same_bits(y, experts(*given))
    assert all((other == 7).all() for other in others)


@gpu
@each_format([INT4, FP8_BLOCK])
@pytest.mark.parametrize("tokens", [4, 300])
def test_ten_thousand_replays_give_the_same_bits(format, tokens):
    layer = random_layer(format, shape=SHAPE)
    moe, x = moe_on_gpu(layer), layer.inputs(tokens)[0].cuda()
    # From even routing to every token on the same experts.
    routings = torch.randn(8, tokens, 16) + torch.randn(8, 1, 16) * torch.arange(8).view(8, 1, 1)
    routings = routings.cuda()
    expected = torch.stack([moe(x, logits=logits) for logits in routings])
    layer.check(expected[0].cpu(), x.cpu(), *_reference.route(routings[0].cpu(), 4))
    turn, wrong = (torch.zeros(1, dtype=torch.int64, device="cuda") for _ in range(2))

    def step():
        y = moe(x, logits=routings[turn % 8][0])
        wrong.add_((y != expected[turn % 8][0]).sum())
        turn.add_(1)

    graph, _ = capture(step)
    for _ in range(10_000):
        graph.replay()
    assert (turn.item(), wrong.item()) == (10_000, 0)


@gpu
def test_a_graph_sees_weights_loaded_after_its_capture():
    old, new = random_layer(INT4, shape=SHAPE), random_layer(INT4, shape=SHAPE)
    experts, inputs = old.on_gpu(), old.inputs(8)
    given = on_gpu(inputs)
    graph, y = capture(experts, *given)
    experts.load_state_dict(new.on_gpu().state_dict())
    graph.replay()
    new.check(y.cpu(), *inputs)


@gpu
@each_format(PATHS)
def test_layers_chained_without_a_pause_see_each_others_output(format):
    layer = random_layer(format, shape=SHAPE, gated=False, activation="identity")
    moe, start = moe_on_gpu(layer), layer.inputs(24)[0].cuda()

    def chain(pause):
        x = start
        for _ in range(6):
            x = moe(x)
            pause()
        return x

    expected = chain(torch.cuda.synchronize)
    assert expected.isfinite().all() and expected.any()
    graph, y = capture(chain, lambda: None)
    for _ in range(20):
        graph.replay()
        assert_same_bits(y, expected)


@gpu
def test_input_produced_late_on_a_side_stream():
    layer = random_layer(INT4, shape=SHAPE)
    experts, (x, ids, weights) = layer.on_gpu(), on_gpu(layer.inputs(64))
    expected, late = experts(x, ids, weights), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        y = experts(late.copy_(x), ids, weights)
    torch.cuda.synchronize()
    assert expected.any()
    assert_same_bits(y, expected)


@pytest.mark.backends("cpu", "gpu")
def test_threads_with_their_own_streams_share_one_layer(backend):
    layer = random_layer(INT4, shape=(8, 256, 128))
    experts, batches = layer.build(backend), [layer.inputs(tokens) for tokens in (1, 40, 300)]
    expected = [backend.once(experts, *batch) for batch in batches]

    def work(batch):
        stream = torch.cuda.Stream() if backend.kind == "gpu" else None
        with torch.cuda.stream(stream), _native.tuning(backend.base_tuning):
            given = backend.put(batch)
            return [y.cpu() for y in [experts(*given) for _ in range(10)]]

    with ThreadPoolExecutor(3) as pool:
        for batch, outputs, serial in zip(batches, pool.map(work, batches), expected, strict=True):
            layer.check(serial, *batch)
            assert_same_bits(tuple(outputs), (serial,) * 10)


@gpu
def test_compiles_as_one_graph():
    layer = random_layer(INT4, shape=SHAPE)
    moe = moe_on_gpu(layer)
    compiled = torch.compile(lambda x: moe(x * 2), fullgraph=True, dynamic=True)
    for tokens in (8, 300):
        x = layer.inputs(tokens)[0].cuda()
        assert moe(x * 2).any()
        assert_same_bits(compiled(x), moe(x * 2))


@gpu
def test_mixed_devices_are_refused():
    layer = random_layer(shape=SHAPE)
    experts, inputs = layer.on_gpu(), layer.inputs(4)
    given = on_gpu(inputs)
    for index in range(3):
        with pytest.raises(ValueError, match="cpu"):
            experts(*given[:index], inputs[index], *given[index + 1 :])
    layer.check(experts(*given).cpu(), *inputs)


@gpu
def test_a_gpu_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    layer = random_layer(INT4, shape=SHAPE)
    experts, inputs = layer.on_gpu(), layer.inputs(300)
    expected = experts(*on_gpu(inputs)).cpu()
    layer.check(expected, *inputs)
    far = map_tensors(lambda tensor: tensor.to("cuda:1"), inputs)
    with pytest.raises(ValueError, match="cuda:1"):
        experts(*far)
    assert_same_bits(experts.to("cuda:1")(*far).cpu(), expected)
    assert torch.cuda.current_device() == 0


# In a new process, so that no kernel has been loaded and CUDA has not been touched.
FORK_THEN_CAPTURE = """
import os, sys, torch, turnout

turnout.route(torch.zeros(1, 2), 1)
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
eye = torch.eye(64, device="cuda", dtype=torch.bfloat16)
experts = turnout.Experts(eye[None], eye[None], activation="relu")
inputs = eye, torch.zeros(64, 1, device="cuda").int(), torch.ones(64, 1, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = experts(*inputs)
graph.replay()
assert torch.equal(y, eye)
del graph, y
torch.cuda.empty_cache()
assert torch.equal(experts(*inputs), eye)
"""


@gpu
def test_a_forked_child_whose_first_call_is_captured():
    subprocess.run([sys.executable, "-c", FORK_THEN_CAPTURE], check=True, timeout=300)
