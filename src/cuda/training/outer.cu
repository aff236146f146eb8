// The gradient of a LoRA factor: a sum over an expert's rows. A CTA has 16 ranks by 64 columns of
// one expert. Its warps take turns at the rows and then add in order, so the bits repeat.
#include "cuda/common/runtime.h"
#include "cuda/training/kernels.h"
#include "cuda/training/rows.cuh"

namespace turnout::cuda {
namespace {

constexpr int warps = 4;
constexpr int threads = warps * tile::warp_threads;
constexpr int step_rows = 16;  ///< mma's K.
constexpr int tile_columns = 8 * piece_columns;
constexpr int pitch = tile_columns + 1;  ///< Of the partial sums, against bank conflicts.

struct Params {
  Matrix out;
  Matrix thin;
  Matrix source;
  const int32_t* gather;
  const int32_t* offsets;
  int32_t rank_tiles;
  int32_t column_tiles;
  int32_t columns;
};

/// One column of two rows, from the words that hold it and its neighbour.
TURNOUT_DEVICE uint32_t pair_of(uint32_t first, uint32_t second, int column) {
  return ptx::permute(first, second, column % 2 == 0 ? 0x5410 : 0x7632);
}

/// Lane 4g + t loads four rows: ranks 2g and 2g + 1 of their thin values, and their piece g.
/// Product j takes column j of each piece.
template <class T>
__global__ void __launch_bounds__(threads) sum_outer(const __grid_constant__ Params params) {
  follow_previous_kernel();
  const int thread = static_cast<int>(threadIdx.x);
  const int warp = thread / tile::warp_threads;
  const int g = thread % tile::warp_threads / 4;
  const int t = thread % 4;
  const int first_column = static_cast<int>(blockIdx.x % params.column_tiles) * tile_columns;
  const int rank_tile = static_cast<int>(blockIdx.x / params.column_tiles);
  const int expert = rank_tile / params.rank_tiles;
  const int rank = rank_tile % params.rank_tiles * rank_padding + 2 * g;
  const int end = params.offsets[expert + 1];

  float sums[piece_columns][4] = {};
  for (int first = params.offsets[expert] + warp * step_rows; first < end;
       first += warps * step_rows) {
    uint32_t thin[4] = {};
    int sources[4];
    tile::Quad pieces[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = first + 4 * t + i;
      sources[i] = row >= end ? -1 : (params.gather != nullptr ? params.gather[row] : row);
      if (row < end) thin[i] = *reinterpret_cast<const uint32_t*>(row_at(params.thin, row) + rank);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (sources[i] >= 0)
        pieces[i] = piece_at(row_at(params.source, sources[i]), first_column + g * piece_columns);
    }
    const tile::Quad ranks = {{pair_of(thin[0], thin[1], 0), pair_of(thin[0], thin[1], 1),
                               pair_of(thin[2], thin[3], 0), pair_of(thin[2], thin[3], 1)}};
#pragma unroll
    for (int j = 0; j < piece_columns; ++j) {
      ptx::mma<T>(sums[j], ranks, pair_of(pieces[0].word[j / 2], pieces[1].word[j / 2], j),
                  pair_of(pieces[2].word[j / 2], pieces[3].word[j / 2], j));
    }
  }

  auto* const partials = reinterpret_cast<float*>(ptx::shared_memory());  // [warp, rank, column]
#pragma unroll
  for (int i = 0; i < piece_columns * 4; ++i) {
    const int column = (2 * t + i % 2) * piece_columns + i / 4;
    partials[(warp * rank_padding + 2 * g + i / 2 % 2) * pitch + column] = sums[i / 4][i % 4];
  }
  ptx::block_sync();
  const int column = thread % tile_columns;
  if (first_column + column >= params.columns) return;
  for (int row = thread / tile_columns; row < rank_padding; row += threads / tile_columns) {
    float sum = 0.0F;
#pragma unroll
    for (int i = 0; i < warps; ++i) sum += partials[(i * rank_padding + row) * pitch + column];
    params.out.at<float>(int64_t{rank_tile} * rank_padding + row, first_column + column) = sum;
  }
}

}  // namespace

void outer(const OuterCall& call, cudaStream_t stream) {
  static_assert(row_padding % tile_columns == 0);
  const auto columns = static_cast<int32_t>(call.out.shape[1]);
  const Params params = {.out = matrix_of(call.out),
                         .thin = matrix_of(call.thin),
                         .source = matrix_of(call.rows.values),
                         .gather = array_of<int32_t>(call.rows.gather),
                         .offsets = array_of<int32_t>(call.offsets),
                         .rank_tiles = static_cast<int32_t>(call.thin.shape[1] / rank_padding),
                         .column_tiles = ceil_div(columns, tile_columns),
                         .columns = columns};
  launch(call.thin.dtype == DType::bfloat16 ? sum_outer<tile::bf16> : sum_outer<tile::f16>,
         {.ctas = call.out.shape[0] / rank_padding * params.column_tiles,
          .threads = threads,
          .shared_bytes = warps * rank_padding * pitch * 4,
          .pdl = true},
         params, stream);
}

}  // namespace turnout::cuda
