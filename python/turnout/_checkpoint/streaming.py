"""Encodes a prompt with the checkpoint's chat template, and streams the model's answer."""

import time
from typing import Any

import torch
import transformers
from torch import Tensor

from turnout._checkpoint import CheckpointError, reason


def formats_chats(tokenizer: Any) -> bool:
    """Whether it has a chat template, or formats chats in code as Mistral's tokenizers do."""
    usual = transformers.PreTrainedTokenizerBase.apply_chat_template
    return bool(tokenizer.chat_template) or type(tokenizer).apply_chat_template is not usual


def _checked(encoded: Any) -> Tensor:
    ids: Tensor = encoded["input_ids"]
    if not ids.numel():
        raise CheckpointError("the tokenizer makes no tokens of the prompt; restore all its files")
    return ids


def encode_chat(tokenizer: Any, messages: list[dict[str, str]]) -> Tensor:
    try:
        encoded = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
    except Exception as error:  # A template is a program, and can raise anything.
        raise CheckpointError(
            f"the chat template failed ({reason(error)}); pass --raw and a prompt"
        ) from error
    return _checked(encoded)


def encode_prompt(tokenizer: Any, prompt: str, raw: bool) -> Tensor:
    """Token ids [1, token]."""
    if raw or not formats_chats(tokenizer):
        return _checked(tokenizer(prompt, return_tensors="pt"))
    return encode_chat(tokenizer, [{"role": "user", "content": prompt}])


def check_vocabulary(model: Any, ids: Tensor) -> None:
    rows = getattr(model.config.get_text_config(), "vocab_size", None)
    highest = int(ids.max())
    # Some models embed more tokens than they can write.
    if rows and highest >= rows and highest >= len(model.get_input_embeddings().weight):
        raise CheckpointError(
            f"the tokenizer gives token {highest}, but the model has only {rows}; use the model's "
            "own tokenizer"
        )


def answer(
    model: Any,
    tokenizer: Any,
    ids: Tensor,
    max_tokens: int,
    temperature: float,
    streamer: Any,
    **options: Any,
) -> Any:
    """The arguments override the model's generation settings. `tokenizer` may be None."""
    check_vocabulary(model, ids)
    ids, settings = ids.to(model.device), model.generation_config
    # Some chat models name the token that ends a turn only in their tokenizer.
    ends = [settings.eos_token_id, getattr(tokenizer, "eos_token_id", None)]
    ends = [end for each in ends for end in (each if isinstance(each, list) else [each])]
    options |= {"temperature": temperature} if temperature else {}
    options |= {"stop_strings": None} if tokenizer is None else {"tokenizer": tokenizer}
    return model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=max_tokens,
        do_sample=bool(temperature),
        num_beams=1,
        num_return_sequences=1,
        eos_token_id=list(dict.fromkeys(end for end in ends if end is not None)) or None,
        streamer=streamer,
        **options,
    )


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
