// A grouped GEMM whose epilogue is the caller's, on plain weights. It is built from the public
// tiles, and is not the kernel behind `turnout.grouped_linear`, which reads prepacked weights.
#pragma once

#include "turnout/tile/matmul.h"
#include "turnout/tile/tma.h"

namespace turnout::tile {

inline constexpr int grouped_gemm_threads = 3 * warpgroup_threads;
inline constexpr int grouped_gemm_columns = 128;

/// Where an epilogue's 64 rows of sums lie in the result.
struct GroupedTile {
  int expert;
  int row;
  int column;
  int end_row;  ///< The end of the expert's rows. Sums from there on must not be stored.
};

namespace detail {

inline constexpr int grouped_rows = 128;

/// Calls `visit` for this block's tiles. Blocks that run together share an expert's weights in L2.
template <class Rows, class Weights, class Visit>
TURNOUT_DEVICE void for_each_grouped_tile(const Rows& rows, const Weights& weights,
                                          const int32_t* offsets, Visit visit) {
  const int across = (weights.rows() + grouped_gemm_columns - 1) / grouped_gemm_columns;
  int next = static_cast<int>(blockIdx.x);  // Counts from the current expert's first tile.
  int end = min(max(offsets[0], 0), rows.rows());
  for (int expert = 0; expert < weights.depth(); ++expert) {
    const int first = end;
    end = min(max(offsets[expert + 1], first), rows.rows());
    const int down = (end - first + grouped_rows - 1) / grouped_rows;
    for (; next < down * across; next += static_cast<int>(gridDim.x)) {
      visit(GroupedTile{expert, first + next % down * grouped_rows,
                        next / down * grouped_gemm_columns, end});
    }
    next -= down * across;
  }
}

}  // namespace detail

namespace block {

/// Multiplies rows [offsets[e], offsets[e + 1]) of `rows` [rows, k] by the transpose of expert e of
/// `weights` [experts, columns, k]. Each is a Global or a Tma. A warpgroup calls
/// `epilogue(sums, tile)` with a RegisterTile and a GroupedTile, and the epilogue stores.
///
/// This is the whole of a kernel with `__launch_bounds__(grouped_gemm_threads, 1)`. Any grid along
/// x works, and one block for each SM is the fastest. It takes 160 KB of shared memory.
template <class Rows, class Weights, class Epilogue>
TURNOUT_DEVICE void grouped_gemm(const Rows& rows, const Weights& weights, const int32_t* offsets,
                                 Epilogue epilogue) {
  using T = typename Rows::Element;
  static_assert(detail::is_operand<T> && same_type<T, typename Weights::Element>,
                "grouped_gemm: rows and weights are both bf16, f16, e4m3 or s8");
  constexpr int step = slab_bytes / sizeof(T);
  struct Stage {
    SharedTile<T, 64, step> rows[2];
    SharedTile<T, grouped_gemm_columns, step> weights;
  };
  auto& pipeline = shared_storage<Pipeline<Stage, 5>>();
  pipeline.initialize(2);

  const int half = warpgroup::index();
  if (half == 2) {
    warpgroup::shrink_registers<72>();
    Producer producer(pipeline);
    detail::for_each_grouped_tile(rows, weights, offsets, [&](GroupedTile tile) TURNOUT_INLINED {
      for (int k = 0; k < rows.columns(); k += step) {
        Stage& stage = producer.acquire();
        warpgroup::load_async(stage.rows[0], rows, {tile.row, k}, producer);
        warpgroup::load_async(stage.rows[1], rows, {tile.row + 64, k}, producer);
        warpgroup::load_async(stage.weights, weights, {tile.expert, tile.column, k}, producer);
        producer.commit();
      }
    });
  } else {
    warpgroup::grow_registers<216>();
    Consumer consumer(pipeline);
    detail::for_each_grouped_tile(rows, weights, offsets, [&](GroupedTile tile) TURNOUT_INLINED {
      RegisterTile<typename T::Sum, grouped_gemm_columns> sums = {};
      for (int k = 0; k < rows.columns(); k += step) {
        const Stage& stage = consumer.take();
        warpgroup::matmul_async(sums, stage.rows[half], transposed(stage.weights));
        warpgroup::wait_for_matmul<1>(sums);
        if (k > 0) consumer.release();
      }
      warpgroup::wait_for_matmul(sums);
      if (rows.columns() > 0) consumer.release();
      tile.row += half * 64;
      if (tile.row < tile.end_row) epilogue(sums, tile);
    });
  }
}

}  // namespace block
}  // namespace turnout::tile
