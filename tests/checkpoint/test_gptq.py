"""GPTQ, the model that runs layer by layer for it, and the KL that the commands report."""

import re
import threading
from pathlib import Path

import pytest
import torch
from kit import folders
from kit.models import ALL, distances, stock, tiny_model, tiny_tokenizer

import turnout
from turnout._checkpoint.encode import Scheme
from turnout._checkpoint.projection import Projection
from turnout._checkpoint.text import logits_of, read_text
from turnout._tools import gptq
from turnout._tools.layerwise import Layerwise, reference_logits
from turnout._tools.rounding import round_together
from turnout._tools.visits import Visit

TEXT = Path(__file__).parents[2] / "LICENSE"
CPU = torch.device("cpu")
INT4 = Scheme("int4", 32, True)
SCHEMES = [
    INT4,
    Scheme("int4", 64, False),
    *(Scheme(name, 0, True) for name in ("int4", "int8", "fp8", "fp8_block", "mxfp4", "nvfp4")),
]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


def correlated(tokens, inputs):
    mixing = torch.randn(inputs, inputs) * torch.logspace(0, -2, inputs)[:, None]
    return torch.randn(tokens, inputs) @ mixing


def by_the_paper(weight, hessian, steps):
    """Optimal brain quantization, with an explicit inverse, in FP64."""
    weight, inverse = weight.double(), hessian.double().inverse()
    result = torch.empty_like(weight)
    for j in hessian.diagonal().argsort(descending=True):
        result[:, j] = (weight[:, j] / steps[:, j]).round().clamp(-8, 7) * steps[:, j]
        weight -= torch.outer(weight[:, j] - result[:, j], inverse[j]) / inverse[j, j]
        inverse = inverse - torch.outer(inverse[:, j], inverse[j]) / inverse[j, j]
    return result


def test_the_solver_gives_the_papers_codes(device):
    weights = [[torch.randn(5, 96), torch.randn(7, 96)] for _ in range(3)]
    hessians = [gptq.hessian_of(correlated(2000, 96)) for _ in weights]
    moved = [[matrix.to(device) for matrix in each] for each in weights]
    solved = gptq.solve(moved, [hessian.to(device) for hessian in hessians], INT4)
    for matrices, hessian, results in zip(weights, hessians, solved, strict=True):
        for matrix, result in zip(matrices, results, strict=True):
            steps = result.scales.cpu().double().repeat_interleave(32, 1)
            assert result.dequantize().cpu().equal(by_the_paper(matrix, hessian, steps).float())


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_each_format_gains_and_without_tokens_rounds_to_nearest(device, scheme):
    x = correlated(4000, 128).to(device)
    weights = [torch.randn(24, 128, device=device).bfloat16() for _ in range(2)]
    weights[0][3] = 0
    hessians = [gptq.hessian_of(x[:3000]), gptq.hessian_of(x[:0])]
    informed, blind = gptq.solve([weights, weights], hessians, scheme)
    for weight, plain, *found in zip(
        weights, round_together(weights, scheme), informed, blind, strict=True
    ):
        assert found[1].dequantize().equal(plain.dequantize())
        losses = [(x[3000:] @ (each.dequantize() - weight).T).norm() for each in (found[0], plain)]
        assert losses[0] < 0.85 * losses[1]


def test_an_idle_expert_takes_the_layers_input_for_gate_and_up():
    x = correlated(4000, 64)
    expert = {role: Projection(torch.randn(64, 64)) for role in ("gate", "up", "down")}
    visit = Visit(expert, x[:0], x[:0], x[:0, :1])
    ((_, found),) = gptq.solve_layer(x, iter([visit]), INT4)
    for role, projection in expert.items():
        plain = turnout.quantize(projection.weight, "int4", 32).dequantize()
        losses = [(x @ (w - projection.weight).T).norm() for w in (found[role].dequantize(), plain)]
        assert losses[0] == losses[1] if role == "down" else losses[0] < 0.85 * losses[1]


@pytest.mark.parametrize("family", ALL)
def test_layer_by_layer_is_the_stock_model(saved, family):
    windows = [torch.randint(1, 256, (1, length)) for length in (6, 6, 4)]
    model = stock(saved(family), family)
    for found, ids in zip(reference_logits(saved(family), windows, CPU), windows, strict=True):
        assert distances(found, logits_of(model, ids)).max() < 1e-4


