"""The layering of the C++ sources."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
SUFFIXES = {".h", ".cuh", ".cpp", ".cu"}

# What each layer may include besides itself and the plain-data headers include/turnout/*.h.
MAY_INCLUDE = {
    "ffi": {"api", "core"},
    "api": {"core"},  # It reaches the back ends only through core/backend.h.
    "cpu": {"core"},
    "cuda": {"tile", "core"},
    "tile": set(),  # Installed, so it cannot see src/.
    "core": set(),
    "public": set(),
}


def sources():
    paths = [path for top in ("include", "src") for path in (ROOT / top).rglob("*")]
    found = [path for path in paths if path.suffix in SUFFIXES]
    assert len(found) > 10
    return found


def code(path):
    return re.sub(r"//[^\n]*|/\*.*?\*/", "", path.read_text(), flags=re.DOTALL)


def layer_of(path):
    parts = path.resolve().relative_to(ROOT.resolve()).parts
    if parts[0] == "include":
        return "tile" if parts[2] == "tile" else "public"
    return parts[1] if parts[0] == "src" else parts[0]


def included_files(path):
    for name in re.findall(r'#\s*include\s*["<]([^">]+)[">]', code(path)):
        candidates = (base / name for base in (path.parent, ROOT / "include", ROOT / "src", ROOT))
        yield from [candidate for candidate in candidates if candidate.is_file()][:1]


def test_includes_point_one_way():
    edges = [(path, target) for path in sources() for target in included_files(path)]
    assert {("cuda", "tile"), ("cpu", "core")} <= {(layer_of(a), layer_of(b)) for a, b in edges}
    wrong = [
        f"{path.relative_to(ROOT)} includes {target.relative_to(ROOT)}"
        for path, target in edges
        if layer_of(target) not in MAY_INCLUDE[layer_of(path)] | {layer_of(path), "public"}
    ]
    assert not wrong


def test_only_the_binding_knows_python_and_only_the_gpu_layers_know_cuda():
    foreign = {
        r"(tvm|dlpack)/|Python\.h": {"ffi"},
        r"(torch|ATen|c10)/": set(),
        r"cuda[_./]": {"cuda", "tile"},
    }
    wrong = [
        f"{path.relative_to(ROOT)} includes <{pattern}>"
        for path in sources()
        for pattern, layers in foreign.items()
        if layer_of(path) not in layers and re.search(rf"#\s*include\s*<({pattern})", code(path))
    ]
    assert not wrong


def test_inline_assembly_stands_only_in_the_ptx_folder():
    users = [path for path in sources() if re.search(r"\b(asm|__asm__|__asm)\b", code(path))]
    assert {path.parent for path in users} == {ROOT / "include/turnout/tile/ptx"}, users
