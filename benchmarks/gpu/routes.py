"""Records Granite 3.1's routes on real text, and gives the hit rates that a cache has on them.

python benchmarks/gpu/routes.py build/routes.pt [--half-life 1 --margin 1]

The file is written if it is missing. No GPU is needed. Granite has 24 layers that take 8 of 32
experts, which are mapped in two ways onto 48 layers that take 8 of 128:

- split: each of its experts stands for four, and the token's id chooses among them.
- joined: four of its layers stand side by side, and each gives its two best routes.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy
import torch
from torch import Tensor

import turnout
from turnout._checkpoint.text import default_text
from turnout._offload import policy

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
EXPERTS, LAYERS, TOKENS = 128, 48, 1024
LAG = 3  # A miss is counted in the next step, and uploaded in the one after.


@torch.no_grad()
def record(path: Path) -> None:
    import transformers

    text = transformers.AutoTokenizer.from_pretrained(GRANITE)(default_text(), return_tensors="pt")
    model, seen = turnout.from_pretrained(GRANITE, fuse=False), list[tuple[Tensor, ...]]()
    blocks = [layer.block_sparse_moe for layer in model.model.layers]
    for block in blocks:
        block.experts.register_forward_pre_hook(lambda _, given: seen.append(given))
    tokens = text.input_ids[:, :TOKENS]
    model(tokens, logits_to_keep=1)
    routes = torch.stack([ids for _, ids, _ in seen], 1)
    guesses = routes.clone()  # What each router makes of the previous layer's input.
    for index, (x, ids, _) in enumerate(seen[:-1], 1):
        logits = x.float() @ blocks[index].router.weight.float().T
        guesses[:, index] = logits.topk(ids.shape[1]).indices
    torch.save({"tokens": tokens[0], "routes": routes.byte(), "guesses": guesses.byte()}, path)


def mapped(path: Path, kind: str = "routes") -> dict[str, Tensor]:
    """By the name of the mapping: [token, layer, slot]."""
    saved = torch.load(path)
    routes, layers = saved[kind].long(), torch.arange(LAYERS)
    _, kinds = saved["tokens"].unique(return_inverse=True)
    random = torch.Generator().manual_seed(0)
    choices = torch.randint(4, (len(kinds), LAYERS, 32), generator=random)[kinds]
    doubled = routes[:, layers // 2]
    sides = [routes[:, (layers // 2 + 6 * side) % 24, :2] + 32 * side for side in range(4)]
    return {
        "split": 4 * doubled + choices.gather(2, doubled),
        "joined": torch.stack(sides, 3).flatten(2),
    }


def _uses(routes: Tensor) -> Tensor:
    return torch.zeros((*routes.shape[:2], EXPERTS), dtype=torch.int64).scatter_(2, routes, 1)


def best_fixed_rate(routes: Tensor, slots: int) -> float:
    """On the second half of the text, of the experts that its first half used most."""
    first, second = (half.sum(0) for half in _uses(routes).chunk(2))
    return float(second.gather(1, first.topk(slots).indices).sum() / second.sum())


def simulate(routes: Tensor, slots: int) -> tuple[float, float]:
    """The hit rate on the second half of the text, and the uploads for each layer and token."""
    cache, layers = policy.Policy(LAYERS, EXPERTS, slots), numpy.arange(LAYERS)[:, None]
    held, hits, uploads = [cache.residents.copy()] * LAG, [], []
    for uses in _uses(routes).numpy():
        hits.append((uses[layers, held[-LAG]] * (held[-LAG] == held[1 - LAG])).sum() / uses.sum())
        uploads.append(len(cache.update(uses)[0]) / LAYERS)
        held.append(cache.residents.copy())
    half = len(hits) // 2
    return float(numpy.mean(hits[half:])), float(numpy.mean(uploads[half:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--half-life", type=float, nargs="+", default=[policy.HALF_LIFE])
    parser.add_argument("--margin", type=float, nargs="+", default=[policy.MARGIN])
    parser.add_argument("--slots", type=int, default=EXPERTS // 4)
    options = parser.parse_args()
    if not options.file.exists():
        record(options.file)
    saved = torch.load(options.file)
    right = (saved["guesses"][:, 1:, :, None] == saved["routes"][:, 1:, None]).any(3)
    print(f"Of the routes guessed a layer ahead, {right.float().mean():.1%} are taken")
    print("mapping  half-life  margin   hits  uploads a layer and token")
    for name, routes in mapped(options.file).items():
        for policy.HALF_LIFE in options.half_life:
            for policy.MARGIN in options.margin:
                hits, uploads = simulate(routes, options.slots)
                print(
                    f"{name:<9}{policy.HALF_LIFE:>9}{policy.MARGIN:>8}{hits:>7.1%}{uploads:>9.2f}"
                )
        print(f"{name:<9}{'the best fixed set':>17}{best_fixed_rate(routes, options.slots):>7.1%}")


if __name__ == "__main__":
    main()
