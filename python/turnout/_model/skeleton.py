"""Builds the transformers model that a config describes, with no weights and no outside code.

transformers makes lists, modules and tables as large as a config says, before it sees a tensor. So
sizes that the tensors contradict are refused first.
"""

import copy
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers.configuration_utils import get_configuration_file

from turnout._base.pickling import in_saved_models
from turnout._checkpoint import CheckpointError, reason
from turnout._checkpoint.files import Tensors, read_json

_LAYER_COUNTS = ("num_hidden_layers", "num_layers", "num_decoder_layers")
# Fields that count parts of a model, each of which needs a tensor, or a row of one.
_COUNT = re.compile(r"(^|_)(layers|labels|experts|heads|depths?|blocks|(dense|n)_layer|replace)$")
_HARMLESS_COUNT = 4096
_HARMLESS_BYTES = 2**27


def _check_counts(file: Path, sections: list[dict[str, Any]], tensors: Tensors) -> None:
    """Call before making the config, which may allocate a list or a table for each count."""
    count = len(tensors.names)
    longest = max((size for name in tensors.names for size in tensors.shape(name)), default=0)
    for section in sections:
        for key, value in section.items():
            most = count if key in _LAYER_COUNTS else max(count, longest, _HARMLESS_COUNT)
            numbers = value if isinstance(value, list) else [value]
            if _COUNT.search(key) and (over := [n for n in numbers if type(n) is int and n > most]):
                raise CheckpointError(
                    f"{file}: {key} is {over[0]}, but there are only {count} tensors, with at most "
                    f"{longest} along any dimension; correct it"
                )


class _TensorBudget(TorchFunctionMode):
    """Stops the building of a model that has far more tensors than its checkpoint."""

    _MAKERS = frozenset((torch.empty, torch.zeros, torch.ones, torch.full, torch.randn))

    def __init__(self, file: Path, tensors: Tensors) -> None:
        super().__init__()
        self._file, self._count = file, len(tensors.names)
        self._left = 4 * self._count + _HARMLESS_COUNT

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self._left -= func in self._MAKERS
        if self._left < 0:
            raise CheckpointError(
                f"{self._file} describes far more tensors than the {self._count} that there are; "
                "correct its numbers of layers and experts"
            )
        return func(*args, **(kwargs or {}))


def _check_tables(file: Path, model: Any, tensors: Tensors) -> None:
    """Tables that the model computes, such as its rotary frequencies, are in no file."""
    tables: dict[str, nn.Buffer] = dict(model.named_non_persistent_buffers())
    if sum(table.nbytes for table in tables.values()) > max(tensors.file_bytes, _HARMLESS_BYTES):
        name = max(tables, key=lambda each: tables[each].nbytes)
        raise CheckpointError(
            f"{file} implies that {name} has shape {list(tables[name].shape)}, which is larger "
            "than the whole checkpoint; correct its lengths and sizes"
        )


# With these a config could have code fetched and run. The caller may still pass them.
_CODE_FIELDS = ("auto_map", "attn_implementation", "experts_implementation", "custom_pipelines")
_TORCHS_ATTENTION = ("eager", "sdpa")


def _sections(fields: dict[str, Any]) -> list[dict[str, Any]]:
    sections = [fields]
    for section in sections:
        sections += [value for value in section.values() if isinstance(value, dict)]
    return sections


@contextmanager
def _as_checkpoint_error(file: Path) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, ImportError):  # The attention that the caller asked for may be absent.
        raise
    except Exception as error:  # Each family checks its fields in its own way, if at all.
        raise CheckpointError(
            f"{file} does not describe a model: {type(error).__name__}: {reason(error)}"
        ) from error


def read_config(folder: Path) -> tuple[Path, dict[str, Any]]:
    """config.json, or the file that it names for this release of transformers."""
    file = folder / transformers.CONFIG_NAME
    fields = read_json(file)
    if "configuration_files" in fields:
        with _as_checkpoint_error(file):
            file = folder / Path(get_configuration_file(fields["configuration_files"])).name
        fields = read_json(file)
        fields.pop("configuration_files", None)
    return file, fields


def take_quantization(fields: dict[str, Any]) -> Any:
    """Removes the quantization config, which multimodal models may keep in their text config."""
    found = [
        section.pop(key, None)
        for section in _sections(fields)
        for key in ("quantization_config", "compression_config")
    ]
    return next((value for value in found if value is not None), None)


def _named_classes(architectures: Any) -> list[Any]:
    """Those of a config's `architectures` that transformers has."""
    names = architectures if isinstance(architectures, list | tuple) else ()
    found = [getattr(transformers, name, None) for name in names if isinstance(name, str)]
    return [c for c in found if isinstance(c, type) and issubclass(c, transformers.PreTrainedModel)]


