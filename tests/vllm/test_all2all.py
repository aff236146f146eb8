"""Data parallelism, with the experts between vLLM's own dispatch and combine."""

from unittest import mock

import pytest
import torch
from serving import check_block, loaded, summed, write_model

pytest.importorskip("transformers", reason="the checkpoints are written with transformers")


@pytest.fixture(scope="module")
def folder(ranks, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), "deepseek_v3", "int4")


def check_replica(rank, model, folder):
    """Each replica has other tokens, and another number of them."""
    from vllm.distributed import get_dp_group

    def all_gatherv(tensors, dim, sizes):
        found = [None] * len(sizes)
        torch.distributed.all_gather_object(found, tensors)
        return list(map(torch.cat, zip(*found, strict=True)))

    def reduce_scatterv(rows, dim, sizes):
        return summed(rows).split(sizes)[rank]

    # vLLM has these two only for GPUs.
    communicator = get_dp_group().device_communicator
    communicator.all_gatherv = all_gatherv
    communicator.reduce_scatterv = reduce_scatterv
    torch.manual_seed(rank)
    counts = torch.tensor([24, 17])
    check_block(model, folder, int(counts[rank]), num_tokens_across_dp=counts)


def gathers(rank, size, folder, by_experts):
    with loaded(folder / "model", replicas=size, enable_expert_parallel=by_experts) as model:
        check_replica(rank, model, folder)


@pytest.mark.parametrize("by_experts", [False, True])
def test_all_gather_and_reduce_scatter(ranks, folder, by_experts):
    ranks.run(2, gathers, folder, by_experts)


def exchanges_batches(rank, size, folder):
    """DeepEP's low-latency kernels need GPUs. vLLM's `alltoall_batched` has the same format."""
    from vllm.distributed import get_ep_group
    from vllm.model_executor.layers.fused_moe.prepare_finalize import alltoall_batched

    from turnout.integrations.vllm import _kernel

    def transport(moe, *_, **__):
        return alltoall_batched.AllToAllBatchedPrepareAndFinalize(
            24, moe.num_local_experts, size, rank
        )

    def all_to_all(sent):
        received = torch.empty_like(sent)
        torch.distributed.all_to_all_single(received, sent)
        return received

    with (
        mock.patch.object(_kernel, "maybe_make_prepare_finalize", transport),
        loaded(folder / "model", replicas=size, enable_expert_parallel=True) as model,
    ):
        get_ep_group().device_communicator.all_to_all_single = all_to_all
        check_replica(rank, model, folder)


def test_tokens_that_come_in_a_batch_for_each_expert(ranks, folder):
    ranks.run(2, exchanges_batches, folder)


def pads(rank, size, folder):
    from vllm.model_executor.layers.fused_moe import all2all_utils

    with (
        mock.patch.object(all2all_utils, "maybe_roundup_layer_hidden_size", lambda *_: 256),
        loaded(folder / "model", replicas=size, enable_expert_parallel=True) as model,
    ):
        assert model.model.layers[1].mlp.experts.moe_config.hidden_dim == 256
        check_replica(rank, model, folder)


def test_tokens_that_are_padded_as_for_deepep(ranks, tmp_path):
    ranks.run(2, pads, write_model(tmp_path, "gpt_oss"))
