"""KL from the original against size, for quantized models in Turnout and in llama.cpp.

    benchmarks/cpu/build_llama.sh ORIGINAL
    build/peers/llama/bin/llama-quantize --tensor-type exps=q4_0 build/peers/BF16.gguf mix.gguf Q8_0
    turnout quantize ORIGINAL rtn --dense int8 --embeddings
    turnout quantize ORIGINAL gptq --dense int8 --embeddings --method gptq --calibration FILE
    python benchmarks/quantize.py ORIGINAL "Q4_0 experts=mix.gguf" RTN=rtn GPTQ=gptq --plot kl.svg

Each model runs on the CPU as its engine runs it by default. KL is from ORIGINAL computed in FP32,
on Python's language reference. The size is that of all files, with the tokenizer. Each ratio is to
the first model's KL, and its error comes from resampling blocks of 64 tokens, alike for both.
"""

import argparse
import hashlib
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

import turnout
from turnout._checkpoint import text
from turnout._model.checkpoint import Checkpoint
from turnout._tools.layerwise import reference_logits
from turnout._tools.quality import compare

BLOCK = 64


@dataclass
class Result:
    label: str
    engine: str
    megabytes: float
    divergences: Tensor
    agreement: float


def files_of(model: Path) -> list[Path]:
    return [model] if model.is_file() else sorted(p for p in model.rglob("*") if p.is_file())


def llama_logits(program: Path, model: Path, windows: list[Tensor]) -> Iterator[Tensor]:
    lines = "".join(" ".join(map(str, ids[0].tolist())) + "\n" for ids in windows).encode()
    command = [str(program), str(model), str(torch.get_num_threads())]
    output = subprocess.run(command, input=lines, stdout=subprocess.PIPE, check=True).stdout
    lengths = [ids.shape[1] for ids in windows]
    values = torch.frombuffer(bytearray(output), dtype=torch.float32).view(1, sum(lengths), -1)
    yield from values.split(lengths, dim=1)


def turnout_logits(folder: Path, windows: list[Tensor]) -> Iterator[Tensor]:
    model = turnout.from_pretrained(folder)
    yield from (text.logits_of(model, ids) for ids in windows)


def cached(cache: Path, models: list[Path], windows: list[Tensor]) -> Path:
    """A file name that changes with the models' files and the tokens."""
    stamps = [(p.resolve(), p.stat().st_mtime_ns) for model in models for p in files_of(model)]
    key = repr((stamps, [ids.tolist() for ids in windows])).encode()
    return cache / f"{hashlib.sha256(key).hexdigest()[:16]}.pt"


def ratio(found: Tensor, baseline: Tensor) -> str:
    sums = [torch.stack([part.sum() for part in each.split(BLOCK)]) for each in (found, baseline)]
    count = len(sums[0])
    draws = torch.randint(count, (2000, count), generator=torch.Generator().manual_seed(0))
    spread = (sums[0][draws].sum(1) / sums[1][draws].sum(1)).std()
    return f"{found.sum() / baseline.sum():.2f} ± {spread:.2f}"


def plot(results: list[Result], path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "turnout"}
    figure, axes = pyplot.subplots(figsize=(7, 3.8), layout="constrained")
    for engine, marker in (("Turnout", "o"), ("llama.cpp", "s")):
        own = [result for result in results if result.engine == engine]
        points = [(result.megabytes, float(result.divergences.mean())) for result in own]
        axes.plot([x for x, _ in points], [y for _, y in points], marker, label=engine)
        for result, point in zip(own, points, strict=True):
            axes.annotate(result.label, point, (6, -3), textcoords="offset points", fontsize=8)
    axes.margins(x=0.25, y=0.1)
    axes.set(xlabel="Size, MB", ylabel="KL from the original, nats", ylim=0)
    axes.legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("original")
    parser.add_argument("models", nargs="+", metavar="LABEL=MODEL", help="a folder or a GGUF file")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--llama", type=Path, default=Path("build/peers/llama/bin"))
    parser.add_argument(
        "--cache",
        type=Path,
        default=Path("build/kl"),
        help="keeps the reference and each model's KL; empty it when an engine has changed",
    )
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    original = Checkpoint(options.original).folder
    windows = text.windows(text.default_text(), original, options.tokens)
    options.cache.mkdir(parents=True, exist_ok=True)
    if not (truth := cached(options.cache, [original], windows)).exists():
        torch.save(list(reference_logits(original, windows, torch.device("cpu"))), truth)

    results = []
    for argument in options.models:
        label, _, name = argument.rpartition("=")
        model, is_gguf = Path(name), name.endswith(".gguf")
        if not (file := cached(options.cache, [original, model], windows)).exists():
            program = options.llama / "llama_logits"
            logits = (
                llama_logits(program, model, windows) if is_gguf else turnout_logits(model, windows)
            )
            comparison = compare(logits, torch.load(truth, mmap=True), windows)
            torch.save((comparison.divergences, comparison.agreement), file)
        size = sum(path.stat().st_size for path in files_of(model)) / 1e6
        engine = "llama.cpp" if is_gguf else "Turnout"
        results.append(Result(label or name, engine, size, *torch.load(file)))

    print("| | MB | KL | Ratio | Top-1 agreement |\n|---|--:|--:|--:|--:|")
    for each in results:
        cells = (
            f"{each.engine}, {each.label}",
            f"{each.megabytes:.0f}",
            f"{each.divergences.mean():.4f}",
            ratio(each.divergences, results[0].divergences),
            f"{each.agreement:.1%}",
        )
        print("|", " | ".join(cells), "|")
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
