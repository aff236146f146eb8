"""A mistake in a kernel gives a short message and the user's own line."""

import pickle

import pytest

import turnout
from turnout.tile import CompileError

pytest.importorskip("cuda.bindings.nvrtc")

SOURCE = """#include "turnout/tile/grouped_gemm.h"
#include "turnout/tile/load_store.h"
#include "turnout/tile/map.h"
#include "turnout/tile/reduce.h"
using namespace turnout::tile;
using namespace warpgroup;
template <class T> __device__ T& a();
template <class T, int R, int C> __device__ SharedTile<T, R, C>& shared();
template <class T, int C> __device__ RegisterTile<T, C>& held();
__global__ void kernel(Matrix<bf16> m, Matrix<const bf16> fixed, Tma<bf16> tma) {
  %s;
}"""
LINE = 11
SUMS, SQUARE = "held<float, 64>()", "shared<bf16, 64, 64>()"

MISTAKES = {
    "undeclared()": 'identifier "undeclared" is undefined',
    "RegisterTile<float, 12> t": "a RegisterTile's columns are a multiple of 8",
    "RegisterTile<bf16, 8 * 3> t": "a 16-bit RegisterTile's columns are a multiple of 16",
    "RegisterTile<s8, 32> t": "a RegisterTile holds float, int32_t, bf16 or f16",
    "PerRow<bf16> v": "a PerRow holds float or int32_t",
    "SharedTile<bf16, 12, 64> t": "a SharedTile's rows are a multiple of 8",
    "SharedTile<bf16, 64, 32> t": "a SharedTile's row is a multiple of 128 bytes",
    "shared_storage<SharedTile<float, 256, 256>>()": "a block has 227 KB of shared memory at most",
    "Matrix<bf16> g(m.data(), 4)": (
        "a Global takes a pointer, then one number for each dynamic extent"
    ),
    "load(shared<f16, 8, 64>(), m, {})": "load: a SharedTile and its Global need the same type",
    f"load({SUMS}, shared<float, 128, 64>())": "load: the tiles' shapes differ",
    f"store(shared<float, 64, 32>(), {SUMS})": "store: the tiles' shapes differ",
    "load(a<PerRow<float>>(), a<SharedVector<float, 8>>())": "load: the vectors' lengths differ",
    f"store(fixed, {SUMS}, {{}})": "store: the Global is const",
    "store_async(tma, shared<bf16, 32, 64>(), {})": "TMA: a tile's rows are a multiple of 64",
    "store_async(tma, shared<f16, 64, 64>(), {})": (
        "TMA: a SharedTile and its Tma need the same type"
    ),
    f"matmul({SUMS}, shared<bf16, 128, 64>(), {SQUARE})": "matmul: a needs 64 rows",
    f"matmul({SUMS}, held<bf16, 32>(), {SQUARE})": "matmul: a needs as many columns as b has rows",
    f"matmul(held<float, 32>(), {SQUARE}, {SQUARE})": "matmul: b needs as many columns as the sums",
    f"matmul({SUMS}, {SUMS}, {SQUARE})": "matmul: a and b are both bf16, f16, e4m3 or s8",
    f"matmul(held<int, 64>(), {SQUARE}, {SQUARE})": "matmul: sums are float, or int32_t for s8",
    f"matmul({SUMS}, {SQUARE}, held<bf16, 64>())": "matmul: b is a SharedTile or transposed(one)",
    "matmul(held<int, 128>(), shared<s8, 64, 128>(), shared<s8, 128, 128>())": (
        "matmul: an 8-bit b must be stored [columns, k] and transposed"
    ),
    f"matmul(held<float, 24>(), {SQUARE}, transposed(shared<bf16, 24, 64>()))": (
        "matmul: the sums' columns are 8, or a multiple of 16 up to 256"
    ),
    f"copy({SUMS}, held<float, 32>())": "map: a tile needs a result of its shape",
    f"copy({SUMS}, a<PerColumn<float, 8>>())": "map: a PerColumn needs a result of as many columns",
    f"copy({SUMS}, {SQUARE})": "map: a source is in registers; load it first",
    "copy(a<PerRow<float>>(), ColumnIndex{})": "map: a PerRow cannot be made of columns",
    f"copy({SUMS}, 1.0)": "map: the function returns a float or an int32_t",
    f"reduce_columns(a<PerColumn<float, 8>>(), Add{{}}, {SUMS}, a<ColumnScratch<float, 8>>())": (
        "reduce_columns: the PerColumn needs the tile's columns"
    ),
    "grow_registers<100>()": "a thread's registers are a multiple of 8, from 24 to 256",
}


def error_of(tmp_path, source, name="kernel", **options):
    with pytest.raises(CompileError) as caught:
        turnout.tile.compile(source, name, cache_dir=tmp_path / "cache", **options)
    assert not (tmp_path / "cache").exists()
    return caught.value


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_message_is_the_rule_and_the_line(tmp_path, mistake):
    error = error_of(tmp_path, SOURCE % mistake)
    assert str(error) == f"<source>:{LINE}: {MISTAKES[mistake]}\n    {mistake};"
    assert "error" in error.log


def test_files_and_their_headers_are_named(tmp_path):
    header, source = tmp_path / "my helper.h", tmp_path / "mine.cu"
    header.write_text(
        '#include "turnout/tile/register_tile.h"\n'
        "template <int N> __device__ void help() {\n  turnout::tile::RegisterTile<float, N> t;\n}"
    )
    source.write_text(
        '#include "my helper.h"\n__global__ void kernel() {\n  help<3>();\n  oops;\n}'
    )
    error = error_of(tmp_path, source)
    assert f"{source}:4: " in str(error) and "\n    oops;" in str(error)
    assert f"{header}:3: a RegisterTile's columns are a multiple of 8\n    turnout::" in str(error)
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.log) == (str(error), error.log)


@pytest.mark.parametrize(
    ("source", "name", "options", "message"),
    [
        ("__global__ void kernel() {}", "other", [], "name is 'other', and must name one"),
        ("template <int N> __global__ void kernel() {}", "kernel", [], "template arguments"),
        ("__device__ void kernel() {}", "kernel", [], "name is 'kernel'"),
        ('#include "missing.h"', "kernel", [], '<source>:1: cannot open source file "missing.h"'),
        ("__global__ void kernel() {}", "kernel", ["--no-such-option"], "--no-such-option"),
    ],
)
def test_other_causes_are_named(tmp_path, source, name, options, message):
    assert message in str(error_of(tmp_path, source, name, options=options))


def test_a_spill_warns_also_from_the_cache(tmp_path):
    source = SOURCE.replace("void kernel", "void __launch_bounds__(1024) kernel") % (
        "RegisterTile<float, 160> t; load(t, fixed, {}); sync(); store(m, t, {1, 0})"
    )
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="kernel will be slow.*spilled"):
            turnout.tile.compile(source, "kernel", cache_dir=tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("// µs\n".encode("cp1252"), r"kernel\.cu is not UTF-8.*save it as UTF-8"),
        ("// text\n".encode("utf-16"), r"kernel\.cu is not UTF-8.*save it as UTF-8"),
        (b"\n// \0\n", r"kernel\.cu:2: a NUL character.*remove it"),
    ],
)
def test_a_file_that_is_not_text_is_refused(tmp_path, content, message):
    source = tmp_path / "kernel.cu"
    source.write_bytes(content + b"__global__ void kernel() {}")
    with pytest.raises(ValueError, match=message):
        turnout.tile.compile(source, "kernel", cache_dir=tmp_path)
