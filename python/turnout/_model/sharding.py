"""Gives each rank its share of a checkpoint's experts, once all have opened the same model."""

from __future__ import annotations

import functools
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from turnout._checkpoint.files import Tensors
from turnout._layers.moe import Experts
from turnout._model.checkpoint import Checkpoint
from turnout._model.packing import RoutedExperts, install
from turnout._model.sites import Site
from turnout._parallel.exchange import on_every_rank
from turnout._parallel.expert_parallel import ExpertParallel
from turnout._parallel.split import expert_range

if TYPE_CHECKING:  # It needs the gguf package.
    from turnout._model.gguf_checkpoint import GgufCheckpoint

# Fields of a config that say where it came from, not what it describes.
_PROVENANCE = ("_name_or_path", "transformers_version", "_commit_hash")


def _digest(parts: Iterable[Tensor | str]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            digest.update(f"{part.dtype}{list(part.shape)}".encode())
            digest.update(part.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        else:
            digest.update(part.encode())
    return digest.hexdigest()


def _fields(config: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    fields: dict[str, str] = {}
    for name, value in config.items():
        if isinstance(value, Mapping):
            fields |= _fields(value, f"{prefix}{name}.")
        elif name not in _PROVENANCE:
            fields[f"the config's {prefix}{name}"] = json.dumps(value, default=str)
    return fields


def _settings_of(
    checkpoint: Checkpoint | GgufCheckpoint, sample: nn.Module | None
) -> dict[str, str]:
    """What ranks must agree on, besides the weights.

    `sample` is one expert, packed with this rank's options.
    """
    model, tensors = checkpoint.model, checkpoint.tensors
    shapes = (f"{name}{tensors.shape(name)}" for name in sorted(tensors.names))
    settings = {"dtype": str(checkpoint.dtype), **_fields(model.config.to_dict())}
    settings["the list of tensors"] = _digest(shapes)
    settings["quantize or compute"] = _digest([repr(sample), repr(model)])
    if sample is not None:
        settings["the first expert"] = _digest(sample.state_dict().values())
    return settings


def _check_equal(tables: Sequence[Mapping[str, str]]) -> None:
    for rank, table in enumerate(tables):
        for name in {**tables[0], **table}:
            if table.get(name) != tables[0].get(name):
                raise ValueError(
                    f"{name} differs between rank {rank} and rank 0, so they cannot share experts; "
                    "give every rank the same checkpoint and options, or leave out expert_parallel"
                )


def _file_identity(path: Path) -> str:
    """Equal on ranks that see the same file, even over a network, or the same Hub blob."""
    path = path.resolve()
    if path.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{64}", path.name):
        return path.name  # The SHA-256 of its contents.
    status = path.stat()
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _files_identity(tensors: Tensors) -> str:
    paths = {name: file.path for name, file in tensors._files.items()}
    identities = {path: _file_identity(path) for path in set(paths.values())}
    return _digest(f"{name} {identities[paths[name]]};" for name in sorted(paths))


def _tensor_digest(tensors: Tensors, name: str) -> str:
    shape = tensors.shape(name)
    # A stack of experts is read one expert at a time, as the loader reads it.
    indices = range(shape[0]) if len(shape) > 2 and re.search("expert|_exps", name) else [None]
    return _digest(tensors.read(name, index=index) for index in indices)


def _check_same_weights(tensors: Tensors, group: dist.ProcessGroup) -> None:
    """Ranks that opened the same files read nothing. Separate copies are compared in full.

    A fine-tune may differ in a single expert, so no sample would do. The ranks that have one copy
    divide its reading among them.
    """
    copies = on_every_rank(group, lambda: _files_identity(tensors))
    if len(set(copies)) == 1:
        return
    readers = [rank for rank, copy in enumerate(copies) if copy == copies[group.rank()]]
    names = sorted(tensors.names)[readers.index(group.rank()) :: len(readers)]
    unread = set(tensors.unread)
    parts = on_every_rank(group, lambda: {name: _tensor_digest(tensors, name) for name in names})
    tensors.unread |= unread
    tables: dict[str, dict[str, str]] = {copy: {} for copy in copies}
    for copy, part in zip(copies, parts, strict=True):
        tables[copy] |= part
    _check_equal([tables[copy] for copy in copies])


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
    checkpoint: Checkpoint | GgufCheckpoint,
    group: dist.ProcessGroup,
    load_others: Callable[[], None],
    pack: Callable[[Site, range], RoutedExperts],
) -> None:
    """Refuses ranks whose models differ. Afterwards a tensor counts as read if any rank read it."""
    shares: list[Any] = []

    def describe() -> dict[str, str]:
        load_others()
        sample = pack(checkpoint.sites[0], range(1)) if checkpoint.sites else None
        return _settings_of(checkpoint, sample)

    def read() -> set[str]:
        before = set(checkpoint.tensors.unread)
        for site in checkpoint.sites:
            share = expert_range(site.count, group.rank(), group.size())
            experts = pack(site, share)
            first: nn.Module = experts.parts[0]
            is_fused = len(experts.parts) == 1 and isinstance(first, Experts)
            shares.append(first if is_fused else _UnfusedShare(site, experts, share))
        return before - checkpoint.tensors.unread

    _check_equal(on_every_rank(group, describe))
    _check_same_weights(checkpoint.tensors, group)
    checkpoint.tensors.unread.difference_update(*on_every_rank(group, read))
    model = checkpoint.model
    for site, share in zip(checkpoint.sites, shares, strict=True):
        install(model, site, RoutedExperts([_LoadedLayer(share, site.count, group)], None))
    # A rank that has finished its text must keep serving the others. transformers can arrange
    # that only in the default group.
    if checkpoint.sites and model.can_generate() and group is dist.group.WORLD:
        vars(model)["generate"] = functools.partial(model.generate, synced_gpus=True)
