"""Finds a checkpoint's files in a folder, or fetches them from the Hub."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from types import FunctionType
from typing import Any

import huggingface_hub
from transformers import modeling_utils, utils
from transformers.utils.hub import cached_files
from transformers.utils.peft_utils import ADAPTER_CONFIG_NAME

from turnout._checkpoint import CheckpointError, is_gguf, reason
from turnout._checkpoint.files import AGAIN, INDEX, Tensors

HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "force_download", "subfolder")
# The configs, the tokenizer and the chat template.
SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "tokenizer.model.v*")
_AUTOGPTQ_WEIGHTS = "gptq_model*.safetensors"
# Files that are sound, but that transformers' models do not take.
_FOREIGN = {
    "consolidated*.safetensors": "Mistral's own format",
    "consolidated*.pth": "Meta's or Mistral's own format",
    "*.onnx": "ONNX",
}


def _refuse_foreign(place: object, names: Iterable[str]) -> None:
    for name in sorted(names):
        if is_gguf(name):
            raise CheckpointError(
                f"{place}: {name} is in GGUF; to run such a model, pass that file's path, or its "
                "name as gguf_file. Quantizing and comparing need a checkpoint for transformers"
            )
        for pattern, format in _FOREIGN.items():
            if fnmatch(Path(name).name.lower(), pattern):
                raise CheckpointError(
                    f"{place}: {name} is in {format}, which Turnout does not read; use the model's "
                    "checkpoint for transformers"
                )


def _weights_by_transformers(name: str, **options: Any) -> Path:
    """transformers' own choice among the files of weights, which it also downloads.

    It is stopped before it reads an index, since it refuses the many that lack `metadata`.
    """
    choose: Any = modeling_utils._get_resolved_checkpoint_files
    scope = choose.__globals__ | {"get_checkpoint_shard_files": lambda _, index, **__: ([index], 0)}
    until_index = FunctionType(choose.__code__, scope, argdefs=choose.__defaults__)
    # Unless told that the model has code of its own, it asks the Hub to convert pickled weights.
    (file,), _ = until_index(name, gguf_file=None, user_agent=None, is_remote_code=True, **options)
    return Path(file)


def gguf_paths(
    name: str, file: str | None, parts: Callable[[str], list[str]], **hub_options: Any
) -> list[Path]:
    """`name` is a GGUF file, or a folder or a model on the Hub that has `file`."""
    root = Path(name).expanduser()
    if file is None or root.is_dir():
        path = root / (hub_options.get("subfolder") or "") / file if file else root
        return [path.with_name(part) for part in parts(path.name)]
    try:
        options: Any = hub_options | {"subfolder": hub_options.get("subfolder") or ""}
        return [Path(path) for path in cached_files(name, parts(file), **options) or ()]
    except Exception as error:  # The HTTP client's exceptions differ between releases.
        raise CheckpointError(
            f"{name} is not a folder, and {file} could not be fetched from the Hub "
            f"({reason(error)}); check both names, the network and your access to the model"
        ) from error


class HasAdapter(CheckpointError):
    """`from_pretrained` answers it by applying the adapter."""

    def __init__(self, file: Path) -> None:
        super().__init__(
            f"{file} describes an adapter, which only from_pretrained and `generate` apply; merge "
            "it with PEFT's merge_and_unload and save the result, or remove it to use the model"
        )
        self.file = file


class Source:
    """A folder, the Hub or its cache. `folder` has the small files at once, weights on demand."""

    def __init__(
        self,
        name: str | os.PathLike[str],
        subfolder: str | None = None,
        beside_adapter: bool = False,
        **hub_options: Any,
    ) -> None:
        self._name, self._subfolder, self._hub_options = str(name), subfolder or "", hub_options
        self._failure: Exception | None = None  # Why only the cache is used.
        root = Path(name).expanduser()
        self._is_local = root.is_dir()
        if root.is_file():
            _refuse_foreign(root.parent, [root.name])
            raise CheckpointError(f"{root} is a file; pass the folder that holds config.json")
        if not self._is_local:
            root = self._snapshot()
            self._hub_options["revision"] = root.name  # Every file comes from the same commit.
        self.folder = root / self._subfolder
        if (adapter := self.folder / ADAPTER_CONFIG_NAME).is_file() and not beside_adapter:
            raise HasAdapter(adapter)

    def name_other_formats(self) -> None:
        """Call when the config or the weights are missing. Raises if another format explains it."""
        names = [path.name for path in self.folder.glob("*")]
        if not self._is_local and not self._hub_options.get("local_files_only"):
            options = {key: self._hub_options.get(key) for key in ("revision", "token")}
            with suppress(Exception):  # The caller has an error of its own to raise.
                names = huggingface_hub.list_repo_files(self._name, **options)
        _refuse_foreign(self._name, names)

    def _unavailable(self, error: Exception) -> CheckpointError:
        return CheckpointError(
            f"{self._name} is not a folder, and could not be fetched from the Hub "
            f"({reason(self._failure or error)}); check the name, the network and your access to "
            "the model"
        )

    def _download(self, patterns: Sequence[str]) -> Path:
        folder = huggingface_hub.snapshot_download(
            self._name,
            allow_patterns=[str(Path(self._subfolder, pattern)) for pattern in patterns],
            ignore_patterns=[str(Path(self._subfolder, "*/*"))],
            **self._hub_options,
        )
        return Path(folder)

    def _snapshot(self) -> Path:
        try:
            return self._download(SMALL_FILES)
        except Exception as error:  # The HTTP client's exceptions differ between releases.
            self._failure = error
        # A cache that transformers has filled holds only the files that it needed.
        self._hub_options["local_files_only"] = True
        (config,) = self._fetch([utils.CONFIG_NAME])
        return Path(config).parents[len(Path(self._subfolder).parts)]

    def _fetch(self, files: list[str]) -> list[str]:
        try:
            paths = cached_files(self._name, files, subfolder=self._subfolder, **self._hub_options)
            if not paths:
                raise FileNotFoundError(f"it has no {files[0]}")
        except Exception as error:
            raise self._unavailable(error) from self._failure or error
        return paths

    def _fetch_shards(self, files: list[str]) -> None:
        """Afterwards a model from the Hub has these files in `folder`."""
        if not self._is_local:
            self._fetch(files)

    def _table(self, named: str | None, variant: str | None, use_safetensors: bool | None) -> Path:
        """The file that holds the weights, or their index."""
        # transformers 5.17 takes the commit apart from the revision.
        commit = {"commit_hash": self._hub_options.get("revision")}
        hub_options = self._hub_options | commit | {"subfolder": self._subfolder}
        try:
            return _weights_by_transformers(
                str(self.folder) if self._is_local else self._name,
                variant=variant,
                use_safetensors=use_safetensors,
                transformers_explicit_filename=named,
                download_kwargs={} if self._is_local else hub_options,
            )
        except (OSError, ValueError) as error:
            if not (named or variant) and (found := self._autogptq_weights()):
                return found
            self.name_other_formats()
            if not self._is_local:
                raise self._unavailable(error) from error
            raise CheckpointError(
                f"{self.folder} has no weights to load ({reason(error)}); {AGAIN}"
            ) from error

    def _autogptq_weights(self) -> Path | None:
        """AutoGPTQ's name for the file is not among those that transformers looks for."""
        if not self._is_local and not self._hub_options.get("local_files_only"):
            try:
                self._download([_AUTOGPTQ_WEIGHTS])
            except Exception as error:
                raise self._unavailable(error) from error
        found = list(self.folder.glob(_AUTOGPTQ_WEIGHTS))
        return found[0] if len(found) == 1 else None

    def tensors(self, named: Any, variant: str | None, use_safetensors: bool | None) -> Tensors:
        """`named` is the config's `transformers_weights`."""
        if not isinstance(named, str | None):
            raise CheckpointError(f"{self.folder}: transformers_weights is {named!r}, not a file")
        table = self._table(named, variant, use_safetensors)
        tensors = Tensors(self.folder, table, self._fetch_shards)
        # save_pretrained leaves an earlier single file beside its shards, and a file may be copied
        # in beside earlier shards, so either can be the stale one.
        index, shards = self.folder / modeling_utils._add_variant(INDEX, variant), None
        if named is None and table.suffix == ".safetensors" and index.is_file():
            with suppress(CheckpointError):  # An index without its shards is only a leftover.
                shards = Tensors(self.folder, index, self._fetch_shards)
        if (
            shards
            and not shards.absent
            and not shards.has_only(table)
            and not shards.equals(tensors)
        ):
            raise CheckpointError(
                f"{self.folder} holds two different sets of weights: {table.name}, which "
                f"transformers would load, and the shards of {index.name}; remove the stale one, "
                "or name the right one in config.json or from_pretrained as transformers_weights"
            )
        return tensors
