#include "cuda/activations/convert_rows.cuh"
#include "cuda/common/runtime.h"

namespace turnout::cuda {
namespace {

struct Params {
  ConvertParams convert;
  bool release_early;
};

constexpr int ctas_ahead = 256;  // About as many as run at once.

/// A CTA loads, reduces and stores in turn, which leaves memory idle part of the time. So it
/// prefetches the rows of a later CTA.
TURNOUT_DEVICE void prefetch_rows(const ConvertParams& params, int cta) {
  if (params.gather != nullptr || !params.vector_loads) return;
  const int threads = params.row_warps * tile::warp_threads;
  const int shift = __ffs(threads) - 1;
  const int thread = static_cast<int>(threadIdx.x);
  const int row = cta * (convert_warps * tile::warp_threads >> shift) + (thread >> shift);
  const int bytes = element_bytes(params.source.dtype);
  const int byte = (thread & (threads - 1)) * 128;
  if (byte >= params.columns * bytes) return;
  ptx::prefetch_line(static_cast<const uint8_t*>(params.source.data) +
                     params.source.index(row, 0) * bytes + byte);
}

__global__ void __launch_bounds__(convert_warps * 32, 2)
    convert(const __grid_constant__ Params params) {
  if (params.release_early) ptx::launch_dependents();
  follow_previous_kernel();
  // Go backwards: the rows that the previous kernel wrote last are still in L2, and the rows that
  // the next one reads first will be.
  const int cta = static_cast<int>(gridDim.x - 1 - blockIdx.x);
  if (cta >= ctas_ahead) prefetch_rows(params.convert, cta - ctas_ahead);
  convert_in_cta(params.convert, cta);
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
  const int64_t ctas = shape_conversion(params);
  if (ctas == 0) return;
  launch(convert,
         {.ctas = ctas,
          .threads = convert_warps * tile::warp_threads,
          .shared_bytes = convert_shared_bytes,
          .pdl = true},
         Params{params, release_early}, stream);
}

}  // namespace turnout::cuda
