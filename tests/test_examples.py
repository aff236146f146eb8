"""examples/real_layer.py, on tiny random models of each family that it takes."""

import importlib
import json
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")

TEXT = {"vocab_size": 64, "num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2}
CONFIGS = {
    "granitemoe": TEXT
    | {"intermediate_size": 96, "num_local_experts": 8, "num_experts_per_tok": 3},
    "switch_transformers": TEXT
    | {
        "d_ff": 96,
        "num_sparse_encoder_layers": 1,
        "num_decoder_layers": 1,
        "num_sparse_decoder_layers": 1,
    },
    "llama": TEXT | {"intermediate_size": 192},
    "gpt2": TEXT,
}


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    module = importlib.import_module("real_layer")
    monkeypatch.setattr(module.pretrained, "_hub_has", lambda name: False)
    monkeypatch.setattr(module, "milliseconds", lambda run, x: 1.0)
    return module


def save_tiny_model(family, folder):
    import tokenizers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **CONFIGS[family])
    model = transformers.AutoModel.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(std=0.05)  # They start at zero, which would hide a lost one.
    model.save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(n): n for n in range(64)}, unk_token="0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def tiny_layer(example, family, folder):
    save_tiny_model(family, folder)
    return example.pretrained.load(str(folder), " ".join(map(str, range(40))))


@pytest.mark.parametrize("family", CONFIGS)
def test_the_layer_equals_the_original(example, tmp_path, family):
    layer = tiny_layer(example, family, tmp_path)
    assert layer.x.shape == (40, 64)
    errors = example.compare(layer, torch.device("cpu"))
    assert 0 < errors["turnout bf16"] < 0.008
    assert errors["turnout bf16"] < errors["turnout int8"] < 0.03
    assert 4 * errors["turnout int8"] < errors["turnout int4"] < 0.25


def test_a_saved_layer_keeps_as_many_experts_as_fit(example, monkeypatch, tmp_path):
    from safetensors import safe_open

    layer, path = tiny_layer(example, "granitemoe", tmp_path), tmp_path / "layer.safetensors"
    monkeypatch.setattr(example, "SAVED_BYTES", 100_000)
    example.save(layer, path)
    assert path.stat().st_size <= 100_000
    with safe_open(path, "pt") as file:
        assert torch.equal(file.get_tensor("gate"), layer.weights["gate"][:2])
        assert json.loads(file.metadata()["routing"]) == {"top_k": 2}


def test_with_no_model_to_be_had_it_says_so_and_uses_random_weights(example, monkeypatch, capsys):
    asked, name = [], "turnout-tests/not-in-the-cache"
    monkeypatch.setattr(example.pretrained, "DEFAULT_MODEL", name)
    monkeypatch.setattr(example.pretrained, "_hub_has", asked.append)
    monkeypatch.setattr(example.pretrained, "TOKENS", 8)
    monkeypatch.setattr("sys.argv", ["real_layer.py", "--device", "cpu"])
    example.main()
    assert asked == [name]
    text = capsys.readouterr().out
    assert "could not be downloaded" in text and "RANDOM weights" in text and "turnout int4" in text
