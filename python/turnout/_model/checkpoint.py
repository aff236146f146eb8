"""Fetches a checkpoint's files, and matches their tensors with the model that it describes."""

import copy
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from types import FunctionType
from typing import Any, NoReturn

import huggingface_hub
import torch
from torch import Tensor
from transformers import modeling_utils, utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.modeling_utils import _get_dtype
from transformers.utils.hub import cached_files
from transformers.utils.peft_utils import ADAPTER_CONFIG_NAME

from turnout._base.arguments import FLOAT_TYPES
from turnout._checkpoint import CheckpointError, methods, reason
from turnout._checkpoint.files import AGAIN, INDEX, Tensors
from turnout._checkpoint.projection import Projection, Stored, ceil_div, check_scales
from turnout._model import skeleton
from turnout._model.sites import ROLE_NAMES, Expert, Site, find_sites
from turnout._weights.quantized import QuantizedWeight, Weight

HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "force_download", "subfolder")
# The configs, the tokenizer and the chat template.
SMALL_FILES = ("*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "tokenizer.model.v*")
_AUTOGPTQ_WEIGHTS = "gptq_model*.safetensors"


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


class Source:
    """A folder, the Hub or its cache. `folder` has the small files at once, weights on demand."""

    def __init__(
        self, name: str | os.PathLike[str], subfolder: str | None = None, **hub_options: Any
    ) -> None:
        self._name, self._subfolder, self._hub_options = str(name), subfolder or "", hub_options
        self._failure: Exception | None = None  # Why only the cache is used.
        root = Path(name).expanduser()
        self._is_local = root.is_dir()
        if root.is_file():
            raise CheckpointError(f"{root} is a file; pass the folder that holds config.json")
        if not self._is_local:
            root = self._snapshot()
            self._hub_options["revision"] = root.name  # Every file comes from the same commit.
        self.folder = root / self._subfolder
        if (adapter := self.folder / ADAPTER_CONFIG_NAME).is_file():
            raise CheckpointError(
                f"{adapter} describes an adapter, which Turnout does not apply; merge it with "
                "PEFT's merge_and_unload and save the result, or remove it to run the base model"
            )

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
        if shards and not shards.has_only(table) and not shards.equals(tensors):
            raise CheckpointError(
                f"{self.folder} holds two different sets of weights: {table.name}, which "
                f"transformers would load, and the shards of {index.name}; remove the stale one, "
                "or name the right one in config.json or from_pretrained as transformers_weights"
            )
        return tensors


# A tensor with one of these suffixes counts as its projection's `.weight` when names are matched.
_PARTS = re.compile(r"\.(qweight|qzeros|scales|weight_packed|weight_scale|weight_scale_inv)$")
# Tables that models now compute, and the scales of an 8-bit cache, which stays in 16 bits here.
_NOT_NEEDED = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.(k|v|q|kv|prob)_scale$")
_LAYER = re.compile(r"\.layers\.(\d{1,9})\.")


class _Fits(Exception):
    """Ends the reading of a projection whose first matrix has the right shape."""


class _Headers(Tensors):
    """For checking shapes: reading anything larger than a scale or a shape raises `_Fits`."""

    def __init__(self, tensors: Tensors) -> None:
        vars(self).update(vars(tensors), unread=set())

    def read(self, name: str, shapes: Sequence[Sequence[int]] = (), *rest: Any, **_: Any) -> Tensor:
        self.check_shape(name, shapes)
        if self.shape(name) not in ((), (1,), (2,), (1, 1)):
            raise _Fits
        return super().read(name, shapes, *rest)


class Checkpoint:
    """Reads any weight of the model, checked, by its name in the model."""

    def __init__(
        self,
        name: str | os.PathLike[str],
        types: Sequence[torch.dtype] = FLOAT_TYPES,
        /,
        **options: Any,
    ) -> None:
        """`options` are those of transformers that choose the files, the type and the config.

        Without `dtype` the model has the type that transformers would give it if that is among
        `types`, and else bfloat16.
        """
        source = Source(name, **{key: options.pop(key) for key in HUB_OPTIONS & options.keys()})
        dtype, config, named, variant, use_safetensors = (
            options.pop(key, None)
            for key in ("dtype", "config", "transformers_weights", "variant", "use_safetensors")
        )
        self.folder, self.config_file = source.folder, source.folder / "config.json"
        fields: dict[str, Any] = {}
        if config is None or self.config_file.exists():
            self.config_file, fields = skeleton.read_config(self.folder)
        quantization = skeleton.take_quantization(fields)
        if config is None:
            skeleton.check_model_type(
                self.config_file, options.get("model_type", fields.get("model_type"))
            )
        else:
            config = skeleton.given_config(config, options)
            fields = config.to_dict()
            quantization = skeleton.take_quantization(fields) or quantization
        self.method_name, self.method = methods.find_method(self.folder, quantization)
        named = named or fields.get("transformers_weights")
        self.tensors = source.tensors(named, variant, use_safetensors)

        if config is None:
            config = skeleton.make_config(self.config_file, fields, self.tensors, options)
        config.name_or_path = str(name)
        self.dtype: torch.dtype = dtype or self._stock_type(config)
        if dtype is None and self.dtype not in types:
            self.dtype = torch.bfloat16
        self.model = skeleton.make_model(self.config_file, config, self.dtype, self.tensors)
        self.sites = find_sites(self.model)
        if any(0 in (site.count, site.hidden, site.inner) for site in self.sites):
            raise CheckpointError(f"{self.config_file} describes experts of size zero; correct it")
        self._site_paths = {site.path for site in self.sites}
        # Everything but the routed experts, on the meta device.
        self.others: dict[str, Tensor] = {
            key: value
            for key, value in self.model.state_dict().items()
            if not self._is_experts(key)
        }
        self._names = self._match_names()

    def _stock_type(self, config: Any) -> Any:
        types = () if config.dtype else dict.fromkeys(self.tensors.first_types())
        samples = {str(dtype): torch.empty(0, dtype=dtype) for dtype in types}
        try:
            return _get_dtype("auto", None, config, self.tensors.metadata, samples, True)[1]
        except (AttributeError, TypeError) as error:
            raise CheckpointError(f"{self.tensors.table} names no type: {error}") from error

    def _is_experts(self, key: str) -> bool:
        return not self._site_paths.isdisjoint(accumulate(key.split("."), "{}.{}".format))

    def _match_names(self) -> dict[str, str]:
        """Names in the file, by the names that transformers' rules for the family give them."""
        rules = [
            r for r in get_model_conversion_mapping(self.model) if isinstance(r, WeightRenaming)
        ]
        prefix, result = f"{self.model.base_model_prefix}.", dict[str, str]()
        roots = {key.partition(".")[0] for key in self.others}
        for name in dict.fromkeys(_PARTS.sub(".weight", name) for name in self.tensors.names):
            key = name
            for rule in rules:
                key = rule.rename_source_key(key)[0]
            if name in self.others and key not in self.others:
                key = name
            if key.partition(".")[0] not in roots:  # The saved model may differ in having a head.
                key = key.removeprefix(prefix) if key.startswith(prefix) else prefix + key
            result.setdefault(key, name)
        return result

    def has(self, key: str) -> bool:
        return key in self._names

    def name(self, key: str) -> str:
        """The name in the file of the model's tensor `key`."""
        return self._names.get(key, key)

    def tied_to(self, key: str) -> str | None:
        """A tensor in the file that the model shares with `key`."""
        ties = self.model.all_tied_weights_keys
        source = ties.get(key, key)
        group = [source, *(target for target in ties if ties[target] == source)]
        return next((other for other in group if self.has(other)), None)

    def untied(self) -> list[str]:
        """The keys of `others` that the files must hold, since no tied tensor stands for them."""
        return [key for key in self.others if self.has(key) or not self.tied_to(key)]

    def _stored(self, key: str, shape: tuple[int, ...]) -> Stored:
        return Stored(self.tensors, self.name(key).removesuffix(".weight"), *shape)

    def is_quantized(self, key: str) -> bool:
        return self.name(key).endswith(".weight") and methods.is_quantized(
            self._stored(key, (0, 0))
        )

    def read_other(self, key: str) -> Tensor | Projection:
        """A tensor that is not a routed expert's: as it is, or a projection if it is quantized."""
        like, name = self.others[key], self.name(key)
        if like.dim() == 2 and name.endswith(".weight") and like.is_floating_point():
            stored = self._stored(key, like.shape)
            projection = methods.read_projection(self.method, stored)
            if isinstance(projection.weight, Tensor):
                return projection.weight
            if f"{key.removesuffix('weight')}bias" not in self.others:
                self._skip_zero_bias(stored)
            return projection
        integers = (torch.int64, torch.int32, like.dtype)
        return self.tensors.read(
            name, [like.shape], FLOAT_TYPES if like.is_floating_point() else integers
        )

    def _skip_zero_bias(self, stored: Stored) -> None:
        """AutoGPTQ stores a bias of zeros even for a layer that has none."""
        if stored.has("bias") and stored.read("bias", FLOAT_TYPES, (stored.outputs,)).any():
            stored.fail("bias", "is not zero, but the config gives this layer no bias")

    def _stacked_key(self, site: Site, role: str) -> str | None:
        key = f"{site.path}.{site.parameter(role)}"
        return key if self.has(key) or self.has(f"{key}_blocks") else None

    def expert_key(self, site: Site, index: int, role: str) -> str | None:
        """None where the file stacks the layer's experts."""
        if self._stacked_key(site, role):
            return None
        forms = [
            f"{site.path}.{start}{{}}.{leaf}.weight"
            for start in ("", "expert_")
            for leaf in ROLE_NAMES[role]
        ]
        # A missing expert is reported under the name that its neighbours have.
        for example in (index, 0, site.count - 1):
            for form in forms:
                if self.has(form.format(example)):
                    return form.format(index)
        return forms[0].format(index)

    def fail_expert(self, site: Site, index: int, role: str, problem: str) -> NoReturn:
        key = self.expert_key(site, index, role) or str(self._stacked_key(site, role))
        self.tensors.fail(self.name(key), problem)

    def _stacked_roles(self, site: Site, key: str, index: int) -> Expert:
        """One expert's share of a tensor that holds a whole layer's."""
        roles = [role for role in site.roles if self._stacked_key(site, role) == key]
        outputs, inputs = site.shape(roles[0])
        outputs *= len(roles)
        rows, read = [site.rows(role) for role in roles], self.tensors.read
        weights: list[Weight]
        if self.has(key):
            shape = (inputs, outputs) if site.transposed else (outputs, inputs)
            matrix = read(self.name(key), [(site.count, *shape)], FLOAT_TYPES, index)
            weights = [(matrix.T if site.transposed else matrix)[each] for each in rows]
        else:
            grid, name = (site.count, outputs, ceil_div(inputs, 32)), self.name(f"{key}_scales")
            codes = read(self.name(f"{key}_blocks"), [(*grid, 16)], [torch.uint8], index).flatten(1)
            scales = check_scales(self.tensors, name, read(name, [grid], [torch.uint8], index))
            codes = codes[:, : ceil_div(inputs, 2)]
            weights = [QuantizedWeight("mxfp4", codes[each], scales[each]) for each in rows]
        bias = None
        if site.has_bias:
            bias = read(self.name(f"{key}_bias"), [(site.count, outputs)], FLOAT_TYPES, index)
        return {
            role: Projection(weight, None if bias is None else bias[each])
            for role, weight, each in zip(roles, weights, rows, strict=True)
        }

    def read_expert(self, site: Site, index: int) -> Expert:
        expert: Expert = {}
        for role in site.roles:
            if stacked := self._stacked_key(site, role):
                if role not in expert:
                    expert |= self._stacked_roles(site, stacked, index)
                continue
            stored = self._stored(str(self.expert_key(site, index, role)), site.shape(role))
            expert[role] = methods.read_projection(self.method, stored)
            if site.has_bias:
                expert[role].bias = stored.read("bias", FLOAT_TYPES, (stored.outputs,))
            else:
                self._skip_zero_bias(stored)
        return expert

    def _refuse_surplus(self, names: list[str]) -> None:
        patterns = [*_NOT_NEEDED, *(self.model._keys_to_ignore_on_load_unexpected or ())]
        expected = re.compile("|".join(f"(?:{pattern})" for pattern in patterns))
        names = [name for name in names if not expected.search(name)]
        config = self.model.config.get_text_config()
        extra_layers = getattr(config, "num_nextn_predict_layers", None)
        if isinstance(extra_layers, int):  # For speculative decoding, after the model's own.
            drafts = range(config.num_hidden_layers, config.num_hidden_layers + extra_layers)
            names = [n for n in names if not any(int(i) in drafts for i in _LAYER.findall(n))]
        if names:
            more = f" (nor have {len(names) - 1} more)" if len(names) > 1 else ""
            self.tensors.fail(
                min(names),
                f"has no place in the model that config.json describes{more}; ignoring it could "
                "give wrong results, so correct the config or remove the tensor",
            )

    def check_all_used(self) -> None:
        """Call after reading all of the model."""
        self._refuse_surplus(list(self.tensors.unread))

    def check_sizes(self) -> None:
        """Raises if the files' headers contradict the config. No weight is read."""
        dry = copy.copy(self)
        dry.tensors = _Headers(self.tensors)
        for key in self.untied():
            with suppress(_Fits):
                dry.read_other(key)
        for site in self.sites:
            for index in (0, site.count - 1):
                with suppress(_Fits):
                    dry.read_expert(site, index)
        placeless = {
            name
            for key, name in self._names.items()
            if name.endswith(".weight") and key not in self.others and not self._is_experts(key)
        }
        self._refuse_surplus(
            [
                name
                for name in self.tensors.names
                if name not in self.others and _PARTS.sub(".weight", name) in placeless
            ]
        )
