// A small pipelined GEMM, with a switch for each way to get its synchronization wrong.
#include <vector>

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
using tile::s8;

constexpr int blocks = 4;
constexpr int stages = 2;
constexpr int rounds = 8;
constexpr int width = 8;
constexpr int tile_bytes = width * tile::slab_bytes;

enum class Mistake {
  none,
  no_wait_for_full,
  no_wait_for_empty,
  wrong_phase,
  early_release,
  sums_read_early,
  operand_changed,
  no_proxy_fence,
  too_many_bytes,
};

struct Params {
  Mistake mistake;
  bool bulk;
  const int8_t* tiles;  ///< [round][row][byte]
  int32_t* sums;        ///< [block][thread][sum]
};

struct Storage {
  int8_t tiles[stages][tile_bytes];
  uint64_t full[stages];
  uint64_t empty[stages];
};

void load(const Params& params, Storage& storage, int lane) {
  for (int round = 0; round < rounds; ++round) {
    const int stage = round % stages;
    const tile::SharedAddress to = ptx::shared_address(storage.tiles[stage]);
    const tile::SharedAddress full = ptx::shared_address(&storage.full[stage]);
    const int8_t* from = params.tiles + round * tile_bytes;
    if (params.mistake != Mistake::no_wait_for_empty) {
      ptx::mbarrier_wait(ptx::shared_address(&storage.empty[stage]), round / stages % 2 ^ 1);
    }
    if (!params.bulk) {
      for (int at = lane * 16; at < tile_bytes; at += 512) ptx::cp_async_16(to + at, from + at, 16);
      ptx::cp_async_arrive(full);
    } else if (ptx::elect_one()) {
      const int extra = params.mistake == Mistake::too_many_bytes ? 16 : 0;
      ptx::mbarrier_arrive_expect(full, tile_bytes + extra);
      ptx::tma_load_bulk(to, from, tile_bytes, full, tile::Eviction::normal);
    }
  }
}

/// Multiplies by ones, so each sum is that of a row of every tile, whatever the swizzle.
void multiply(const Params& params, Storage& storage, int thread) {
  const auto unless = [&](Mistake mistake) { return params.mistake != mistake; };
  tile::detail::Fragment<s8> ones = {{{0x01010101, 0x01010101, 0x01010101, 0x01010101}}};
  tile::detail::Accumulator<int32_t, width> sums = {};
  int32_t* out = params.sums + (blockIdx.x * 128 + thread) * 4;
  for (int round = 0; round < rounds; ++round) {
    const int stage = round % stages;
    const auto release = [&] {
      if (ptx::elect_one()) ptx::mbarrier_arrive(ptx::shared_address(&storage.empty[stage]));
    };
    if (unless(Mistake::no_wait_for_full)) {
      ptx::mbarrier_wait(ptx::shared_address(&storage.full[stage]),
                         unless(Mistake::wrong_phase) ? round / stages % 2 : 0);
    }
    if (!params.bulk && unless(Mistake::no_proxy_fence)) ptx::fence_proxy_async();
    ptx::wgmma_fence();
    const tile::detail::SwizzledTile<s8> b{ptx::shared_address(storage.tiles[stage])};
    for (int step = 0; step < 4; ++step) tile::detail::wgmma<width>(sums, ones, b.step(step));
    ptx::wgmma_commit();
    if (!unless(Mistake::early_release)) release();
    if (!unless(Mistake::operand_changed)) ++ones.registers.word[2];
    if (unless(Mistake::sums_read_early)) ptx::wgmma_wait<0>();
    for (int i = 0; i < 4; ++i) out[i] = sums.value[i];
    ptx::wgmma_wait<0>();
    if (unless(Mistake::early_release)) release();
  }
}

__global__ void pipeline(const Params params) {
  auto& storage = *reinterpret_cast<Storage*>(ptx::shared_memory());
  const int thread = static_cast<int>(threadIdx.x);
  if (thread < stages) {
    ptx::mbarrier_init(ptx::shared_address(&storage.full[thread]), params.bulk ? 1 : 32);
    ptx::mbarrier_init(ptx::shared_address(&storage.empty[thread]), 4);
    ptx::fence_proxy_async();
  }
  ptx::block_sync();
  if (thread < 128) {
    multiply(params, storage, thread);
  } else {
    load(params, storage, thread - 128);
  }
}

bool run(Mistake mistake, bool bulk) {
  alignas(16) int8_t tiles[rounds * tile_bytes];
  int32_t expected[width] = {};
  for (int i = 0; i < rounds * tile_bytes; ++i) {
    tiles[i] = static_cast<int8_t>(i * i % 101);
    expected[i / tile::slab_bytes % width] += tiles[i];
  }
  std::vector<int32_t> sums(blocks * 128 * 4);
  cuda::launch(pipeline, {.ctas = blocks, .threads = 160, .shared_bytes = sizeof(Storage)},
               {mistake, bulk, tiles, sums.data()}, nullptr);
  for (size_t i = 0; i < sums.size(); ++i) {
    if (sums[i] != expected[i / 4 % 4 * 2 + i % 2]) return false;
  }
  return true;
}

}  // namespace

Scenarios pipeline_scenarios() {
  const auto with = [](Mistake mistake, bool bulk = true) {
    return [=] { return run(mistake, bulk); };
  };
  return {{"none", [] { return run(Mistake::none, true) && run(Mistake::none, false); }},
          {"no_wait_for_full", with(Mistake::no_wait_for_full)},
          {"no_wait_for_cp_async", with(Mistake::no_wait_for_full, false)},
          {"no_wait_for_empty", with(Mistake::no_wait_for_empty)},
          {"wrong_phase", with(Mistake::wrong_phase)},
          {"early_release", with(Mistake::early_release)},
          {"sums_read_early", with(Mistake::sums_read_early)},
          {"operand_changed", with(Mistake::operand_changed)},
          {"cp_async_without_fence", with(Mistake::no_proxy_fence, false)},
          {"too_many_bytes", with(Mistake::too_many_bytes)}};
}

}  // namespace turnout::mistakes
