"""Stock transformers reads what `turnout quantize` writes as Turnout does, or refuses it."""

import copy
from functools import cache

import pytest
import torch
import transformers
from kit import folders
from kit.models import ALL, FAMILIES, auto_class, distances, logits, stock, tiny_model

import turnout
from turnout._model.sites import find_sites
from turnout._tools.rounding import round_weight

library = pytest.importorskip("compressed_tensors.quantization")
pytest.importorskip("accelerate", reason="transformers needs it for the fp8 and mxfp4 methods")

FORMATS = ["int4", "int4 --asymmetric", "int4 --group-size 0", "int8", "fp8", "fp8_block", "mxfp4"]
ROLES = "gate", "up"
STACKED = {"int4", "int4 --group-size 0", "fp8", "fp8_block", "mxfp4"}
# The formats that stock transformers reads, where they are not those of STACKED.
READABLE = {
    "gpt_oss": {"mxfp4"},
    "granitemoe": set(),
    "granitemoehybrid": set(),
    "gemma4_text": set(),
    "llama4_text": set(FORMATS),
    "switch_transformers": {"int8", "fp8", "fp8_block"},
}
MORE = {
    "granitemoehybrid": {"num_local_experts": 4, "layer_types": ["attention"] * 2}
    | {"shared_intermediate_size": 64, "mamba_n_heads": 4},
    "gemma4_text": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
    | {"moe_intermediate_size": 64, "head_dim": 32, "global_head_dim": 32}
    | {"hidden_size_per_layer_input": 0, "layer_types": ["sliding_attention", "full_attention"]},
}
# Blocks of 128 divide these widths, and no matrix is square.
CHANGES = {
    "qwen3_moe": {"moe_intermediate_size": 256},
    "gpt_oss": {"intermediate_size": 256},
    "llama4_text": {"intermediate_size": 256},
    "switch_transformers": {"d_ff": 256},
}
EVERY_FORMAT = ("qwen3_moe", "gpt_oss", "granitemoe", "llama4_text", "switch_transformers")
CASES = [
    (family, format)
    for family in [*ALL, *MORE]
    for format in (FORMATS if family in EVERY_FORMAT else ["int4"])
]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    @cache
    def save(family, original_format=True):
        with pytest.MonkeyPatch.context() as patch:
            for name, fields in MORE.items():
                patch.setitem(FAMILIES, name, fields)
            model = tiny_model(family, **CHANGES.get(family, {})).bfloat16()
        folder = tmp_path_factory.mktemp(family)
        model.save_pretrained(folder, save_original_format=original_format)
        return folder

    return save


def twin(folder, family, options):
    """The stock float model, with each expert rounded as `quantize` rounds it."""
    model, format = stock(folder, family), options.split()[0]
    for site in find_sites(model):
        size = 32 if format == "int4" and "--group-size" not in options else 0
        for index in range(site.count):
            for projection in site.expert(index).values():
                weight = projection.weight.contiguous()
                rounded = round_weight(weight, format, size, "--asymmetric" not in options)
                projection.weight.copy_(rounded.dequantize())
    return model


def load_in_stock(out, family, kind=None):
    model, info = (kind or auto_class(family)).from_pretrained(
        out, experts_implementation="eager", output_loading_info=True
    )
    assert not info["missing_keys"] and not info["mismatched_keys"]
    return model, info["unexpected_keys"]


def experts_of(model, sites):
    """Each matrix, [outputs, inputs], wherever the model keeps it."""
    for site in sites:
        module = model.get_submodule(site.path)
        for index in range(site.count):
            if isinstance(module, torch.nn.ModuleList):
                yield from (getattr(module[index], f"{role}_proj").weight for role in site.roles)
            else:
                yield from (p.weight for p in type(site)(site.path, module).expert(index).values())


def assert_is_twin(model, expected, exact):
    """Linear layers get their scales in 16 bits, which rounds twice more, and round inputs."""
    found = logits(model)  # compressed-tensors decodes linear layers at the first call.
    sites = find_sites(expected)
    for ours, theirs in zip(experts_of(expected, sites), experts_of(model, sites), strict=True):
        rtol = 0 if exact else 3 * torch.finfo(torch.bfloat16).eps / 2
        torch.testing.assert_close(theirs, ours, rtol=rtol, atol=0)
    assert found.isfinite().all()
    if exact:
        assert found.equal(logits(expected))


