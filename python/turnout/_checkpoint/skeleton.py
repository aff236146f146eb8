"""Builds the transformers model that a config describes, with no weights and no outside code."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from turnout._checkpoint import CheckpointError

# With these a config could have code fetched and run. The caller may still pass them.
_CODE_FIELDS = ("auto_map", "attn_implementation", "experts_implementation", "custom_pipelines")
_COUNTS = ("num_hidden_layers", "num_layers", "num_decoder_layers")


def _sections(fields: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield fields
    for value in fields.values():
        if isinstance(value, dict):
            yield from _sections(value)


def take_quantization(fields: dict[str, Any]) -> Any:
    """Removes the quantization config, which multimodal models may keep in their text config."""
    found = [
        section.pop(key, None)
        for section in _sections(fields)
        for key in ("quantization_config", "compression_config")
    ]
    return next((value for value in found if value is not None), None)


def _check_fields(file: Path, fields: dict[str, Any], tensor_count: int) -> None:
    model_type = fields.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise CheckpointError(
            f"{file}: model_type is {model_type!r}, which transformers {transformers.__version__} "
            "does not have; Turnout never runs a checkpoint's code, so try a newer transformers"
        )
    for section in _sections(fields):
        for key in list(section):
            if key.strip("_").removesuffix("_internal") in _CODE_FIELDS:
                del section[key]
            elif key in _COUNTS and isinstance(section[key], int) and section[key] > tensor_count:
                raise CheckpointError(
                    f"{file}: {key} is {section[key]}, but there are only {tensor_count} tensors"
                )


def _model_class(config: Any) -> Any:
    for name in config.architectures or ():
        found = getattr(transformers, name, None)
        is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
        if is_model and getattr(found, "config_class", None) is type(config):
            return found
    if config.is_encoder_decoder:
        return transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING[type(config)]
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def _invalid(file: Path, error: Exception) -> CheckpointError:
    reason = " ".join(str(error).split())
    return CheckpointError(f"{file} does not describe a model: {type(error).__name__}: {reason}")


def make_config(
    file: Path, fields: dict[str, Any], tensor_count: int, overrides: dict[str, Any]
) -> Any:
    _check_fields(file, fields, tensor_count)
    try:
        kind: Any = transformers.CONFIG_MAPPING[fields["model_type"]]
        fields = kind._decode_special_floats(fields)
        config, unused = kind.from_dict(fields, return_unused_kwargs=True, **overrides)
    except Exception as error:  # Each family checks its fields in its own way, if at all.
        raise _invalid(file, error) from error
    if unused:
        raise TypeError(
            f"{next(iter(unused))} is neither an option of turnout.from_pretrained nor a field of "
            f"{kind.__name__}; leave it out"
        )
    return config


def make_model(file: Path, config: Any, dtype: torch.dtype) -> Any:
    """Parameters are on the meta device. Buffers that no checkpoint holds have their values."""
    try:
        with torch.device("meta"):
            model_class = _model_class(config)
            model = model_class._from_config(config, dtype=dtype, experts_implementation="eager")
        for name, buffer in list(model.named_non_persistent_buffers()):
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, torch.empty_like(buffer, device="cpu"))
        with torch.random.fork_rng(devices=[]):
            model.initialize_weights()
    except ImportError:  # The attention that the caller asked for is not installed.
        raise
    except Exception as error:
        raise _invalid(file, error) from error
    return model.eval().requires_grad_(False)
