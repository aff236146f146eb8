// What the plan's kernels share.
#pragma once

#include "cuda/routing/plan.h"
#include "turnout/tile/types.h"

namespace turnout::cuda {

/// -1 for an id that is skipped.
template <class Params>
TURNOUT_DEVICE int local_expert(const Params& job, int64_t id) {
  if (job.expert_map.present()) {
    id = id >= 0 && id < job.expert_map_size ? job.expert_map.integer(id, 0) : -1;
  }
  return id >= 0 && id < job.experts ? static_cast<int>(id) : -1;
}

}  // namespace turnout::cuda
