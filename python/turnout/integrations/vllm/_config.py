"""The config of a model whose routed experts are Turnout's, and the hooks that load such a model.

Importing this installs the hooks. A process does so only when it is given the flag or unpickles
such a config, as every worker does. The hooks pass any other model on to vLLM.
"""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.mamba import mamba_mixer2
from vllm.model_executor.layers.quantization import base_config
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.weight_utils import get_quant_config
from vllm.model_executor.models.utils import WeightsMapper
from vllm.platforms import current_platform
from vllm.transformers_utils import repo_utils
from vllm.transformers_utils.config import get_safetensors_params_metadata

from turnout import _native
from turnout._checkpoint import CheckpointError, methods
from turnout._checkpoint.files import read_json
from turnout.integrations.vllm._moe import Mxfp4, Source, TurnoutMoEMethod, refuse, refuse_reload

_input_dtype = mla_attention._get_kv_b_proj_input_dtype
_dequantize = mla_attention.get_and_maybe_dequant_weights
_mamba_loader = mamba_mixer2.mamba_v2_sharded_weight_loader


def _input_dtype_unless_int8(kv_b_proj: Any, use_fp8_prefill: bool) -> Any:
    """MLA casts a cached context to the weight's type, but the INT8 method takes 16 bits."""
    dtype = _input_dtype(kv_b_proj, use_fp8_prefill)
    return kv_b_proj.params_dtype if dtype == torch.int8 else dtype


def _dequantize_with_unit_scale(layer: Any, *args: Any, **kwargs: Any) -> Any:
    """MLA gets the weights for decoding by multiplying an identity matrix, for most methods.

    A static input scale would round or clip the ones. With a scale of 1 they are exact.
    """
    scale = getattr(layer, "input_scale", None)
    if scale is None:
        return _dequantize(layer, *args, **kwargs)
    calibrated = scale.data
    scale.data = torch.ones_like(calibrated)
    try:
        return _dequantize(layer, *args, **kwargs)
    finally:
        scale.data = calibrated


def _mamba_loader_with_scalars(*args: Any, **kwargs: Any) -> Any:
    """With one group, Mamba cuts every tensor of `in_proj` among the ranks, even a lone scale."""
    cut = _mamba_loader(*args, **kwargs)

    def load(param: Tensor, loaded_weight: Tensor) -> None:
        if loaded_weight.numel() == 1:
            param.data.copy_(loaded_weight.reshape(()))
        else:
            cut(param, loaded_weight)

    return load


@contextmanager
def _patching_dense_layers() -> Iterator[None]:
    """Around a load, patches three faults that vLLM 0.35.0 has with its own 8-bit dense layers.

    Each would make a model that is served with the plugin wrong, or crash it. None changes a layer
    that works without it. The first patch stays afterwards, because requests need it.
    """
    mla_attention._get_kv_b_proj_input_dtype = _input_dtype_unless_int8
    with (
        patch.object(mla_attention, "get_and_maybe_dequant_weights", _dequantize_with_unit_scale),
        patch.object(mamba_mixer2, "mamba_v2_sharded_weight_loader", _mamba_loader_with_scalars),
    ):
        yield


# Those of the reader's methods whose tensors vLLM hands to the plugin.
SERVED_METHODS = ("gptq", "awq", "compressed-tensors", "fp8", "modelopt", "mxfp4")
EXPERT = re.compile(r"\bexperts\.\d+\.")  # In the name of a routed expert's tensor.

_logger = init_logger("vllm.turnout")


def _drop_dense_g_idx() -> Any:
    """vLLM drops every `g_idx`, as its kernels have no act-order. The experts' are needed."""
    return WeightsMapper(
        orig_to_new_regex={re.compile(rf"^(?!.*{EXPERT.pattern}).*\.g_idx$"): None}
    )


