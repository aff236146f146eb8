"""A damaged checkpoint gives a CheckpointError that names the cause, or else loads rightly."""

import copy
import json
import random
import re

import pytest
import torch
from kit import folders
from kit.folders import quantized, write
from kit.formats import FORMATS
from kit.models import logits

import turnout
from turnout import CheckpointError

STEM = "model.layers.1.mlp.experts.3.down_proj"


def refused(folder, *words):
    with pytest.raises(CheckpointError) as failure:
        turnout.from_pretrained(folder)
    assert all(word in str(failure.value) for word in (str(folder), *words)), failure.value


def with_one(tensor, value):
    result = tensor.float()
    result[-1] = value
    return result.to(tensor.dtype)


@pytest.mark.parametrize(
    ("format", "suffix", "change", "words"),
    [
        ("gptq4", "scales", None, "is missing"),
        ("block-fp8", "weight_scale_inv", None, "is missing"),
        ("compressed-act-order", "weight_g_idx", None, "is missing"),
        ("block-fp8", "weight_zero_point", lambda _: torch.ones(1), "has no place"),
        (
            "awq",
            "qweight",
            lambda t: t[1:],
            "has shape [191, 16], but the config implies [192, 16]",
        ),
        ("awq", "qzeros", lambda t: t.float(), "has type torch.float32"),
        ("awq", "bias", lambda _: torch.ones(128), "is not zero"),
        ("gptq4", "scales", lambda t: with_one(t, torch.inf), "holds a scale that is not finite"),
        ("modelopt-nvfp4", "weight_scale", lambda t: with_one(t, torch.nan), "holds a scale that"),
        ("modelopt-nvfp4", "weight_scale_2", lambda t: t * 0, "is 0.0, but must be positive"),
        ("gptq4", "qzeros", lambda t: t + 0x11111111, "holds 8, but a symmetric GPTQ v1 file"),
        ("gptq4", "g_idx", lambda t: with_one(t, 9), "does not put 64 inputs in each group"),
    ],
)
def test_a_bad_tensor_is_named(saved, tmp_path, command, format, suffix, change, words):
    config, tensors, _ = quantized(saved(), *FORMATS[format])
    name = f"{STEM}.{suffix}"
    old = tensors.pop(name, None)
    write(tmp_path, config, tensors | ({name: change(old)} if change else {}))
    refused(tmp_path, f"model.safetensors: {name} {words}")
    status, out, err = command("verify", tmp_path)
    assert status == 2 and f"{name} {words}" in out and "has 1 problem" in err


@pytest.mark.parametrize(
    ("format", "fields", "words"),
    [
        ("awq", {"quant_method": "exl3"}, "quant_method is 'exl3'"),
        ("awq", {"version": "gemv"}, "version is 'gemv'"),
        ("gptq4", {"bits": 5}, "bits is 5"),
        ("gptq4", {"checkpoint_format": "marlin"}, "'marlin'"),
        ("gptq4", {"rotation": "hadamard"}, "rotation rotates activations"),
        ("awq", {"rotation": "random"}, "rotation rotates activations"),
        ("gptq4", {"adapter": {"name": "lora", "path": "eora", "rank": 8}}, "no EoRA"),
        ("gptq8-v2", {"format": "gptq_p"}, "format is 'gptq_p', but checkpoint_format is"),
        ("gptq4-zeros-rows", {"format": "gptq_v2"}, "format is 'gptq_v2', but checkpoint_format"),
        ("block-fp8", {"weight_scale_semantics": "direct"}, "weight_scale_semantics is 'direct'"),
        (
            "block-fp8",
            {"weight_scale_method": "block", "dynamic": {".*": {"weight_block_size": [96, 96]}}},
            "weight_block_size is [96, 96]",
        ),
        ("gptq4-zeros-rows", {"meta": None}, "qzeros holds 15"),
        ("block-fp8", {"weight_block_size": [96, 128]}, "weight_block_size"),
        ("compressed-act-order", {"transform_config": {"config_groups": {"r": 1}}}, "rotations"),
    ],
)
def test_an_unknown_method_is_named(saved, tmp_path, format, fields, words):
    quantization, encode = FORMATS[format]
    refused(write(tmp_path, *quantized(saved(), quantization | fields, encode)[:2]), words)


