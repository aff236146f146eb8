#include "cuda/chain.cuh"
#include "cuda/convert_rows.cuh"
#include "cuda/runtime.h"

namespace turnout::cuda {
namespace {

struct Params {
  ConvertParams convert;
  bool release_early;
};

__global__ void __launch_bounds__(convert_warps * 32, 2)
    convert(const __grid_constant__ Params params) {
  if (params.release_early) ptx::launch_dependents();
  follow_previous_kernel();
  convert_block(params.convert, static_cast<int>(blockIdx.x));
}

}  // namespace

int64_t shape_conversion(ConvertParams& params) {
  if (params.conversion == Conversion::none) return 0;
  params.vector_loads = has_aligned_rows(params.source) && params.columns % piece_columns == 0;
  // A few rows are bound by latency, so they are spread over as many threads as they can use.
  const int thread_columns = piece_columns * (params.rows <= 256 ? 1 : batch_pieces);
  params.row_warps = 1;
  while (params.row_warps < convert_warps &&
         params.row_warps * tile::warp_threads * thread_columns < params.columns) {
    params.row_warps *= 2;
  }
  return ceil_div(params.rows, convert_warps / params.row_warps);
}

void convert_rows(ConvertParams params, bool release_early, cudaStream_t stream) {
  const int64_t blocks = shape_conversion(params);
  if (blocks == 0) return;
  launch(convert,
         {.blocks = blocks,
          .threads = convert_warps * tile::warp_threads,
          .shared_bytes = convert_shared_bytes,
          .chained = true},
         Params{params, release_early}, stream);
}

}  // namespace turnout::cuda
