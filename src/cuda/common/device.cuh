// What every kernel may use: PDL, and all of the tile layer but wgmma and clusters, which belong to
// sm90/. TMA is for where `ptx::has_tma` says so.
#pragma once

#include "turnout/tensor.h"
#include "turnout/tile/ptx/arithmetic.h"
#include "turnout/tile/ptx/barrier.h"
#include "turnout/tile/ptx/copy.h"
#include "turnout/tile/ptx/flags.h"
#include "turnout/tile/ptx/mma.h"
#include "turnout/tile/ptx/shared.h"
#include "turnout/tile/ptx/target.h"
#include "turnout/tile/ptx/warp.h"
#include "turnout/tile/register_tile.h"
#include "turnout/tile/shared_tile.h"

namespace turnout::cuda {

namespace ptx = tile::ptx;
using tile::detail::Accumulator;
using tile::detail::Descriptor;
using tile::detail::Fragment;
using tile::detail::pin;
using tile::detail::slab_steps;
using tile::detail::step_bytes;
using tile::detail::SwizzledTile;
using tile::detail::zero;

/// How a layer's kernels overlap, by programmatic dependent launch (PDL): each waits for the
/// previous kernel, and only then lets the next one start. So a kernel that is running knows that
/// everything before its predecessor is complete, and may read that at once.
TURNOUT_DEVICE void follow_previous_kernel() {
  ptx::wait_for_previous_kernel();
  ptx::launch_dependents();
}

/// A kernel that this is false for is never launched, and is left empty.
template <class T>
TURNOUT_DEVICE bool has_tensor_cores() {
  return !tile::same_type<T, tile::e4m3> || ptx::has_fp8();
}

TURNOUT_DEVICE float widen_bits(uint32_t bits, DType dtype) {
  if (dtype == DType::float16) return ptx::widen_pair<tile::f16>(bits).low;
  return __uint_as_float(dtype == DType::bfloat16 ? bits << 16 : bits);
}

/// The compiler cannot tell that this never changes, so what follows from it is not kept in
/// registers from one part of the kernel to the next.
TURNOUT_DEVICE int fresh_thread_index() {
  uint32_t thread = threadIdx.x;
  ptx::pin(thread);
  return static_cast<int>(thread % 1024);
}

}  // namespace turnout::cuda
