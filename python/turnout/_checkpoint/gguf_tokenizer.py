"""The tokenizer that a GGUF file describes, as transformers builds it."""

from pathlib import Path
from typing import Any

import transformers

from turnout._checkpoint import CheckpointError, reason

# transformers splits words as GPT-2 does wherever it does not know the file's rule.
_AS_GPT2 = (None, "default", "gpt-2", "refact")  # The last is Granite's.


def gguf_tokenizer(path: Path) -> Any:
    try:
        from transformers.integrations.gguf import gguf_tokenizer_mapping as rules

        known = (*rules.GGUF_PRE_TOKENIZER_SPLITS, *_AS_GPT2)
        architecture, vocabulary, settings = rules.get_gguf_tokenizer(str(path))
        backend: Any = rules.convert_gguf_tokenizer(architecture, vocabulary)[0]
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise CheckpointError(
            f"{path}: transformers {transformers.__version__} cannot build its tokenizer "
            f"({type(error).__name__}: {reason(error)}); install 'turnout[gguf]', or use a file "
            "that has one"
        ) from error
    if (split := vocabulary.get("pre_tokenizer_type")) not in known:
        raise CheckpointError(
            f"{path}: tokenizer.ggml.pre is {split!r}, which transformers does not know; load the "
            "original model's tokenizer with AutoTokenizer, and this with turnout.from_pretrained"
        )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **settings)
