"""experts_implementation="turnout": a stock model's own weights, read where they lie."""

import copy
import gc

import pytest
import torch
import transformers
from kit.models import (
    COMMON,
    FAMILIES,
    assert_same_logits,
    auto_class,
    distances,
    logits,
    stock,
    tiny_model,
)
from support.checks import assert_rows_close, assert_same_bits
from support.layers import random_layer
from support.stock import LAYOUTS, StockExperts, stacked
from torch.autograd import forward_ad

from turnout._model.sites import find_sites
from turnout.integrations.transformers import replace_experts

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
each_device = pytest.mark.parametrize("device", DEVICES)


def hooked(folder, **options):
    return stock(folder, experts_implementation="turnout", **options)


def experts_of(model):
    return find_sites(model)[0].module


def call_for(experts, dtype=None, tokens=9):
    device, dtype = experts.down_proj.device, dtype or experts.down_proj.dtype
    call = torch.randn(tokens, 128).to(dtype), torch.randint(4, (tokens, 2)), torch.rand(tokens, 2)
    return [tensor.to(device) for tensor in call]


def exact(experts, x, ids, weights):
    """transformers' own loop, in float64."""
    twin = copy.deepcopy(experts).cpu().double()
    twin.config._experts_implementation = "eager"
    return twin(x.cpu().double(), ids.cpu(), weights.cpu().double())


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "llama4_text"])
def test_families_run_fused_and_match_stock(saved, family):
    model = hooked(saved(family))
    assert_same_logits(model, stock(saved(family)))
    assert all(site.module._turnout_probed.settings for site in find_sites(model))


def load_doubled(experts):
    experts.load_state_dict({name: 2 * tensor for name, tensor in experts.state_dict().items()})


CHANGES = {
    "merged through data": lambda e: e.gate_up_proj.data.add_(e.gate_up_proj.flip(0)),
    "one expert": lambda e: e.down_proj.data[1].neg_(),
    "a bias": lambda e: e.down_proj_bias.data.add_(1),
    "loaded": load_doubled,
    "replaced": lambda e: setattr(e, "down_proj", torch.nn.Parameter(e.down_proj.flip(0))),
    "a limit": lambda e: setattr(e, "limit", 0.25),
}


@each_device
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("change", CHANGES)
def test_a_call_sees_every_change(saved, device, mode, change):
    with mode():
        experts = experts_of(hooked(saved("gpt_oss", torch.bfloat16)).to(device))
        call = call_for(experts)
        before = experts(*call).cpu()
        CHANGES[change](experts)
        expected = exact(experts, *call)
        assert_rows_close(experts(*call).cpu(), expected, 0.015)
        assert distances(before, expected).max() > 0.2


def test_a_call_sees_a_new_activation(saved):
    experts = experts_of(hooked(saved()))
    call = call_for(experts)
    for act_fn in (torch.nn.SiLU(), torch.nn.ReLU(), torch.nn.Mish(), torch.nn.PReLU()):
        experts.act_fn = act_fn
        assert_rows_close(experts(*call), exact(experts, *call), 1e-5)


@each_device
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_what_no_kernel_fuses_is_left_to_the_module(device, layout):
    layer = random_layer(gated=layout.gated, biases=True, activation="silu")
    experts = StockExperts(layout, stacked(layout, layer.parts), torch.tanh).to(device)
    experts.has_post_expert_norm = True
    experts._apply_post_expert_norm = lambda rows, ids: rows * (1 + ids[:, None])
    x, ids, weights = layer.inputs(20)
    ids[3, 0], ids[4, 1] = -1, 4
    reference = type(layer.reference())(**layer.parts, activation=lambda g, u=1: g.tanh() * u)
    y = experts(*(tensor.to(device) for tensor in (x, ids, weights)))
    assert_rows_close(y.cpu(), reference(x, ids, weights * (1 + ids)), 0.015)


def tensor_bytes():
    gc.collect()
    tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
    plain = (each for each in tensors if type(each) in (torch.Tensor, torch.nn.Parameter))
    storages = [each.untyped_storage() for each in plain if torch._C._has_storage(each)]
    return sum({each._cdata: each.nbytes() for each in storages}.values())


@each_device
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_no_memory_outlives_a_call(saved, device, family):
    model = hooked(saved(family, torch.bfloat16)).to(device)
    before = tensor_bytes()
    logits(model)
    assert tensor_bytes() == before


