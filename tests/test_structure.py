"""The layering of the C++ sources and of the Python package."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[1]
SUFFIXES = {".h", ".cuh", ".cpp", ".cu"}

# What each layer may include besides itself and the plain-data headers include/turnout/*.h.
MAY_INCLUDE = {
    "ffi": {"api", "core", "offload"},
    "offload": {"api", "core", "cpu", "cuda", "tile"},  # It joins the two back ends.
    "ggml": {"core"},  # It calls the public API.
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
        r"ggml[-.]": {"ggml"},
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
    users.remove(ROOT / "src/cpu/simd/prelude.h")  # TURNOUT_PIN has no instruction.
    assert {path.parent for path in users} == {ROOT / "include/turnout/tile/ptx"}, users


# From the bottom up. A part of the package imports only itself and parts in earlier rows.
PYTHON_LAYERS = (
    {"_native"},
    {"_base"},
    {"_weights", "tile"},
    {"_dispatch", "_checkpoint", "_reference"},
    {"_training"},
    {"_layers"},
    {"_parallel", "_offload", "_bench", "compat", "vulkan"},
    {"_generation"},
    {"_model"},
    {"_tools", "integrations"},
    {"_cli", "__init__"},
    {"__main__"},
)
LONGEST_CHAIN = 10


def python_imports():
    """Each module's imports, also those within functions and those only for annotations.

    A package's `__init__` counts where a name is taken from it, and not for being a parent.
    """
    paths = {
        ".".join(path.relative_to(ROOT / "python").with_suffix("").parts): path
        for path in (ROOT / "python/turnout").rglob("*.py")
    }

    def module(name):
        return next((each for each in (name, f"{name}.__init__") if each in paths), None)

    def targets(node, package):
        if isinstance(node, ast.Import):
            return [module(alias.name) for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            return [module(f"{source}.{alias.name}") or module(source) for alias in node.names]
        return []

    imports = {
        name: {
            target
            for node in ast.walk(ast.parse(path.read_text()))
            for target in targets(node, name.rpartition(".")[0])
            if target
        }
        for name, path in paths.items()
    }
    # The command line imports each command by its name.
    commands = {name for name in paths if name.startswith("turnout._cli.")}
    imports["turnout._cli.__init__"] |= commands - {"turnout._cli.__init__"}
    return imports


def test_python_imports_point_one_way():
    level = {part: index for index, parts in enumerate(PYTHON_LAYERS) for part in parts}
    imports = python_imports()
    assert {name.split(".")[1] for name in imports} == level.keys()
    assert "turnout._model.load" in imports["turnout._model.pretrained"]  # Within a function.
    wrong = [
        f"{name} imports {target}"
        for name, targets in imports.items()
        for target in targets
        if (own := name.split(".")[1]) != (other := target.split(".")[1])
        and level[other] >= level[own]
    ]
    assert not wrong


def test_chains_of_python_imports_are_short_and_have_no_cycle():
    imports, chains = python_imports(), {}
    for name in TopologicalSorter(imports).static_order():
        chains[name] = [name, *max((chains[each] for each in imports[name]), key=len, default=[])]
    longest = max(chains.values(), key=len)
    assert len(longest) <= LONGEST_CHAIN, " -> ".join(longest)
