"""vLLM builds and loads whole models with the plugin, and their layers are checked one by one."""

import re
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.checks import TIGHT, assert_rows_close
from support.layers import Layer

import turnout
from turnout import _reference

pytest.importorskip("transformers", reason="the checkpoints are written with transformers")
from kit import folders, formats, models

from turnout._checkpoint.encoding import Scheme, encode

LAYOUTS = {"one": (1, False), "tensor": (2, False), "experts": (2, True)}
TRACED = ("awq", "gptq4-v2-act-order", "static-fp8")


def written_by_turnout(format, symmetric=True):
    def convert(stem, weight):
        quantized = turnout.quantize(weight, format, symmetric=symmetric)
        return encode(quantized), quantized.dequantize()

    return Scheme(format, 128 if format == "int4" else 0, symmetric).config([]), convert


def without_attention(quantization, convert):
    return quantization, lambda stem, w: None if "self_attn" in stem else convert(stem, w)


FORMATS = formats.FORMATS | {
    "compressed-int4": written_by_turnout("int4"),
    "compressed-int4-zeros": written_by_turnout("int4", symmetric=False),
    **{f"compressed-{f}": written_by_turnout(f) for f in ("int8", "fp8", "fp8_block", "mxfp4")},
    "skipped-attention": without_attention(*formats.awq()),
    "bfloat16": (None, lambda stem, weight: None),
}


