// How many threads a call uses, how they round, and how one waits for another.
#pragma once

#include <omp.h>

#include <cfenv>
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

/// Gives this thread the default rounding, with subnormal numbers, while it lives. Each thread has
/// flags of its own, which `torch.set_flush_denormal` or any library may have set, and any thread
/// may get any tile.
class DefaultRounding {
 public:
  DefaultRounding() {
    std::fegetenv(&callers_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultRounding(const DefaultRounding&) = delete;
  DefaultRounding& operator=(const DefaultRounding&) = delete;
  ~DefaultRounding() { std::fesetenv(&callers_); }

 private:
  std::fenv_t callers_ = {};
};

/// A parallel region in which every thread rounds alike.
template <class Work>
void in_parallel(int threads, const Work& work) {
#pragma omp parallel num_threads(threads)
  {
    const DefaultRounding rounding;
    work();
  }
}

/// Spins, for a wait of about one tile. After that it yields, since the awaited thread may need
/// this core to run on.
template <class Condition>
void wait_until(const Condition& holds) {
  constexpr int spins = 4096;
  for (int spin = 0; spin < spins; ++spin) {
    if (holds()) return;
  }
  while (!holds()) std::this_thread::yield();
}

}  // namespace turnout::cpu
