"""The time that `turnout quantize --method gptq` takes for one layer of Qwen3-30B-A3B's size.

Weights and tokens are random. The time is that of the whole command, from reading the model to the
written folder, and includes its closing KL on 64 tokens.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

import tokenizers
import torch
import transformers

from turnout._cli import make_app

WORDS = 4096


def write_model(folder: Path, options: argparse.Namespace) -> None:
    config = transformers.Qwen3MoeConfig(
        vocab_size=WORDS,
        num_hidden_layers=1,
        hidden_size=options.hidden,
        moe_intermediate_size=options.inner,
        num_experts=options.experts,
        num_experts_per_tok=8,
    )
    config.head_dim = 128
    with torch.device(options.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(WORDS)}, "0"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("experts", 128), ("hidden", 2048), ("inner", 768), ("tokens", 32768)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        write_model(root / "model", options)
        arguments = ["quantize", root / "model", root / "out", "--device", options.device]
        for name, count in (("calibration", options.tokens), ("text", 64)):
            (root / name).write_text(" ".join(map(str, random.choices(range(WORDS), k=count))))
            arguments += [f"--{name}", root / name]
        arguments += ["--method", "gptq", "--tokens", options.tokens]
        start = time.perf_counter()
        make_app()(list(map(str, arguments)), standalone_mode=False)
        print(f"{time.perf_counter() - start:.1f} s")
    if torch.device(options.device).type == "cuda":
        print(f"{torch.cuda.get_device_name()}, {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
