"""Fills a model from its checkpoint, one tensor or one expert at a time."""

from __future__ import annotations

import copy
import os
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor, nn
from transformers.utils.logging import tqdm

from turnout._base.arguments import FLOAT_TYPES, choose
from turnout._checkpoint import is_gguf
from turnout._checkpoint.files import NOT_FINITE, is_finite
from turnout._checkpoint.projection import Projection, with_compute
from turnout._layers.moe import PackedModule
from turnout._model import dense, packing, skeleton
from turnout._model.checkpoint import Checkpoint
from turnout._model.sites import Expert, Site, routing_tensors, run_in_float32
from turnout._offload.layer import runs_on
from turnout._weights.packed import layout_of
from turnout._weights.quantized import (
    as_stack,
    compute_numbers,
    gguf_formats,
    quantize,
    quantized_formats,
)

if TYPE_CHECKING:  # It needs the gguf package.
    from turnout._model.gguf_checkpoint import GgufCheckpoint

AnyCheckpoint: TypeAlias = "Checkpoint | GgufCheckpoint"


def progress(steps: Any, title: str) -> Any:
    """A bar on a terminal, unless transformers' own bars are turned off."""
    return tqdm(steps, desc=title, leave=False, disable=None)


def _has_tied_format(projection: Projection) -> bool:
    weight = projection.weight
    if isinstance(weight, Tensor) or weight.zeros is not None or projection.order is not None:
        return False
    return (weight.format, weight.group_size) == packing.TIED_FORMAT


def _is_in_blocks(value: Tensor | Projection) -> bool:
    """Whether it has one of GGUF's formats."""
    weight = value if isinstance(value, Tensor) else value.weight
    return not isinstance(weight, Tensor) and bool(weight._rules.gguf_type)


def cpu_only_tensor(checkpoint: AnyCheckpoint) -> tuple[str, str] | None:
    """The name and type of a tensor in one of GGUF's formats that no GPU runs."""
    if isinstance(checkpoint, Checkpoint):
        return None
    lacking = {name for name, row in gguf_formats().items() if not row.runs_on_gpu}
    types = ((name, checkpoint.tensors.gguf_type(name)) for name in checkpoint.tensors.names)
    return next((each for each in types if each[1] in lacking), None)


def auto_device(checkpoint: AnyCheckpoint, best: torch.device) -> torch.device:
    """What `"auto"` means for this checkpoint, where the best device is `best`."""
    return torch.device("cpu") if cpu_only_tensor(checkpoint) else best


