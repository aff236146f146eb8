// Asynchronous copies between global and shared memory.
#pragma once

#include "turnout/tile/types.h"

namespace turnout::tile::ptx {

/// One thread. Copies `bytes` and counts them on `barrier`. Sizes and addresses are multiples
/// of 16.
TURNOUT_DEVICE void tma_load_bulk(SharedAddress to, const void* from, uint32_t bytes,
                                  SharedAddress barrier, Eviction eviction) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(static_cast<uint64_t>(eviction))
      : "memory");
}

/// One thread. Copies the box of `map` that starts at (`column`, `row`) and counts the whole box on
/// `barrier`. Elements outside the tensor arrive as zeros. `map` is a __grid_constant__ parameter.
TURNOUT_DEVICE void tma_load_2d(SharedAddress to, const TensorMap* map, int column, int row,
                                SharedAddress barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
      "l"(map), "r"(column), "r"(row), "r"(barrier)
      : "memory");
}

/// As `tma_load_2d`, for a map of three dimensions.
TURNOUT_DEVICE void tma_load_3d(SharedAddress to, const TensorMap* map, int column, int row,
                                int depth, SharedAddress barrier, Eviction eviction) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(map), "r"(column), "r"(row), "r"(depth), "r"(barrier),
      "l"(static_cast<uint64_t>(eviction))
      : "memory");
}

/// As `tma_load_2d`, for a map of four dimensions.
TURNOUT_DEVICE void tma_load_4d(SharedAddress to, const TensorMap* map, int column, int row,
                                int depth, int batch, SharedAddress barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
      "l"(map), "r"(column), "r"(row), "r"(depth), "r"(batch), "r"(barrier)
      : "memory");
}

/// One thread. Makes the current phase of `barrier` wait for `bytes` more of TMA copies.
TURNOUT_DEVICE void expect_copied_bytes(SharedAddress barrier, uint32_t bytes) {
  asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

/// One thread. Starts to copy a box the other way, dropping what lies outside the tensor. No
/// coordinate is negative. It writes whole pieces of 16 bytes, even past the end of a row.
TURNOUT_DEVICE void tma_store_4d(const TensorMap* map, int column, int row, int depth, int batch,
                                 SharedAddress from) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(
          map),
      "r"(column), "r"(row), "r"(depth), "r"(batch), "r"(from)
      : "memory");
}

/// One thread. Returns once all its earlier `tma_store_4d` have read their shared memory.
TURNOUT_DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

/// One thread. Asks L2 for `bytes` bytes, with no effect on results. Both are multiples of 16.
TURNOUT_DEVICE void prefetch_bytes(const void* from, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

/// One thread. A hint, with no effect on results.
TURNOUT_DEVICE void prefetch_tensor_map(const TensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

/// One thread. Reads `source_bytes` (0 to 16) and fills the rest of 16 aligned bytes with zeros.
TURNOUT_DEVICE void cp_async_16(SharedAddress to, const void* from, uint32_t source_bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(source_bytes)
               : "memory");
}

/// One thread. Copies four aligned bytes.
TURNOUT_DEVICE void cp_async_4(SharedAddress to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

/// One thread. Makes one of `barrier`'s counted arrivals once all its earlier `cp_async` have
/// landed.
TURNOUT_DEVICE void cp_async_arrive(SharedAddress barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

/// One thread. Makes the current phase of `barrier` wait until all its earlier `cp_async` have
/// landed. This is not one of the counted arrivals, and must come before the last of them.
TURNOUT_DEVICE void cp_async_expect(SharedAddress barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

/// One thread. Returns once all its earlier `cp_async` have landed.
TURNOUT_DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace turnout::tile::ptx
