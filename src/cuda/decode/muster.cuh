// Settles which blocks are running together, because only those may wait for each other.
//
// Each block signs a roll. One that waits long for the rest signs out again and ends, which makes
// room for them. Nobody can sign out once all have signed in, so the last block always stays, and
// all that stay agree on how many they are. On a GPU with room for the whole grid, all stay.
#pragma once

#include "cuda/decode/params.h"
#include "turnout/tile/ptx/barrier.h"
#include "turnout/tile/ptx/flags.h"
#include "turnout/tile/ptx/shared.h"
#include "turnout/tile/ptx/warp.h"

namespace turnout::cuda {

namespace ptx = tile::ptx;

/// One word of the workspace: a mark, the blocks that left, and the blocks that came. The workspace
/// arrives with any contents, so a word without the mark is an empty roll, and no launch leaves the
/// mark behind. Its 44 bits are no value that Turnout writes, in any type.
class Roll {
 public:
  TURNOUT_DEVICE explicit Roll(uint64_t* word) : word_(word) {}

  TURNOUT_DEVICE void sign_in() const {
    for (uint64_t expected = 0;;) {
      const uint64_t held = ptx::compare_and_swap(word_, expected, mark << 2 * count_bits);
      if (held == expected || held >> 2 * count_bits == mark) break;
      expected = held;
    }
    ptx::add_release(word_, 1);
  }

  /// How many blocks stay, or 0 if this one does not.
  TURNOUT_DEVICE int wait_for_all() {
    for (int polls = 0;; ++polls) {
      held_ = ptx::load_acquire(word_);
      if ((held_ & count_mask) == gridDim.x) break;
      if (polls < patience) {
        ptx::poll_again();
      } else if (ptx::compare_and_swap(word_, held_, held_ + (1 << count_bits)) == held_) {
        return 0;
      }
    }
    return static_cast<int>(gridDim.x - (held_ >> count_bits & count_mask));
  }

  /// The last block to have read the full roll.
  TURNOUT_DEVICE void erase() const { ptx::compare_and_swap(word_, held_, 0); }

 private:
  static constexpr uint64_t mark = 0xFFB580FFD38;
  static constexpr int count_bits = 10;
  static constexpr uint64_t count_mask = (1 << count_bits) - 1;
  static constexpr int patience = 48;  // About 30 microseconds.
  static_assert(max_decode_blocks <= count_mask);

  uint64_t* word_;
  uint64_t held_ = 0;
};

/// One warp. Each block first marks its part of the rows as unwritten, so a full roll also says
/// that the rows may be written and polled.
TURNOUT_DEVICE void muster(const DecodeParams& params, DecodeStorage& storage, int lane) {
  const int step = static_cast<int>(gridDim.x) * tile::warp_threads;
  for (int quad = static_cast<int>(blockIdx.x) * tile::warp_threads + lane;
       quad < params.exchanged_quads; quad += step) {
    params.exchanged[quad] = {unwritten, unwritten, unwritten, unwritten};
  }
  ptx::warp_sync();
  if (lane != 0) return;
  Roll roll(params.roll);
  roll.sign_in();
  const int size = roll.wait_for_all();
  const auto announce = [&](int rank) TURNOUT_INLINED {
    storage.crew_rank = rank;
    storage.crew_size = size;
    ptx::mbarrier_arrive(ptx::shared_address(&storage.mustered));
  };
  if (size == 0) return announce(0);
  const bool all_stay = size == static_cast<int>(gridDim.x);
  if (all_stay) announce(static_cast<int>(blockIdx.x));
  const int rank = atomicAdd(reinterpret_cast<int*>(params.exchanged), 1) + 1;  // From `unwritten`.
  if (!all_stay) announce(rank);
  if (rank == size - 1) roll.erase();
}

}  // namespace turnout::cuda
