// TMA copies and cp_async. Each reads its source only when it lands.
#include "machine/copy.h"

#include <cstring>

#include "machine/card.h"
#include "machine/fault.h"
#include "machine/mbarrier.h"
#include "machine/scheduler.h"
#include "turnout/tile/ptx/copy.h"

namespace turnout::emulation {
namespace {

void check_source(const void* from, uint32_t alignment, const char* user) {
  if (from == nullptr || reinterpret_cast<uintptr_t>(from) % alignment != 0) {
    fault(user, " needs a source aligned to ", alignment, " bytes, and got ", from);
  }
}

void start_small_copy(const SmallCopy& copy) {
  if (copy.source_bytes > copy.bytes) {
    fault("cp_async is to read ", copy.source_bytes, " bytes, and takes 0 to ", copy.bytes);
  }
  check_source(copy.from, copy.bytes, "cp_async");
  current->block->shared.start_write(copy.to, copy.bytes, copy.bytes, "cp_async");
  current->copies.push_back(copy);
}

uint64_t small_copies_started(const Thread& thread) {
  return thread.copies_landed + thread.copies.size();
}

/// Lands what is left of the first `count` copies that `thread` started.
void land_small_copies(Thread& thread, uint64_t count) {
  auto copy = thread.copies.begin();
  for (; thread.copies_landed < count; ++thread.copies_landed, ++copy) {
    uint8_t bytes[piece_bytes] = {};
    std::memcpy(bytes, copy->from, copy->source_bytes);
    thread.block->shared.finish_write(copy->to, bytes, copy->bytes, Proxy::generic);
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

}  // namespace

Mbarrier& barrier_of_landed_copy(Block& block, SharedAddress barrier) {
  if (block.live_threads == 0) {
    fault("the block ended before a copy that signals the mbarrier at byte ",
          barrier - SharedMemory::first_address);
  }
  return find_mbarrier(block, barrier);
}

}  // namespace turnout::emulation

namespace turnout::tile::ptx {

using namespace emulation;

void tma_load_bulk(SharedAddress to, const void* from, uint32_t bytes, SharedAddress barrier,
                   Eviction) {
  require(has_tma(), "tma_load_bulk");
  if (bytes % piece_bytes != 0) fault("tma_load_bulk got ", bytes, " bytes, not a multiple of 16");
  check_source(from, piece_bytes, "tma_load_bulk");
  Block& block = *current->block;
  find_mbarrier(block, barrier);
  block.shared.start_write(to, bytes, piece_bytes, "tma_load_bulk");
  after_copy([=, &block] {
    block.shared.finish_write(to, from, bytes, Proxy::async);
    expect_bytes(barrier_of_landed_copy(block, barrier), -int64_t{bytes});
  });
}

void prefetch_tensor_map(const TensorMap*) { require(has_tma(), "prefetch_tensor_map"); }

void prefetch_bytes(const void*, uint32_t) { require(has_tma(), "prefetch_bytes"); }

void cp_async_16(SharedAddress to, const void* from, uint32_t source_bytes) {
  start_small_copy({to, from, 16, source_bytes});
}

void cp_async_4(SharedAddress to, const void* from) { start_small_copy({to, from, 4, 4}); }

void cp_async_arrive(SharedAddress barrier) {
  Thread& thread = *current;
  find_mbarrier(*thread.block, barrier);
  after_copy([&thread, barrier, count = small_copies_started(thread)] {
    land_small_copies(thread, count);
    arrive(barrier_of_landed_copy(*thread.block, barrier));
  });
}

void cp_async_expect(SharedAddress barrier) {
  ++find_mbarrier(*current->block, barrier).missing_arrivals;
  cp_async_arrive(barrier);
}

void expect_copied_bytes(SharedAddress barrier, uint32_t bytes) {
  expect_bytes(find_mbarrier(*current->block, barrier), bytes);
}

void cp_async_wait_all() {
  step_aside();
  land_small_copies(*current, small_copies_started(*current));
}

}  // namespace turnout::tile::ptx
