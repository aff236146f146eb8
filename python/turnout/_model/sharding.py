"""Gives each rank its share of a checkpoint's experts."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn

from turnout._layers.moe import Experts
from turnout._model import sameness
from turnout._model.modules import RoutedExperts
from turnout._model.sites import Site
from turnout._parallel.exchange import check_group, on_every_rank
from turnout._parallel.expert_parallel import ExpertParallel
from turnout._parallel.split import expert_range

if TYPE_CHECKING:
    from turnout._model.checkpoint import Checkpoint


def take_group(options: dict[str, Any]) -> dist.ProcessGroup | None:
    """Removes `expert_parallel`. True starts the default group under torchrun, if nobody has."""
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


class _UnfusedShare(RoutedExperts):
    """A rank's experts where they are not one `Experts`, addressed by local ids."""

    def __init__(self, site: Site, experts: RoutedExperts, share: range) -> None:
        table = experts.local_ids
        super().__init__(list(experts.parts), None if table is None else table[:, [*share, -1]])
        self.num_experts, self.hidden_size = len(share), site.hidden
        self.weights_on_input = site.weights_on_input

    @property
    def device(self) -> torch.device:
        return next(self.buffers()).device


class _LoadedLayer(ExpertParallel):
    _KINDS = (Experts, _UnfusedShare)


def load_shares(
    checkpoint: Checkpoint,
    group: dist.ProcessGroup,
    load_others: Callable[[], None],
    pack: Callable[[Site, range], RoutedExperts],
) -> None:
    """Refuses ranks whose models differ. Afterwards a tensor counts as read if any rank read it."""
    shares: list[Any] = []

    def describe() -> dict[str, str]:
        load_others()
        sample = pack(checkpoint.sites[0], range(1)) if checkpoint.sites else None
        return sameness.settings_of(checkpoint, sample)

    def read() -> set[str]:
        before = set(checkpoint.tensors.unread)
        for site in checkpoint.sites:
            share = expert_range(site.count, group.rank(), group.size())
            experts = pack(site, share)
            first: nn.Module = experts.parts[0]
            is_fused = len(experts.parts) == 1 and isinstance(first, Experts)
            shares.append(first if is_fused else _UnfusedShare(site, experts, share))
        return before - checkpoint.tensors.unread

    sameness.check_equal(on_every_rank(group, describe))
    sameness.check_same_weights(checkpoint.tensors, group)
    checkpoint.tensors.unread.difference_update(*on_every_rank(group, read))
    model = checkpoint.model
    for site, share in zip(checkpoint.sites, shares, strict=True):
        site.install(model, RoutedExperts([_LoadedLayer(share, site.count, group)], None))
    # A rank that has finished its text must keep serving the others. transformers can arrange
    # that only in the default group.
    if checkpoint.sites and model.can_generate() and group is dist.group.WORLD:
        vars(model)["generate"] = functools.partial(model.generate, synced_gpus=True)
