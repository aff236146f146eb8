"""`turnout quantize` for dense layers, NVFP4 and FP8 sources, as other programs read the result."""

import pytest
import torch
from kit import folders
from kit.formats import FORMATS
from kit.models import ALL, auto_class, distances, logits, stock

import turnout

library = pytest.importorskip("compressed_tensors")
REFUSED = ("gpt_oss", "granitemoe", "switch_transformers")


def decompressed(folder):
    """Each quantized matrix, as compressed-tensors decodes it with its group of the config."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.utils.match import match_targets

    config, tensors = folders.read(folder)
    fields = config["quantization_config"]
    fields.pop("quantization_config", None)
    groups = QuantizationConfig.model_validate(fields).config_groups.values()
    schemes, result = {target: group for group in groups for target in group.targets}, {}
    for stem in (name[:-13] for name in tensors if name.endswith(".weight_scale")):
        scheme = schemes[match_targets(stem, torch.nn.Linear(1, 1), schemes)[0]]
        parts = {
            n[len(stem) + 1 :]: t for n, t in tensors.items() if n.startswith(f"{stem}.weight")
        }
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        result[f"{stem}.weight"] = compressor.decompress(parts, scheme)["weight"]
    return result


@pytest.mark.parametrize(
    "options",
    [
        "--dense int8",
        "--dense int4 --asymmetric",
        "--dense int8 --format fp8",
        "--dense int4 --format nvfp4",
        "--format nvfp4",
    ],
)
def test_compressed_tensors_and_turnout_read_the_same_weights(saved, tmp_path, command, options):
    status, _, err = command("quantize", saved("qwen2_moe"), tmp_path, *options.split())
    assert status == 0, err
    ours = folders.packed_weights(turnout.from_pretrained(tmp_path, compute=None))
    theirs, original = decompressed(tmp_path), folders.read(saved("qwen2_moe"))[1]
    assert ours.keys() == theirs.keys()
    assert len(ours) == 2 * 4 * 3 + ("dense" in options) * (2 * (4 + 3) + 1)
    for name, values in ours.items():
        # It decodes NVFP4 in bfloat16, where the scale and the product are each rounded.
        rtol = 2**-7 if "nvfp4" in options and ".experts." in name else 0
        torch.testing.assert_close(theirs[name].float(), values, rtol=rtol, atol=0)
        is_int8 = "int8" in options and ".experts." not in name
        assert distances(values, original[name]).max() < (0.01 if is_int8 else 0.15)


@pytest.mark.parametrize("family", ALL)
def test_stock_runs_dense_layers_as_turnout_does_or_refuses(saved, tmp_path, command, family):
    status, out, err = command("quantize", saved(family), tmp_path, "--dense", "int8")
    assert status == 0, err
    ours = turnout.from_pretrained(tmp_path, compute=None)
    assert "int8 weights" in turnout._model.load.describe(ours)
    assert distances(logits(ours), logits(stock(saved(family), family))).median() < 0.2
    if family in REFUSED:
        assert "will refuse it" in out
        with pytest.raises(ValueError, match="cannot read this checkpoint"):
            stock(tmp_path, family)
        return
    model, info = auto_class(family).from_pretrained(
        tmp_path, experts_implementation="eager", output_loading_info=True
    )
    assert not any(info.values()), info
    assert distances(logits(model), logits(ours)).max() < 1e-4


def test_nvfp4_gives_gate_and_up_one_global_scale_and_stock_refuses_it(saved, tmp_path, command):
    assert "will refuse it" in command("quantize", saved(), tmp_path, "--format", "nvfp4")[1]
    tensors = folders.read(tmp_path)[1]
    gates = [name for name in tensors if name.endswith("gate_proj.weight_global_scale")]
    assert len(gates) == 8
    assert all(tensors[name].equal(tensors[name.replace("gate_", "up_")]) for name in gates)
    with pytest.raises(ValueError, match="does not decode experts in nvfp4"):
        stock(tmp_path)


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe"])
def test_embeddings_are_stored_in_int8_only_on_request(saved, tmp_path, command, family):
    models = []
    for name, options in (("floats", ()), ("codes", ("--embeddings",))):
        out = command("quantize", saved(family), tmp_path / name, "--dense", "int8", *options)[1]
        tensors = folders.read(tmp_path / name)[1]
        assert ("model.embed_tokens.weight_packed" in tensors) == bool(options)
        assert ("lm_head.weight_packed" in tensors) == (family == "qwen3_moe")
        models.append(turnout.from_pretrained(tmp_path / name, compute=None))
    assert "does not take quantized embeddings" in out
    assert distances(*map(logits, models)).median() < (1e-4 if family == "granitemoe" else 0.03)


@pytest.mark.parametrize("method", ["block-fp8", "static-fp8"])
def test_an_fp8_source_gives_what_its_values_give(saved, tmp_path, command, method):
    config, tensors = folders.read(saved("deepseek_v3"))
    tensors["model.layers.2.self_attn.o_proj.weight"] = torch.randn(128, 64)  # A draft layer's.
    config["num_nextn_predict_layers"] = 1
    source = folders.write(tmp_path / "source", config, tensors)
    fp8_config, codes, values = folders.quantized(source, *FORMATS[method])
    folders.write(tmp_path / "fp8", fp8_config, codes)
    folders.write(tmp_path / "floats", config, values)
    for name in ("fp8", "floats"):
        status, _, err = command("quantize", tmp_path / name, tmp_path / f"{name}-out")
        assert status == 0, err
    found, expected = (folders.read(tmp_path / f"{name}-out") for name in ("fp8", "floats"))
    assert found[0] == expected[0] and found[1].keys() == expected[1].keys()
    assert all(tensor.equal(expected[1][name]) for name, tensor in found[1].items())
