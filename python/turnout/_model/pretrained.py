"""`from_pretrained` and its options. It imports transformers, which is slow, only when called."""

from __future__ import annotations

import logging
import os
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from turnout._base.arguments import choose
from turnout._base.collector import paused_gc
from turnout._base.devices import default_device, usable_device
from turnout._base.terminal import escape
from turnout._checkpoint import require_transformers
from turnout._parallel.exchange import check_group
from turnout._weights.formats import FLOAT_FORMATS

log = logging.getLogger("turnout")

# Options of transformers that ask for what this loader always does.
_ALWAYS = ("low_cpu_mem_usage", "weights_only", "trust_remote_code")


def _take(options: dict[str, Any], name: str, other_name: str) -> Any:
    value, other = options.pop(name, None), options.pop(other_name, None)
    return other if value is None else value


def _take_device(options: dict[str, Any], offloads: bool) -> tuple[torch.device, bool]:
    """Also whether the CPU may take its place."""
    device = _take(options, "device", "device_map")
    if isinstance(device, dict):
        if len(places := set(device.values())) != 1:
            raise ValueError(
                f"device_map is {device}; a model loads on one device, so name one, and pass "
                'offload_experts="auto" if it is too large for a GPU'
            )
        (device,) = places
    if offloads and device in (None, "auto"):
        return usable_device("cuda"), False
    if device == "auto":
        return default_device(), True
    return usable_device("cpu" if device is None else device), False


def _take_dtype(options: dict[str, Any]) -> torch.dtype | None:
    dtype = _take(options, "dtype", "torch_dtype")
    if dtype in (None, "auto"):
        return None
    return choose("dtype", str(dtype).removeprefix("torch."), FLOAT_FORMATS)


def _take_group(options: dict[str, Any]) -> dist.ProcessGroup | None:
    """`expert_parallel=True` starts the default group under torchrun, if nobody has."""
    choice = options.pop("expert_parallel", None)
    if choice is None or choice is False:
        return None
    if choice is not True:
        if not isinstance(choice, dist.ProcessGroup):
            raise TypeError(f"expert_parallel is {choice!r}; pass a bool, a ProcessGroup or None")
        return choice
    if dist.is_available() and dist.is_torchelastic_launched() and not dist.is_initialized():
        device = str(options.get("device", options.get("device_map")))
        on_gpu = device not in ("None", "cpu") and torch.cuda.is_available()
        if on_gpu:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo")
    return check_group(None)


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    quantize: str | None = None,
    compute: str | None = "auto",
    *,
    quantize_dense: str | None = None,
    fuse: bool = True,
    compile: bool = False,
    offload_experts: float | str | None = None,
    expert_cache: bool = True,
    **options: Any,
) -> Any:
    """A transformers model whose experts and quantized dense layers run on Turnout, still packed.

    `quantize` is a format for the experts that the checkpoint has in floating point, and
    `quantize_dense` one for its attention, shared experts, dense MLPs and head. A head that is tied
    to the embedding always gets int8. `compute` is "auto", None, "int8", "int8_group" or "fp8".
    `options` are `device` and those of transformers' own `from_pretrained`, such as `dtype`,
    `revision`, `gguf_file`, `attn_implementation` and config fields. The name may be a GGUF file's.
    A PEFT adapter in the folder is applied.

    With `fuse`, MoE blocks, norms and attention run in few kernels, and on a GPU `generate` decodes
    in a CUDA graph. `compile` adds `torch.compile` of one decoder layer there, reused by all.

    `offload_experts` runs a model that is larger than its GPU. It is the share of the experts that
    the CPU runs, from 0 to 1, or "auto" to fill the GPU. The GPU's share is a cache that follows
    use. Without `expert_cache` it is whole layers, and results repeat bit for bit.

    Every process loads the whole model, unless `expert_parallel` is True, for the default process
    group, or another group. Then each rank loads its share of the experts, and the ranks check that
    they hold the same model.
    """
    require_transformers()
    with paused_gc():
        from turnout._generation.fusing import fuse as fuse_model
        from turnout._model.adapter_files import open_with_adapter
        from turnout._model.load import (
            Loader,
            auto_device,
            check_formats,
            describe,
            open_checkpoint,
        )
        from turnout._model.offloading import check_offloading, load_offloaded
        from turnout._model.sharding import load_shares

    check_formats(quantize, compute, quantize_dense)
    if compile and not fuse:
        raise ValueError("compile is True, but fuse is False; only a fused model is compiled")
    options = {key: value for key, value in options.items() if key not in _ALWAYS}
    name = "experts_implementation"
    choose(name, options.pop(name, "turnout"), {"turnout": None})
    group = _take_group(options)
    offloads = offload_experts is not None
    if offloads and (compile or group):
        other = "compile" if compile else "expert_parallel"
        raise ValueError(
            f"offload_experts is {offload_experts!r}, which excludes {other}; drop one"
        )
    device, is_auto = _take_device(options, offloads)
    check_offloading(offload_experts, expert_cache, device)
    dtype = _take_dtype(options)
    if compile and device.type != "cuda":
        raise ValueError(f'compile is True, but device is {device}; it is for device="cuda"')
    generation_config = options.pop("generation_config", None)
    with paused_gc():
        opener = partial(open_checkpoint, device=device, dtype=dtype)
        checkpoint, apply_adapter = open_with_adapter(opener, name_or_folder, options)
    if is_auto and not compile:
        device = auto_device(checkpoint, device)
    loader = Loader(checkpoint, device, quantize, compute, quantize_dense, offloads)
    load_weights = None
    if group:
        load_weights = partial(
            load_shares, checkpoint, group, loader.load_others, loader.pack_experts
        )
    elif offload_experts is not None:
        load_weights = partial(load_offloaded, loader, offload_experts, expert_cache, log.info)
    model = loader.fill(generation_config, load_weights)
    log.info("%s on %s: %s", escape(str(name_or_folder)), device, describe(model))
    if fuse:
        log.info("%s", fuse_model(model, compile))
    apply_adapter(model)
    return model
