// A math warpgroup's walk along K for one tile. Whatever the width or schedule, a sum takes the
// same steps in the same order, which is why a token's bits don't depend on its batch.
#pragma once

#include <type_traits>

#include "cuda/sm90/direct_loops.cuh"
#include "cuda/sm90/promoted_loops.cuh"

namespace turnout::cuda {

template <class Policy, class Schedule>
using Mainloop = std::conditional_t<Policy::promote_steps == 0, DirectLoops<Policy, Schedule>,
                                    PromotedLoops<Policy, Schedule>>;

/// Runs the loop of the narrowest width that holds `rows`.
template <class Schedule, int Width = Schedule::min_width, class Loops>
TURNOUT_DEVICE void run_mainloop(Loops& loops, typename Loops::Totals& totals, int rows) {
  if constexpr (Width < Schedule::max_width) {
    if (rows > Width)
      return run_mainloop<Schedule, (Width < 16 ? 16 : Width + 16)>(loops, totals, rows);
  }
  loops.template run<Width>(totals);
}

}  // namespace turnout::cuda