def _load_with_turnout(load: Callable[[], Any], loader: Any, source: Source) -> Any:
    """Runs vLLM's loader, with Turnout's method in the routed experts and vLLM's elsewhere."""

    def method(layer: Any, prefix: str, quant_config: Any, moe_config: Any) -> TurnoutMoEMethod:
        return TurnoutMoEMethod(moe_config, source)

    def linear_method(quant_config: Any, layer: Any, prefix: str) -> Any:
        """A list of skipped layers misses those that vLLM names otherwise, as Granite's Mamba.

        vLLM would then cast their 16-bit weights to integers, without an error.
        """
        is_plain = source.only_experts and quant_config.online_quantization_config is None
        if is_plain and not EXPERT.search(prefix):
            return linear.UnquantizedLinearMethod()
        return base_config.resolve_quant_method(quant_config, layer, prefix)

    def on_sleep(level: int) -> None:
        if level == 2:  # It discards the dense weights, and only a reload would bring them back.
            refuse("sleep level 2", "use level 1")
        type(loader).on_sleep(loader, level)

    mapper = staticmethod(_drop_dense_g_idx)
    with (
        _patching_dense_layers(),
        patch.object(RoutedExperts, "_get_quant_method", method),
        patch.object(linear, "resolve_quant_method", linear_method),
        patch.object(base_config.QuantizationConfig, "get_checkpoint_weight_mapper", mapper),
    ):
        model = load()
    if any(isinstance(getattr(m, "quant_method", None), TurnoutMoEMethod) for m in model.modules()):
        model.load_weights, loader.on_sleep = refuse_reload, on_sleep
    else:
        _logger.warning(
            "--quantization turnout has no effect: %s has no routed experts in vLLM's common layer",
            type(model).__name__,
        )
    return model


_UNQUANTIZED_TYPES = ("BF16", "F16", "F32", "F64", "I64", "BOOL")


class TurnoutModelConfig(ModelConfig):
    """Its fields have the values that they would have without the flag."""

    def __post_init__(self, *args: Any, **kwargs: Any) -> None:
        super().__post_init__(*args, **kwargs)
        folder = self._folder()
        self.turnout_source = source = self._source(folder)
        if source.method_name and self.model_arch_config.quantization_config is None:
            self._adopt_separate_file(folder, source.method_name)
        if source.method_name in ("gptq", "compressed-tensors"):
            self._check_dense_layers()

    def compile_factors(self) -> dict[str, Any]:
        """A graph that was compiled around vLLM's experts may assume their padding."""
        return {**super().compile_factors(), "experts": "turnout"}

    def _folder(self) -> Path:
        """Where the reader finds a separate quantization config. A Hub model's is fetched."""
        for name in () if Path(self.model).is_dir() else methods.CONFIG_FILES:
            if repo_utils.file_or_path_exists(self.model, name, self.revision):
                repo_utils.get_hf_file_bytes(name, self.model, self.revision)
                path = repo_utils.try_get_local_file(self.model, name, self.revision)
                if isinstance(path, Path):
                    return path.parent
        return Path(self.model)

    def _source(self, folder: Path) -> Source:
        fields = dict(self.model_arch_config.quantization_config or {})
        name = fields.get("quant_method", "")
        # vLLM gives some methods names of its own, which the reader does not know.
        if self.quantization == "deepseek_v4_fp8":
            if getattr(self.hf_config, "expert_dtype", "fp4") != "fp4":
                fields["quant_method"] = "fp8"
            elif str(fields.get("moe_quant_algo")).upper() == "NVFP4":
                fields = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
            else:
                return Source(folder, "mxfp4", Mxfp4())
        elif name in ("mxfp4", "gpt_oss_mxfp4") or fields.get("store_dtype") == "mxfp4":
            return Source(folder, "mxfp4", Mxfp4())
        elif name.startswith("modelopt"):
            fields |= fields.get("quantization", {}) | {"quant_method": "modelopt"}
        source = Source(folder, *methods.find_method(folder, fields))
        if source.method_name not in (None, *SERVED_METHODS):
            refuse(f"quant_method {source.method_name!r}", f"use {' or '.join(SERVED_METHODS)}")
        return source

    def _adopt_separate_file(self, folder: Path, method_name: str) -> None:
        """vLLM reads such a file only if `--quantization` names its method, as now it cannot."""
        name = next(name for name in methods.CONFIG_FILES if (folder / name).exists())
        fields = read_json(folder / name) | {"quant_method": method_name}
        self.hf_config.quantization_config = fields
        self.model_arch_config = self.get_model_arch_config()
        self._verify_quantization()

    def _check_dense_layers(self) -> None:
        """vLLM has no act-order or GPTQ zero points, and needs none if only experts have them."""
        table = get_safetensors_params_metadata(self.model, revision=self.revision)
        table.pop("__metadata__", None)
        others = [name for name in table if not EXPERT.search(name)]
        quantized = [name for name in others if table[name]["dtype"] not in _UNQUANTIZED_TYPES]
        self.turnout_source.only_experts = bool(table) and not quantized
        try:
            get_quant_config(self, LoadConfig())
        except ValueError as error:
            quantized += [name for name in others if name.endswith(("k_scale", "v_scale"))]
            if quantized or not table:
                raise CheckpointError(
                    f"{self.model}: {quantized[0] if quantized else 'each dense layer'} is left to "
                    f"vLLM, which refuses the format ({error}); use another checkpoint, or load "
                    "this one with turnout.from_pretrained"
                ) from error
            self.quantization = None


