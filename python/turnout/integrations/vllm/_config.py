"""The config of a model whose routed experts are Turnout's, and what it refuses.

Importing this installs the hooks. A process does so only when it is given the flag or unpickles
such a config, as every worker does. The hooks pass any other model on to vLLM.
"""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.weight_utils import get_quant_config
from vllm.platforms import current_platform
from vllm.transformers_utils import repo_utils
from vllm.transformers_utils.config import get_safetensors_params_metadata

from turnout import _native
from turnout._checkpoint import CheckpointError, methods
from turnout._checkpoint.files import read_json
from turnout._checkpoint.projection import Projection, Stored
from turnout.integrations.vllm._declared import declared_format
from turnout.integrations.vllm._loading import EXPERT, load_with_turnout
from turnout.integrations.vllm._reading import Source


def refuse(feature: str, remedy: str) -> NoReturn:
    raise ValueError(
        f"--quantization turnout does not support {feature}; {remedy}, or serve without "
        "--quantization turnout"
    )


class Mxfp4:
    """Experts in MXFP4, one matrix each, beside dense layers in some other format."""

    def read(self, stored: Stored) -> Projection:
        codes = "weight_packed" if stored.has("weight_packed") else "weight"
        return Projection(stored.fp4("mxfp4", codes, "weight_scale"))


_UNQUANTIZED_TYPES = ("BF16", "F16", "F32", "F64", "I64", "BOOL")
# vLLM lacks some of their variants, such as act-order, GPTQ's zero points, and 2 or 3 bits.
_PARTLY_READ_METHODS = ("gptq", "compressed-tensors", "auto-round", "quark")


class TurnoutModelConfig(ModelConfig):
    """Its fields have the values that they would have without the flag."""

    def __post_init__(self, *args: Any, **kwargs: Any) -> None:
        super().__post_init__(*args, **kwargs)
        folder = self._folder()
        fields = dict(self.model_arch_config.quantization_config or {})
        self.turnout_source = source = self._source(folder, fields)
        own_type = getattr(self.hf_text_config, "dtype", None) or self.dtype
        self.turnout_declared = declared_format(source.method_name, source.method, fields, own_type)
        if source.method_name and self.model_arch_config.quantization_config is None:
            self._adopt_separate_file(folder, source.method_name)
        if source.method_name == "bitsandbytes":
            raise CheckpointError(
                f"{self.model} is in bitsandbytes' format, which vLLM does not read; load it with "
                "turnout.from_pretrained"
            )
        is_gptqmodel_fp8 = isinstance(source.method, methods.Fp8) and source.method.divides
        if is_gptqmodel_fp8 or source.method_name in _PARTLY_READ_METHODS:
            self._check_dense_layers(is_gptqmodel_fp8)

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

    def _source(self, folder: Path, fields: dict[str, Any]) -> Source:
        """Changes `fields` to what the reader knows."""
        name = fields.get("quant_method", "")
        # vLLM gives some methods names of its own, which the reader does not know.
        if self.quantization == "deepseek_v4_fp8":
            if getattr(self.hf_config, "expert_dtype", "fp4") != "fp4":
                fields["quant_method"] = "fp8"
            elif str(fields.get("moe_quant_algo")).upper() == "NVFP4":
                fields.clear()
                fields |= {"quant_method": "modelopt", "quant_algo": "NVFP4"}
            else:
                return Source(folder, "mxfp4", Mxfp4())
        elif name in ("mxfp4", "gpt_oss_mxfp4") or fields.get("store_dtype") == "mxfp4":
            return Source(folder, "mxfp4", Mxfp4())
        elif name.startswith("modelopt"):
            fields |= fields.get("quantization", {}) | {"quant_method": "modelopt"}
        return Source(folder, *methods.find_method(folder, fields))

    def _adopt_separate_file(self, folder: Path, method_name: str) -> None:
        """vLLM reads such a file only if `--quantization` names its method, as now it cannot."""
        name = next(name for name in methods.CONFIG_FILES if (folder / name).exists())
        fields = read_json(folder / name) | {"quant_method": method_name}
        self.hf_config.quantization_config = fields
        self.model_arch_config = self.get_model_arch_config()
        self._verify_quantization()

    def _check_dense_layers(self, has_divisors: bool) -> None:
        """vLLM need not know a format if only the routed experts have it."""
        table = get_safetensors_params_metadata(self.model, revision=self.revision)
        table.pop("__metadata__", None)
        others = [name for name in table if not EXPERT.search(name)]
        quantized = [name for name in others if table[name]["dtype"] not in _UNQUANTIZED_TYPES]
        self.turnout_source.only_experts = bool(table) and not quantized
        try:
            if has_divisors:
                raise ValueError("it would multiply by scales that divide")
            get_quant_config(self, LoadConfig())
        except (ValueError, AssertionError) as error:
            quantized += [name for name in others if name.endswith(("k_scale", "v_scale"))]
            if quantized or not table:
                raise CheckpointError(
                    f"{self.model}: {quantized[0] if quantized else 'each dense layer'} is left to "
                    f"vLLM, which refuses the format ({error}); use another checkpoint, or load "
                    "this one with turnout.from_pretrained"
                ) from error
            self.quantization = None


