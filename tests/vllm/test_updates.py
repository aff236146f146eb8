"""The packed weights are parameters, which vLLM reloads, fills with dummies and moves."""

import os
import re
from unittest import mock

import pytest
import torch
from serving import block_of, check_block, forward, loaded, write_model
from support.checks import assert_same_bits

pytest.importorskip("transformers", reason="the checkpoints are written with transformers")
from kit import folders

import turnout


@pytest.fixture(scope="module")
def pairs(ranks, tmp_path_factory):
    """Two models for each format, with a router, a shared expert and its gate."""
    return {
        format: [
            write_model(tmp_path_factory.mktemp("m"), "qwen3_next", format, seed=n) for n in (0, 1)
        ]
        for format in (None, "int4", "fp8_block")
    }


def addresses(model):
    return {name: p.data_ptr() for name, p in block_of(model).named_parameters() if p.numel()}


def reload(model, folder=None, tensors=None):
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.model_loader.reload import inplace

    get_current_vllm_config().load_config.load_format = "auto"  # After a start with dummies.
    path = folder and str(folder / "model")
    inplace.reload_weights(get_current_vllm_config(), model, tensors, path, True)


def through_one_buffer(tensors):
    """As a trainer sends them."""
    buffer = torch.empty(max(t.nbytes for t in tensors.values()), dtype=torch.uint8)
    for name, tensor in tensors.items():
        yield name, buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def takes_new_weights(rank, size, old, new, mode, options):
    with (
        mock.patch.dict(os.environ, VLLM_RELOAD_MODE=mode),
        loaded(old / "model", **options) as model,
    ):
        before = addresses(model)
        assert forward(block_of(model), torch.randn(3, 128).bfloat16()).isfinite().all()
        for parameter in model.parameters():  # As sleep level 2 leaves them.
            parameter.data.zero_()
        reload(model, new)
        check_block(model, new)
        tensors = folders.read(old / "model")[1]
        reload(model, tensors=through_one_buffer(tensors) if mode == "direct" else tensors.items())
        check_block(model, old)
        assert addresses(model) == before


@pytest.mark.parametrize(
    ("format", "size", "mode", "options"),
    [
        (None, 2, "layerwise", {}),
        ("int4", 2, "direct", {"enable_expert_parallel": True}),
        ("fp8_block", 1, "layerwise", {}),
        (None, 1, "direct", {"load_format": "dummy"}),
        ("int4", 2, "layerwise", {"load_format": "dummy"}),
    ],
    ids=str,
)
def test_reloading(ranks, pairs, format, size, mode, options):
    ranks.run(size, takes_new_weights, *pairs[format], mode, options)


def has_its_size_when_built(rank, size, folder):
    from vllm.model_executor.model_loader import base_loader

    def sizes(model):
        return [
            getattr(block_of(model).experts.routed_experts, f"{w}_weight").nbytes
            for w in ("w13", "w2")
        ]

    built = []
    with (
        mock.patch.object(base_loader, "log_model_inspection", lambda m: built.append(sizes(m))),
        loaded(folder / "model") as model,
    ):
        assert built == [sizes(model)]
        assert sum(sizes(model)) >= 4 * 3 * 256 * 128 // 2 // size


def test_offloaders_see_the_packed_size(ranks, pairs):
    """They choose parameters while vLLM builds the model."""
    ranks.run(2, has_its_size_when_built, pairs["int4"][0])


def takes_single_tensors(rank, size, old, new):
    """Some trainers call the model's loaders, and never say when they have finished."""
    tensors, x = folders.read(new / "model")[1], torch.randn(32, 128).bfloat16()
    with loaded(old / "model") as model:
        last = forward(block_of(model), x)
        for number, name in enumerate(n for n in tensors if "layers.1.mlp" in n):
            if number % 2:
                model.load_weights([(name, tensors[name])])
            else:
                model.model.load_weights([(name.removeprefix("model."), tensors[name])])
            previous, last = last, forward(block_of(model), x)
            assert not last.equal(previous), name
        check_block(model, new)


def test_single_16_bit_tensors_take_effect_at_once(ranks, pairs):
    ranks.run(2, takes_single_tensors, *pairs[None])


def refuses_updates(rank, size, old, new, other):
    tensors = folders.read(new / "model")[1]
    lacking = {k: v for k, v in tensors.items() if "1.mlp.experts.2.up_proj.weight_scale" not in k}
    with loaded(old / "model") as model:
        with pytest.raises(turnout.CheckpointError, match=r"2\.up_proj\.weight_scale is missing"):
            reload(model, tensors=lacking.items())
        with pytest.raises(turnout.CheckpointError, match=r"is bfloat16.*model holds int4"):
            reload(model, other)
        reload(model, new)
        check_block(model, new)


def test_a_bad_update_is_named_and_the_next_one_mends_it(ranks, pairs):
    ranks.run(1, refuses_updates, *pairs["int4"], pairs[None][0])


def balances(rank, size, folder, message):
    from vllm.distributed import get_ep_group
    from vllm.distributed.eplb.eplb_communicator import create_eplb_communicator
    from vllm.distributed.eplb.rebalance_execute import rearrange_expert_weights_inplace
    from vllm.platforms import current_platform

    options = {"enable_expert_parallel": True, "enable_eplb": True}
    options["eplb_config"] = {
        "num_redundant_experts": 2,
        "communicator": "torch_gloo",
        "use_async": False,
    }
    with (
        mock.patch.object(current_platform, "supports_eplb", lambda: True),
        mock.patch("torch.accelerator.current_stream"),
    ):
        if message:
            with (
                pytest.raises(turnout.CheckpointError, match=message),
                loaded(folder / "model", **options),
            ):
                return
            return
        with loaded(folder / "model", **options) as model:
            layer, group = block_of(model).experts.routed_experts, get_ep_group()
            x, weights = torch.randn(1, 128).bfloat16().expand(6, -1), torch.ones(6, 1)

            def by_slot():
                y = layer.forward_modular(x, weights, torch.arange(6)[:, None]).float()
                torch.distributed.all_reduce(y)
                return y

            before, rows = by_slot(), [layer.get_expert_weights()]
            assert_same_bits(before[4:], before[:2])
            old, new = torch.tensor([[0, 1, 2, 3, 0, 1]]), torch.tensor([[3, 3, 1, 2, 0, 2]])
            buffers = [torch.empty_like(each) for each in rows[0]]
            communicator = create_eplb_communicator(group, "torch_gloo", rows, buffers)
            rearrange_expert_weights_inplace(
                old, new, rows, buffers, group.device_group, communicator
            )
            assert_same_bits(by_slot(), before[new[0]])


def test_load_balancing_moves_packed_experts_between_ranks(ranks, pairs, tmp_path):
    ranks.run(2, balances, pairs["int4"][0], None)
    mixed = write_model(tmp_path, "qwen3_next", "int4", re.compile(r".*\.experts\.3\..*"))
    ranks.run(2, balances, mixed, "differ in format")