def test_damaged_files(saved, tmp_path):
    shard = write(tmp_path, *folders.read(saved()), shards=2) / "part1.safetensors"
    data = shard.read_bytes()
    for content, words in (
        (data[:-1], f"truncated or damaged, at {len(data) - 1} bytes"),
        (data[:100], "truncated or damaged, at 100 bytes"),
        (b"", "truncated"),
        (b"version 1 of a pointer", "Git LFS"),
        ((tmp_path / "part0.safetensors").read_bytes(), "lacks model."),
    ):
        shard.write_bytes(content)
        refused(tmp_path, shard.name, words)
    shard.unlink()
    refused(tmp_path, shard.name, "is missing")
    (tmp_path / "config.json").write_text("{")
    refused(tmp_path, "config.json is not valid JSON")


def test_an_index_cannot_leave_its_folder(saved, tmp_path):
    index = write(tmp_path / "a", *folders.read(saved()), 2) / "model.safetensors.index.json"
    outside = write(tmp_path / "b", *folders.read(saved())) / "model.safetensors"
    names = json.loads(index.read_text())["weight_map"]
    for place in ("../b/model.safetensors", str(outside)):
        index.write_text(json.dumps({"weight_map": dict.fromkeys(names, place)}))
        refused(index.parent, "must be a file in the same folder")


def test_a_checkpoints_code_is_never_run(saved, tmp_path):
    config, tensors = folders.read(saved())
    mark = tmp_path / "ran"
    (tmp_path / "own.py").write_text(f"open({str(mark)!r}, 'w')")
    config |= {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    turnout.from_pretrained(write(tmp_path, config, tensors), trust_remote_code=True)
    own = {"model_type": "own", "architectures": ["OwnForCausalLM"]}
    refused(write(tmp_path, config | own, tensors), "never runs")

    class Touches:
        def __reduce__(self):
            return open, (str(mark), "w")

    (write(tmp_path, config, tensors) / "model.safetensors").unlink()
    torch.save({"lm_head.weight": Touches()}, tmp_path / "pytorch_model.bin")
    refused(tmp_path, "was not unpickled")
    assert not mark.exists()


def leaves(fields):
    for key, value in fields.items():
        yield fields, key
        if isinstance(value, dict):
            yield from leaves(value)


def mutate(rng, config, tensors):
    """Only changes that tensors can show: another rope_theta, say, is just another model."""
    name, kind = rng.choice(sorted(tensors)), rng.randrange(9)
    if kind == 8:
        fields = config["quantization_config"]
        key = rng.choice([key for key, value in fields.items() if isinstance(value, str)])
        fields[key] = fields[key].upper()
        return f"{key} in upper case"
    if kind < 4:
        sizes = re.compile(r"_size$|_layers$|_experts$|_heads$|_dim$|model_type|architectures")
        places = [(config, key) for key in config if sizes.search(key)]
        fields, key = rng.choice(
            places if kind == 0 else list(leaves(config["quantization_config"]))
        )
        fields[key] = rng.choice(
            [None, 0, -1, 3, 8, 32, 10**12, 0.5, "x", "", [], [1], {}, True, False]
        )
        return f"{key} = {fields[key]!r}"
    tensor = tensors.pop(name)
    if kind == 4:
        tensors[name] = rng.choice(
            [tensor.flatten()[1:], tensor.flatten()[:0], tensor[None, None, None]]
        )
    elif kind == 5:
        tensors[name] = tensor.to(rng.choice([torch.int16, torch.bool, torch.complex64]))
    elif kind == 6:
        tensors[rng.choice([name + "_2", name.replace(".1.", ".7."), "x." + name])] = tensor
    return f"{name}, change {kind}"


@pytest.mark.parametrize(
    "format", ["gptq4", "awq", "compressed-act-order", "block-fp8", "modelopt-nvfp4"]
)
def test_mutations_load_rightly_or_are_refused(saved, tmp_path, format):
    original = quantized(saved(), *FORMATS[format])[:2]
    expected = logits(turnout.from_pretrained(write(tmp_path, *original), compute=None))
    rng, outcomes = random.Random(format), set()
    for _ in range(50):
        config, tensors = copy.deepcopy(original[0]), dict(original[1])
        change = mutate(rng, config, tensors)
        try:
            model = turnout.from_pretrained(write(tmp_path, config, tensors), compute=None)
        except CheckpointError:
            outcomes.add("refused")
        else:
            outcomes.add("loaded")
            assert logits(model).equal(expected), change
    assert outcomes == {"loaded", "refused"}
