// How many threads a call uses, and how one waits for another.
#pragma once

#include <omp.h>

#include <thread>

#include "turnout/tensor.h"

namespace turnout::cpu {

/// `work` is roughly the call's time on one core, in nanoseconds. The answer is one thread or all,
/// because OpenMP destroys and starts threads when a team changes its size.
inline int thread_count(const Resources& resources, double work) {
  constexpr double cost_of_waking = 10'000;
  if (work < cost_of_waking) return 1;
  return resources.threads > 0 ? resources.threads : omp_get_max_threads();
}

/// For a wait of about one tile. If it lasts, the other thread may need this one's core.
template <class Condition>
void wait_until(const Condition& holds) {
  constexpr int spins = 4096;
  for (int spin = 0; spin < spins; ++spin) {
    if (holds()) return;
  }
  while (!holds()) std::this_thread::yield();
}

}  // namespace turnout::cpu
