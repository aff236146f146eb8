"""Wrote the files beside it, with Turnout at commit de56ad1. Later releases must not rewrite them.

Each `.pt.gz` file is a dictionary of cases, which hold what a user would have saved and what that
release computed from it. `folders/` has the checkpoints.
"""

import gzip
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import turnout
from turnout.integrations.transformers import replace_experts

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1] / "checkpoint"))
from kit import folders, formats, models  # noqa: E402

# The arguments of `quantize`, and the compute types that the format has.
FORMATS = {
    "int4": ({"format": "int4", "group_size": 32}, (None, "int8", "fp8")),
    "int4-zeros": ({"format": "int4", "group_size": 0, "symmetric": False}, (None, "int8")),
    "int8": ({"format": "int8"}, (None, "int8")),
    "int8-groups-zeros": ({"format": "int8", "group_size": 32, "symmetric": False}, (None,)),
    "int8-tensor": ({"format": "int8", "per_tensor": True}, ("int8",)),
    "fp8": ({"format": "fp8"}, (None, "fp8")),
    "fp8-tensor": ({"format": "fp8", "per_tensor": True}, ("fp8",)),
    "fp8_block": ({"format": "fp8_block"}, (None, "fp8")),
    "mxfp4": ({"format": "mxfp4"}, (None,)),
    "nvfp4": ({"format": "nvfp4"}, (None,)),
}
SIZES = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2}
QWEN = SIZES | {"head_dim": 8, "moe_intermediate_size": 32, "num_experts": 3}
STACKED = SIZES | {"num_local_experts": 3}
NARROW = {"head_dim": 8, "hidden_size": 16, "intermediate_size": 8}
SWITCH = {"vocab_size": 16, "d_model": 16, "d_ff": 8, "d_kv": 4, "num_heads": 2}
TOKENS = torch.tensor([[3, 14, 1, 5, 9, 2]])


def normal(*shape):
    return torch.randn(shape) * shape[-1] ** -0.5


def module_case(module, *inputs):
    return {"saved": module, "state": module.state_dict(), "in": inputs, "out": module(*inputs)}


def modules():
    x, (ids, weights) = torch.randn(3, 40), turnout.route(torch.randn(3, 2), 2)
    floats = normal(2, 6, 40), normal(2, 40, 6), normal(2, 6, 40)
    cases = {}
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        experts = turnout.Experts(*(w.to(dtype) for w in floats))
        cases[str(dtype).removeprefix("torch.")] = module_case(experts, x.to(dtype), ids, weights)
    for name, (options, computes) in FORMATS.items():
        quantized = [turnout.quantize(w, **options) for w in floats]
        for compute in computes:
            experts = turnout.Experts(*quantized, compute=compute)
            cases[f"{name}-{compute}"] = module_case(experts, x, ids, weights)

    up, down, gate = (turnout.quantize(w, "int8") for w in floats)
    extras = {"up_bias": normal(2, 6), "gate_bias": normal(2, 6), "down_bias": normal(2, 40)}
    extras |= {"up_static_scales": torch.tensor([0.03, 0.04])}
    extras |= {"down_static_scales": torch.tensor([0.05, 0.02])}
    activation = turnout.Activation(alpha=1.5, gate_limit=0.5, up_limit=0.75, up_offset=1.0)
    full = turnout.Experts(up, down, gate, activation, "int8", **extras)
    cases["biases-static-scales"] = module_case(full, x, ids, weights)
    ungated = turnout.Experts(*floats[:2], activation="relu2", weights_on_input=True)
    cases["ungated-weights-on-input"] = module_case(ungated, x, ids, weights)

    routed = turnout.Experts(
        *(turnout.quantize(w.repeat(2, 1, 1).roll(1, 1), "int4") for w in floats)
    )
    options = {"router_bias": normal(4), "bias": normal(4), "scoring": "sigmoid", "scale": 2.5}
    options |= {"num_groups": 2, "top_groups": 1, "renormalize": False}
    for name, shared in (
        ("experts", turnout.Experts(*(w[0] for w in floats))),
        ("module", torch.nn.Sequential(torch.nn.Linear(40, 2), torch.nn.Linear(2, 40))),
    ):
        layer = turnout.MoE(normal(4, 40), routed, 2, shared, shared_gate=normal(1, 40), **options)
        cases[f"moe-shared-{name}"] = module_case(layer, x)
    layer = turnout.MoE(turnout.quantize(normal(4, 40), "int8"), routed, 1)
    cases["moe-quantized-router"] = module_case(layer, x)
    return cases


def weights():
    """Rows have an odd length, and more than one block."""
    matrix, x, cases = normal(3, 131), torch.randn(2, 131), {}
    for name, (options, computes) in FORMATS.items():
        weight = turnout.quantize(matrix, **options)
        packed = {compute: turnout.prepack(weight, compute) for compute in computes}
        outputs = {compute: turnout.linear(x, each) for compute, each in packed.items()}
        cases[name] = {"saved": weight, "values": weight.dequantize(), "packed": packed}
        cases[name] |= {"in": x, "out": outputs}
    plain = {"stack": normal(2, 3, 5).bfloat16(), "codes": (matrix * 300).to(torch.int8)}
    return {
        "quantized": cases,
        "plain": {name: (turnout.prepack(w), w) for name, w in plain.items()},
    }


