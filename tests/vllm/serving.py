"""Runs vLLM's real config and loader in a rank's process, on its CPU platform.

vLLM's wheel has no CPU kernels. So its dense methods get kernels that only hold their weights, or
that are written in torch, and where vLLM runs alone its experts' tensors are thrown away.
"""

import functools
import gc
import re
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from support.checks import TIGHT, assert_rows_close, assert_same_bits
from support.layers import Layer

import turnout
from turnout import _reference


def _idle(kernel, **methods):
    return type(
        kernel.__name__,
        (kernel,),
        {
            "is_supported": classmethod(lambda *_, **__: (True, None)),
            "can_implement": classmethod(lambda *_: (True, None)),
            "process_weights_after_loading": lambda *_: None,
            **methods,
        },
    )


def _int8_product(kernel, layer, x, bias=None):
    assert x.is_floating_point(), "vLLM's INT8 kernels quantize their input themselves"
    static = getattr(layer, "input_scale", None)
    scale = x.float().abs().amax(-1, keepdim=True) / 127 if static is None else static.max()
    codes = (x.float() / scale).round().clamp(-128, 127)
    return ((codes * scale) @ (layer.weight * layer.weight_scale).T).to(x.dtype)


def _static_fp8_quant(output, x, scale, *_):
    output.copy_((x.float() / scale).clamp(-448, 448))


@functools.cache
def _prepare():
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers import utils
    from vllm.model_executor.layers.fused_moe import config
    from vllm.model_executor.layers.quantization import auto_gptq
    from vllm.model_executor.models import registry
    from vllm.platforms import PlatformEnum

    # On a GPU, a linear layer keeps its weight and multiplies by what it holds then.
    utils.dispatch_cpu_unquantized_gemm = lambda layer, **_: vars(layer).update(
        cpu_linear=torch.nn.functional.linear
    )
    gc.freeze()  # vLLM collects twice for each load, and would walk all its modules.
    # vLLM would import itself anew in another process for each architecture.
    registry._run_in_subprocess = lambda function: function()
    torch.ops._C.static_scaled_fp8_quant = _static_fp8_quant
    # Only a GPU gets 8-bit GPTQ, and experts without a gate.
    auto_gptq.verify_marlin_supported = lambda **_: None
    config.current_platform = mock.Mock(wraps=config.current_platform, is_xpu=lambda: True)
    for table, kernel in (
        (linear._POSSIBLE_KERNELS, _idle(linear.CPUWNA16LinearKernel)),
        (linear._POSSIBLE_FP8_KERNELS, linear.PerTensorTorchFP8ScaledMMLinearKernel),
        (linear._POSSIBLE_FP8_BLOCK_KERNELS, _idle(linear.TritonFp8BlockScaledMMKernel)),
        (linear._POSSIBLE_NVFP4_KERNELS, _idle(linear.MarlinNvFp4LinearKernel)),
        (linear._POSSIBLE_MXFP4_KERNELS, _idle(linear.MarlinMxFp4LinearKernel)),
        (
            linear._POSSIBLE_INT8_KERNELS,
            _idle(linear.CutlassInt8ScaledMMLinearKernel, apply_weights=_int8_product),
        ),
    ):
        table[PlatformEnum.CPU] = [kernel]
    linear._POSSIBLE_FP8_KERNELS[PlatformEnum.CPU].append(
        linear.ChannelWiseTorchFP8ScaledMMLinearKernel
    )


def configure(folder, quantization="turnout", **options):
    from vllm.engine.arg_utils import EngineArgs

    _prepare()
    usual = {"dtype": "bfloat16", "max_model_len": 64, "skip_tokenizer_init": True}
    arguments = EngineArgs(
        model=str(folder), quantization=quantization, enforce_eager=True, **usual | options
    )
    return arguments.create_engine_config()


def _discarding_method(layer, prefix, quant_config, moe_config):
    from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

    from turnout.integrations.vllm._reading import SUFFIXES

    class Discard(FusedMoEMethodBase):
        def get_fused_moe_quant_config(self, layer):
            return None

        def create_weights(self, layer, **_):
            for name in (f"{side}_{suffix}" for side in ("w13", "w2") for suffix in SUFFIXES):
                layer.register_parameter(name, torch.nn.Parameter(torch.empty(0)))
                getattr(layer, name).weight_loader = lambda *_, **__: True

    return Discard(moe_config)


