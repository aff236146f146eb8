"""What `turnout quantize` writes is, in vLLM with the plugin, the model that Turnout loads."""

import re

import pytest
import torch
from serving import is_vllms, loaded, summed
from support.checks import assert_rows_close, assert_same_bits

import turnout
from turnout import _reference

pytest.importorskip("transformers", reason="the checkpoints are written with transformers")
from kit import folders, models
from typer.testing import CliRunner

from turnout._checkpoint.encode import Scheme
from turnout._cli import make_app
from turnout._model.packing import RoutedExperts

CACHE = re.compile(r"attn\.([qkv]|prob)_(scale|zero_point)$")
CHANGES = {
    "gpt_oss": {"head_dim": 64},
    "deepseek_v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
}
FAMILIES = [family for family in models.FAMILIES if family != "gpt_oss"]


def dense_parameters(model):
    return {k: v.data for k, v in model.named_parameters() if is_vllms(k)}


def check_against(ours, model):
    references = [module for module in ours.modules() if isinstance(module, RoutedExperts)]
    layers = [module for module in model.modules() if hasattr(module, "w13_weight")]
    layers = [module for module in layers if hasattr(module, "forward_modular")]
    assert layers
    for layer, reference in zip(layers, references, strict=True):
        x, weights = torch.randn(16, 128).bfloat16(), torch.rand(16, layer.top_k)
        ids = torch.rand(16, layer.global_num_experts).argsort()[:, : layer.top_k].int()
        y = summed(layer.forward_modular(x, weights, ids))
        assert_rows_close(y, reference(x, ids, weights), _reference.ROW_TOLERANCE["int8"])


def serves(rank, size, original, folder, by_experts):
    with loaded(original, enable_expert_parallel=by_experts) as model:
        expected = dense_parameters(model)
        check_against(turnout.from_pretrained(original), model)
    ours = turnout.from_pretrained(folder, compute=None)
    with loaded(folder, enable_expert_parallel=by_experts) as model:
        found = dense_parameters(model)
        # vLLM's config adds scales for the cache to attention, used or not.
        extra = [name for name in found.keys() - expected.keys() if not CACHE.search(name)]
        assert not extra, extra
        for name in expected:
            assert_same_bits(found[name], expected[name], f"in {name}")
        check_against(ours, model)


def quantized(folder, family, format):
    model = models.tiny_model(family, **CHANGES.get(family, {}))
    model.bfloat16().save_pretrained(folder / "original")
    arguments = ["quantize", str(folder / "original"), str(folder / "out"), "--format", format]
    result = CliRunner().invoke(make_app(), arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return folder / "original", folder / "out"


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(ranks, tmp_path, family):
    """In int8, a dense layer that was taken for a quantized one would load without an error."""
    ranks.run(2, serves, *quantized(tmp_path, family, "int8"), True)


@pytest.mark.parametrize("format", ["int4", "fp8", "fp8_block", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3"])
def test_each_format(ranks, tmp_path, family, format):
    ranks.run(1, serves, *quantized(tmp_path, family, format), False)


def test_dense_layers_that_the_config_fails_to_skip(ranks, tmp_path):
    """Older folders list them under the file's names, which need not be vLLM's."""
    original, folder = quantized(tmp_path, "qwen3_moe", "int8")
    config, tensors = folders.read(folder)
    config["quantization_config"] = Scheme("int8", 0, True).config(["lm_head"])
    ranks.run(1, serves, original, folders.write(tmp_path / "unlisted", config, tensors), False)


def serves_gpt_oss(rank, size, folder):
    ours = turnout.from_pretrained(folder, compute=None)
    with loaded(folder) as model:
        check_against(ours, model)


def test_gpt_oss_in_mxfp4(ranks, tmp_path):
    ranks.run(2, serves_gpt_oss, quantized(tmp_path, "gpt_oss", "mxfp4")[1])
