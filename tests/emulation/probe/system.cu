// Probes ptx/system.h.
#include "turnout/tile/ptx/system.h"

#include "probe.h"

namespace turnout::probe {
namespace {

namespace ptx = tile::ptx;

struct Params {
  uint64_t* flag;
  uint32_t* words;  ///< The message, what the reader saw, and whether its clock moved.
};

__global__ void hand_over(const Params params) {
  if (threadIdx.x != 0) return;
  if (blockIdx.x == 0) {
    params.words[0] = 77;
    ptx::fence_system();
    return ptx::store_release_system(params.flag, uint64_t{5} << 40);
  }
  const uint64_t start = ptx::nanoseconds();
  while (ptx::load_acquire_system(params.flag) != uint64_t{5} << 40) ptx::poll_system_again();
  params.words[1] = params.words[0];
  for (int i = 0; i < 1 << 20 && ptx::nanoseconds() == start; ++i) ptx::poll_system_again();
  params.words[2] = ptx::nanoseconds() > start ? 1 : 0;
}

}  // namespace

void probe_system() {
  const DeviceArray<uint64_t> flag(std::vector<uint64_t>(1));
  const DeviceArray<uint32_t> words(std::vector<uint32_t>(3));
  cuda::launch(hand_over, {.ctas = 2, .threads = 32}, {flag.data(), words.data()}, nullptr);
  const std::vector<uint32_t> got = words.download();
  Check check("flags of system scope");
  check.equal(got[1], 77);
  check.equal(got[2], 1);
}

}  // namespace turnout::probe