# These hand the checkpoint's tensors to the model. The others fill in parameters of vLLM's shapes.
_LOAD_FORMATS = (
    *("auto", "hf", "safetensors", "pt", "npcache", "mistral"),
    *("fastsafetensors", "instanttensor", "runai_streamer"),
)


def _unsupported(config: Any, model: Any) -> Iterator[tuple[str, str]]:
    capability, parallel = current_platform.get_device_capability(), config.parallel_config
    if capability is not None and tuple(capability) < (8, 0):
        gpu = f"a GPU of compute capability {capability.major}.{capability.minor}"
        yield gpu, "use one of 8.0 or later (Ampere or newer)"
    if model.dtype not in (torch.bfloat16, torch.float16):
        yield f"--dtype {str(model.dtype).removeprefix('torch.')}", "use bfloat16 or float16"
    if model.hf_config.model_type == "gpt_oss" and model.turnout_source.method_name != "mxfp4":
        format = model.turnout_source.method_name or "16 bits"
        yield f"gpt-oss in {format}", "use a checkpoint whose quant_method is mxfp4"
    if config.load_config.load_format not in _LOAD_FORMATS:
        yield f"--load-format {config.load_config.load_format}", "use --load-format auto"
    if parallel.use_all2all and parallel.all2all_backend != "allgather_reducescatter":
        yield f"--all2all-backend {parallel.all2all_backend}", "use allgather_reducescatter"
    online, offload = model.quantization_config, config.offload_config
    for option, is_given in (
        ("--enable-eplb", parallel.enable_eplb),
        ("--enable-lora", config.lora_config),
        ("--cpu-offload-gb", offload.uva.cpu_offload_gb),
        ("--offload-group-size", offload.prefetch.offload_group_size),
        ("--weight-transfer-config", config.weight_transfer_config),
        ("--monokernel", config.kernel_config.monokernel),
        ("--quantization-config with moe or targets", online and (online.moe or online.targets)),
    ):
        if is_given:
            yield option, "leave that out"


def check_supported(config: Any, model_config: Any) -> None:
    """Refuses by name what the plugin cannot do, before anything is loaded or changed."""
    for feature, remedy in _unsupported(config, model_config):
        refuse(feature, remedy)


_initialize, _load_model = VllmConfig.__post_init__, BaseModelLoader.load_model


@functools.wraps(_initialize)
def _check_and_initialize(config: Any) -> None:
    if isinstance(config.model_config, TurnoutModelConfig):
        check_supported(config, config.model_config)
    _initialize(config)


@functools.wraps(_load_model)
def _load(loader: Any, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
    """A draft model comes through here too, with a `model_config` of its own."""
    load = functools.partial(_load_model, loader, vllm_config, model_config, prefix)
    if not isinstance(model_config, TurnoutModelConfig):
        return load()
    check_supported(vllm_config, model_config)
    # Only a worker may ask the driver, which also finds a build that has no GPU kernels.
    _native.describe(loader.load_config.device or vllm_config.device_config.device)
    return _load_with_turnout(load, loader, model_config.turnout_source)


VllmConfig.__post_init__, BaseModelLoader.load_model = _check_and_initialize, _load
