"""The folders of src/cuda form layers, and only sm90/ needs Hopper's own instructions."""

import functools
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
CUDA = ROOT / "src/cuda"
# Each may include those before it. The files at the top that are not named come last.
LAYERS = [
    "common",
    "weights",
    "activations",
    "routing",
    "formats",
    "gemm",
    "family.h",
    "fused_call.h",
    "decode",
    "sm80",
    "sm90",
    "operations.h",
    "router.h",
    "parallel",
    "training",
]
SOURCES = [path for path in CUDA.rglob("*") if path.suffix in (".h", ".cuh", ".cu", ".cpp")]


@functools.cache
def reached_from(path):
    names = re.findall(r'#include "(.*)"', path.read_text())
    direct = {ROOT / ("include" if name.startswith("turnout/") else "src") / name for name in names}
    return direct.union(*map(reached_from, direct))


def part_of(path):
    return path.relative_to(CUDA).parts[0]


def test_includes_point_one_way():
    rank = {name: index for index, name in enumerate(LAYERS)}
    assert {path.name for path in CUDA.iterdir() if path.is_dir()} <= set(rank)
    wrong = [
        (path, target)
        for path in SOURCES
        for target in reached_from(path) & set(SOURCES)
        if rank.get(part_of(target), len(rank)) > rank.get(part_of(path), len(rank))
    ]
    assert not wrong


def test_only_sm90_reaches_wgmma_clusters_or_its_own_headers():
    hopper = {ROOT / "include/turnout/tile/ptx" / name for name in ("wgmma.h", "cluster.h")}
    for header in hopper | {CUDA / "sm90/config.h", CUDA / "sm90/params.h"}:
        assert {part_of(path) for path in SOURCES if header in reached_from(path)} == {"sm90"}
