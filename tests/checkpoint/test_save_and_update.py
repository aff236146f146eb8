"""`save_pretrained` and `load_state_dict` with stock names, on a packed model."""

import pytest
import torch
from kit import folders, formats
from kit.models import assert_same_logits, distances, logits, stock, tiny_model

import turnout
from turnout._checkpoint.shards import Shards


def load(folder, *options, **named):
    return turnout.from_pretrained(folder, *options, **{"compute": None} | named)


def assert_same_state(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def some_floats(stem, weight):
    return None if ".experts.2." in stem else formats.gptq(sym=False)[1](stem, weight)


SOURCES = formats.FORMATS | {"some-floats": (formats.gptq(sym=False)[0], some_floats)}


@pytest.mark.parametrize(
    "name", ["gptq4-v2-act-order", "gptq8-zeros", "awq", "block-fp8", "static-fp8", "some-floats"]
)
def test_a_quantized_checkpoint_is_saved_with_its_codes(saved, tmp_path, name):
    config, tensors, floats = folders.quantized(saved(), *SOURCES[name])
    compute = "fp8" if "fp8" in name else None
    model = load(folders.write(tmp_path, config, tensors), compute=compute)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    again = load(tmp_path, compute=compute)
    for key, values in folders.packed_weights(again).items():
        assert values.equal(floats[key]), key
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert distances(logits(again), logits(model)).max() < 1e-4


@pytest.mark.parametrize("format", ["int4", "int8", "fp8", "fp8_block", "mxfp4", "nvfp4"])
def test_compressed_tensors_reads_the_same_values(saved, tmp_path, format):
    library = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.utils.match import match_name

    model = load(saved(), format, quantize_dense="int8")
    model.save_pretrained(tmp_path)
    (config, tensors), held = folders.read(tmp_path), folders.packed_weights(model)
    groups = library.QuantizationConfig.model_validate(config["quantization_config"]).config_groups
    assert len(held) == 2 * (4 * 3 + 4) + 1
    for name, values in held.items():
        stem = name.removesuffix(".weight")
        named = (g for g in groups.values() if any(match_name(stem, t) for t in g.targets))
        scheme = next(named, None) or next(g for g in groups.values() if "Linear" in g.targets)
        state = {key[len(stem) + 1 :]: t for key, t in tensors.items() if key.startswith(name)}
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        found = compressor.decompress(state, scheme)["weight"]
        # The library gives FP4 in bfloat16, and divides by NVFP4's global scale.
        rtol = 2**-7 * (format == "nvfp4")
        torch.testing.assert_close(found, values.to(found.dtype), rtol=rtol, atol=0)


@pytest.mark.parametrize(("family", "format"), [("mixtral", "int4"), ("gpt_oss", "mxfp4")])
def test_stock_transformers_reads_it(saved, tmp_path, family, format):
    pytest.importorskip("compressed_tensors")
    model = load(saved(family), format)
    model.save_pretrained(tmp_path)
    assert distances(logits(torch.nn.Module.float(stock(tmp_path))), logits(model)).median() < 0.02
    assert_same_logits(load(tmp_path), model)


@pytest.mark.parametrize("format", ["int4", None])
def test_a_head_that_is_the_embedding_is_saved_once(tmp_path, format):
    tiny_model("granitemoe", hidden_size=256).bfloat16().save_pretrained(tmp_path)
    model = load(tmp_path, format, quantize_dense="int8")
    model.save_pretrained(tmp_path)
    assert not any("lm_head" in name for name in folders.read(tmp_path)[1])
    again = load(tmp_path)
    assert_same_state(again.lm_head, model.lm_head)
    assert logits(again).equal(logits(model))


def test_saving_leaves_other_files_and_is_all_or_nothing(saved, tmp_path, monkeypatch):
    (tmp_path / "tokenizer.json").write_text("mine")
    load(saved(), "int8").save_pretrained(tmp_path, max_shard_size="200KB")
    model, before = load(saved(), "int4"), {p.name: p.read_bytes() for p in tmp_path.iterdir()}
    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(Shards, "finish", lambda _: (_ for _ in ()).throw(OSError("full")))
        model.save_pretrained(tmp_path)
    with pytest.raises(TypeError, match="variant"):
        model.save_pretrained(tmp_path, variant="fp16")
    assert {p.name: p.read_bytes() for p in tmp_path.iterdir()} == before
    model.save_pretrained(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) == 1
    assert (tmp_path / "tokenizer.json").read_text() == "mine"
    assert_same_logits(load(tmp_path), model)


def trained(family):
    model = tiny_model(family)
    for parameter in model.parameters():
        parameter.add_(0.05 * torch.randn_like(parameter))
    return model


@pytest.mark.parametrize(
    ("family", "format", "published"),
    [
        ("qwen2_moe", "int4", False),
        ("mixtral", "fp8", True),
        ("gpt_oss", "mxfp4", False),
        ("granitemoe", None, True),
        ("switch_transformers", "int8", False),
    ],
)
def test_an_update_equals_loading_the_new_weights(saved, tmp_path, family, format, published):
    new, options = trained(family), {"quantize_dense": format and "int8"}
    new.save_pretrained(tmp_path)
    model = load(saved(family), format, **options)
    addresses = [tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers())]
    result = model.load_state_dict(folders.read(tmp_path)[1] if published else new.state_dict())
    assert result == ([], [])
    assert [tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers())] == addresses
    assert_same_state(model, load(tmp_path, format, **options))


def test_an_update_keeps_the_checkpoints_groups_and_order(saved, tmp_path):
    quantization, encode = formats.gptq(8, sym=False, desc_act=True, version="gptq_v2")
    model = load(folders.write(tmp_path, *folders.quantized(saved(), quantization, encode)[:2]))
    before, new = repr(model), trained("qwen3_moe")
    model.load_state_dict(new.state_dict())
    new.save_pretrained(tmp_path / "new")
    _, floats = folders.read(tmp_path / "new")
    for name, values in folders.packed_weights(model).items():
        assert distances(values, floats[name]).max() < 0.01, name
    assert repr(model) == before


def test_parts_of_a_state_add_up_to_the_whole(saved, tmp_path):
    trained("qwen3_moe").save_pretrained(tmp_path)
    model, (_, state) = load(saved(), "int4"), folders.read(tmp_path)
    for part in range(3):
        missing, unexpected = model.load_state_dict(dict(sorted(state.items())[part::3]), False)
        assert missing and not unexpected
    assert_same_state(model, load(tmp_path, "int4"))


@pytest.mark.parametrize(
    ("key", "change", "words"),
    [
        ("model.layers.1.mlp.experts.down_proj", lambda t: t[:, 1:], "has shape"),
        ("model.layers.1.mlp.experts.down_proj", lambda t: t / 0, "a NaN or an infinity"),
        ("model.layers.1.mlp.experts.down_proj", None, r"Missing key.*experts\.down_proj"),
        ("model.norm.weight", lambda t: t[1:], "has shape"),
        ("model.norm.bias", lambda _: torch.ones(1), "Unexpected key"),
    ],
)
def test_a_bad_update_changes_nothing(saved, key, change, words):
    model, state = load(saved(), "int4"), trained("qwen3_moe").state_dict()
    expected, old = logits(model), state.pop(key, None)
    with pytest.raises(RuntimeError, match=words):
        model.load_state_dict(state | ({key: change(old)} if change else {}))
    assert logits(model).equal(expected)
