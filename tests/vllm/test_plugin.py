"""vLLM loads whole models with the plugin, and their experts are checked one layer at a time."""

import json
import pickle
import sys
from unittest import mock

import pytest
import torch
from serving import (
    check_experts,
    configure,
    layer_of,
    loaded,
    loaded_as_without_the_flag,
    started,
)
from support.layers import Layer

import turnout

pytest.importorskip("transformers", reason="the checkpoints are written with transformers")
from kit import folders, formats, models, more_formats

from turnout._checkpoint.encode import Scheme, encode

LAYOUTS = {"one": (1, False), "tensor": (2, False), "experts": (2, True)}


def compressed(format, symmetric=True):
    def convert(stem, weight):
        quantized = turnout.quantize(weight, format, symmetric=symmetric)
        return encode(quantized), quantized.dequantize()

    scheme = Scheme(format, 128 if format == "int4" else 0, symmetric)
    return scheme.config(["lm_head", "re:.*mlp.gate$"]), convert


def only_experts(quantization, convert):
    skipped = {"ignore": ["lm_head", "re:.*mlp.gate$", "re:.*self_attn.*"]}
    if quantization["quant_method"] == "fp8":
        names = [f"model.layers.{n}.self_attn.{p}_proj" for n in range(2) for p in "qkvo"]
        skipped = {"ignored_layers": names}
    elif quantization["quant_method"] == "modelopt":
        skipped = {"ignore": ["lm_head", "*mlp.gate", "*self_attn*"]}
    return quantization | skipped, lambda stem, w: None if "self_attn" in stem else convert(stem, w)


def with_fields(format, **fields):
    """Real checkpoints have these. vLLM needs them, and Turnout's reader does not."""
    return format[0] | fields, format[1]


FORMATS = formats.FORMATS | {
    "block-fp8": with_fields(formats.block_fp8(), activation_scheme="dynamic"),
    "modelopt-nvfp4": with_fields(formats.modelopt_nvfp4(), ignore=["lm_head", "*mlp.gate"]),
    "gptq4-rows-act-order": formats.gptq(group_size=-1, desc_act=True),
    "compressed-int4": compressed("int4"),
    "compressed-int4-zeros": compressed("int4", symmetric=False),
    **{f"compressed-{f}": compressed(f) for f in ("int8", "fp8", "fp8_block", "mxfp4")},
}
# Those that vLLM reads in dense layers too. It has no act-order, and no zero points for GPTQ.
WHOLE = [
    name
    for name in FORMATS
    if name not in ("gptq4-zeros-rows", "gptq4-v2-act-order", "gptq4-partial-group")
    and name not in ("gptq8-zeros", "compressed-act-order")
]


def write(root, name, quantization, convert):
    config, tensors, floats = folders.quantized(root, quantization, convert)
    folders.write(root / name, {k: v for k, v in config.items() if v is not None}, tensors, 3)
    torch.save(floats, root / f"{name}.pt")


