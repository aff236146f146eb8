#include "cpu/backend.h"

#include <omp.h>

#include "cpu/kernels.h"

namespace turnout {

std::string cpu::CpuBackend::describe(Device) const {
  const int threads = omp_get_max_threads();
  return "CPU with " + std::to_string(threads) + (threads == 1 ? " thread" : " threads") +
         ", using " + describe_instruction_sets();
}

const Backend& cpu_backend() {
  static const cpu::CpuBackend backend;
  return backend;
}

}  // namespace turnout