@contextmanager
def started(config):
    """Gives a function that loads the model."""
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    size, rank = dist.get_world_size(), dist.get_rank()
    with set_current_vllm_config(config), torch.no_grad():
        with mock.patch.object(config.parallel_config, "data_parallel_size", 1):  # Keeps the group.
            distributed.init_distributed_environment(size, rank, local_rank=rank, backend="gloo")
        distributed.initialize_model_parallel(size // config.parallel_config.data_parallel_size)
        try:
            yield functools.partial(get_model, vllm_config=config)
        finally:
            distributed.destroy_model_parallel()
            distributed.parallel_state._WORLD = None


@contextmanager
def loaded(folder, quantization="turnout", replicas=1, **options):
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    sizes = {"tensor_parallel_size": dist.get_world_size() // replicas}
    config = configure(folder, quantization, data_parallel_size=replicas, **sizes | options)
    config.parallel_config.data_parallel_rank = dist.get_rank() if replicas > 1 else 0
    with started(config) as load, ExitStack() as stack:
        if quantization != "turnout":
            stack.enter_context(
                mock.patch.object(RoutedExperts, "_get_quant_method", _discarding_method)
            )
        yield load()


def is_vllms(name):
    return "routed_experts" not in name and not re.search(r"shared_experts?\b", name)


def _outside_experts(model):
    """The vLLM config's choices, each layer's method, and every parameter."""
    from vllm.config import get_current_vllm_config

    config = get_current_vllm_config()
    choices = {
        "quantization": config.model_config.quantization,
        "config": type(config.quant_config),
        "cache": config.cache_config.cache_dtype,
        "custom ops": config.compilation_config.custom_ops,
    }
    for name, module in model.named_modules():
        if is_vllms(name):
            parts = module, getattr(module, "quant_method", None), getattr(module, "scheme", None)
            choices[name] = [type(part) for part in parts]
    return choices, {k: v for k, v in model.named_parameters() if is_vllms(k)}


@contextmanager
def loaded_as_without_the_flag(folder, **options):
    """The model with the plugin, once all but its experts is found to be as vLLM alone has it."""
    with loaded(folder, None, **options) as model:
        choices, parameters = _outside_experts(model)
    with loaded(folder, **options) as model:
        found_choices, found = _outside_experts(model)
        assert found_choices == choices
        assert found.keys() == parameters.keys()
        for name, parameter in parameters.items():
            assert_same_bits(found[name].data, parameter.data, f"in {name}")
        yield model


def summed(y):
    y = y.float()
    dist.all_reduce(y)
    return y


def _tolerance_of(experts):
    """Twice a layer's own where nothing is quantized: each rank rounds its part too."""
    modules = experts.quant_method.store._experts.modules()
    layouts = [each for m in modules for each in getattr(m, "_layouts", {}).values()]
    rounds = any(layout.compute for layout in layouts)
    return _reference.ROW_TOLERANCE["int8"] if rounds else 2 * TIGHT


def check_experts(runner, layer):
    experts = runner.routed_experts
    assert type(experts.quant_method).__name__ == "TurnoutMoEMethod"
    x, ids, weights = layer.inputs(12)
    ids[1], ids[2, 0], ids[3, -1], weights[1] = -1, -1, layer.experts, torch.nan
    y = experts.quant_method.apply(experts, x, weights, ids, None, None)
    assert_rows_close(summed(y), layer.reference()(x, ids, weights), _tolerance_of(experts))
    assert not experts.forward_modular(x, weights, torch.full_like(ids, -1)).any()


def layer_of(floats, stem, count, names=("gate_proj", "up_proj", "down_proj"), **options):
    roles = ("gate", "up", "down")[-len(names) :]
    stacks = {
        role: torch.stack([floats[f"{stem}.{e}.{name}.weight"] for e in range(count)])
        for role, name in zip(roles, names, strict=True)
    }
    return Layer(**stacks, **options)


DEEPSEEK = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_WIDE = {"moe_intermediate_size": 256}
_CHANGES = {
    "qwen3_moe": _WIDE,
    "qwen3_next": _WIDE | {"shared_expert_intermediate_size": 256},
    "deepseek_v3": _WIDE | DEEPSEEK | {"routed_scaling_factor": 2.5},
    "glm4_moe": _WIDE | {"routed_scaling_factor": 1.5, "head_dim": 64},
    "gpt_oss": {"head_dim": 64},
}


def write_model(folder, family, format=None, chosen=None, seed=0):
    """Writes `model`, and `floats` with its values. Only in FP8 is the shared expert quantized."""
    from kit import folders, models

    from turnout._checkpoint.encode import Scheme, encode

    with mock.patch.object(torch, "manual_seed", lambda _, set=torch.manual_seed: set(seed)):
        model = models.tiny_model(family, **_CHANGES.get(family, {}))
    for name, weight in model.named_parameters():
        if re.search(r"(gate|router)\.weight", name):
            weight.data.normal_(std=0.1)
    model.bfloat16().save_pretrained(folder / "floats")
    pattern = r".*experts?\." if format == "fp8_block" else r".*\.experts\."

    def convert(stem, weight):
        if format is None or not re.match(chosen or pattern, stem):
            return None
        weight = turnout.quantize(weight, format)
        return encode(weight), weight.dequantize()

    scheme = format and Scheme(format, 128 * (format == "int4"), True)
    quantization = scheme and scheme.config(["lm_head", f"re:(?!{pattern})"])
    config, tensors, floats = folders.quantized(folder / "floats", quantization, convert)
    folders.write(folder / "model", {k: v for k, v in config.items() if v is not None}, tensors)
    del config["quantization_config"]
    folders.write(folder / "floats", config, floats)
    return folder


def block_of(model):
    """The second layer's MoE block, in vLLM's model or in transformers'."""
    layer = model.model.layers[1]
    return next(getattr(layer, n) for n in ("mlp", "mixer", "feed_forward") if hasattr(layer, n))


def forward(block, x, **context):
    from vllm.config import get_current_vllm_config
    from vllm.forward_context import set_forward_context

    with set_forward_context(None, get_current_vllm_config(), len(x), **context):
        return block(x.clone())


def check_block(model, folder, tokens=24, **context):
    from kit import models

    x = torch.randn(tokens, 128).bfloat16()
    expected = block_of(models.stock(folder / "floats", dtype=torch.float32))(x.float()[None])
    expected = expected[0] if isinstance(expected, tuple) else expected
    runner = block_of(model).experts
    tolerance = _tolerance_of(runner.routed_experts)
    assert_rows_close(forward(block_of(model), x, **context), expected.view(x.shape), tolerance)
