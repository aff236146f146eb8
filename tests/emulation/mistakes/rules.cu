// Kernels of a few lines, each of which breaks one of the hardware's rules.
#include "cuda/common/runtime.h"
#include "mistakes.h"
#include "turnout/tile/detail/wgmma.h"
#include "turnout/tile/ptx/barrier.h"
#include "turnout/tile/ptx/copy.h"
#include "turnout/tile/ptx/shared.h"
#include "turnout/tile/ptx/warp.h"
#include "turnout/tile/shared_tile.h"

namespace turnout::mistakes {
namespace {

namespace ptx = tile::ptx;

constexpr int shared_bytes = 8192;
alignas(16) const uint8_t source[64] = {};

/// One thread's code. It returns whether what it saw was right.
using Body = bool (*)(tile::SharedAddress shared);

struct Params {
  Body body;
  bool* right;
};

__global__ void run_body(const Params params) {
  if (!params.body(ptx::shared_address(ptx::shared_memory()))) *params.right = false;
}

std::function<bool()> launched(Body body, cuda::LaunchShape shape) {
  return [=] {
    bool right = true;
    cuda::launch(run_body, shape, {body, &right}, nullptr);
    return right;
  };
}

std::function<bool()> in_threads(int threads, Body body) {
  return launched(body, {.threads = threads, .shared_bytes = shared_bytes});
}

bool nothing(tile::SharedAddress) { return true; }

bool read_unwritten(tile::SharedAddress shared) { return *ptx::shared_pointer<int>(shared) == 0; }

template <int Neighbour>
bool read_without_barrier(tile::SharedAddress shared) {
  auto* slots = ptx::shared_pointer<unsigned>(shared);
  slots[threadIdx.x] = threadIdx.x;
  return slots[threadIdx.x ^ Neighbour] == (threadIdx.x ^ Neighbour);
}

bool store_past_end(tile::SharedAddress shared) {
  ptx::shared_pointer<int>(shared)[shared_bytes / 4 + 1] = 0;
  return true;
}

template <int To, int From, int Bytes>
bool copy_and_leave(tile::SharedAddress shared) {
  ptx::mbarrier_init(shared, 1);
  ptx::tma_load_bulk(shared + To, source + From, Bytes, shared, tile::Eviction::normal);
  return true;
}

bool wait_on_nothing(tile::SharedAddress shared) {
  ptx::mbarrier_wait(shared, 0);
  return true;
}

bool miss_barriers(tile::SharedAddress) {
  if (threadIdx.x < 64) ptx::bar_sync(3, 96);
  if (threadIdx.x >= 64 && threadIdx.x < 70) ptx::shuffle(0, 0);
  return true;
}

bool diverge(tile::SharedAddress) {
  return threadIdx.x % 2 == 0 ? ptx::ballot(true) != 0 : ptx::elect_one();
}

bool take_all_registers(tile::SharedAddress) {
  ptx::grow_registers<232>();
  return true;
}

template <bool Waits>
bool multiply_stored(tile::SharedAddress shared) {
  *ptx::shared_pointer<tile::Quad>(shared + threadIdx.x * 16) = {};
  ptx::block_sync();
  const tile::detail::SwizzledTile<tile::s8> operand{shared};
  tile::detail::Accumulator<int32_t, 8> sums = {};
  ptx::wgmma_fence();
  tile::detail::wgmma<8>(sums, operand.step(0), operand.step(0));
  ptx::wgmma_commit();
  if (Waits) ptx::wgmma_wait<0>();
  return true;
}

}  // namespace

Scenarios rule_scenarios() {
  return {
      {"read_unwritten", in_threads(1, read_unwritten)},
      {"no_warp_sync", in_threads(32, read_without_barrier<1>)},
      {"no_block_sync", in_threads(64, read_without_barrier<32>)},
      {"store_past_end", in_threads(1, store_past_end)},
      {"copy_past_end", in_threads(1, copy_and_leave<shared_bytes - 16, 0, 32>)},
      {"misaligned_target", in_threads(1, copy_and_leave<24, 0, 32>)},
      {"misaligned_source", in_threads(1, copy_and_leave<32, 8, 32>)},
      {"copy_outlives_block", in_threads(1, copy_and_leave<32, 0, 32>)},
      {"uninitialized_mbarrier", in_threads(1, wait_on_nothing)},
      {"missed_barriers", in_threads(96, miss_barriers)},
      {"diverged_warp", in_threads(32, diverge)},
      {"too_many_registers", in_threads(384, take_all_registers)},
      {"store_without_fence", in_threads(128, multiply_stored<true>)},
      {"wgmma_outlives_thread", in_threads(128, multiply_stored<false>)},
      {"too_many_threads", in_threads(1056, nothing)},
      {"no_blocks", launched(nothing, {.ctas = 0, .threads = 32})},
      {"too_much_memory", launched(nothing, {.threads = 32, .shared_bytes = 228 * 1024})},
      {"pdl_without_wait", launched(nothing, {.threads = 32, .pdl = true})},
  };
}

}  // namespace turnout::mistakes
