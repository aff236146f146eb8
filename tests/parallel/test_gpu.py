"""What one GPU can show: NCCL with one rank, and two ranks that share the GPU over gloo."""

import pytest
import torch
import torch.distributed as dist
from support.checks import assert_rows_close, assert_same_bits
from support.layers import random_layer
from support.spread import assert_as_one_process, experts_of, own_inputs, spread
from support.weights import FP8_BLOCK, HALF_TYPES, INT4, PAIRS

from turnout import _native

pytestmark = pytest.mark.gpu
SHAPE = (7, 200, 136)


def runnable(formats):
    return [format for format in formats if format.compute != "fp8" or _native.has_fp8("cuda")]


def captured(sharded, inputs):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    sharded(*inputs)
    torch.cuda.set_sync_debug_mode("error")  # From the second call on, nothing reads on the host.
    try:
        sharded(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    # NCCL's watchdog thread polls events, which the default mode counts against the capture.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        output = sharded(*inputs)
    return graph, output


def one_rank(rank, size):
    for format in runnable([INT4, FP8_BLOCK]):
        layer = random_layer(format, shape=SHAPE, biases=True)
        whole = experts_of(layer, device="cuda")
        for overlap in (False, True):  # Without it, even a rank's own tokens go through NCCL.
            inputs = own_inputs(layer, [12], device="cuda")
            assert_as_one_process(layer, inputs, overlap=overlap)
            sharded = spread(layer, "cuda", capacity=16, overlap=overlap)
            graph, output = captured(sharded, inputs)
            for _ in range(2):
                for tensor, fresh in zip(inputs, own_inputs(layer, [12]), strict=True):
                    tensor.copy_(fresh)
                graph.replay()
                assert_same_bits(output, whole(*inputs), f"for {format}, overlap={overlap}")
            torch.cuda.synchronize()
            graph.reset()  # NCCL will not shut down while a graph holds its work.
    assert dist.get_backend() == "nccl"


def test_nccl_with_one_rank_is_captured_in_a_graph(ranks):
    ranks.run(1, one_rank, backend="nccl")


def sharing(rank, size):
    for index, format in enumerate(runnable(PAIRS)):
        dtype = HALF_TYPES[index % 2]
        layer = random_layer(format, dtype, SHAPE, biases=index % 3 == 0)
        for counts, mode in (((9, 70), {}), ((0, 5), {}), ((9, 14), {"capacity": 16})):
            assert_as_one_process(layer, own_inputs(layer, counts, 3, dtype, "cuda"), **mode)
    layer = random_layer(INT4, shape=SHAPE)
    inputs = own_inputs(layer, (9, 14), device="cuda")
    summed = spread(layer, "cuda", same_bits=False)(*inputs)
    assert_rows_close(summed.cpu(), experts_of(layer, device="cuda")(*inputs).cpu(), 3 * 2**-9)


def test_two_ranks_on_one_gpu_agree_with_one_process(ranks):
    ranks.run(2, sharing)
