"""The cache of compiled kernels: races, damage, stale keys and poor environments."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.checks import assert_equal

import turnout
from turnout.tile import _compile, _headers, _nvrtc

pytestmark = pytest.mark.hopper
pytest.importorskip("cuda.bindings.nvrtc")

SOURCE = """#include "turnout/tile/global.h"
#ifndef VALUE
#define VALUE 1
#endif
__global__ void fill(turnout::tile::Vector<int> out) { out[blockIdx.x] = VALUE; }
"""


@pytest.fixture
def builds(monkeypatch):
    """Grows by one whenever the compiler runs."""
    names, build = [], _nvrtc.build
    monkeypatch.setattr(_nvrtc, "build", lambda *given: names.append(given[2]) or build(*given))
    return names


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def cubin(cache, source=SOURCE, **options):
    return turnout.tile.compile(source, "fill", cache_dir=cache, **options).cubin


def run_python(cache, program):
    """Children are forked from a new process, since each import of torch takes seconds."""
    start = f"""
import multiprocessing, os, signal, turnout
def build(): return turnout.tile.compile({SOURCE!r}, "fill", cache_dir={str(cache)!r})
fork = multiprocessing.get_context("fork")
"""
    command = [sys.executable, "-c", start + program]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_eight_processes_race_for_an_empty_cache(cache, builds):
    printed = run_python(
        cache,
        """
import hashlib
gate, results = fork.Barrier(8), fork.Queue()
def race():
    gate.wait()
    results.put(hashlib.sha256(build().cubin).hexdigest())
racers = [fork.Process(target=race) for _ in range(8)]
for racer in racers: racer.start()
for racer in racers: racer.join(); assert racer.exitcode == 0
for racer in racers: print(results.get())
""",
    )
    assert len(printed) == 8 and len(set(printed)) == 1
    assert len(list(cache.iterdir())) == 1
    cubin(cache)
    assert not builds


def test_a_killed_build_leaves_nothing_in_the_way(cache, builds):
    printed = run_python(
        cache,
        """
