// Kernels for test_arithmetic.py and test_grouped_gemm.py.
#include "turnout/tile/grouped_gemm.h"
#include "turnout/tile/load_store.h"
#include "turnout/tile/map.h"
#include "turnout/tile/matmul.h"
#include "turnout/tile/reduce.h"

using namespace turnout::tile;

template <class From>
__global__ void converted(float* a, int32_t* b, bf16* c, f16* d, e4m3* e, s8* f, const From* in) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  a[i] = convert<float>(in[i]);
  b[i] = convert<int32_t>(in[i]);
  c[i] = convert<bf16>(in[i]);
  d[i] = convert<f16>(in[i]);
  e[i] = convert<e4m3>(in[i]);
  f[i] = convert<s8>(in[i]);
}

/// c += 2 * a * b, once by `matmul` and once by `matmul_async`.
template <class T, int Columns, int K, bool InRegisters, bool Transposed>
__global__ void __launch_bounds__(128)
    product(Matrix<typename T::Sum> c, Matrix<const T> a, Matrix<const T> b) {
  struct Storage {
    SharedTile<T, 64, InRegisters ? 64 : K> a;
    SharedTile<T, Transposed ? Columns : K, Transposed ? K : Columns> b;
  };
  auto& shared = shared_storage<Storage>();
  RegisterTile<typename T::Sum, Columns> sums;
  warpgroup::load(sums, c, {});
  warpgroup::load(shared.b, b, {});
  const auto twice = [&](auto& first, const auto& second) TURNOUT_INLINED {
    warpgroup::load(first, a, {});
    warpgroup::matmul(sums, first, second);
    warpgroup::matmul_async(sums, first, second);
    warpgroup::wait_for_matmul(sums);
  };
  const auto with = [&](auto& first) TURNOUT_INLINED {
    if constexpr (Transposed) {
      twice(first, transposed(shared.b));
    } else {
      twice(first, shared.b);
    }
  };
  if constexpr (InRegisters) {
    RegisterTile<T, K> held;
    with(held);
  } else {
    with(shared.a);
  }
  warpgroup::store(c, sums, {});
}

/// `vectors` has a PerRow and then a PerColumn, and so has `vectors_out`.
template <int Columns>
__global__ void mapped(Global<float> out, Matrix<float> vectors_out, Matrix<const float> in,
                       Matrix<const float> vectors, float scalar) {
  RegisterTile<float, Columns> tile;
  RegisterTile<bf16, Columns> narrow;
  RegisterTile<int32_t, Columns> places;
  PerRow<float> rows;
  PerColumn<float, Columns> columns;
  warpgroup::load(tile, in, {});
  warpgroup::load(rows, vectors, {0, 0});
  warpgroup::load(columns, vectors, {1, 0});

  warpgroup::copy(narrow, tile);
  warpgroup::map(
      places, [](int row, int column) { return 1000 * row + column; }, RowIndex{}, ColumnIndex{});
  warpgroup::store(out, places, {0, 0, 0});
  warpgroup::map(
      tile, [](float x, float row, float column, float s) { return x * row - column * s; }, narrow,
      rows, columns, scalar);
  warpgroup::store(out, tile, {1, 0, 0});
  warpgroup::copy(tile, scalar);
  warpgroup::store(out, tile, {2, 0, 0});

  const auto add_index = [](float value, int index) { return value + index; };
  warpgroup::map(rows, add_index, rows, RowIndex{});
  warpgroup::map(columns, add_index, columns, ColumnIndex{});
  warpgroup::store(vectors_out, rows, {0, 0});
  warpgroup::store(vectors_out, columns, {1, 0});
}

/// Each of two warpgroups reduces its matrix of `in` by Add, Max and Min, one to a row.
template <class Total, class T, int Columns>
__global__ void reduced(Global<Total> of_rows, Global<Total> of_columns, Global<const T> in) {
  struct Storage {
    ColumnScratch<Total, Columns> scratch[2];
  };
  const int group = warpgroup::index();
  auto& scratch = shared_storage<Storage>().scratch[group];
  RegisterTile<T, Columns> tile;
  warpgroup::load(tile, in, {group, 0, 0});
  const auto by = [&](auto combine, int row) TURNOUT_INLINED {
    PerRow<Total> rows;
    PerColumn<Total, Columns> columns;
    warpgroup::reduce_rows(rows, combine, tile);
    warpgroup::reduce_columns(columns, combine, tile, scratch);
    warpgroup::store(of_rows, rows, {group, row, 0});
    warpgroup::store(of_columns, columns, {group, row, 0});
  };
  by(Add{}, 0);
  by(Max{}, 1);
  by(Min{}, 2);
}

/// The parts together: softmax(q * k^T / 8, over keys up to the query's own) * v.
template <int Keys>
__global__ void __launch_bounds__(128)
    attention(Matrix<float> out, Matrix<const bf16> q, Matrix<const bf16> k, Matrix<const bf16> v) {
  struct Storage {
    SharedTile<bf16, 64, 64> q;
    SharedTile<bf16, Keys, 64> k;
    SharedTile<bf16, Keys, 64> v;
  };
  auto& shared = shared_storage<Storage>();
  const int first = blockIdx.x * 64;
  warpgroup::load(shared.q, q, {first, 0});
  warpgroup::load(shared.k, k, {});
  warpgroup::load(shared.v, v, {});
  RegisterTile<float, Keys> scores = {};
  warpgroup::matmul(scores, shared.q, transposed(shared.k));
  warpgroup::map(
      scores, [=](float x, int row, int key) { return key <= first + row ? x / 8 : -1e30F; },
      scores, RowIndex{}, ColumnIndex{});
  PerRow<float> most;
  PerRow<float> total;
  RegisterTile<bf16, Keys> weights;
  warpgroup::reduce_rows(most, Max{}, scores);
  warpgroup::map(
      weights, [](float x, float top) { return expf(x - top); }, scores, most);
  warpgroup::reduce_rows(total, Add{}, weights);
  RegisterTile<float, 64> sums = {};
  warpgroup::matmul(sums, weights, shared.v);
  warpgroup::map(
      sums, [](float sum, float all) { return sum / all; }, sums, total);
  warpgroup::store(out, sums, {first, 0});
}

template <class T>
__global__ void __launch_bounds__(grouped_gemm_threads, 1)
    grouped_plain(Matrix<typename T::Sum> out, Matrix<const T> rows, Global<const T, 1> weights,
                  const int32_t* offsets) {
  block::grouped_gemm(rows, weights, offsets, [&](auto& sums, GroupedTile tile) {
    warpgroup::store(out.first_rows(tile.end_row), sums, {tile.row, tile.column});
  });
}
