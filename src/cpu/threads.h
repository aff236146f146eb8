// How many threads a call uses.
#pragma once

#include <omp.h>

#include "turnout/tensor.h"

namespace turnout::cpu {

/// `work` is roughly the call's time on one core, in nanoseconds. The answer is one thread or all,
/// because OpenMP destroys and starts threads when a team changes its size.
inline int thread_count(const Resources& resources, double work) {
  constexpr double cost_of_waking = 10'000;
  if (work < cost_of_waking) return 1;
  return resources.threads > 0 ? resources.threads : omp_get_max_threads();
}

}  // namespace turnout::cpu
