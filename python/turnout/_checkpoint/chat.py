"""A conversation with a model, whose cache lasts from turn to turn."""

from dataclasses import fields
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer
from transformers.generation.utils import GenerateDecoderOnlyOutput

from turnout._checkpoint.streaming import answer, encode_chat

# transformers 5.17 has the older name.
_CACHE = next(
    each.name
    for each in fields(GenerateDecoderOnlyOutput)
    if each.name in ("cache", "past_key_values")
)


def _common_length(first: Tensor, second: Tensor) -> int:
    length = min(len(first), len(second))
    return int((first[:length] == second[:length]).cumprod(0).sum())


class Chat:
    def __init__(self, model: Any, tokenizer: Any, max_tokens: int, temperature: float) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._settings = max_tokens, temperature
        self._messages: list[dict[str, str]] = []
        self._cache: Any = None
        self._cached = torch.empty(0, dtype=torch.int64)  # The tokens in the cache.

    def _take_cache(self, ids: Tensor) -> tuple[Any, int]:
        """What the cache holds of the start of `ids`, and its length.

        A template may rewrite earlier turns, and an answer's text may split into other tokens.
        """
        cache, self._cache = self._cache, None  # A failed turn leaves it half written.
        kept = _common_length(self._cached, ids[:-1])
        if cache is None or not kept:
            return None, 0
        if surplus := len(self._cached) - kept:
            # A sliding window or a recurrent state cannot go back.
            if any(type(layer) is not DynamicLayer for layer in cache.layers):
                return None, 0
            cache.crop(-surplus)
        return cache, kept

    def turn(self, text: str, streamer: Any) -> int:
        """Streams the answer, and returns how many tokens had to be read for it.

        A turn that raises is forgotten.
        """
        messages = [*self._messages, {"role": "user", "content": text}]
        ids = encode_chat(self._tokenizer, messages)
        cache, kept = self._take_cache(ids[0])
        options = {"return_dict_in_generate": True} | ({} if cache is None else {_CACHE: cache})
        output = answer(self._model, self._tokenizer, ids, *self._settings, streamer, **options)
        tokens = output.sequences[0].cpu()
        reply = self._tokenizer.decode(tokens[ids.shape[1] :], **streamer.decode_kwargs)
        self._messages = [*messages, {"role": "assistant", "content": reply}]
        self._cached, self._cache = tokens[:-1], output.get(_CACHE)  # The last was never read.
        return ids.shape[1] - kept
