// Prints a line for each wrapper. A GPU and the emulation must print the same lines.
#include <cinttypes>
#include <cmath>
#include <cstdio>
#include <exception>

#include "probe.h"

namespace turnout::probe {

Check::~Check() {
  const bool passed = failures_ == 0 && values_ > 0;
  std::printf("%-6s %-44s %8ld values  %016" PRIx64 "\n", passed ? "ok" : "FAILED", name_.c_str(),
              values_, digest_);
  if (!passed) {
    std::printf("       %ld are wrong\n", failures_);
    ++failed_checks_;
  }
  std::fflush(stdout);
}

/// Returns whether to describe this failure.
bool Check::count(bool passed) {
  ++values_;
  return !passed && ++failures_ <= 4;
}

void Check::equal(uint64_t got, uint64_t expected, uint64_t input) {
  digest_ = (digest_ ^ got) * 0x100000001B3;
  digest_ ^= digest_ >> 32;
  if (count(got == expected)) {
    std::printf("       value %ld, input %#" PRIx64 ": got %#" PRIx64 ", expected %#" PRIx64 "\n",
                values_ - 1, input, got, expected);
  }
}

void Check::near(double got, double expected, double relative_error, uint64_t input) {
  if (count(std::abs(got - expected) <= relative_error * std::abs(expected))) {
    std::printf("       value %ld, input %#" PRIx64 ": got %a, expected %a\n", values_ - 1, input,
                got, expected);
  }
}

}  // namespace turnout::probe

int main() {
  using namespace turnout::probe;
  try {
    turnout::cuda::query_gpu(0);  // Throws if there is none.
    const turnout::cuda::DeviceScope scope({turnout::DeviceType::cuda, 0});
    probe_arithmetic();
    probe_warp();
    probe_barriers();
    probe_flags();
    probe_system();
    probe_clusters();
    probe_copies();
    probe_wgmma();
    probe_mma();
  } catch (const std::exception& error) {
    std::printf("%s\n", error.what());
    return 2;
  }
  std::printf("%d checks failed\n", Check::failed_checks());
  return Check::failed_checks() == 0 ? 0 : 1;
}
