#include "cuda/activations/rescale_rows.h"

#include "cuda/activations/narrow_inner.cuh"
#include "cuda/common/runtime.h"

namespace turnout::cuda {
namespace {

constexpr int warps = 4;

/// So that all warps run at once.
TURNOUT_HOST_DEVICE constexpr int rows_of_warp(int rows) {
  return rows > 32 * 4096 ? 32 : ceil_div(rows, 4096);
}

/// A whole warp. Returns the row's scale.
TURNOUT_DEVICE float rescale_row(const RescaleParams& params, int row, int lane) {
  auto* stored = reinterpret_cast<tile::Quad*>(&params.rows.at<uint16_t>(row, 0));
  const auto* whole = reinterpret_cast<const tile::Quad*>(&params.overflows.at<float>(row, 0));
  const auto read = [&](int index) TURNOUT_INLINED {
    Piece piece = kept_values(stored[index], float_piece(whole[2 * index], whole[2 * index + 1]));
#pragma unroll
    for (int i = 0; i < piece_columns; ++i) {
      if (index * piece_columns + i >= params.columns) piece.value[i] = 0.0F;
    }
    return piece;
  };
  const int pieces = ceil_div(params.columns, piece_columns);
  uint32_t magnitude = 0;
  for (int index = lane; index < pieces; index += tile::warp_threads)
    magnitude = max(magnitude, magnitude_of(read(index)));
  const float scale = inner_scale(ptx::warp_max(magnitude));
  for (int index = lane; index < pieces; index += tile::warp_threads)
    stored[index] = narrow_piece<tile::f16>(scaled(read(index), 1.0F / scale));
  return scale;
}

__global__ void __launch_bounds__(warps* tile::warp_threads)
    rescale(const __grid_constant__ RescaleParams params) {
  ptx::launch_dependents();
  ptx::wait_for_previous_kernel();
  const int lane = static_cast<int>(threadIdx.x % tile::warp_threads);
  const int warp_rows = rows_of_warp(params.row_count);
  const int first = static_cast<int>(blockIdx.x * warps + threadIdx.x / 32) * warp_rows;
  const bool has_row = lane < warp_rows && lane < params.row_count - first;
  uint32_t marked =
      ptx::ballot(has_row && params.scales.at<uint32_t>(first + lane, 0) == overflow_mark);
  float own = 1 / inner_gain;
  for (; marked != 0; marked &= marked - 1) {
    const int index = __ffs(marked) - 1;
    const float scale = rescale_row(params, first + index, lane);
    if (index == lane) own = scale;
  }
  if (has_row) params.scales.at<float>(first + lane, 0) = own;
}

}  // namespace

void rescale_rows(const RescaleParams& params, cudaStream_t stream) {
  if (params.row_count == 0) return;
  launch(rescale,
         {.ctas = ceil_div(params.row_count, warps * rows_of_warp(params.row_count)),
          .threads = warps * tile::warp_threads,
          .pdl = true},
         params, stream);
}

}  // namespace turnout::cuda
