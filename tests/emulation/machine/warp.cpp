// Exchanges within a warp, and the block's pool of registers.
#include "turnout/tile/ptx/warp.h"

#include <algorithm>

#include "machine/fault.h"
#include "machine/scheduler.h"

namespace turnout::emulation {
namespace {

/// Collects every lane's `operand`, and has `combine` fill the warp's results from them.
template <class Combine>
uint32_t exchange(const char* name, uint32_t operand, Combine combine) {
  Warp& warp = *current->warp;
  if (warp.lanes != tile::ptx::all_lanes) fault(name, " needs a warp of 32 threads");
  warp.operands[current->lane] = operand;
  if (gather_lanes(name)) {
    combine(warp.results, warp.operands);
    release_lanes();
  }
  return warp.results[current->lane];
}

uint32_t lanes_with(uint32_t value, const PerLane<uint32_t>& operands) {
  uint32_t lanes = 0;
  for (int lane = 0; lane < warp_threads; ++lane)
    lanes |= uint32_t{operands[lane] == value} << lane;
  return lanes;
}

}  // namespace

uint32_t shuffle_bits(uint32_t bits, int source) {
  // No lane can start another exchange's results before this one has read its own.
  exchange("shuffle", bits, [](auto& results, const auto& operands) { results = operands; });
  return current->warp->results[source & (warp_threads - 1)];
}

void set_registers(int registers) {
  if (!gather_lanes("setmaxnreg")) return;
  current->warp->registers = registers;
  // A block starts with an equal share for each thread, in steps of eight.
  constexpr int sm_registers = 64 * 1024;
  const int threads = current->block->thread_count;
  const int pool = sm_registers / threads / 8 * 8 * threads;
  int taken = 0;
  for (const Warp& warp : current->block->warps) taken += warp.registers * warp_threads;
  if (taken > pool) fault("the block's warps take ", taken, " registers, and it has ", pool);
  release_lanes();
}

}  // namespace turnout::emulation

namespace turnout::tile::ptx {

using namespace emulation;

void warp_sync() {
  if (gather_lanes("warp_sync")) release_lanes();
}

uint32_t ballot(bool vote) {
  return exchange("ballot", vote, [](auto& results, const auto& operands) {
    results.fill(lanes_with(1, operands));
  });
}

uint32_t match(int value) {
  return exchange("match", value, [](auto& results, const auto& operands) {
    for (int lane = 0; lane < warp_threads; ++lane) {
      results[lane] = lanes_with(operands[lane], operands);
    }
  });
}

uint32_t warp_max(uint32_t value) {
  return exchange("warp_max", value, [](auto& results, const auto& operands) {
    results.fill(*std::max_element(operands.begin(), operands.end()));
  });
}

uint32_t warp_min(uint32_t value) {
  return exchange("warp_min", value, [](auto& results, const auto& operands) {
    results.fill(*std::min_element(operands.begin(), operands.end()));
  });
}

bool elect_one() {
  exchange("elect_one", 0, [](auto&, const auto&) {});
  return current->lane == launch_state.elected_lane;
}

}  // namespace turnout::tile::ptx
