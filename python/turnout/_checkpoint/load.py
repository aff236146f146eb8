"""Fills a model from its checkpoint, one tensor or one expert at a time."""

from __future__ import annotations

import copy
import logging
import os
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from turnout._arguments import FLOAT_TYPES, check_device, choose
from turnout._checkpoint import CheckpointError
from turnout._checkpoint.checkpoint import Checkpoint
from turnout._checkpoint.files import NOT_FINITE, is_finite, read_json
from turnout._formats import FORMATS
from turnout._module import PackedModule
from turnout._parallel.loading import load_shares, take_group
from turnout._quantize import quantize
from turnout._quantized import QuantizedWeight
from turnout._spec import FLOAT_FORMATS
from turnout.integrations._modules import RoutedExperts
from turnout.integrations._packing import pack_experts, pack_linear
from turnout.integrations._projection import Projection
from turnout.integrations._sites import Expert, Site
from turnout.integrations.transformers import _mark_packed

log = logging.getLogger("turnout")

# Options of transformers that ask for what this loader always does.
_ALWAYS = ("low_cpu_mem_usage", "use_safetensors", "weights_only", "trust_remote_code")


def _compute_types(weight: QuantizedWeight) -> tuple[str, ...]:
    if weight.format == "int8":
        return () if weight.group_size or weight.zeros is not None else ("int8",)
    return {"int4": ("int8", "fp8"), "fp8": ("fp8",), "fp8_block": ("fp8",)}.get(weight.format, ())


def with_compute(
    name: str, projection: Projection, compute: str | None, device: torch.device, dtype: torch.dtype
) -> Projection:
    """Settles "auto", and gives a float weight the model's type."""
    weight, declared = projection.weight, projection.compute
    if isinstance(weight, Tensor):
        return Projection(weight.to(dtype), projection.bias)
    possible = _compute_types(weight)
    if compute == "auto":
        compute = "int8" if device.type == "cpu" else declared
        compute = compute if compute in possible else None
    elif compute is not None and compute not in possible:
        raise ValueError(
            f"compute is {compute!r}, but {name} is {weight!r}; use one of "
            f"{', '.join(map(repr, ('auto', None, *possible)))}"
        )
    keeps_scale = compute == declared and weight.format != "fp8_block"
    scale = projection.input_scale if keeps_scale else None
    return Projection(weight, projection.bias, projection.order, compute, scale)


@dataclass
class _Loader:
    checkpoint: Checkpoint
    device: torch.device
    format: str | None
    compute: str | None

    def _with_compute(self, name: str, projection: Projection) -> Projection:
        return with_compute(name, projection, self.compute, self.device, self.checkpoint.dtype)

    def _expert(self, site: Site, index: int) -> Expert:
        expert = self.checkpoint.read_expert(site, index)
        for role, projection in expert.items():
            if self.format and isinstance(projection.weight, Tensor):
                weight = projection.weight.to(self.device)
                if not is_finite(weight):
                    name = self.checkpoint.expert_name(site, index, role)
                    self.checkpoint.tensors.fail(name, NOT_FINITE)
                projection.weight = quantize(weight, self.format)
            expert[role] = self._with_compute(site.path, projection)
        return expert

    def pack_experts(self, site: Site, ids: range) -> RoutedExperts:
        return pack_experts(site, lambda index: self._expert(site, index), ids, self.device)

    def _set(self, key: str, value: Tensor) -> None:
        path, _, leaf = key.rpartition(".")
        owner = self.checkpoint.model.get_submodule(path)
        if leaf in owner._parameters and not isinstance(value, nn.Parameter):
            value = nn.Parameter(value, requires_grad=False)
        setattr(owner, leaf, value)

    def load_others(self) -> None:
        checkpoint, model = self.checkpoint, self.checkpoint.model
        wide = list(model._get_dtype_plan(checkpoint.dtype))
        linears, ties = {}, {}
        for key, like in checkpoint.others.items():
            if not checkpoint.has(key) and (source := checkpoint.tied_to(key)):
                ties[key] = source
                continue
            value, path = checkpoint.read_other(key), key.rpartition(".")[0]
            if isinstance(value, Projection):
                if type(model.get_submodule(path)) is nn.Linear:
                    linears[path] = pack_linear(
                        self._with_compute(path, value), checkpoint.dtype, self.device
                    )
                    continue
                value = value.dequantize()  # A router, whose module reads the weight itself.
            is_wide = any(re.search(pattern.replace("*", ".*"), key) for pattern in wide)
            self._set(key, value.to(self.device, torch.float32 if is_wide else like.dtype))
        for key, source in ties.items():
            if (weight := model.get_parameter_or_buffer(source)).is_meta:
                checkpoint.tensors.fail(key, f"is missing, and cannot share the quantized {source}")
            self._set(key, weight)
        for path, linear in linears.items():
            if (bias := model.get_submodule(path).bias) is not None:
                linear._add_tensor("bias", bias[None], self.device)
            model.set_submodule(path, linear)
        for key, buffer in list(model.named_non_persistent_buffers()):
            self._set(key, buffer.to(self.device))


