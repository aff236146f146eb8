// What the CTAs of a plan's launch do that have no part in the plan.
#pragma once

#include "cuda/activations/convert_rows.cuh"
#include "cuda/common/device.cuh"
#include "cuda/routing/plan.h"

namespace turnout::cuda {

/// The first spare CTAs prefetch, and the others convert rows, from CTA `first_convert_cta` on.
TURNOUT_DEVICE void run_spare_cta(const PlanJob& job, int cta, int first_convert_cta = 0) {
  const Prefetch& prefetch = job.prefetch;
  if (cta >= prefetch.ctas())
    return convert_in_cta(job.convert, first_convert_cta + cta - prefetch.ctas());
  if (threadIdx.x >= tile::warp_threads || !ptx::elect_one()) return;
#pragma unroll 1
  for (int piece = cta; piece < prefetch.pieces; piece += prefetch.ctas()) {
    if (ptx::has_tma())
      ptx::prefetch_bytes(prefetch.data + piece * prefetch.stride, Prefetch::piece_bytes);
  }
}

}  // namespace turnout::cuda