@pytest.mark.parametrize(("family", "options"), CASES)
def test_stock_reads_it_right_or_refuses_it(source, tmp_path, command, family, options):
    out = tmp_path / "out"
    status, printed, err = command("quantize", source(family), out, "--format", *options.split())
    assert status == 0, err
    expected = twin(source(family), family, options)
    ours = turnout.from_pretrained(out, compute=None, dtype=torch.float32)
    # The twin's weights are rounded to bfloat16. The median, since a token may change its expert.
    reference = logits(copy.deepcopy(expected).float())
    assert distances(logits(ours), reference).median() < 0.01
    fields = folders.read(out)[0]["quantization_config"]
    if fields["quant_method"] == "compressed-tensors":
        assert library.QuantizationConfig.model_validate(fields).config_groups["group_0"].weights
    if options in READABLE.get(family, STACKED):
        assert "turnout.from_pretrained, stock transformers" in printed
        model, unexpected = load_in_stock(out, family)
        assert not unexpected
        assert_is_twin(model, expected, family not in ("llama4_text", "switch_transformers"))
        return
    assert "Stock transformers will refuse it" in printed
    with pytest.raises(ValueError, match=r"cannot read this checkpoint.*turnout\.from_pretrained"):
        stock(out, family)


def test_no_option_gets_stock_past_the_refusal(source, tmp_path, command):
    assert command("quantize", source("granitemoe"), tmp_path)[0] == 0
    dequantize = transformers.CompressedTensorsConfig(dequantize=True)
    for options in ({"ignore_mismatched_sizes": True}, {"quantization_config": dequantize}):
        with pytest.raises(ValueError, match="no rule for such experts in granitemoe"):
            stock(tmp_path, "granitemoe", **options)


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
def test_blocks_that_do_not_divide_the_widths_are_refused(saved, tmp_path, command, family):
    assert "will refuse" in command("quantize", saved(family), tmp_path, "--format", "fp8_block")[1]
    with pytest.raises(ValueError, match="only if 128 divides"):
        stock(tmp_path)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_stacked_experts_get_the_names_that_stock_merges(source, tmp_path, command, family):
    assert any(name.endswith("gate_up_proj") for name in folders.read(source(family, False))[1])
    assert command("quantize", source(family, False), tmp_path)[0] == 0
    assert_is_twin(load_in_stock(tmp_path, family)[0], twin(source(family), family, "int4"), True)
    ours = turnout.from_pretrained(tmp_path, compute=None, dtype=torch.float32)
    reference = twin(source(family), family, "int4").float()
    assert distances(logits(ours), logits(reference)).median() < 0.01


@pytest.mark.parametrize("format", ["int4", "fp8_block"])
@pytest.mark.parametrize("on_gpu", [False, True])
def test_other_classes_leave_dense_layers_alone(
    source, tmp_path, command, monkeypatch, format, on_gpu
):
    """Without its head a model has other names. For a GPU, stock keeps the fp8 method's codes."""
    assert command("quantize", source("qwen3_moe"), tmp_path, "--format", format)[0] == 0
    if on_gpu:
        quantizer = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
        monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)
    model, _ = load_in_stock(tmp_path, "qwen3_moe", transformers.AutoModel)
    stored, found = folders.read(tmp_path)[1], model.state_dict()
    for name, tensor in stored.items():
        if ".experts." not in name and name != "lm_head.weight":
            assert found[name.removeprefix("model.")].equal(tensor)
    if on_gpu and format == "fp8_block":
        for suffix in ("", "_scale_inv"):
            parts = [stored[f"model.layers.1.mlp.experts.3.{r}_proj.weight{suffix}"] for r in ROLES]
            stack = found[f"layers.1.mlp.experts.gate_up_proj{suffix}"]
            assert stack[3].float().equal(torch.cat([part.float() for part in parts]))