@pytest.fixture(scope="module")
def root(ranks, tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    # Four heads of 48, and 320 inner channels: every equal cut falls inside a group.
    sizes = {"head_dim": 48, "moe_intermediate_size": 320, "num_experts": 5}
    model = models.tiny_model("qwen3_moe", attention_bias=True, **sizes)
    for block in model.model.layers:
        block.self_attn.o_proj.bias = None  # vLLM's model has none there.
    model.bfloat16().save_pretrained(root)
    for name, (quantization, convert) in FORMATS.items():
        config, tensors, floats = folders.quantized(root, quantization, convert)
        folders.write(root / name, {k: v for k, v in config.items() if v is not None}, tensors, 3)
        torch.save(floats, root / f"{name}.pt")
    return root


def configure(folder, quantization="turnout", size=1, by_experts=False):
    from vllm.engine.arg_utils import EngineArgs

    return EngineArgs(
        model=str(folder),
        quantization=quantization,
        dtype="bfloat16",
        tensor_parallel_size=size,
        enable_expert_parallel=by_experts,
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=64,
    ).create_engine_config()


@contextmanager
def loaded(folder, by_experts=False):
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    size, rank = dist.get_world_size(), dist.get_rank()
    config = configure(folder, "turnout", size, by_experts)
    with set_current_vllm_config(config), torch.no_grad():
        distributed.init_distributed_environment(size, rank, local_rank=rank, backend="gloo")
        distributed.initialize_model_parallel(size)
        try:
            yield get_model(vllm_config=config)
        finally:
            distributed.destroy_model_parallel()
            distributed.parallel_state._WORLD = None


def summed(y):
    y = y.float()
    dist.all_reduce(y)
    return y


def tolerance_of(module):
    """Twice a layer's own where nothing is quantized: each rank rounds its part too."""
    kinds = {getattr(getattr(m, "packed", None), "compute", None) for m in module.modules()}
    for each in module.modules():
        kinds |= {layout.compute for layout in getattr(each, "_layouts", {}).values()}
    return _reference.ROW_TOLERANCE["int8"] if "int8" in kinds else 2 * TIGHT


def check_experts(runner, layer):
    experts = runner.routed_experts
    assert type(experts.quant_method).__name__ == "TurnoutMoEMethod"
    x, ids, weights = layer.inputs(12)
    ids[1], ids[2, 0], ids[3, 1], weights[1] = -1, -1, layer.experts, torch.nan
    y = experts.quant_method.apply(experts, x, weights, ids, None, None)
    assert_rows_close(summed(y), layer.reference()(x, ids, weights), tolerance_of(experts))
    assert not experts.forward_modular(x, weights, torch.full_like(ids, -1)).any()


def stacked(floats, stem, count):
    return {
        role: torch.stack([floats[f"{stem}.{e}.{role}_proj.weight"] for e in range(count)])
        for role in ("gate", "up", "down")
    }


def check_attention(attention, floats, stem, rank, size, traces):
    def product(name, x):
        return x.double() @ floats[f"{stem}.{name}.weight"].double().T + floats.get(
            f"{stem}.{name}.bias", 0
        )

    x, heads = torch.randn(5, 128).bfloat16(), min(size, 2)
    parts = [product("q_proj", x).chunk(size, 1)[rank]]
    parts += [product(n, x).chunk(heads, 1)[rank * heads // size] for n in ("k_proj", "v_proj")]
    layer = attention.qkv_proj
    assert_rows_close(layer(x)[0], torch.cat(parts, 1), tolerance_of(layer))
    if traces:  # As vLLM does with the model around its dense layers.
        torch.compiler.reset()
        traced = torch.compile(layer.quant_method.apply, backend="eager", fullgraph=True)
        assert torch.equal(traced(layer, x), layer.quant_method.apply(layer, x))

    x, layer = torch.randn(5, 192).bfloat16(), attention.o_proj
    y = layer.quant_method.apply(layer, x.chunk(size, 1)[rank])
    assert_rows_close(summed(y), product("o_proj", x), tolerance_of(layer))


def serves(rank, size, root, name, by_experts):
    floats = torch.load(root / f"{name}.pt")
    with loaded(root / name, by_experts) as model:
        for index, block in enumerate(model.model.layers):
            stem, experts = f"model.layers.{index}", block.mlp.experts.routed_experts
            assert (experts.expert_map is not None) == by_experts
            check_experts(block.mlp.experts, Layer(**stacked(floats, f"{stem}.mlp.experts", 5)))
            is_plain = name in ("bfloat16", "skipped-attention")
            assert hasattr(block.self_attn.qkv_proj, "turnout") != is_plain
            traces = (size, index) == (1, 0) and name in TRACED
            check_attention(block.self_attn, floats, f"{stem}.self_attn", rank, size, traces)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layers_match_the_dequantized_checkpoint(ranks, root, name, layout):
    size, by_experts = LAYOUTS[layout]
    ranks.run(size, serves, root, name, by_experts)


@pytest.mark.parametrize("name", ["gptq4-partial-group", "gptq4-v2-act-order"])
def test_more_ranks_than_groups_or_key_heads(ranks, root, name):
    ranks.run(4, serves, root, name, False)


def serves_deepseek(rank, size, folder, floats):
    from vllm.config import get_current_vllm_config
    from vllm.forward_context import set_forward_context

    floats, stem = torch.load(floats), "model.layers.1"
    with loaded(folder) as model:
        block, x = model.model.layers[1], torch.randn(6, 128).bfloat16()
        # 96 and 48 outputs, so that each ends inside a block of scales.
        names = "q_a_proj", "kv_a_proj_with_mqa"
        weight = torch.cat([floats[f"{stem}.self_attn.{name}.weight"] for name in names])
        assert_rows_close(block.self_attn.fused_qkv_a_proj(x)[0], x.float() @ weight.T, TIGHT)

        # The whole block: vLLM's router, our routed and shared experts, and vLLM's sum over ranks.
        with set_forward_context(None, get_current_vllm_config()):
            y = block.mlp(x)
        stock = turnout.from_pretrained(folder, compute=None, dtype="float32")
        assert_rows_close(y, stock.model.layers[1].mlp(x.float()[None])[0], 2 * TIGHT)


@pytest.mark.parametrize("size", [1, 2])
def test_deepseek_with_its_shared_expert(ranks, tmp_path, size):
    sizes = {"moe_intermediate_size": 384, "q_lora_rank": 96, "routed_scaling_factor": 2.5}
    model = models.tiny_model(
        "deepseek_v3", topk_method="noaux_tc", scoring_func="sigmoid", **sizes
    )
    model.bfloat16().save_pretrained(tmp_path)
    with mock.patch.object(folders, "PROJECTION", re.compile(r"(.*_proj(_with_mqa)?)\.weight")):
        config, tensors, floats = folders.quantized(tmp_path, *formats.block_fp8())
    torch.save(floats, tmp_path / "floats.pt")
    folder = folders.write(tmp_path / "fp8", config, tensors)
    ranks.run(size, serves_deepseek, folder, tmp_path / "floats.pt")


def only_when_asked(rank, size, root):
    from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS

    assert configure(root / "bfloat16", None).quant_config is None
    assert "turnout" in QUANTIZATION_METHODS  # Through the entry point: no test registers it.
    assert configure(root / "compressed-int8", None).quant_config.get_name() == "compressed-tensors"


def test_the_plugin_is_found_and_does_nothing_unasked(ranks, root):
    ranks.run(1, only_when_asked, root)


def refuses(rank, size, folder, message):
    with pytest.raises(turnout.CheckpointError, match=message), loaded(folder):
        pass


@pytest.mark.parametrize("victim", ["mlp.experts.4.up_proj.scales", "self_attn.k_proj.qzeros"])
def test_a_missing_tensor_is_named(ranks, root, tmp_path, victim):
    config, tensors = folders.read(root / "awq")
    del tensors[f"model.layers.1.{victim}"]
    ranks.run(1, refuses, folders.write(tmp_path, config, tensors), f"{victim} is missing")


def serves_gpt_oss(rank, size, folder, parts, by_experts):
    with loaded(folder, by_experts) as model:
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