@dataclass
class Loader:
    checkpoint: AnyCheckpoint
    device: torch.device
    format: str | None = None
    compute: str | None = None
    dense_format: str | None = None
    offloads: bool = False  # Then weights in a format that the device lacks still load.

    @cached_property
    def _dense_keys(self) -> set[str]:
        """Of the dense layers to quantize."""
        paths = [site.path for site in self.checkpoint.sites]
        return set(dense.dense_weights(self.checkpoint.model, paths) if self.dense_format else ())

    def _quantized(self, key: str, weight: Tensor, *format: Any) -> Projection:
        if not is_finite(weight := weight.detach().to(self.device)):
            self.checkpoint.tensors.fail(self.checkpoint.name(key), NOT_FINITE)
        return Projection(quantize(weight, *format))

    def _with_compute(self, name: str, projection: Projection) -> Projection:
        return with_compute(name, projection, self.compute, self.device, self.checkpoint.dtype)

    def _to_requantize(self, projection: Projection, format: str | None) -> Projection:
        """Floats, unless it is in that format already, where rounding again could only lose."""
        weight = projection.weight
        if isinstance(weight, Tensor) or format in (None, weight.format):
            return projection
        on_device = replace(projection, weight=weight.to(self.device))
        return Projection(on_device.dequantize().to(self.checkpoint.dtype), projection.bias)

    def read_expert(self, site: Site, index: int) -> Expert:
        """In the formats that it will be packed in, and with the compute type that it declares."""
        expert = self.checkpoint.read_expert(site, index)
        for role, projection in expert.items():
            projection = self._to_requantize(projection, self.format)
            if self.format and isinstance(projection.weight, Tensor):
                weight = projection.weight.to(self.device)
                if not is_finite(weight):
                    self.checkpoint.fail_expert(site, index, role, NOT_FINITE)
                projection.weight = quantize(weight, self.format)
            expert[role] = projection
        return expert

    def _expert(self, site: Site, index: int) -> Expert:
        pairs = self.read_expert(site, index).items()
        return {role: self._with_compute(site.path, projection) for role, projection in pairs}

    def _lacks_format_of(self, projection: Projection) -> bool:
        return not runs_on(self.device, layout_of([as_stack("weight", projection.weight)], None))

    def pack_experts(self, site: Site, ids: range) -> packing.RoutedExperts:
        read = partial(self._expert, site)
        return packing.pack_experts(site, packing.activation_of(site), read, ids, self.device)

    def _set(self, key: str, value: Tensor) -> None:
        path, _, leaf = key.rpartition(".")
        owner = self.checkpoint.model.get_submodule(path)
        if leaf in owner._parameters and not isinstance(value, nn.Parameter):
            value = nn.Parameter(value, requires_grad=False)
        setattr(owner, leaf, value)

    def read_other(
        self, key: str, dtype: torch.dtype, is_routing: bool
    ) -> Tensor | packing.PackedLinear:
        """A tensor outside the experts, on the device: packed if quantized, else of `dtype`."""
        value, path = self.checkpoint.read_other(key), key.rpartition(".")[0]
        if key in self._dense_keys and isinstance(value, Projection):
            value = self._to_requantize(value, self.dense_format)
            value = value.weight if isinstance(value.weight, Tensor) else value
        if key in self._dense_keys and isinstance(value, Tensor):
            value = self._quantized(key, value, self.dense_format)
        if isinstance(value, Projection):
            module = self.checkpoint.model.get_submodule(path)
            if self.dense_format and _is_in_blocks(value):
                value = value.dequantize()  # It is too narrow to quantize again, or is a table.
            elif self.offloads and _is_in_blocks(value) and self._lacks_format_of(value):
                value = value.dequantize()
            elif type(module) is nn.Linear or (
                type(module) is nn.Embedding and _is_in_blocks(value)
            ):
                return packing.pack_linear(
                    self._with_compute(path, value), self.checkpoint.dtype, self.device
                )
            else:
                value = value.dequantize()  # A router, whose module reads the weight itself.
        elif is_routing and value.dtype == torch.float32:
            dtype = torch.float32
        return value.to(self.device, dtype)

    def _tie(self, missing: dict[str, str]) -> None:
        """As in transformers, two tied tensors in the file are shared only if they are equal."""
        model = self.checkpoint.model
        for key, source in missing.items():
            if (weight := model.get_parameter_or_buffer(source)).is_meta:
                self.checkpoint.tensors.fail(
                    key, f"is missing, and cannot share the quantized {source}"
                )
            self._set(key, weight)
        for key, source in list(model.all_tied_weights_keys.items()):
            if key in self.checkpoint.others and source in self.checkpoint.others:
                own, shared = map(model.get_parameter_or_buffer, (key, source))
                if own is shared or (not (own.is_meta or shared.is_meta) and own.equal(shared)):
                    self._set(key, shared)
                else:
                    del model.all_tied_weights_keys[key]

    def _install(self, path: str, linear: packing.PackedLinear) -> None:
        if (bias := self.checkpoint.model.get_submodule(path).bias) is not None:
            linear._add_tensor("bias", bias[None], self.device)
        self.checkpoint.model.set_submodule(path, linear)

    def _quantize_tied_head(self, path: str) -> None:
        """It stays as it is if the embedding could not read it, as it would then be held twice."""
        model, dtype, key = self.checkpoint.model, self.checkpoint.dtype, f"{path}.weight"
        head = model.get_submodule(path)
        if type(head) is not nn.Linear or (tables := dense.tables_of(model, head)) is None:
            return
        source = self.checkpoint.tied_to(key) or key
        stored = self.checkpoint.is_quantized(source) and self.checkpoint.read_other(source)
        if isinstance(stored, Projection) and _has_tied_format(stored):
            projection = stored  # Rounding its values again would add to their error.
        else:
            projection = self._quantized(source, head.weight, *packing.TIED_FORMAT)
        projection = with_compute(path, projection, self.compute and "auto", self.device, dtype)
        linear = packing.pack_linear(projection, dtype, self.device)
        self._install(path, linear)
        packing.share_head(model, tables, linear)

    def load_others(self) -> None:
        checkpoint, model = self.checkpoint, self.checkpoint.model
        checkpoint.check_sizes()
        skeleton.compute_tables(checkpoint.config_file, model, checkpoint.tensors)
        wide = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(checkpoint.dtype)]
        routing = dict(routing_tensors(model, checkpoint.sites))
        quantized = {
            router for key, router in routing.items() if router and checkpoint.is_quantized(key)
        }
        routing = {key: router for key, router in routing.items() if router not in quantized}
        linears, ties, widened = {}, {}, set()
        head = dense.tied_head(model)
        for key, like in progress(checkpoint.others.items(), "Loading dense weights"):
            if not checkpoint.has(key) and (source := checkpoint.tied_to(key)):
                ties[key] = source
                continue
            is_wide = any(re.search(pattern, key) for pattern in wide)
            dtype = torch.float32 if is_wide else like.dtype
            value = self.read_other(key, dtype, key in routing)
            if isinstance(value, packing.PackedLinear):
                linears[key.rpartition(".")[0]] = value
                continue
            self._set(key, value)
            if value.dtype != dtype and (router := routing[key]):
                widened.add(router)
        tables = [path for path in linears if type(model.get_submodule(path)) is nn.Embedding]
        for path in tables:
            if head and ties.pop(f"{head}.weight", None):
                self._install(head, linears[path])
                packing.share_head(model, {path: model.get_submodule(path)}, linears.pop(path))
            else:
                table = packing.PackedEmbedding(model.get_submodule(path), linears.pop(path))
                model.set_submodule(path, table)
        self._tie(ties)
        for path, linear in linears.items():
            self._install(path, linear)
        # `turnout quantize --dense` leaves a tied table in floating point, for other readers.
        if head and (self.dense_format or getattr(model.config, "quantize_tied_head", False)):
            self._quantize_tied_head(head)
        for key, buffer in list(model.named_non_persistent_buffers()):
            self._set(key, buffer.to(self.device))
        for router in widened:
            run_in_float32(model.get_submodule(router))
        dense.speed_up_float_layers(model)

    def _load_weights(self) -> None:
        self.load_others()
        for site in progress(self.checkpoint.sites, "Packing experts"):
            packing.install(self.checkpoint.model, site, self.pack_experts(site, range(site.count)))

    def _check_gguf_device(self) -> None:
        found = cpu_only_tensor(self.checkpoint)
        if found and self.device.type != "cpu" and not (self.format and self.dense_format):
            runs = ", ".join(name for name, row in gguf_formats().items() if row.runs_on_gpu)
            self.checkpoint.tensors.fail(
                found[0],
                f"has type {found[1]}, but {self.device} runs only {runs}; use the CPU, pass "
                'offload_experts="auto", or have the weights rounded again with quantize="int4" '
                'and quantize_dense="int8"',
            )

    @torch.inference_mode(False)
    def fill(
        self, generation_config: Any = None, load_weights: Callable[[], None] | None = None
    ) -> Any:
        """Turns the checkpoint's skeleton into the model. By default it gets all its weights."""
        checkpoint, model = self.checkpoint, self.checkpoint.model
        if self.format and not checkpoint.sites:
            raise ValueError(
                f"quantize is {self.format!r}, but {type(model).__name__} has no experts; "
                "leave it out"
            )
        if checkpoint.method_name == "GGUF" and not self.offloads:
            self._check_gguf_device()
        if model.can_generate():
            given = copy.deepcopy(generation_config)
            model.generation_config = given or checkpoint.generation_config()
        (load_weights or self._load_weights)()
        for path, source in checkpoint.tied_sites.items():
            packing.share_experts(model, path, source)
        checkpoint.check_all_used()
        packing.mark_packed(model)
        return model.eval()