def test_experts_that_are_offloaded(saved, tmp_path):
    pytest.importorskip("accelerate")
    places = dict.fromkeys(
        ("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cpu"
    )
    model = hooked(saved(), device_map=places | {"model.layers": "disk"}, offload_folder=tmp_path)
    assert_same_logits(model, stock(saved()))
    assert experts_of(model).down_proj.is_meta


def test_a_lora_on_the_experts_counts_merged_or_not(saved):
    peft = pytest.importorskip("peft")
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(target_modules=[], target_parameters=targets, init_lora_weights=False)
    models = []
    for base in (hooked(saved()), stock(saved())):
        plain = logits(base)
        torch.manual_seed(0)
        models.append(peft.get_peft_model(base, config).eval())
    assert distances(logits(models[1]), plain).median() > 0.05
    assert_same_logits(*models)
    assert_same_logits(models[0].merge_and_unload(), models[1])


def test_packing_refuses_a_parametrization_by_name(saved):
    model = stock(saved())
    torch.nn.utils.parametrize.register_parametrization(
        experts_of(model), "down_proj", torch.nn.Tanh()
    )
    with pytest.raises(ValueError, match="unmerged LoRA"):
        replace_experts(model)


def test_saves_and_copies_are_stock(saved, tmp_path):
    model = hooked(saved())
    expected = logits(model)
    model.save_pretrained(tmp_path)
    assert_same_logits(model, stock(tmp_path))
    torch.save(experts_of(model), tmp_path / "experts.pt")
    call = call_for(experts_of(model))
    loaded = torch.load(tmp_path / "experts.pt", weights_only=False)
    assert_same_bits(loaded(*call), experts_of(model)(*call))
    assert_same_bits(logits(copy.deepcopy(model)), expected)


@pytest.mark.parametrize("act", ["silu", "mish"])
@pytest.mark.parametrize("name", ["gate_up_proj", "down_proj"])
def test_training_only_the_experts_raises(name, act):
    model = tiny_model(hidden_act=act).requires_grad_(False)
    model.set_experts_implementation("turnout")
    experts = experts_of(model)
    call, weight = call_for(experts), getattr(experts, name)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no derivative"):
        dual = forward_ad.make_dual(weight.detach(), torch.ones_like(weight))
        torch.func.functional_call(experts, {name: dual}, tuple(call))
    weight.requires_grad_()
    with torch.enable_grad(), pytest.raises(RuntimeError, match="no backward pass"):
        (experts(*call).sum() + torch.ones((), requires_grad=True)).backward()


@each_device
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("given", [torch.float32, torch.float16])
def test_autocast(saved, device, stored, given):
    experts = experts_of(hooked(saved(dtype=stored)).to(device))
    call = call_for(experts, given)
    with torch.autocast(device, torch.float16):
        y = experts(*call)
    assert y.dtype == given
    assert_rows_close(y.cpu(), exact(experts, *call), 0.015)


@each_device
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_layer_compiles_whole(saved, device, family):
    experts = experts_of(hooked(saved(family, torch.bfloat16)).to(device))
    call = call_for(experts)
    expected = experts(*call)
    torch.compiler.reset()
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(*call), expected)
    experts.down_proj.data.zero_()
    assert_same_bits(compiled(*call), experts(*call))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 50])
def test_a_graph_sees_new_weights(saved, tokens):
    experts = experts_of(hooked(saved(dtype=torch.bfloat16)).cuda())
    call, graph = call_for(experts, tokens=tokens), torch.cuda.CUDAGraph()
    experts(*call)
    with torch.cuda.graph(graph):
        y = experts(*call)
    load_doubled(experts)
    graph.replay()
    assert_rows_close(y.cpu(), exact(experts, *call), 0.015)


@pytest.mark.parametrize("family", ["llama4_text", "switch_transformers"])
def test_a_model_that_would_ignore_the_option_raises(saved, family):
    with pytest.raises(ValueError, match=r"would ignore .*replace_experts"):
        stock(saved(family), family, experts_implementation="turnout")
    with pytest.raises(ValueError, match="would ignore"):
        stock(saved(family), family).set_experts_implementation("turnout")


@pytest.mark.parametrize("family", ["dbrx", "jetmoe", "nllb-moe"])
def test_so_do_other_models_with_experts_of_their_own(family):
    config = transformers.AutoConfig.for_model(family)
    with torch.device("meta"), pytest.raises(ValueError, match="would ignore"):
        transformers.AutoModel.from_config(config, experts_implementation="turnout")


def test_a_model_without_experts_accepts_the_option():
    config = transformers.AutoConfig.for_model("llama", **COMMON)
    model = auto_class("llama").from_config(config, experts_implementation="turnout")
    assert logits(model).isfinite().all()
