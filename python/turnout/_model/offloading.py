"""Loads a model on a GPU, with some of its experts in system memory."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from turnout._base.collector import release_free_memory
from turnout._checkpoint.projection import with_compute
from turnout._layers.moe import Experts, PackedModule
from turnout._model import packing
from turnout._model.load import Loader, progress
from turnout._model.sites import Expert, Site
from turnout._offload import placement
from turnout._offload.experts import OffloadedExperts, refuse_to_move
from turnout._offload.layer import Layer, runs_on
from turnout._offload.schedule import Schedule
from turnout._offload.upload import BUFFER_BYTES

_CPU = torch.device("cpu")
# "auto" leaves room for a prompt of this many tokens, if the model's context is as long.
PROMPT_TOKENS = 8192
_ACTIVATIONS = 24  # The most rows of the hidden size that a token has at once, in 16 bits.


def check_offloading(share: object, caches: bool, device: torch.device) -> None:
    if share is None:
        if not caches:
            raise ValueError("expert_cache is False, but only offload_experts has a cache; drop it")
        return
    is_number = isinstance(share, int | float) and not isinstance(share, bool)
    if share != "auto" and not (is_number and 0 <= share <= 1):  # type: ignore[operator]
        raise ValueError(
            f'offload_experts is {share!r}; pass "auto", or the share of the experts that the CPU '
            "runs, from 0 to 1"
        )
    if device.type != "cuda":
        raise ValueError(
            f'offload_experts is {share!r}, but device is {device}; it is for device="cuda"'
        )


class HostStagedExperts(packing.StagedExperts):
    """They run the model's own Python between their GEMMs, so the worker cannot take them."""

    place: tuple[torch.device, torch.dtype]  # The model's.

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return super().forward(x.cpu(), ids.cpu(), weights.cpu()).to(x.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> HostStagedExperts:
        refuse_to_move(fn, *self.place)
        return self

    def __getstate__(self) -> Any:
        return OffloadedExperts._packed_state(self)  # type: ignore[arg-type]


def _keep_in_place(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Otherwise `to` would change the first layers before any experts could refuse."""
    owner = weakref.ref(model)  # A cycle would keep system memory locked after `del model`.

    def apply(fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module | None:
        refuse_to_move(fn, device, dtype)
        return owner()

    vars(model)["_apply"] = apply


def _host_expert(loader: Loader, site: Site, index: int) -> Expert:
    """Where the GPU quantizes activations, the CPU does alike. Otherwise it takes its own best."""
    expert, dtype = loader.read_expert(site, index), loader.checkpoint.dtype
    for role, projection in expert.items():
        for device in (loader.device, _CPU):
            settled = with_compute(site.path, projection, loader.compute, device, dtype)
            if settled.compute is not None:
                break
        expert[role] = replace(settled, weight=settled.weight.to(_CPU))
    return expert


def _gpu_compute(loader: Loader, host_compute: str | None) -> str | None:
    return None if (loader.compute, host_compute) == ("auto", "int8_group") else host_compute


def pack_on_host(loader: Loader, site: Site, ids: range) -> packing.RoutedExperts:
    read = partial(_host_expert, loader, site)
    return packing.pack_experts(site, packing.activation_of(site), read, ids, _CPU)


def _size_of(loader: Loader, site: Site) -> placement.Size:
    """By its first expert."""
    (part,) = pack_on_host(loader, site, range(1)).parts
    packed = [module for module in part.modules() if isinstance(module, PackedModule)]
    layouts = [
        layout._replace(compute=_gpu_compute(loader, layout.compute))
        for module in packed
        for layout in module._layouts.values()
    ]
    gpu = None
    if all(runs_on(loader.device, layout) for layout in layouts):
        gpu = site.count * sum(layout.expert_bytes(loader.device) for layout in layouts)
    host = site.count * sum(buffer.nbytes for buffer in part.buffers())
    return placement.Size(host, gpu, isinstance(part, Experts))


def _least_dense_bytes(loader: Loader) -> int:
    """Without reading a weight. A quantized one counts as 4 bits, unless more were asked for."""
    checkpoint, size = loader.checkpoint, 0.0
    tied = set(checkpoint.model.all_tied_weights_keys.values())
    for key in checkpoint.untied():
        like = checkpoint.others[key]
        width: float = like.dtype.itemsize
        if loader.dense_format and (key in loader._dense_keys or key in tied):
            width = 1 if "8" in loader.dense_format else 0.5
        elif like.dim() == 2 and checkpoint.is_quantized(key):
            width = 0.5
        size += like.numel() * width
    return int(size)


def activation_bytes(model: Any, hidden: int) -> int:
    """What a long prompt takes on the GPU. The model's dense weights must not be packed yet."""
    config = model.config.get_text_config(decoder=True)
    tokens = min(PROMPT_TOKENS, getattr(config, "max_position_embeddings", None) or PROMPT_TOKENS)
    cached = ("k_proj.weight", "v_proj.weight", "kv_b_proj.weight")
    values = sum(len(weight) for key, weight in model.named_parameters() if key.endswith(cached))
    return int(tokens * (values + _ACTIVATIONS * hidden) * 2)


def offload(
    routed: list[packing.RoutedExperts],
    layers: list[Layer],
    where: placement.Placement,
    dtype: torch.dtype,
) -> Schedule:
    """Each of `layers` holds a part of one of `routed`, which gets a module that runs it."""
    schedule, by_host = Schedule(layers, where.cached_share, where.group_bytes), {}
    for layer in layers:
        by_host[layer.host] = OffloadedExperts(layer, schedule, dtype)
    for each in routed:
        each.parts = nn.ModuleList(by_host.get(part, part) for part in each.parts)
    return schedule


def load_offloaded(
    loader: Loader, share: float | str, caches: bool, report: Callable[[str], None]
) -> None:
    """Refuses a model that cannot fit before it loads it. `report` is told the division."""
    checkpoint, device = loader.checkpoint, loader.device
    if not checkpoint.sites:
        kind = type(checkpoint.model).__name__
        raise ValueError(f"offload_experts is {share!r}, but {kind} has no experts; leave it out")
    checkpoint.check_sizes()
    sizes = [_size_of(loader, site) for site in checkpoint.sites]
    activations = activation_bytes(checkpoint.model, max(site.hidden for site in checkpoint.sites))

    def place(dense_bytes: int) -> placement.Placement:
        gpu = placement.free_gpu_bytes(device) - dense_bytes
        host = placement.free_host_bytes() - max(size.host for size in sizes)  # One is copied.
        return placement.place(
            sizes, placement.Room(gpu, host, activations, BUFFER_BYTES), share, caches
        )

    place(_least_dense_bytes(loader))
    loader.load_others()
    where, routed, layers = place(0), [], []
    report(where.summary)
    for index, site in enumerate(progress(checkpoint.sites, "Packing experts")):
        pack = loader.pack_experts if index in where.on_gpu else partial(pack_on_host, loader)
        packing.install(checkpoint.model, site, pack(site, range(site.count)))
        if index in where.on_gpu:
            continue
        experts = checkpoint.model.get_submodule(site.path)
        routed.append(experts)
        if experts.local_ids is not None:
            experts.local_ids = experts.local_ids.to(device)
        for part in experts.parts:
            if isinstance(part, Experts):
                layers.append(Layer(part, device, _gpu_compute(loader, part.compute)))
            else:
                part.__class__, part.place = HostStagedExperts, (device, checkpoint.dtype)
        release_free_memory()
    if routed:
        _keep_in_place(checkpoint.model, device, checkpoint.dtype)
    if layers:
        schedule = offload(routed, layers, where, checkpoint.dtype)
        if caches:
            schedule.measure_streaming_rows(checkpoint.dtype)
        report(f"prompts run on the GPU from {schedule.streaming_rows:.0f} tokens an expert")
        schedule.claim_cpus()