def logits(model):
    decoder = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    return model(input_ids=TOKENS, use_cache=False, **decoder).logits


def model_case(model, **recipe):
    """`calls` has what went into and came out of each module that took a stock one's place."""
    calls, hooks = {}, []
    for path, module in model.named_modules():
        if type(module).__name__ in ("RoutedExperts", "SwitchExperts", "PackedLinear"):

            def record(_, inputs, output, path=path):
                calls[path] = [tensor.clone() for tensor in (*inputs, output)]

            hooks.append(module.register_forward_hook(record))
    output = logits(model)
    for hook in hooks:
        hook.remove()
    case = {"saved": model, "state": model.state_dict(), "calls": calls, "recipe": recipe}
    return case | {"in": TOKENS, "out": output, "transformers": transformers.__version__}


def loaded(folder, **options):
    options |= {"dtype": "float32"}
    model = turnout.from_pretrained(f"folders/{folder}", **options)
    return model_case(model, folder=folder, options=options)


def replaced(family, fields):
    model = models.tiny_model(family, **fields)
    fields = (models.COMMON | models.FAMILIES[family] if family in models.FAMILIES else {}) | fields
    return model_case(replace_experts(model), family=family, fields=fields)


def write_folders(scratch):
    """Gives the names of those that `turnout quantize` wrote."""
    for name, family, fields in (
        ("qwen3", "qwen3_moe", QWEN),
        ("bytewise", "qwen3_moe", QWEN | {"vocab_size": 256, "tie_word_embeddings": True}),
        ("granite", "granitemoe", STACKED),
        ("gpt_oss", "gpt_oss", STACKED | {"head_dim": 8}),
    ):
        models.tiny_model(family, **fields).bfloat16().save_pretrained(scratch / name)
    models.tiny_tokenizer().save_pretrained(scratch / "bytewise")
    (scratch / "text").write_text("A turnout lets a train change from one track to another. " * 4)
    commands = {
        "int4": ["qwen3", "--shard-mb=0.008"],
        "int4-asymmetric": ["qwen3", "--asymmetric"],
        "int8": ["qwen3", "--format=int8"],
        "int8-smoothed": ["bytewise", "--format=int8", f"--calibration={scratch}/text"],
        "fp8": ["qwen3", "--format=fp8"],
        "fp8_block": ["qwen3", "--format=fp8_block"],
        "granite-int4": ["granite"],
        "gpt_oss-mxfp4": ["gpt_oss", "--format=mxfp4"],
    }
    for name, (source, *options) in commands.items():
        arguments = "quantize", scratch / source, f"folders/{name}", *options
        subprocess.run([sys.executable, "-m", "turnout", *arguments], check=True)

    quantization, encode = formats.gptq(group_size=32, desc_act=True)

    def all_but_one(stem, weight):
        return None if ".experts.1." in stem else encode(stem, weight)

    # Both have quantized dense layers, and experts that run as three grouped products.
    for name, method in (
        ("gptq-mixed", (quantization, all_but_one)),
        ("fp8-static", formats.static_fp8()),
    ):
        folders.write(Path("folders", name), *folders.quantized(scratch / "qwen3", *method)[:2])
    return list(commands)


def save(cases, name):
    torch.save(cases, name)
    Path(f"{name}.gz").write_bytes(gzip.compress(Path(name).read_bytes(), mtime=0))
    os.remove(name)


@torch.no_grad()
def main():
    os.chdir(HERE)
    shutil.rmtree("folders", ignore_errors=True)
    os.mkdir("folders")
    torch.manual_seed(0)
    save(modules(), "modules.pt")
    save(weights(), "weights.pt")

    with tempfile.TemporaryDirectory() as scratch:
        names = write_folders(Path(scratch))
    cases = {}
    for name in names:
        model = turnout.from_pretrained(f"folders/{name}", compute=None, dtype="float32")
        state = {key: value for key, value in model.state_dict().items() if ".experts." in key}
        cases[name] = {"experts": state, "in": TOKENS, "out": logits(model)}
    save(cases, "folders.pt")

    hooked = models.tiny_model(**QWEN | NARROW | {"moe_intermediate_size": 8})
    hooked.set_experts_implementation("turnout")
    cases = {
        "int4": loaded("int4", compute="int8"),
        "gptq-mixed": loaded("gptq-mixed", compute=None),
        "fp8-static": loaded("fp8-static", compute="fp8"),
        "mish": replaced(
            "qwen3_moe", QWEN | NARROW | {"moe_intermediate_size": 8, "hidden_act": "mish"}
        ),
        "gpt_oss": replaced("gpt_oss", STACKED | NARROW),
        "llama4": replaced("llama4_text", STACKED | NARROW | {"intermediate_size_mlp": 8}),
        "switch": replaced("switch_transformers", models.SWITCH | SWITCH),
        "stock": model_case(hooked),
    }
    save(cases, "models.pt")


if __name__ == "__main__":
    main()
