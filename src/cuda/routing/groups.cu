#include "cuda/routing/plan.h"

#include <algorithm>

#include "cuda/common/runtime.h"
#include "cuda/routing/scan.cuh"

namespace turnout::cuda {
namespace {

/// A whole CTA. Leaves offsets that never fall and stay within the rows.
TURNOUT_DEVICE void load_offsets(int32_t* offsets, const GroupParams& params) {
  const int thread = static_cast<int>(threadIdx.x);
  for (int i = thread; i <= params.experts; i += scan_threads) {
    const int64_t offset = params.offsets.integer(i, 0);
    offsets[i] = static_cast<int>(offset < 0 ? 0 : (offset > params.rows ? params.rows : offset));
  }
  ptx::block_sync();
  if (thread < 32) {
    int highest = 0;
    for (int i = thread; i - thread <= params.experts; i += 32) {
      const int own = max(highest, i <= params.experts ? offsets[i] : 0);
      const int raised = warp_scan(own, [](int a, int b) { return max(a, b); });
      if (i <= params.experts) offsets[i] = raised;
      highest = ptx::shuffle(raised, 31);
    }
  }
  ptx::block_sync();
}

TURNOUT_DEVICE int expert_of(int row, const int32_t* offsets, int experts) {
  if (row < offsets[0] || row >= offsets[experts]) return -1;
  int low = 0;
  for (int high = experts; high - low > 1;) {
    const int middle = (low + high) / 2;
    (offsets[middle] <= row ? low : high) = middle;
  }
  return low;
}

__global__ void __launch_bounds__(scan_threads)
    cut_groups(const __grid_constant__ GroupParams params) {
  follow_previous_kernel();
  auto* scratch = reinterpret_cast<int32_t*>(ptx::shared_memory());
  int32_t* offsets = scratch + scan_scratch_count;
  load_offsets(offsets, params);
  if (blockIdx.x == 0) {
    lay_out_experts(
        params.experts, offsets[0], params.table, scratch,
        [&](int expert) { return offsets[expert + 1] - offsets[expert]; }, [](int, int, int) {});
  }
  const int thread = static_cast<int>(blockIdx.x * scan_threads + threadIdx.x);
  const int threads = static_cast<int>(gridDim.x * scan_threads);
  if (params.row_expert != nullptr) {
    for (int row = thread; row < params.rows; row += threads) {
      params.row_expert[row] = expert_of(row, offsets, params.experts);
    }
  }
  const int owned = offsets[params.experts] - offsets[0];
  for (int spare = thread / 32; spare < params.rows - owned; spare += threads / 32) {
    const int row = spare < offsets[0] ? spare : spare + owned;
    for (int channel = thread % 32; channel < params.channels; channel += 32) {
      store_float(params.out.data, params.out.dtype, params.out.index(row, channel), 0.0F);
    }
  }
}

}  // namespace

void prepare_groups(const GroupParams& params, int sm_count, cudaStream_t stream) {
  launch(cut_groups,
         {.ctas = std::min(ceil_div(params.rows, scan_warps), sm_count),
          .threads = scan_threads,
          .shared_bytes = (scan_scratch_count + params.experts + 1) * 4,
          .pdl = true},
         params, stream);
}

}  // namespace turnout::cuda
