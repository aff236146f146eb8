"""Whole models, their state dicts and quantized folders from the first release.

Only the logits of a pickled model depend on transformers' own classes. They are compared under the
version that pickled them; under any other, the weights and each packed layer's output still are.
"""

from pathlib import Path

import pytest
import torch
from support.checks import assert_rows_close, assert_same_bits

import turnout
from turnout import _reference

transformers = pytest.importorskip("transformers", reason="models need transformers")
from turnout.integrations.transformers import replace_experts  # noqa: E402

FOLDERS = Path(__file__).parent / "format-1/folders"
PACKED = ("int4", "gptq-mixed", "fp8-static", "mish", "gpt_oss", "llama4", "switch")
QUANTIZED = ("int4", "int4-asymmetric", "int8", "int8-smoothed", "fp8", "fp8_block")
QUANTIZED += ("granite-int4", "gpt_oss-mxfp4")


def tolerance(case):
    """All are in float32, where only the order of sums differs, unless it moves an 8-bit code."""
    compute = case.get("recipe", {}).get("options", {}).get("compute")
    return _reference.ROW_TOLERANCE[compute] / 2 if compute else 1e-4


def assert_holds(model, expected):
    state = model.state_dict()
    for key, tensor in expected.items():
        assert_same_bits(state[key], tensor, f"in {key}")


def assert_same_logits(model, case):
    decoder = {"decoder_input_ids": case["in"]} if model.config.is_encoder_decoder else {}
    logits = model(input_ids=case["in"], use_cache=False, **decoder).logits
    assert_rows_close(logits, case["out"], tolerance(case))


@pytest.mark.parametrize("name", PACKED)
def test_a_saved_model_has_its_weights_and_layers(stored, name):
    case = stored("models")[name]
    assert_holds(case["saved"], case["state"])
    assert case["calls"]
    for path, (*inputs, output) in case["calls"].items():
        assert_rows_close(case["saved"].get_submodule(path)(*inputs), output, tolerance(case))
    with pytest.raises(RuntimeError, match="turnout quantize"):
        case["saved"].save_pretrained("unused")


@pytest.mark.parametrize("name", [*PACKED, "stock"])
def test_a_saved_model_gives_its_logits(stored, name):
    case = stored("models")[name]
    if transformers.__version__ != case["transformers"]:
        pytest.skip(f"the model's own classes were pickled by transformers {case['transformers']}")
    assert_same_logits(case["saved"], case)


def built_anew(folder=None, options=None, family=None, fields=None):
    if folder:
        return turnout.from_pretrained(FOLDERS / folder, **options)
    config = transformers.AutoConfig.for_model(family, **fields)
    kind = "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    return replace_experts(getattr(transformers, f"AutoModelFor{kind}").from_config(config).eval())


@pytest.mark.parametrize("name", PACKED)
def test_a_state_dict_loads_into_a_model_of_today(stored, name):
    case = stored("models")[name]
    model = built_anew(**case["recipe"])
    model.load_state_dict({key: torch.zeros_like(t) for key, t in case["state"].items()})
    model.load_state_dict(case["state"])
    assert_holds(model, case["state"])
    assert_same_logits(model, case)


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_quantized_folder_gives_the_same_model(stored, name):
    case = stored("folders")[name]
    model = turnout.from_pretrained(FOLDERS / name, compute=None, dtype="float32")
    assert case["experts"]
    assert_holds(model, case["experts"])
    assert_same_logits(model, case)
