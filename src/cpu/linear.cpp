#include "cpu/linear.h"

#include "cpu/backend.h"
#include "cpu/threads.h"

namespace turnout::cpu {

size_t CpuBackend::linear_workspace_bytes(const TensorView& x, const PackedWeight& weight) const {
  return LinearBuffers(nullptr, x, weight).bytes;
}

void CpuBackend::linear(const LinearCall& call, const Resources& resources) const {
  Linear linear(call, resources.workspace);
  in_parallel(thread_count(resources, linear.work()), [&] {
    linear.prepare();
#pragma omp barrier
    linear.multiply();
  });
  linear.report();
}

}  // namespace turnout::cpu