# These hand whole tensors to the model's loaders. The others fill in parameters of vLLM's shapes.
_LOAD_FORMATS = (
    *("auto", "hf", "safetensors", "pt", "npcache", "mistral"),
    *("fastsafetensors", "instanttensor", "runai_streamer", "dummy"),
)
_WEIGHT_TRANSFERS = ("nccl", "ipc")
# Those that leave the experts to any kernel. The others bring their own, or are for AMD's GPUs.
_ALL2ALL_BACKENDS = (
    *("allgather_reducescatter", "alltoall_batched", "nixl_ep", "mooncake_ep"),
    *("deepep_high_throughput", "deepep_low_latency", "deepep_v2"),
    *("flashinfer_all2allv", "flashinfer_nvlink_two_sided", "flashinfer_nvlink_one_sided"),
)


def _unsupported(config: Any, model: Any) -> Iterator[tuple[str, str]]:
    capability, parallel = current_platform.get_device_capability(), config.parallel_config
    method, load_format = model.turnout_source.method_name, config.load_config.load_format
    if capability is not None and tuple(capability) < (8, 0):
        gpu = f"a GPU of compute capability {capability.major}.{capability.minor}"
        yield gpu, "use one of 8.0 or later (Ampere or newer)"
    if model.dtype not in (torch.bfloat16, torch.float16):
        yield f"--dtype {str(model.dtype).removeprefix('torch.')}", "use bfloat16 or float16"
    if model.hf_config.model_type == "gpt_oss" and method not in (None, "mxfp4"):
        yield f"gpt-oss in {method}", "use a checkpoint in mxfp4 or in 16 bits"
    if load_format not in _LOAD_FORMATS:
        yield f"--load-format {load_format}", "use --load-format auto"
    if load_format == "dummy" and model.turnout_declared is None:
        reason = (
            f"--load-format dummy for this {method} config, which leaves the experts' layout open"
        )
        yield reason, "use --load-format auto"
    is_used = parallel.use_all2all or parallel.all2all_backend == "passthrough"
    if is_used and parallel.all2all_backend not in _ALL2ALL_BACKENDS:
        yield f"--all2all-backend {parallel.all2all_backend}", "use allgather_reducescatter"
    transfer, online = config.weight_transfer_config, model.quantization_config
    if transfer is not None and transfer.backend not in _WEIGHT_TRANSFERS:
        yield f"the weight transfer backend {transfer.backend}", "use nccl or ipc"
    for option, is_given in (
        ("--enable-lora", config.lora_config),
        ("--offload-group-size", config.offload_config.prefetch.offload_group_size),
        ("--enable-elastic-ep", parallel.enable_elastic_ep),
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
    return load_with_turnout(load, loader, vllm_config, model_config)


VllmConfig.__post_init__, BaseModelLoader.load_model = _check_and_initialize, _load
