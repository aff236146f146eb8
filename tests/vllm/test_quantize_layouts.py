"""vLLM's own methods load each layout that `turnout quantize` writes, or refuse it."""

from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from serving import configure, started
from support.checks import assert_same_bits

pytest.importorskip("transformers", reason="the checkpoints are written with transformers")
from kit import folders, models
from typer.testing import CliRunner

from turnout._cli import make_app

WIDE = {"moe_intermediate_size": 256}
CHANGES = {
    "deepseek_v3": WIDE | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "mixtral": {"intermediate_size": 256},
    "gpt_oss": {},
}


def quantized(folder, family, format):
    models.tiny_model(family, **CHANGES.get(family, WIDE)).bfloat16().save_pretrained(folder / "in")
    arguments = ["quantize", str(folder / "in"), str(folder / "out"), "--format", format]
    assert CliRunner().invoke(make_app(), arguments, catch_exceptions=False).exit_code == 0
    return folder / "in", folder / "out"


def parameters(folder, quantization=None):
    """As they are before a kernel, which the CPU platform may lack, rearranges them."""
    from vllm.model_executor.layers.quantization import fp8
    from vllm.model_executor.model_loader import base_loader

    with started(configure(folder, quantization)) as load, ExitStack() as patches:
        patches.enter_context(mock.patch.object(base_loader, "process_weights_after_loading"))
        no_kernel = mock.patch.object(fp8, "select_fp8_moe_backend", return_value=(None, object))
        patches.enter_context(no_kernel)
        return {name: value.data for name, value in load().named_parameters()}


def loads_block_fp8(rank, size, original, folder):
    config, tensors = folders.read(folder)
    assert config["quantization_config"]["quant_method"] == "fp8"
    found = parameters(folder)
    for name, expected in parameters(original, "turnout").items():
        if "routed_experts" not in name:
            assert_same_bits(found[name], expected, f"in {name}")
    for suffix in ("weight", "weight_scale_inv"):
        ends = f"experts.3.down_proj.{suffix}", f"experts.3.w2.{suffix}"
        stored = [tensors[name].float() for name in sorted(tensors) if name.endswith(ends)]
        held = [value[3].float() for name, value in found.items() if name.endswith(f"w2_{suffix}")]
        assert stored and torch.stack(held).equal(torch.stack(stored))


@pytest.mark.parametrize(
    "family",
    ["mixtral", "qwen3_next", "deepseek_v3", "nemotron_h"],
)
def test_the_fp8_method(ranks, tmp_path, family):
    ranks.run(1, loads_block_fp8, *quantized(tmp_path, family, "fp8_block"))


def refuses(rank, size, original, folder):
    with pytest.raises(ValueError, match="All MoE projections need to have same"):
        parameters(folder)


@pytest.mark.parametrize("format", ["int4", "int8"])
def test_gpt_oss_is_refused_where_its_experts_would_be_skipped(ranks, tmp_path, format):
    ranks.run(1, refuses, *quantized(tmp_path, "gpt_oss", format))