def check_formats(format: str | None, compute: str | None, dense_format: str | None = None) -> None:
    formats = dict.fromkeys((None, *quantized_formats()))
    choose("quantize", format, formats)
    choose("quantize_dense", dense_format, formats)
    choose("compute", compute, dict.fromkeys(("auto", *compute_numbers())))


@torch.inference_mode(False)
def open_checkpoint(
    name: str | os.PathLike[str], device: torch.device, gguf_file: str | None = None, **options: Any
) -> AnyCheckpoint:
    """For a GPU a float32 model opens in bfloat16, since its kernels take no float32 inputs."""
    types = FLOAT_TYPES if device.type == "cpu" else FLOAT_TYPES[1:]
    if not is_gguf(name, gguf_file):
        return Checkpoint(name, types, **options)
    from turnout._model.gguf_checkpoint import GgufCheckpoint

    return GgufCheckpoint(str(name), gguf_file, types, **options)


def describe(model: nn.Module) -> str:
    """The formats and compute types in use, with the bytes in each."""
    sizes: Counter[str] = Counter()
    for module in model.modules():
        if isinstance(module, PackedModule):
            for buffer, layout in module._layouts.items():
                inputs = layout.compute or "unquantized"
                formats = " and ".join(dict.fromkeys(spec.format for spec in layout.specs))
                kind = f"{formats} weights with {inputs} activations"
                sizes[kind] += module.get_buffer(buffer).nbytes
    parts = [f"{size / 1e6:,.1f} MB of {kind}" for kind, size in sizes.most_common()]
    return "; ".join(parts) or "no experts and no quantized layers, so nothing runs on Turnout"
