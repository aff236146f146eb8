"""What a new checkpoint takes from its source besides tensors: other files, and their modes."""

from collections.abc import Sequence
from pathlib import Path

import huggingface_hub
from transformers.utils import CONFIG_NAME

from turnout._checkpoint import CheckpointError
from turnout._checkpoint.files import read_json
from turnout._checkpoint.target import Originals, Target, find_companions, restrict, weight_files
from turnout._model.checkpoint import Checkpoint
from turnout._tools.progress import Report


def download_companions(name: str, snapshot: Path, report: Report) -> list[str]:
    def fetch(patterns: Sequence[str]) -> None:
        try:
            huggingface_hub.snapshot_download(
                name, revision=snapshot.name, allow_patterns=list(patterns)
            )
        except Exception as error:  # The HTTP client's exceptions differ between releases.
            raise CheckpointError(
                f"the tokenizer and other files of {name} could not be fetched ({error}); try "
                "again, or set HF_HUB_OFFLINE=1 to take only those in the cache"
            ) from error

    if huggingface_hub.is_offline_mode():
        report.line(f"Offline, so only the files of {name} that are in the cache are copied.")
        return find_companions(snapshot)
    return find_companions(snapshot, fetch)


def keep_private(
    folder: Path, source: Checkpoint, companions: list[str], target: Target, is_local: bool
) -> bool:
    """Makes no file more readable than its source. Returns whether that changed a mode."""
    # The modes of the Hub's cache say nothing about the model, and a folder that holds both the
    # source and the output protects both alike.
    ignored = [target.folder, *target.folder.parents] if is_local else None
    table = source.tensors.table
    shards = read_json(table)["weight_map"].values() if table.suffix == ".json" else [table.name]
    weights = Originals([source.folder / shard for shard in set(shards)], ignored)
    replaced, closed = target.check(), False
    old_weights = weight_files(target.folder) if replaced else []
    old_shard = min(old_weights, key=lambda path: path.suffix == ".json", default=None)
    for path in [folder, *folder.rglob("*")]:
        name, originals = str(path.relative_to(folder)), weights
        if name == CONFIG_NAME:
            originals = Originals([source.config_file], ignored)
        elif path.is_dir() or name in companions:
            originals = Originals([source.folder / name], ignored)
        before = target.folder / name if name in replaced else old_shard
        closed |= restrict(path, originals, before if path.is_file() else None)
    return closed
