// wgmma. Starting one only records it: each warp reads its operands and writes its sums at the wait
// that covers it.
#include "turnout/tile/ptx/wgmma.h"

#include <cstring>

#include "machine/card.h"
#include "machine/fault.h"
#include "machine/scheduler.h"
#include "machine/tensor_core.h"

namespace turnout::emulation {
namespace {

constexpr int warpgroup_warps = tile::warpgroup_threads / warp_threads;

// Not on the stack, where every fiber that ever ran a wgmma would keep the pages.
OperandRow a_rows[warp_rows];
OperandRow b_rows[max_width];
SumColumn sum_columns[max_width];

uint32_t descriptor_field(uint64_t descriptor, int bit) {
  return static_cast<uint32_t>(descriptor >> bit & 0x3FFF) << 4;
}

void check_descriptor(uint64_t descriptor) {
  constexpr uint64_t known_bits = 0x40003FFF3FFF3FFF;
  if ((descriptor & ~known_bits) != 0) {
    fault("wgmma got descriptor 0x", std::hex, descriptor,
          ", with reserved bits, a base offset or a swizzle other than 128 bytes");
  }
}

/// Reads rows of the K-major matrix that `descriptor` names.
void read_rows(OperandRow* to, uint64_t descriptor, int first_row, int rows,
               SharedMemory::Moment start) {
  check_descriptor(descriptor);
  const auto field = [&](int bit) { return descriptor_field(descriptor, bit); };
  const bool swizzled = descriptor >> 62 == 1;
  const uint32_t piece_stride = swizzled ? piece_bytes : field(16);
  const uint32_t row_stride = swizzled ? 128 : piece_bytes;
  SharedMemory& shared = current->block->shared;
  for (int row = first_row; row < first_row + rows; ++row, ++to) {
    for (uint32_t piece = 0; piece < 2; ++piece) {
      const SharedAddress address =
          field(0) + row / 8 * field(32) + row % 8 * row_stride + piece * piece_stride;
      shared.read_operand(to->bytes + piece * piece_bytes,
                          swizzled ? swizzle_128(address) : address, start);
    }
  }
}

/// Reads columns of a swizzled matrix of 16-bit values whose 16 rows are K.
void read_columns(OperandRow* to, uint64_t descriptor, int columns, SharedMemory::Moment start) {
  check_descriptor(descriptor);
  if (descriptor >> 62 != 1) fault("a transposed wgmma operand must be swizzled");
  const auto field = [&](int bit) { return descriptor_field(descriptor, bit); };
  for (int k = 0; k < 16; ++k) {
    for (int column = 0; column < columns; column += 8) {
      const SharedAddress address =
          field(0) + column / 64 * field(16) + k / 8 * field(32) + k % 8 * 128 + column % 64 * 2;
      uint8_t piece[piece_bytes];
      current->block->shared.read_operand(piece, swizzle_128(address), start);
      for (int i = 0; i < 8; ++i) std::memcpy(to[column + i].bytes + 2 * k, piece + 2 * i, 2);
    }
  }
}

void read_fragment(OperandRow* to, const PendingWgmma& wgmma) {
  for (int lane = 0; lane < warp_threads; ++lane) {
    const tile::Quad& quad = *wgmma.a[lane];
    if (std::memcmp(&quad, &wgmma.a_at_start[lane], sizeof(quad)) != 0) {
      fault("lane ", lane, " changed a wgmma's register operand before the wait that covers it");
    }
    place_fragment(to, lane, quad);
  }
}

/// Calls `visit` with each sum's register and its place in `sum_columns`.
template <class Visit>
void for_each_sum(const PendingWgmma& wgmma, Visit visit) {
  const int width = wgmma.instruction.width;
  for (int lane = 0; lane < warp_threads; ++lane) {
    auto* d = static_cast<uint32_t*>(wgmma.sums[lane]);
    const int row = lane / 4;
    for (int column = lane % 4 * 2; column < width; column += 8, d += 4) {
      visit(d[0], sum_columns[column].row[row]);
      visit(d[1], sum_columns[column + 1].row[row]);
      visit(d[2], sum_columns[column].row[row + 8]);
      visit(d[3], sum_columns[column + 1].row[row + 8]);
    }
  }
}

void multiply(const Warp& warp, const PendingWgmma& wgmma) {
  const PendingWgmma::Instruction& instruction = wgmma.instruction;
  if (instruction.a_in_registers) {
    read_fragment(a_rows, wgmma);
  } else {
    read_rows(a_rows, instruction.a, warp.index % warpgroup_warps * warp_rows, warp_rows,
              wgmma.start);
  }
  if ((instruction.b & rows_are_k) != 0) {
    read_columns(b_rows, instruction.b & ~rows_are_k, instruction.width, wgmma.start);
  } else {
    read_rows(b_rows, instruction.b, 0, instruction.width, wgmma.start);
  }
  if (!instruction.accumulate) std::memset(sum_columns, 0, instruction.width * sizeof(SumColumn));
  multiply_add(sum_columns, a_rows, b_rows, instruction.width, instruction.element);
}

/// Completes the warp's oldest wgmma until `count` are done.
void complete_products(Warp& warp, uint64_t count) {
  bool sums_loaded = false;
  for (; warp.wgmmas_done < count; ++warp.wgmmas_done, warp.wgmmas.pop_front()) {
    const PendingWgmma& wgmma = warp.wgmmas.front();
    if (!sums_loaded && wgmma.instruction.accumulate) {
      for_each_sum(wgmma, [](uint32_t& in_register, uint32_t& sum) { sum = in_register; });
    }
    multiply(warp, wgmma);
    sums_loaded = warp.wgmmas_done + 1 < count && warp.wgmmas[1].sums == wgmma.sums &&
                  warp.wgmmas[1].instruction.width == wgmma.instruction.width;
    if (!sums_loaded) {
      for_each_sum(wgmma, [](uint32_t& in_register, uint32_t& sum) { in_register = sum; });
    }
  }
}

/// The first lane to reach a wgmma records it for the warp, and the others join it.
PendingWgmma& join_wgmma(const PendingWgmma::Instruction& instruction, void* d) {
  Thread& thread = *current;
  Warp& warp = *thread.warp;
  if (!thread.wgmma_fenced) fault("the thread's first wgmma has no wgmma_fence before it");
  const uint64_t position = thread.wgmma_started++ - warp.wgmmas_done;
  if (position == warp.wgmmas.size()) {
    if (warp.index / warpgroup_warps >= thread.block->thread_count / tile::warpgroup_threads) {
      fault("wgmma needs a warpgroup of 128 threads");
    }
    warp.wgmmas.emplace_back().instruction = instruction;
  }
  PendingWgmma& wgmma = warp.wgmmas[position];
  if (wgmma.instruction != instruction) fault("the lanes of a warp start different wgmma");
  // It cannot start before its last lane has reached it.
  wgmma.start = thread.block->shared.moment();
  wgmma.sums[thread.lane] = d;
  return wgmma;
}

}  // namespace

void start_wgmma(Element element, int width, void* d, uint64_t a, uint64_t b, bool accumulate) {
  join_wgmma({element, width, false, accumulate, a, b}, d);
}

void start_wgmma(Element element, int width, void* d, const tile::Quad& a, uint64_t b,
                 bool accumulate) {
  PendingWgmma& wgmma = join_wgmma({element, width, true, accumulate, 0, b}, d);
  wgmma.a[current->lane] = &a;
  wgmma.a_at_start[current->lane] = a;
}

void wait_for_wgmma(int pending_groups) {
  Warp& warp = *current->warp;
  std::vector<uint64_t>& groups = current->wgmma_groups;
  uint64_t count = warp.wgmmas_done;
  if (std::ssize(groups) > pending_groups) {
    count = groups[groups.size() - pending_groups - 1];
    groups.erase(groups.begin(), groups.end() - pending_groups);
  }
  warp.operands[current->lane] = static_cast<uint32_t>(count);
  if (!gather_lanes("wgmma_wait")) return;

  for (const uint32_t other : warp.operands) {
    if (other != static_cast<uint32_t>(count))
      fault("the lanes of a warp wait for different wgmma");
  }
  if (count > warp.wgmmas_done) {
    pause_for_wgmma();
    complete_products(warp, count);
  }
  release_lanes();
}

}  // namespace turnout::emulation

namespace turnout::tile::ptx {

using emulation::current;

void wgmma_fence() {
  emulation::require(has_tma(), "wgmma");
  current->wgmma_fenced = true;
}

void wgmma_commit() { current->wgmma_groups.push_back(current->wgmma_started); }

}  // namespace turnout::tile::ptx