def settle_model_type(file: Path, fields: dict[str, Any], given: Any) -> None:
    """A model that ships its own config class may still name an architecture of transformers'."""
    model_type = given or fields.get("model_type")
    if isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING:
        return
    for model_class in () if given else _named_classes(fields.get("architectures")):
        known = getattr(model_class.config_class, "model_type", None)
        if known in transformers.CONFIG_MAPPING:
            fields["model_type"] = known
            return
    raise CheckpointError(
        f"{file}: model_type is {model_type!r}, which transformers {transformers.__version__} "
        "does not have; Turnout never runs a checkpoint's code, so try a newer transformers"
    )


def _refuse_option(name: str, why: str) -> NoReturn:
    raise TypeError(f"{name} is not an option of turnout.from_pretrained, {why}")


def make_config(
    file: Path, fields: dict[str, Any], tensors: Tensors, overrides: dict[str, Any]
) -> Any:
    sections = _sections(fields)
    _check_counts(file, sections, tensors)
    for section in sections:
        for key, value in list(section.items()):
            is_code = key.strip("_").removesuffix("_internal") in _CODE_FIELDS
            if is_code and not ("attn" in key and value in _TORCHS_ATTENTION):
                del section[key]
    # AutoConfig has rules of its own for the class, and reads only files.
    with tempfile.TemporaryDirectory() as folder, _as_checkpoint_error(file):
        Path(folder, transformers.CONFIG_NAME).write_text(json.dumps(fields))
        config, unused = transformers.AutoConfig.from_pretrained(
            folder, return_unused_kwargs=True, trust_remote_code=False, **overrides
        )
    for name in overrides.keys() & unused.keys():
        _refuse_option(name, f"nor a field of {type(config).__name__}; leave it out")
    return config


def given_config(config: Any, options: dict[str, Any]) -> Any:
    """A copy of the caller's. As in transformers, its fields cannot also be passed beside it."""
    if not isinstance(config, transformers.PreTrainedConfig):
        raise TypeError(f"config is {config!r}; pass a transformers config, as from AutoConfig")
    config = copy.deepcopy(config)
    for name, value in options.items():
        if name != "attn_implementation":
            _refuse_option(name, "and beside config= a field must be set on that config")
        config._attn_implementation = value
    return config


def _model_class(config: Any) -> Any:
    for part in (config, config.get_text_config()):
        for found in _named_classes(config.architectures):
            if getattr(found, "config_class", None) is type(part):
                return found
    if config.is_encoder_decoder:
        return transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING[type(config)]
    for_images = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if config.get_text_config() is not config and type(config) in for_images:
        return for_images[type(config)]
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def make_model(file: Path, config: Any, dtype: torch.dtype, tensors: Tensors) -> Any:
    """Every tensor is on the meta device."""
    with _as_checkpoint_error(file):
        model_class = _model_class(config)
        if model_class.config_class is type(config.get_text_config()):
            config = config.get_text_config()
        with torch.device("meta"), _TensorBudget(file, tensors):
            model = model_class._from_config(config, dtype=dtype, experts_implementation="eager")
    return model.eval().requires_grad_(False)


@in_saved_models
class AbsentTower(nn.Module):
    """Stands for a part of a multimodal model that the checkpoint leaves out."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.problem = f"the checkpoint has no weights for {path}, so the model takes only text"

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(vars(self).get("problem", name))

    def forward(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(self.problem)


def towers(model: Any) -> list[str]:
    """The paths of a multimodal model's encoders and projectors, which text does not pass."""
    if model.config.is_encoder_decoder or model.config.get_text_config() is model.config:
        return []
    needed = model.get_decoder(), model.get_output_embeddings()
    paths = {module: path for path, module in model.named_modules()}
    if not (decoder := paths.get(needed[0])):
        return []
    parts = decoder.split(".")
    around = [model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts))]
    beside = [child for parent in around for child in parent.children()]
    beside = [child for child in beside if not isinstance(child, nn.Embedding)]
    return [paths[child] for child in beside if set(needed).isdisjoint(child.modules())]


def compute_tables(file: Path, model: Any, tensors: Tensors) -> None:
    """Gives the buffers that no checkpoint holds their values."""
    _check_tables(file, model, tensors)
    with _as_checkpoint_error(file):
        for name, buffer in list(model.named_non_persistent_buffers()):
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, torch.empty_like(buffer, device="cpu"))
        with torch.random.fork_rng(devices=[]):
            model.initialize_weights()


def generation_config(file: Path) -> Any:
    """From generation_config.json, or else from the model's config, which is `file`."""
    own = file.with_name(transformers.utils.GENERATION_CONFIG_NAME)
    kind: Any = transformers.GenerationConfig
    file, make = (own, kind.from_dict) if own.exists() else (file, kind.from_model_config)
    fields = read_json(file)
    take_quantization(fields)
    try:
        return make(fields)
    except (ValueError, TypeError, AttributeError) as error:
        raise CheckpointError(
            f"{file} has invalid generation settings: {reason(error)}; correct them"
        ) from error
