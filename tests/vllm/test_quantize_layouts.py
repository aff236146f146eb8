"""vLLM's own methods load each layout that `turnout quantize` writes, or refuse it."""

from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from serving import configure, is_vllms, loaded, started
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


def quantized(folder, family, format, *options):
    models.tiny_model(family, **CHANGES.get(family, WIDE)).bfloat16().save_pretrained(folder / "in")
    arguments = ["quantize", str(folder / "in"), str(folder / "out"), "--format", format]
    result = CliRunner().invoke(make_app(), [*arguments, *options], catch_exceptions=False)
    assert result.exit_code == 0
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
        if is_vllms(name):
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


@pytest.mark.parametrize("options", ["int4", "int8", "mxfp4 --dense int8"])
def test_gpt_oss_is_refused_where_its_experts_would_be_skipped(ranks, tmp_path, options):
    ranks.run(1, refuses, *quantized(tmp_path, "gpt_oss", *options.split()))


def loads_dense_layers(rank, size, original, folder):
    """Each packed matrix of the file is in a parameter, and all else is as in the original."""
    with loaded(original, None) as model:
        expected = dict(model.named_parameters())
    with loaded(folder, None) as model:
        found = {k: v.data for k, v in model.named_parameters() if "routed_experts" not in k}
    for suffix in ("weight_packed", "weight_scale"):
        stored = folders.read(folder)[1].items()
        parts = [t for name, t in stored if name.endswith(suffix) and ".experts." not in name]
        held = [value for name, value in found.items() if name.endswith(suffix)]
        rows = {tuple(row) for value in held for row in value.tolist()}
        assert parts and all(tuple(row) in rows for part in parts for row in part.tolist())
    for name in found.keys() & expected.keys():
        assert_same_bits(found[name], expected[name].data, f"in {name}")


@pytest.mark.parametrize("family", ["qwen3_next", "deepseek_v3", "nemotron_h", "llama4_text"])
def test_dense_layers(ranks, tmp_path, family):
    ranks.run(1, loads_dense_layers, *quantized(tmp_path, family, "int4", "--dense", "int8"))


def loads_experts(rank, size, original, folder):
    methods = "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe"
    with ExitStack() as patches:
        for module, name in (("wna16", "wna16"), ("w4a4_nvfp4", "nvfp4")):
            chooser = f"{methods}.compressed_tensors_moe_{module}.select_{name}_moe_backend"
            patches.enter_context(mock.patch(chooser, return_value=(None, object)))
        found = parameters(folder)
    tensors = folders.read(folder)[1]
    for suffix in ("weight_packed", "weight_scale"):
        stored = tensors[f"model.layers.1.mlp.experts.3.down_proj.{suffix}"].double()
        (held,) = (v[3].double() for k, v in found.items() if ".1." in k and f"w2_{suffix}" in k)
        assert held.equal(stored)


@pytest.mark.parametrize("format", ["int4", "nvfp4"])
def test_experts_beside_dense_layers(ranks, tmp_path, format):
    ranks.run(1, loads_experts, *quantized(tmp_path, "qwen3_moe", format, "--dense", "int8"))
