// mma.sync. The last lane to arrive multiplies for the warp.
#include "turnout/tile/ptx/mma.h"

#include <cstring>

#include "machine/card.h"
#include "machine/scheduler.h"
#include "machine/tensor_core.h"

namespace turnout::emulation {

void run_mma(Element element, void* d, const tile::Quad& a, uint32_t b_low, uint32_t b_high) {
  Warp& warp = *current->warp;
  warp.matrices[current->lane] = a;
  warp.operands[current->lane] = b_low;
  warp.second_operands[current->lane] = b_high;
  warp.targets[current->lane] = d;
  if (!gather_lanes("mma")) return;
  if (element == Element::e4m3) require(tile::ptx::has_fp8(), "mma on E4M3");

  constexpr int width = 8;
  OperandRow a_rows[warp_rows];
  OperandRow b_rows[width];
  SumColumn columns[width];
  const auto for_each_sum = [&](auto visit) {
    for (int lane = 0; lane < warp_threads; ++lane) {
      for (int i = 0; i < 4; ++i) {
        visit(static_cast<uint32_t*>(warp.targets[lane])[i],
              columns[lane % 4 * 2 + i % 2].row[lane / 4 + i / 2 * 8]);
      }
    }
  };
  for (int lane = 0; lane < warp_threads; ++lane) {
    place_fragment(a_rows, lane, warp.matrices[lane]);
    std::memcpy(b_rows[lane / 4].bytes + lane % 4 * 4, &warp.operands[lane], 4);
    std::memcpy(b_rows[lane / 4].bytes + lane % 4 * 4 + 16, &warp.second_operands[lane], 4);
  }
  for_each_sum([](uint32_t& in_register, uint32_t& sum) { sum = in_register; });
  multiply_add(columns, a_rows, b_rows, width, element);
  for_each_sum([](uint32_t& in_register, uint32_t& sum) { in_register = sum; });
  release_lanes();
}

}  // namespace turnout::emulation
