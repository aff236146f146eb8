"""The files that a model needs beside its config and its weights."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from transformers import tokenization_utils_base as tokenization
from transformers import utils
from transformers.dynamic_module_utils import get_relative_imports
from transformers.utils import hub

from turnout._checkpoint.files import read_json

# These can name code in an `auto_map`.
_CONFIGS = (
    tokenization.TOKENIZER_CONFIG_FILE,
    utils.PROCESSOR_NAME,
    utils.IMAGE_PROCESSOR_NAME,
    utils.VIDEO_PROCESSOR_NAME,
)
_GENERATE = "custom_generate/generate.py"
_VOCABULARIES = (
    tokenization.FULL_TOKENIZER_FILE,
    tokenization.SPECIAL_TOKENS_MAP_FILE,
    tokenization.ADDED_TOKENS_FILE,
    "tokenizer.[0-9]*.json",
    "tokenizer.model",
    "tokenizer.model.v[0-9]*",
    "tekken.json",
    "tiktoken.model",
    "*.tiktoken",
    "spiece.model",
    "sentencepiece*.model",
    "spm.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
)
_LEGAL = ("LICEN[SC]E", "LICEN[SC]E-*", "MODEL_LICENSE", "NOTICE", "USE_POLICY", "USAGE_POLICY")
_PATTERNS = (
    *_CONFIGS,
    *_VOCABULARIES,
    *(name + suffix for name in _LEGAL for suffix in ("", ".txt", ".md")),
    utils.GENERATION_CONFIG_NAME,
    utils.AUDIO_TOKENIZER_NAME,
    hub.CHAT_TEMPLATE_FILE,
    hub.LEGACY_PROCESSOR_CHAT_TEMPLATE_FILE,
    f"{hub.CHAT_TEMPLATE_DIR}/*.jinja",
    _GENERATE,
    "custom_generate/requirements.txt",
    # How sentence-transformers and vLLM pool an embedding model's output.
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
    "[0-9]_Pooling/config.json",
)


def _named_code(config: Path) -> Iterator[str]:
    """The files that `auto_map` names, but those with `--`, which are in other repositories."""
    entries = read_json(config).get("auto_map") if config.is_file() else None
    for entry in entries.values() if isinstance(entries, dict) else [entries]:
        for reference in entry if isinstance(entry, list) else [entry]:
            if match := re.fullmatch(r"(?!.*--)((?:[\w-]+/)*[\w-]+)\.\w+", str(reference)):
                yield f"{match[1]}.py"


def _imports(folder: Path, name: str) -> Iterator[str]:
    try:
        modules = get_relative_imports(folder / name)
    except UnicodeDecodeError as error:
        raise ValueError(f"{folder / name} is not in UTF-8; save it so") from error
    for module in modules:
        if re.fullmatch(r"\w+(\.\w+)*", module):
            yield str(Path(name).parent / f"{module.replace('.', '/')}.py")


def find_companions(
    folder: Path, fetch: Callable[[Sequence[str]], None] = lambda patterns: None
) -> list[str]:
    """Paths within `folder`. `fetch` downloads the files that match patterns, for a Hub model."""
    found: set[str] = set()

    def take(*patterns: str) -> list[str]:
        if patterns:
            fetch(patterns)
        paths = (path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
        new = {str(path.relative_to(folder)) for path in paths} - found
        found.update(new)
        return sorted(new)

    def take_code(*names: str) -> list[str]:
        """Takes these source files and, recursively, the ones that they import."""
        new = take(*names)
        imported = [module for name in new for module in _imports(folder, name)]
        return new + take_code(*imported) if imported else new

    if _GENERATE in take(*_PATTERNS):
        take_code(*_imports(folder, _GENERATE))
    for config in (*_CONFIGS, utils.CONFIG_NAME):
        code = take_code(*_named_code(folder / config))
        if config == tokenization.TOKENIZER_CONFIG_FILE:  # Its code names its vocabulary files.
            text = "".join((folder / name).read_text(encoding="utf-8") for name in code)
            take(*re.findall(r"""["'](\w[\w.-]*\.(?:json|txt|model|vocab|bpe))["']""", text))
    return sorted(found - {utils.CONFIG_NAME})
