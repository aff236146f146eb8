"""`transport="peer"` between processes, and among ranks that share one GPU."""

import os
import time
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.backend import emulated_library
from support.checks import assert_same_bits
from support.layers import random_layer
from support.peers import Ranks, changing_inputs, shares_of
from support.spread import experts_of, own_inputs, spread
from support.weights import FP8_BLOCK, INT4

import turnout
from turnout import _native
from turnout._parallel import peers

SHAPE = (7, 200, 72)
REPLAYS = int(os.environ.get("TURNOUT_PEER_REPLAYS", "500"))


@contextmanager
def peers_on(device, folder):
    """Without a GPU the kernels are emulated, and files stand in for symmetric memory."""

    def map_files(group, size, device):
        map_files.calls += 1
        names = (f"{folder}/{map_files.calls}-{rank}" for rank in range(group.size()))
        files = [torch.from_file(name, True, size, dtype=torch.uint8) for name in names]
        return peers.Mapped(files[group.rank()], [file.data_ptr() for file in files], files)

    map_files.calls = 0
    with ExitStack() as stack:
        if device == "cpu":
            stack.enter_context(_native.use_library(emulated_library()))
            stack.enter_context(mock.patch.object(peers, "map_buffers", map_files))
        stack.enter_context(
            mock.patch.dict(os.environ, TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1")
        )
        yield


each_device = pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.emulated), pytest.param("cuda", marks=pytest.mark.gpu)],
)


def skip_without_emulation(device):
    if device == "cpu":
        emulated_library()


def as_one_process(rank, size, device, folder):
    with peers_on(device, folder):
        layer, alone = random_layer(INT4, shape=SHAPE), random_layer(INT4, shape=(1, 200, 40))
        router, shared = torch.randn(7, 200).bfloat16(), experts_of(alone, device=device)
        whole = turnout.MoE(router, experts_of(layer, device=device), 3, shared=shared)
        sharded = spread(layer, device, capacity=9, transport="peer", shared=shared)
        for counts in ((9, 4), (0, 6), (0, 0), (3, 9)):
            x = own_inputs(layer, counts, device=device)[0]
            logits = x.float() @ router.to(device).float().T
            y = sharded(x, *turnout.route(logits, 3))
            assert_same_bits(y, whole(x, logits=logits))
        if rank == 0:
            with pytest.raises(ValueError, match="10 tokens, over the capacity of 9"):
                sharded(*(each.to(device) for each in layer.inputs(10, 3)))
        with pytest.raises(ValueError, match=r"must stay \(3, torch.bfloat16\)"):
            sharded(*(each.to(device) for each in layer.inputs(2, 2)))
        routes = turnout.route(logits, 3)
        y = sharded(x.requires_grad_(), *routes)
        sharded.synchronize()
        assert_same_bits(y.detach(), whole(x.detach(), logits=logits))
        with pytest.raises(RuntimeError, match="no derivative across ranks"):
            y.sum().backward()
        dist.barrier()


@each_device
def test_two_processes_give_the_bits_of_one(ranks, device, tmp_path):
    skip_without_emulation(device)
    ranks.run(2, as_one_process, device, tmp_path)


def stopping(rank, size, device, folder):
    with peers_on(device, folder):
        layer = random_layer(INT4, shape=SHAPE)
        sharded = spread(layer, device, capacity=9, transport="peer", timeout=3)
        inputs = own_inputs(layer, (5, 5), device=device)
        sharded(*inputs)
        sharded.synchronize()
        if rank == 0:
            start, y = time.monotonic(), sharded(*inputs)
            with pytest.raises(RuntimeError, match="rank 1 did not come within 3 seconds"):
                sharded.synchronize()
            assert time.monotonic() - start >= 3 and y.isnan().all()
        dist.barrier()


@each_device
def test_a_process_that_stops_gives_the_other_an_error(ranks, device, tmp_path):
    skip_without_emulation(device)
    ranks.run(2, stopping, device, tmp_path)