def test_it_holds_one_layer_and_an_error_leaves_no_thread(saved):
    held, threads = [], threading.active_count()

    def on_experts(site, x, *_):
        loaded = [key for key, value in model.model.named_parameters() if not value.is_meta]
        held.append((len(x), {key.split(".")[2] for key in loaded if ".layers." in key}))
        if len(held) == 2:
            raise KeyboardInterrupt

    model = Layerwise(saved(), CPU, on_experts=on_experts)
    with pytest.raises(KeyboardInterrupt):
        list(model.outputs([torch.ones(2, 5, dtype=torch.int64)] * 3))
    with pytest.raises(IndexError):
        list(model.outputs([torch.tensor([[1]]), torch.tensor([[999]]), torch.tensor([[1]])]))
    assert held == [(30, {"0"}), (30, {"1"})] and threading.active_count() == threads


def printed_kl(out):
    kl, agreement = re.search(r"KL (\S+) \+- \S+, top-1 agreement (\S+)%", out).groups()
    return float(kl), float(agreement)


def test_gptq_lowers_kl_on_the_text_that_follows(saved, tmp_path, command):
    sample = read_text(TEXT).encode()
    (tmp_path / "rest").write_bytes(sample[2048:2560].replace(b"  ", b" ."))
    options = "--dense", "int4", "--text", tmp_path / "rest"
    plain = command("quantize", saved(), tmp_path / "plain", *options)[1]
    calibration = "--calibration", TEXT, "--tokens", 2048
    status, out, err = command("quantize", saved(), tmp_path / "gptq", *options, *calibration)
    assert status == 0, err
    assert len(re.findall(r"\d to [\d,]+ tokens an expert", out)) == 2
    assert printed_kl(out)[0] < 0.7 * printed_kl(plain)[0]
    assert folders.read(tmp_path / "gptq")[1].keys() == folders.read(tmp_path / "plain")[1].keys()


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text", "nemotron_h", "switch_transformers"])
def test_odd_families_on_a_short_text(saved, tmp_path, command, family):
    (tmp_path / "text").write_text("Only a few words.")
    options = "--method", "gptq", "--calibration", tmp_path / "text", "--format", "int8"
    status, out, err = command("quantize", saved(family), tmp_path / "q", *options)
    assert status == 0, err
    assert "which include those used for calibration" in out and printed_kl(out)[0] < 0.01


def test_both_commands_report_the_true_kl(saved, tmp_path, command):
    (tmp_path / "text").write_text(read_text(TEXT)[400:1000].strip())
    options = "--text", tmp_path / "text"
    written = command("quantize", saved(), tmp_path / "q", *options)[1]
    assert re.search(r"Wrote .* MB\nKL .* tokens of .*text\n$", written)
    verified = command(
        "verify", tmp_path / "q", "--against", saved(), "--compute", "none", *options
    )
    ids = tiny_tokenizer()(read_text(tmp_path / "text"), return_tensors="pt").input_ids
    found, expected = (
        torch.cat([model(each).logits[0] for each in ids.split(512, 1)]).double().log_softmax(-1)
        for model in (turnout.from_pretrained(tmp_path / "q", compute=None), stock(saved()))
    )
    kl = torch.nn.functional.kl_div(found, expected, reduction="batchmean", log_target=True)
    agreement = 100 * (found.argmax(1) == expected.argmax(1)).double().mean()
    assert kl > 0.005
    for out in (written, verified[1]):
        assert printed_kl(out) == (
            pytest.approx(float(kl), abs=6e-5),
            pytest.approx(float(agreement), abs=0.06),
        )


def test_a_model_that_overflows_writes_nothing(tmp_path, command):
    model = tiny_model()
    model.model.layers[1].input_layernorm.weight[0] = torch.inf
    model.save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    options = "--calibration", TEXT, "--tokens", 8
    status, _, err = command("quantize", tmp_path / "model", tmp_path / "q", *options)
    assert status == 2 and "layers.1.mlp.experts is not finite" in err
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
