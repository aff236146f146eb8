"""Clear errors for a generation that does not fit the model's context or the memory."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

_REMEDY = "shorten the prompt or the answer, send fewer at once, or pass prefill_chunk_size"


def context_length(config: Any) -> int | None:
    """A scaled rotary embedding can reach beyond `max_position_embeddings`."""
    config = config.get_text_config(decoder=True)
    if not (length := getattr(config, "max_position_embeddings", None)):
        return None
    rope = getattr(config, "rope_parameters", None) or {}
    scaled = (
        (each.get("factor") or 1) * (each.get("original_max_position_embeddings") or length)
        for each in (rope, *rope.values())
        if isinstance(each, dict)
    )
    return int(max(length, *scaled))


def _key_bytes(model: Any, cache: Any) -> int:
    """What a token takes in the cache's layers without a window. It is a lower bound."""
    whole = {
        i for i, layer in enumerate(getattr(cache, "layers", ())) if type(layer) is DynamicLayer
    }
    keys = (
        getattr(module._modules.get("k_proj"), "out_features", 0)
        for module in model.modules()
        if vars(module).get("layer_idx") in whole
    )
    return int(2 * sum(keys) * model.dtype.itemsize)


def check_prompt(model: Any, inputs: dict[str, Any], cache: Any) -> None:
    """For the inputs of a forward pass."""
    given = (
        inputs.get("input_ids") if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]
    )
    if given is None or model.config.is_encoder_decoder or not given.numel():
        return
    batch, tokens = given.shape[:2]
    positions, limit = inputs.get("position_ids"), context_length(model.config)
    length = int(positions.max()) + 1 if isinstance(positions, Tensor) else tokens
    if limit is not None and length > limit:
        raise ValueError(
            f"the prompt has {length:,} tokens, but the context of {type(model).__name__} holds "
            f"{limit:,}; shorten it, or load with a larger max_position_embeddings"
        )
    # Linux would grant the memory, and end the process when it is used.
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if model.device.type == "cpu" and (size := batch * tokens * _key_bytes(model, cache)) > memory:
        raise torch.OutOfMemoryError(f"its cache takes {size / 1e9:,.1f} GB of {memory / 1e9:,.1f}")


def is_out_of_memory(error: BaseException) -> bool:
    kinds = torch.OutOfMemoryError, MemoryError
    return isinstance(error, kinds) or "DefaultCPUAllocator" in str(error)


def memory_error(model: Any, shape: tuple[int, int] | None, cause: str) -> Exception:
    what = (
        "the prompt does" if shape is None else "{:,} sequence(s) of {:,} tokens do".format(*shape)
    )
    return torch.OutOfMemoryError(
        f"{what} not fit the memory of {model.device} beside the model; {_REMEDY} ({cause})"
    )


def restorer(cache: Any) -> Callable[[], None]:
    """Gives a function that takes a caller's cache back to its present contents."""
    if type(cache) is not DynamicCache:
        return lambda: None
    # Whole layers only grow, so their length says enough, and their old memory need not be kept.
    # Of the others, only recurrent states change in place.
    saved = [
        length
        if type(layer) is DynamicLayer and (length := layer.get_seq_length())
        else (copy.deepcopy if hasattr(layer, "conv_states") else copy.copy)(layer)
        for layer in cache.layers
    ]

    def restore() -> None:
        del cache.layers[len(saved) :]
        for index, each in enumerate(saved):
            if isinstance(each, int):
                layer: Any = cache.layers[index]
                layer.keys, layer.values = layer.keys[:, :, :each], layer.values[:, :, :each]
            else:
                cache.layers[index] = each

    return restore