@pytest.fixture(scope="module")
def root(ranks, tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    # With 320 inner channels, every equal cut falls inside a group.
    sizes = {"head_dim": 128, "moe_intermediate_size": 320, "num_experts": 5}
    models.tiny_model("qwen3_moe", **sizes).bfloat16().save_pretrained(root)
    write(root, "bfloat16", None, lambda stem, weight: None)
    for name, format in FORMATS.items():
        write(root, name, *only_experts(*format))
        write(root, f"whole-{name}", *format)
    return root


def serves(rank, size, root, name, by_experts=False, load=loaded, model=None):
    floats = torch.load(root / f"{name}.pt")
    with load(model or root / name, enable_expert_parallel=by_experts) as model:
        for index, block in enumerate(model.model.layers):
            assert (block.mlp.experts.routed_experts.expert_map is not None) == by_experts
            stem = f"model.layers.{index}.mlp.experts"
            check_experts(block.mlp.experts, layer_of(floats, stem, 5))


@pytest.mark.parametrize(
    ("name", "layout"),
    [(name, "tensor") for name in ("bfloat16", *FORMATS)]
    + [(name, "experts") for name in ("bfloat16", "gptq4-v2-act-order", "modelopt-nvfp4")]
    + [(name, "one") for name in ("gptq4-partial-group", "block-fp8")],
)
def test_experts_match_the_dequantized_checkpoint(ranks, root, name, layout):
    size, by_experts = LAYOUTS[layout]
    ranks.run(size, serves, root, name, by_experts)


@pytest.mark.parametrize("name", ["gptq4-partial-group", "gptq4-v2-act-order"])
def test_more_ranks_than_groups(ranks, root, name):
    ranks.run(4, serves, root, name)


def serves_another_method(rank, size, folder, floats):
    with loaded(folder, allow_deprecated_quantization=True) as model:
        layer = layer_of(torch.load(floats), "model.layers.1.mlp.experts", 4)
        check_experts(model.model.layers[1].mlp.experts, layer)


_ATTENTION = [f"model.layers.{n}.self_attn.{p}_proj" for n in range(2) for p in "qkvo"]
_QUARK = {"export": {"kv_cache_group": [], "pack_method": "reorder"}, "exclude": _ATTENTION}
# With the fields that real checkpoints have and only vLLM needs.
OTHER_METHODS = {
    "gptq3": {"desc_act": False},
    "auto-round-zeros": {},
    "auto-round-awq": {},
    "compressed-mxfp8": {},
    "gptqmodel-fp8-blocks": {},
    "fbgemm-fp8": {
        "modules_to_not_convert": _ATTENTION + [f"model.layers.{n}.mlp.gate" for n in range(2)],
        "activation_scale_ub": 1200.0,
    },
    "modelopt-mixed": {"quantized_layers": {"model.layers.1.mlp.experts": {"quant_algo": "MXFP8"}}},
    "quark-int4": _QUARK,
    "quark-mxfp4": _QUARK,
}


@pytest.mark.parametrize("name", OTHER_METHODS)
def test_other_methods(ranks, tmp_path, name):
    models.tiny_model(moe_intermediate_size=256).bfloat16().save_pretrained(tmp_path)
    fields, convert = more_formats.MORE_FORMATS[name]
    config, tensors, floats = folders.quantized(
        tmp_path, fields | OTHER_METHODS[name], lambda s, w: None if "attn" in s else convert(s, w)
    )
    torch.save(floats, tmp_path / "floats.pt")
    folder = folders.write(tmp_path / "model", config, tensors)
    ranks.run(2, serves_another_method, folder, tmp_path / "floats.pt")


def serves_as_without_the_flag(rank, size, root, name):
    serves(rank, size, root, name, load=loaded_as_without_the_flag)


@pytest.mark.parametrize("name", ["bfloat16", *(f"whole-{name}" for name in WHOLE)])
def test_all_but_the_experts_is_as_without_the_flag(ranks, root, name):
    ranks.run(2, serves_as_without_the_flag, root, name)


def refuses_dense_layers(rank, size, folder):
    with pytest.raises(ValueError, match=r"self_attn.*refuses the format"):
        configure(folder)


@pytest.mark.parametrize("name", [name for name in FORMATS if name not in WHOLE])
def test_dense_layers_that_vllm_cannot_run_are_named(ranks, root, name):
    ranks.run(1, refuses_dense_layers, root / f"whole-{name}")


def serves_from_the_hub(rank, size, root, name, cache):
    with (
        mock.patch("huggingface_hub.constants.HF_HUB_CACHE", str(cache)),
        # Online, vLLM passes the name on. Offline, it would replace it with the cached folder.
        mock.patch("vllm.engine.arg_utils.get_model_path", lambda name, *_, **__: name),
    ):
        serves(rank, size, root, name, model="local/model")


@pytest.mark.parametrize(
    ("name", "file"), [("whole-gptq4", "quantize_config.json"), ("whole-awq", "quant_config.json")]
)
def test_a_lone_quantization_config(ranks, root, tmp_path, name, file):
    """In a folder, and under a Hub name, whose files are in the cache."""
    repository, commit = tmp_path / "models--local--model", "1" * 40
    for part in ("refs", "snapshots"):
        (repository / part).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    config, tensors = folders.read(root / name)
    fields = {k: v for k, v in config.pop("quantization_config").items() if k != "quant_method"}
    folder = folders.write(repository / "snapshots" / commit, config, tensors)
    (folder / file).write_text(json.dumps(fields))
    ranks.run(1, serves_from_the_hub, root, name, tmp_path)
    ranks.run(1, serves_a_folder, root, name, folder)


def serves_a_folder(rank, size, root, name, folder):
    serves(rank, size, root, name, model=folder)


def only_when_asked(rank, size, root):
    from vllm.config import ModelConfig, replace
    from vllm.config.utils import hash_config

    ours, theirs = (configure(root / "whole-awq", flag).model_config for flag in ("turnout", None))
    assert type(theirs) is ModelConfig
    assert hash_config(ours) != hash_config(theirs)  # So that no compiled graph is shared.
    assert type(replace(ours, seed=1)) is type(ours) is not ModelConfig
    serves(rank, size, root, "whole-awq")
    with loaded(root / "whole-awq", None) as model:
        assert not any("turnout" in str(vars(m).get("quant_method")) for m in model.modules())


def test_the_plugin_is_found_and_does_nothing_unasked(ranks, root):
    ranks.run(1, only_when_asked, root)


def warns(rank, size, folder):
    from turnout.integrations.vllm import _loading

    with mock.patch.object(_loading, "_logger") as logger, loaded_as_without_the_flag(folder):
        assert "has no effect" in logger.warning.call_args.args[0]


def test_a_model_without_experts_is_left_to_vllm(ranks, tmp_path):
    with mock.patch.dict(models.FAMILIES, qwen3={"head_dim": 32}):
        models.tiny_model("qwen3").bfloat16().save_pretrained(tmp_path)
    ranks.run(1, warns, tmp_path)


def saves_config(rank, size, folder, file):
    file.write_bytes(pickle.dumps(configure(folder)))


def loads_config(rank, size, file, floats):
    assert "turnout.integrations.vllm._config" not in sys.modules
    with started(pickle.loads(file.read_bytes())) as load:
        layer = layer_of(torch.load(floats), "model.layers.0.mlp.experts", 5)
        check_experts(load().model.layers[0].mlp.experts, layer)


def test_a_worker_that_gets_only_the_pickled_config(ranks, root, tmp_path):
    ranks.run(1, saves_config, root / "whole-awq", tmp_path / "config")
    ranks.stop()
    ranks.run(1, loads_config, tmp_path / "config", root / "whole-awq.pt")


def refuses(rank, size, folder, message):
    with pytest.raises(turnout.CheckpointError, match=message), loaded(folder):
        pass


def test_a_missing_tensor_is_named(ranks, root, tmp_path):
    (config, tensors), victim = folders.read(root / "awq"), "mlp.experts.4.up_proj.scales"
    del tensors[f"model.layers.1.{victim}"]
    ranks.run(1, refuses, folders.write(tmp_path, config, tensors), f"{victim} is missing")


def serves_gpt_oss(rank, size, folder, parts, by_experts):
    with loaded(folder, enable_expert_parallel=by_experts) as model:
        check_experts(
            model.model.layers[0].mlp.experts, Layer(activation="oai", **torch.load(parts))
        )


@pytest.mark.parametrize("layout", ["one", "tensor", "experts"])
def test_gpt_oss(ranks, tmp_path, layout):
    model = models.tiny_model("gpt_oss", num_hidden_layers=1, intermediate_size=160, head_dim=64)
    model.bfloat16().save_pretrained(tmp_path)
    (config, tensors), parts = folders.read(tmp_path), {}
    for name, roles in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
        key = f"model.layers.0.mlp.experts.{name}"
        weight = turnout.quantize(tensors.pop(key).mT, "mxfp4")
        tensors |= {
            f"{key}_blocks": weight.codes.unflatten(2, (-1, 16)),
            f"{key}_scales": weight.scales,
        }
        for place, role in enumerate(roles):
            parts[role] = weight.dequantize()[:, place :: len(roles)]
            parts[f"{role}_bias"] = tensors[f"{key}_bias"][:, place :: len(roles)]
    config["quantization_config"] = {"quant_method": "mxfp4"}
    torch.save(parts, tmp_path / "parts.pt")
    folder, (size, by_experts) = folders.write(tmp_path / "mxfp4", config, tensors), LAYOUTS[layout]
    ranks.run(size, serves_gpt_oss, folder, tmp_path / "parts.pt", by_experts)
