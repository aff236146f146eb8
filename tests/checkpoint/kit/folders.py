"""Reads, changes and compares checkpoints' folders."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

import turnout
from kit.models import assert_same_logits, stock
from turnout._checkpoint.projection import Projection
from turnout._model.packing import PackedLinear, RoutedExperts

PROJECTION = re.compile(r"(.*_proj)\.weight")


def read(folder):
    tensors = {}
    for path in folder.glob("*.safetensors"):
        tensors |= {name: tensor.clone() for name, tensor in load_file(path).items()}
    return json.loads((folder / "config.json").read_text()), tensors


def write(folder, config, tensors, shards=1):
    """Several shards take turns, which parts each weight from its scales."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    files = [f"part{i}.safetensors" for i in range(shards)] if shards > 1 else ["model.safetensors"]
    places = {name: files[i % shards] for i, name in enumerate(sorted(tensors))}
    for file in files:
        held = {name: t.contiguous().clone() for name, t in tensors.items() if places[name] == file}
        save_file(held, folder / file, {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def edit(file, **fields):
    """Sets fields in a JSON file."""
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def quantized(source, quantization, encode):
    """A config, its tensors, and the tensors of the float model that it should equal.

    `encode(stem, weight)` gives a projection's tensors by suffix and their values, or None.
    """
    config, floats = read(source)
    tensors = dict(floats)
    for name in sorted(floats):
        if (match := PROJECTION.fullmatch(name)) and (result := encode(match[1], floats[name])):
            del tensors[name]
            tensors |= {f"{match[1]}.{suffix}": tensor for suffix, tensor in result[0].items()}
            floats[name] = result[1]
    return config | {"quantization_config": quantization}, tensors, floats


def _values(state, prefix, layout_spec, index):
    names = layout_spec.tensors()
    weight = layout_spec.weight({name: state[f"{prefix}.{name}"] for name in names})[index]
    order = state.get(f"{prefix.removesuffix('weight')}order")
    return Projection(weight, order=None if order is None else order[index]).dequantize()


def packed_weights(model):
    """What the kernels hold, dequantized, by the names of a Qwen checkpoint."""
    result = {}
    for path, module in model.named_modules():
        if isinstance(module, PackedLinear):
            (spec,) = module._layouts["_weight"].specs
            result[f"{path}.weight"] = _values(module.state_dict(), "weight", spec, 0)
        if not isinstance(module, RoutedExperts):
            continue
        for number, part in enumerate(module.parts):
            if isinstance(part, turnout.Experts):
                specs = *part._layouts["_up"].specs, *part._layouts["_down"].specs
                specs = dict(zip(("up", "gate", "down"), specs, strict=True))
            else:
                specs = {
                    f"{n}.weight": m._layouts["_weight"].specs[0] for n, m in part.named_children()
                }
            ids = range(part.num_experts)
            if module.local_ids is not None:
                ids = (module.local_ids[number] >= 0).nonzero().flatten().tolist()
            state = part.state_dict()
            for index, expert in enumerate(ids):
                for prefix, spec in specs.items():
                    name = f"{path}.{expert}.{prefix.removesuffix('.weight')}_proj.weight"
                    result[name] = _values(state, prefix, spec, index)
    return result


def assert_loads_as(folder, config, tensors, floats, rtol=0):
    """The packed weights are `floats`, and the logits are those of stock transformers on them.

    A library that dequantizes to 16 bits is compared in that type.
    """
    model = turnout.from_pretrained(write(folder / "packed", config, tensors, 3), compute=None)
    found = packed_weights(model)
    assert len(found) >= 2 * 4 * 3
    for name, values in found.items():
        expected = floats[name]
        torch.testing.assert_close(values.to(expected.dtype), expected, rtol=rtol, atol=0)
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    assert_same_logits(model, stock(write(folder / "plain", plain, floats | found)))
    return model
