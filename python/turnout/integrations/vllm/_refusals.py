"""What the plugin cannot do, each refused by name before anything is loaded or changed."""

from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn
from vllm.model_executor.model_loader.reload.types import WeightReloadValidator
from vllm.platforms import current_platform

# These hand the checkpoint's tensors to the model. The others fill in parameters of vLLM's shapes.
_LOAD_FORMATS = (
    *("auto", "hf", "safetensors", "pt", "npcache", "mistral"),
    *("fastsafetensors", "instanttensor", "runai_streamer"),
)


def refuse(feature: str, remedy: str) -> NoReturn:
    raise ValueError(
        f"--quantization turnout does not support {feature}; {remedy}, or serve without "
        "--quantization turnout"
    )


def _unsupported(config: Any, model: Any) -> Iterator[tuple[str, str]]:
    capability, parallel = current_platform.get_device_capability(), config.parallel_config
    if capability is not None and tuple(capability) != (9, 0):
        gpu = f"a GPU of compute capability {capability.major}.{capability.minor}"
        yield gpu, "use a Hopper GPU (H100, H200)"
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


def check(config: Any, model_config: Any) -> None:
    for feature, remedy in _unsupported(config, model_config):
        refuse(feature, remedy)


def refuse_reload(*_: Any, **__: Any) -> NoReturn:
    refuse("reloading weights", "start vLLM again with the new checkpoint")


class NoReload(nn.Module, WeightReloadValidator):
    """`reload_weights` asks each such module of a model before it changes anything."""

    def validate_weight_reload(self) -> None:
        refuse_reload()