def die_in(owner, step):
    setattr(owner, step, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    build()
for step in ((turnout.tile._nvrtc, "build"), (os, "replace")):
    victim = fork.Process(target=die_in, args=step)
    victim.start(); victim.join(); print(victim.exitcode)
""",
    )
    assert printed == [str(-signal.SIGKILL)] * 2
    assert [path.suffix for path in cache.iterdir()] == [".partial"]
    assert cubin(cache) == cubin(cache)
    assert len(builds) == 1


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-100], lambda data: data[:-1] + bytes([data[-1] ^ 1])],
    ids=["empty", "truncated", "one bit"],
)
def test_a_damaged_file_is_built_again(cache, builds, damage):
    first = cubin(cache)
    (file,) = cache.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert cubin(cache) == cubin(cache) == first
    assert len(builds) == 2


def edit_unnoticed(path, old, new):
    before = path.stat()
    assert old in path.read_text() and len(old) == len(new)
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_moved_install_hits_and_a_changed_header_of_it_misses(
    tmp_path, cache, builds, monkeypatch
):
    cubin(cache)
    moved = shutil.copytree(turnout.include_dir(), tmp_path / "moved")
    monkeypatch.setattr(_headers, "include_dir", lambda: str(moved))
    cubin(cache)
    assert len(builds) == 1
    edit_unnoticed(moved / "turnout/tile/types.h", "vocabulary", "Vocabulary")
    cubin(cache)
    assert len(builds) == 2


@pytest.mark.parametrize("way", ["include_dirs", "beside", "absolute", "macro"])
def test_a_users_nested_header_counts(tmp_path, cache, way):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/outer.h").write_text('#include "inner.h"')
    (tmp_path / "parts/inner.h").write_text("#define VALUE 1")
    lines = {
        "absolute": f'#include "{tmp_path}/parts/outer.h"',
        "macro": '#define NAME "parts/outer.h"\n#include NAME',
    }
    source = lines.get(way, '#include "parts/outer.h"') + "\n" + SOURCE
    options = {"include_dirs": [tmp_path]} if way in ("include_dirs", "macro") else {}
    if way == "beside":
        (tmp_path / "fill.cu").write_text(source)
        source = tmp_path / "fill.cu"
    first = cubin(cache, source, **options)
    edit_unnoticed(tmp_path / "parts/inner.h", "1", "2")
    assert cubin(cache, source, **options) != first


def test_a_header_saved_during_the_build_is_not_cached(tmp_path, cache, monkeypatch):
    header, build = tmp_path / "value.h", _nvrtc.build
    header.write_text("#define VALUE 1")
    monkeypatch.setattr(_nvrtc, "build", lambda *a: edit_unnoticed(header, "1", "2") or build(*a))
    cubin(cache, f'#include "{header}"\n{SOURCE}')
    assert not cache.exists()


def test_options_and_folders_may_come_from_generators(cache, tmp_path):
    (tmp_path / "value.h").write_text("#define VALUE FACTOR")
    source, options = f'#include "value.h"\n{SOURCE}', ["-DFACTOR=2"]
    found = cubin(cache, source, options=iter(options), include_dirs=iter([tmp_path]))
    assert found == cubin(cache, options=["-DVALUE=2"]) != cubin(cache)


def test_flags_compiler_and_gpu_count(cache, builds, monkeypatch):
    first = cubin(cache)
    assert cubin(cache, options=["-DVALUE=2"]) != first
    assert _nvrtc.version().count(".") >= 2
    monkeypatch.setattr(_nvrtc, "version", lambda: "another")
    cubin(cache)
    monkeypatch.setattr(_nvrtc, "ARCHITECTURE", "sm_100a")
    assert cubin(cache) != first
    assert len(builds) == 4


def test_asking_again_and_again_builds_once(cache, builds):
    assert len({cubin(cache) for _ in range(64)}) == len(builds) == 1


@pytest.mark.gpu
def test_every_size_runs_on_the_kernel_built_ahead(cache, builds):
    kernel = turnout.tile.compile(SOURCE, "fill", cache_dir=cache)
    out = torch.zeros(4096, 4096, dtype=torch.int32, device="cuda")
    for size, row in enumerate(out, start=1):
        kernel(row[:size], grid=size, threads=1)
    assert_equal(out.cpu(), torch.ones(4096, 4096).tril())
    assert len(builds) == 1


def test_a_cache_that_cannot_be_written_warns(cache):
    cache.write_text("No folder can be made here, not even by root.")
    with pytest.warns(RuntimeWarning, match="not cached.*cache_dir"):
        assert cubin(cache / "below").startswith(b"\x7fELF")


def test_a_read_only_cache_still_serves(cache, builds, monkeypatch):
    def refuse(*arguments):
        raise PermissionError(13, "Permission denied")

    first = cubin(cache)
    monkeypatch.setattr(os, "replace", refuse)
    assert cubin(cache) == first and len(builds) == 1
    with pytest.warns(RuntimeWarning, match="Permission denied"):
        cubin(cache, options=["-DVALUE=2"])
    assert len(list(cache.iterdir())) == 1


def test_with_no_compiler_the_error_says_what_to_install(cache, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    for function in ("_library", "version"):
        monkeypatch.setattr(_nvrtc, function, getattr(_nvrtc, function).__wrapped__)
    with pytest.raises(ImportError, match=r"pip install 'turnout\[tile\]'"):
        cubin(cache)


def test_the_default_folder_is_the_users_own(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cubin(None)
    assert len(list((tmp_path / "turnout/tile").iterdir())) == 1
    assert (tmp_path / "turnout/tile").stat().st_mode & 0o077 == 0
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert _compile.default_folder() == Path.home() / ".cache/turnout/tile"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"source": b"text"}, TypeError, "CUDA text or a Path"),
        ({"source": "kernels/fill.cu"}, ValueError, r"pass Path\('kernels/fill.cu'\)"),
        ({"options": "-DVALUE=2"}, TypeError, "pass a list"),
        ({"options": ["-Iparts"]}, ValueError, "use include_dirs"),
    ],
)
def test_bad_arguments(cache, arguments, error, message):
    with pytest.raises(error, match=message):
        cubin(cache, **arguments)


@pytest.mark.parametrize(
    ("line", "in_header"),
    [
        ('\ufeff#include "value.h"', False),  # NVRTC refuses this mark in a header.
        ('/* first */ #include "value.h"', False),
        ('/* first */ #include "value.h"', True),
        ('#/* first */include/* second */"value.h"', True),
        ('#inc\\\r\nlude "value.h"', True),
    ],
)
def test_an_edit_is_seen_however_the_include_is_written(cache, tmp_path, line, in_header):
    (tmp_path / "outer.h").write_bytes(f"{line}\n".encode())
    source = tmp_path / "fill.cu"
    first = '#include "outer.h"' if in_header else line
    source.write_bytes(f"{first}\n{SOURCE}".encode())
    for value in (2, 3):
        (tmp_path / "value.h").write_text(f"#define VALUE {value}\n")
        fresh = cubin(tmp_path / f"empty{value}", source)
        assert cubin(cache, source) == fresh
