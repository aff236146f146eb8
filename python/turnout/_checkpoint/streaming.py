"""Prompts in, and text out as it is generated."""

from __future__ import annotations

import time
from typing import Any

import jinja2
import transformers
from torch import Tensor

from turnout._checkpoint import CheckpointError


def encode_prompt(tokenizer: Any, prompt: str, raw: bool) -> Tensor:
    """[1, token]"""
    is_chat = bool(tokenizer.chat_template) and not raw
    if is_chat:
        try:
            prompt = tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}], add_generation_prompt=True, tokenize=False
            )
        except jinja2.TemplateError as error:
            raise CheckpointError(f"the chat template failed ({error}); pass --raw") from error
    ids: Tensor = tokenizer(prompt, add_special_tokens=not is_chat, return_tensors="pt").input_ids
    return ids


class TimedStreamer(transformers.TextStreamer):
    def __init__(self, tokenizer: Any) -> None:
        decoding: Any = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        super().__init__(tokenizer, skip_prompt=True, **decoding)
        self.times: list[float] = []  # Of the prompt, and then of each token.

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)

    def summary(self, prompt_tokens: int) -> str:
        start, first, *rest = self.times
        text = f"{prompt_tokens} prompt tokens in {first - start:.2f} s; {len(rest) + 1} new tokens"
        return f"{text} at {len(rest) / (rest[-1] - first):.1f} tokens/s" if rest else text
