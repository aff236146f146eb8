"""Models in 16 bits on each device. On a GPU, also under CUDA graphs."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from kit.folders import quantized, write
from kit.formats import FORMATS
from kit.models import distances, logits, stock

import turnout
from turnout._base.devices import has_fp8
from turnout._bench.timing import capture

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
# The kernels' allowed error for a layer, by compute type.
TOLERANCES = {None: 0.015, "fp8": 0.11}


@pytest.mark.parametrize(
    "family",
    ["qwen3_moe", "deepseek_v3", "gpt_oss", "granitemoe", "llama4_text", "switch_transformers"],
)
def test_families(saved, device, family):
    folder = saved(family, torch.bfloat16)
    expected = logits(stock(folder, family))
    models = [
        turnout.from_pretrained(folder, device=device),
        turnout.from_pretrained(folder).to(device),
    ]
    if family not in ("llama4_text", "switch_transformers"):
        models.append(stock(folder, family, experts_implementation="turnout").to(device))
    for model in models:
        # The median, since rounding may send a token to another expert. Each side rounds.
        assert distances(logits(model), expected).median() < 2 * TOLERANCES[None]
    ids = torch.tensor([[5, 6, 7]], device=device)
    assert models[0].generate(ids, min_new_tokens=3, max_new_tokens=3).shape[1] > 3


@pytest.mark.parametrize("name", FORMATS)
def test_formats_and_new_weights(saved, tmp_path, device, name):
    source = saved(dtype=torch.bfloat16)
    folder, other = (write(tmp_path / n, *quantized(source, *FORMATS[name])[:2]) for n in "ab")
    in_fp8 = name.endswith("fp8") and device == "cuda" and has_fp8(torch.device(device))
    compute = "fp8" if in_fp8 else None
    model = turnout.from_pretrained(
        folder, device=device, compute="auto" if device == "cuda" else None
    )
    exact = turnout.from_pretrained(other, dtype=torch.float32, compute=None)
    experts, projection = model.model.layers[0].mlp.experts, model.model.layers[0].self_attn.q_proj
    assert projection.packed().compute == compute
    x, ids, weights = torch.randn(9, 128).bfloat16(), torch.randint(4, (9, 2)), torch.rand(9, 2)
    inputs = [tensor.to(device) for tensor in (x, ids, weights)]
    calls = [lambda: experts(*inputs), lambda: projection(inputs[0])]
    graph, found = capture(calls) if device == "cuda" else (None, None)

    model.load_state_dict(turnout.from_pretrained(other, compute=compute).state_dict())
    if graph is None:
        found = [call() for call in calls]
    else:
        graph.replay()
    layer = exact.model.layers[0]
    expected = layer.mlp.experts(x.float(), ids, weights), layer.self_attn.q_proj(x.float())
    for result, reference in zip(found, expected, strict=True):
        assert distances(result.float().cpu(), reference).max() < TOLERANCES[compute]


def test_commands(saved, tmp_path, command, device):
    source, out, text = saved(dtype=torch.bfloat16), tmp_path / "q", Path(__file__)
    for arguments in (
        ("quantize", source, out, "--format", "int8", "--calibration", text, "--tokens", 128),
        ("verify", out, "--against", source, "--tokens", 64),
        ("generate", out, "hi", "--max-tokens", 4, "--temperature", 0.7),
        ("generate", source, "hi", "--max-tokens", 4, "--quantize", "int4"),
    ):
        status, printed, err = command(*arguments, "--device", device)
        assert status == 0 and "not smoothed" not in printed, err


def test_the_decode_benchmark_checks_out(monkeypatch, capsys, device):
    script = Path(__file__).parents[2] / "benchmarks/gpu/decode.py"
    runs = "--run stock --run fused --prompt 8 --tokens 4"
    options = f"--small --layers 2 --batch 2 {runs} --device {device}".split()
    monkeypatch.setattr(sys, "argv", [script.name, *options])
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out.count("%") == 1
