"""Whole MoE blocks, from hidden states, beside transformers' own blocks."""

import re
from unittest import mock

import pytest
import torch
from serving import block_of, check_block, forward, loaded, write_model
from support.checks import assert_same_bits

pytest.importorskip("transformers", reason="the checkpoints are written with transformers")

from turnout._dispatch import ops

# The format, and what the one call holds besides the routed experts.
CASES = {
    "qwen3_moe": ("int4", {"router"}),
    "qwen3_next": ("int4", {"router", "shared", "shared gate"}),
    "deepseek_v3": ("fp8_block", {"router", "shared"}),
    "glm4_moe": (None, {"logits", "shared"}),
    "gpt_oss": (None, {"logits"}),
    "nemotron_h": (None, {"logits"}),
    "llama4_text": (None, {"ids"}),
}


def parts_of_call(model, x, **context):
    with mock.patch.object(ops, "layer", wraps=ops.layer) as layer:
        y = forward(block_of(model), x, **context)
    ((_, tensors, *rest), options) = layer.call_args
    assert layer.call_count == 1
    named = dict(zip(ops._PARAMETERS, tensors, strict=False)) | options
    named["ids"] = rest[2] if rest[2:] else None
    names = {"router": "router", "shared": "shared.up", "shared gate": "shared_gate"}
    names |= {"logits": "logits", "ids": "ids"}
    return y, {part for part, name in names.items() if named.get(name) is not None}


def runs_in_one_call(rank, size, folder, parts, options):
    with loaded(folder / "model", **options) as model:
        check_block(model, folder)
        x = torch.randn(40, 128).bfloat16()
        y, found = parts_of_call(model, x)
        assert found == parts
        if "router" in parts:
            assert_same_bits(forward(block_of(model), x[7:8]), y[7:8])


@pytest.mark.parametrize(
    ("family", "size", "by_experts"),
    [(family, 2, False) for family in CASES] + [("qwen3_next", 2, True), ("deepseek_v3", 1, False)],
)
def test_families(ranks, tmp_path, family, size, by_experts):
    format, parts = CASES[family]
    options = {"enable_expert_parallel": by_experts}
    ranks.run(size, runs_in_one_call, write_model(tmp_path, family, format), parts, options)


@pytest.mark.parametrize(
    ("options", "parts"),
    [
        ({"cpu_offload_gb": 1}, {"logits"}),
        ({"aux_output_config": {"enable_return_routed_experts": True}}, {"ids"}),
    ],
    ids=["offloading", "returning routes"],
)
def test_options_that_leave_more_to_vllm(ranks, tmp_path, options, parts):
    ranks.run(1, runs_in_one_call, write_model(tmp_path, "qwen3_next"), parts, options)


def runs_in_steps(rank, size, folder):
    with loaded(folder / "model") as model:
        assert block_of(model).experts.routed_experts.quant_method.store.fused is None
        check_block(model, folder)


@pytest.mark.parametrize("family", ["qwen3_next", "deepseek_v3"])
def test_experts_in_two_formats_beside_a_shared_expert(ranks, tmp_path, family):
    chosen = re.compile(r".*\.experts\.[02]\..*")
    ranks.run(2, runs_in_steps, write_model(tmp_path, family, "int4", chosen))


def routes_padding_with_the_first_row(rank, size, folder):
    with loaded(folder / "model") as model:
        x, is_padding = torch.randn(4, 128).bfloat16(), torch.tensor([False, False, True, True])
        y, padded = forward(block_of(model), x), forward(block_of(model), x, is_padding=is_padding)
        assert_same_bits(padded, y[[0, 1, 0, 0]])


def test_rows_that_pad_a_graph_reach_no_more_experts(ranks, tmp_path):
    ranks.run(1, routes_padding_with_the_first_row, write_model(tmp_path, "qwen3_moe"))
