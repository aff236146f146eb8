"""A model with packed layers is copied, loaded, saved and differentiated rightly, or raises."""

import copy
import io
import subprocess
import sys

import pytest
import torch
from kit import folders, formats
from kit.models import assert_same_logits, distances, logits, stock, tiny_model
from support.checks import assert_same_bits
from torch.autograd import forward_ad

import turnout
from turnout._model.packing import PackedLinear
from turnout.integrations.transformers import replace_experts


@pytest.fixture(scope="module")
def mixed(saved, tmp_path_factory):
    """Gives a model with quantized dense layers and staged experts, but for one in 16 bits."""
    root, (quantization, encode) = tmp_path_factory.mktemp("mixed"), formats.gptq(desc_act=True)
    for kept in (1, 3):

        def all_but_one(stem, weight, kept=kept):
            return None if f".experts.{kept}." in stem else encode(stem, weight)

        source = saved(dtype=torch.bfloat16)
        folders.write(root / str(kept), *folders.quantized(source, quantization, all_but_one)[:2])
    return lambda kept=1, device="cpu": turnout.from_pretrained(
        root / str(kept), compute=None, device=device
    )


def through_a_file(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIES = (lambda model: model, copy.copy, copy.deepcopy, through_a_file)


def test_a_state_with_experts_in_other_parts_is_refused_whole(mixed):
    model, state = mixed(1), mixed(3).state_dict()
    state["model.embed_tokens.weight"] *= 2
    expected = logits(model)
    for duplicate in COPIES:
        each = duplicate(model)
        with pytest.raises(RuntimeError, match=r"experts\.local_ids differs"):
            each.load_state_dict(state, strict=False)
        assert_same_bits(logits(each), expected)


def test_to_empty_keeps_the_table_of_parts(mixed):
    model, source = mixed(), mixed()
    block = model.model.layers[0].mlp
    block._apply(torch.zeros_like)  # As `to_empty` may leave it.
    block.load_state_dict(source.model.layers[0].mlp.state_dict())
    assert_same_bits(logits(model), logits(source))


def test_a_packed_linear_reports_the_type_that_the_model_has(mixed):
    linears = [each for each in mixed().half().modules() if isinstance(each, PackedLinear)]
    assert {each.weight.dtype for each in linears} == {torch.float16}


@pytest.mark.parametrize("replaced", ["", "model", "model.layers.1"])
def test_any_model_around_a_packed_layer_saves_stock_tensors(tmp_path, replaced):
    model, reference = tiny_model(), tiny_model()
    replace_experts(model.get_submodule(replaced))
    reference.save_pretrained(tmp_path / "stock")
    _, expected = folders.read(tmp_path / "stock")
    for duplicate in COPIES:
        duplicate(model).save_pretrained(tmp_path / "packed")
        config, found = folders.read(tmp_path / "packed")
        assert "quantization_config" not in config
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    model.model.save_pretrained(tmp_path / "base")
    assert folders.read(tmp_path / "base")[1].keys() == {
        name.removeprefix("model.") for name in expected if name != "lm_head.weight"
    }


def test_so_does_it_in_a_process_that_only_unpickled_it(tmp_path):
    model = tiny_model()
    replace_experts(model.model)
    torch.save(model, tmp_path / "model.pt")
    program = "import torch; torch.load('model.pt', weights_only=False).save_pretrained('out')"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert_same_logits(stock(tmp_path / "out"), tiny_model())


def test_offloaded_experts_are_refused_before_any_is_replaced():
    model = tiny_model()
    model.model.layers[0].mlp.experts.to("meta")
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.experts\.gate_up_proj is on meta"):
        replace_experts(model)
    assert not any(isinstance(each, turnout.Experts) for each in model.modules())


@pytest.fixture(params=["mixed", "qwen3_moe", "gpt_oss", "llama4_text", "switch_transformers"])
def build(request, mixed):
    if request.param == "mixed":
        return lambda device="cpu": mixed(device=device)
    return lambda device="cpu": replace_experts(tiny_model(request.param).bfloat16().to(device))


def test_every_packed_layer_of_a_model_has_gradients_and_refuses_tangents(build):
    model, calls = build(), []
    kinds = ("RoutedExperts", "SwitchExperts", "PackedLinear")
    for module in model.modules():
        if type(module).__name__ in kinds:
            module.register_forward_pre_hook(lambda *call: calls.append(call))
    with torch.enable_grad():
        expected = logits(model).detach()
    layers = list(calls)
    assert layers and torch.equal(logits(model), expected)
    for module, inputs in layers:
        for place in (0, 2)[: len(inputs)]:
            changed = list(inputs)
            with torch.enable_grad():
                changed[place] = inputs[place].detach().requires_grad_()
                (gradient,) = torch.autograd.grad(module(*changed).sum(), changed[place])
            assert gradient.any() and gradient.isfinite().all(), (type(module).__name__, place)
            with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no derivative"):
                changed[place] = forward_ad.make_dual(*[inputs[place].detach().clone()] * 2)
                module(*changed)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("wanted", [torch.bfloat16, torch.float16], ids=str)
def test_a_model_runs_under_autocast(build, device, wanted):
    model = build(device)
    expected = logits(model)
    with torch.autocast(device, wanted):
        found = logits(model)
    # Other roundings can flip a token's choice of experts.
    assert distances(found, expected).median() < 0.03