def refusing(rank, size):
    layer = random_layer(INT4, shape=SHAPE)
    for options, error, message in (
        ({"transport": "peer"}, ValueError, "pass a capacity"),
        ({"transport": "nvlink"}, ValueError, "transport is 'nvlink'"),
        ({"transport": "peer", "capacity": 4, "same_bits": False}, ValueError, "same_bits"),
        ({"timeout": 0}, ValueError, "timeout is 0"),
        ({"transport": ["peer", "collective"][rank], "capacity": 4}, ValueError, "on rank 1"),
        ({"transport": "peer", "capacity": 4}, RuntimeError, "cannot map .* experts are on cpu"),
    ):
        with pytest.raises(error, match=message):
            spread(layer, **options)


def test_what_cannot_work_is_refused_when_the_layer_is_built(ranks):
    ranks.run(2, refusing)


def replaying(rank, size, count, format):
    """The ranks are streams, each with a graph. Nothing but the kernels holds them together."""
    capacity, top_k, rounds = 12, 4, 50
    layer = random_layer(format, shape=(19, 384, 128))
    counts = [len(turnout.expert_range(19, each, count)) for each in range(count)]
    whole, shares = experts_of(layer, device="cuda"), shares_of(layer, counts, "cuda")
    ranks, graphs = Ranks(shares, capacity, top_k), []
    # A kernel's first launch waits for the GPU, on which another rank may be waiting for it.
    for share in (whole, *shares):
        Ranks([share], capacity, top_k).call(0, *(t.cuda() for t in layer.inputs(3, top_k)))
    for own, tokens in enumerate([capacity, 5, 0, 8, 1, capacity, 0, 3][:count]):
        drawn = [changing_inputs(layer, capacity, top_k, tokens=tokens) for _ in range(rounds)]
        stacks = [torch.stack(each).cuda() for each in zip(*drawn, strict=True)]
        stacks[1][torch.rand(rounds) < 0.2] = -1
        expected = torch.stack([whole(*each) for each in zip(*stacks, strict=True)])
        turn, wrong = (torch.zeros(1, dtype=torch.int64, device="cuda") for _ in range(2))

        def step(call, stacks=stacks, expected=expected, turn=turn, wrong=wrong):
            *inputs, wanted = (each[turn % rounds][0] for each in (*stacks, expected))
            wrong += (call(*inputs).view(torch.int16) != wanted.view(torch.int16)).sum()
            turn += 1

        step(whole)
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.graph(graph, stream=stream):
            step(lambda *inputs, own=own: ranks.call(own, *inputs))
        graphs.append((graph, stream, turn, wrong, step))
    torch.cuda.synchronize()
    for _ in range(REPLAYS):
        for index in torch.randperm(count).tolist():
            with torch.cuda.stream(graphs[index][1]):
                graphs[index][0].replay()
    torch.cuda.synchronize()
    for each in ranks.layers:
        each.check()
    assert [(turn.item(), wrong.item()) for _, _, turn, wrong, _ in graphs] == [
        (REPLAYS + 1, 0)
    ] * count


def with_a_queue_for_each_stream(rank, size, *arguments):
    """Streams that share a queue would wait for each other in the wrong order."""
    os.environ.update(CUDA_DEVICE_MAX_CONNECTIONS="32")
    assert not torch.cuda.is_initialized()
    replaying(rank, size, *arguments)


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "format"), [(2, INT4), (4, FP8_BLOCK), (8, INT4)], ids=str)
def test_graphs_on_one_gpu_keep_the_bits_while_routes_change(ranks, count, format):
    if format.compute == "fp8" and not _native.has_fp8("cuda"):
        pytest.skip("the GPU has no FP8 products")
    ranks.stop()  # The case needs a process that has not used CUDA.
    ranks.run(1, with_a_queue_for_each_stream, count, format)