def _take_device(options: dict[str, Any]) -> torch.device:
    device = options.pop("device_map", None)
    device = options.pop("device", device)
    if isinstance(device, dict):
        if len(places := set(device.values())) != 1:
            raise ValueError(f"device_map is {device}; a model loads on one device, so name one")
        (device,) = places
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return check_device("cpu" if device is None else device)


def _take_dtype(options: dict[str, Any]) -> torch.dtype | None:
    dtype = options.pop("torch_dtype", None)
    dtype = options.pop("dtype", dtype)
    if dtype in (None, "auto"):
        return None
    return choose("dtype", str(dtype).removeprefix("torch."), FLOAT_FORMATS)


def _generation_config(checkpoint: Checkpoint) -> Any:
    file = checkpoint.folder / "generation_config.json"
    if not file.exists():
        return checkpoint.model.generation_config
    fields = read_json(file)
    try:
        return transformers.GenerationConfig.from_dict(fields)
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"{file} is not valid: {error}") from error


def describe(model: nn.Module) -> str:
    """The formats and compute types in use, with the bytes in each."""
    sizes: Counter[str] = Counter()
    for module in model.modules():
        if isinstance(module, PackedModule):
            for buffer, layout in module._layouts.items():
                inputs = layout.compute or "unquantized"
                kind = f"{layout.specs[0].format} weights with {inputs} activations"
                sizes[kind] += module.get_buffer(buffer).nbytes
    parts = [f"{size / 1e6:,.1f} MB of {kind}" for kind, size in sizes.most_common()]
    return "; ".join(parts) or "no experts and no quantized layers, so nothing runs on Turnout"


@torch.inference_mode(False)
def load(
    name: str | os.PathLike[str], format: str | None, compute: str | None, options: dict[str, Any]
) -> Any:
    choose("quantize", format, dict.fromkeys((None, *FORMATS)))
    choose("compute", compute, dict.fromkeys(("auto", None, "int8", "fp8")))
    options = {key: value for key, value in options.items() if key not in _ALWAYS}
    choose(
        "experts_implementation", options.pop("experts_implementation", "turnout"), {"turnout": 0}
    )
    group = take_group(options)
    device, dtype = _take_device(options), _take_dtype(options)
    generation_config = options.pop("generation_config", None)
    options["config"] = copy.deepcopy(options.get("config"))
    types = FLOAT_TYPES if device.type == "cpu" else FLOAT_TYPES[1:]
    checkpoint = Checkpoint(name, types, dtype=dtype, **options)
    model = checkpoint.model
    if format and not checkpoint.sites:
        raise ValueError(
            f"quantize is {format!r}, but {type(model).__name__} has no experts; leave it out"
        )

    loader = _Loader(checkpoint, device, format, compute)
    if group is None:
        loader.load_others()
        for site in checkpoint.sites:
            site.install(model, loader.pack_experts(site, range(site.count)))
    else:
        load_shares(checkpoint, group, loader.load_others, loader.pack_experts)
    checkpoint.check_all_used()

    if model.can_generate():
        model.generation_config = generation_config or _generation_config(checkpoint)
    _mark_packed(model)
    log.info("%s on %s: %s", name, device, describe(model))
    return model.eval()
