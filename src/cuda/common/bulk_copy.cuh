// Fills a stage of a pipeline with runs of bytes: by TMA, or where there is none, by a warp's
// cp.async.
#pragma once

#include "cuda/common/device.cuh"

namespace turnout::cuda {

/// What a call of `fill_stage` adds to its barrier's arrivals.
TURNOUT_DEVICE int fill_arrivals() { return ptx::has_tma() ? 1 : tile::warp_threads; }

/// A whole warp. `copy()` calls `copy_run` for `bytes` in all, whose landing arrives on `full`.
template <class Copy>
TURNOUT_DEVICE void fill_stage(tile::SharedAddress full, int bytes, const Copy& copy) {
  if (!ptx::has_tma()) {
    copy();
    ptx::cp_async_arrive(full);
  } else if (ptx::elect_one()) {
    ptx::mbarrier_arrive_expect(full, bytes);
    copy();
  }
}

/// Sizes and addresses are multiples of 16.
TURNOUT_DEVICE void copy_run(tile::SharedAddress to, const void* from, int bytes,
                             tile::SharedAddress full, tile::Eviction eviction) {
  if (ptx::has_tma()) return ptx::tma_load_bulk(to, from, bytes, full, eviction);
  // A warp issues slowly, so copies go in batches that share their address arithmetic.
  constexpr int pass_bytes = tile::warp_threads * 16;
  constexpr int batch_bytes = 8 * pass_bytes;
  const int own = static_cast<int>(threadIdx.x % tile::warp_threads) * 16;
  const uint8_t* source = static_cast<const uint8_t*>(from) + own;
  to += own;
#pragma unroll 1
  for (; bytes >= batch_bytes; bytes -= batch_bytes, to += batch_bytes, source += batch_bytes) {
#pragma unroll
    for (int i = 0; i < batch_bytes; i += pass_bytes) ptx::cp_async_16(to + i, source + i, 16);
  }
#pragma unroll 1
  for (; bytes > own; bytes -= pass_bytes, to += pass_bytes, source += pass_bytes)
    ptx::cp_async_16(to, source, 16);
}

/// A thread that has filled stages must outlive its copies.
TURNOUT_DEVICE void finish_filling() {
  if (!ptx::has_tma()) ptx::cp_async_wait_all();
}

}  // namespace turnout::cuda
