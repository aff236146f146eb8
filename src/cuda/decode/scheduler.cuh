// Which CTAs of the decode kernel work together, and what each of them does.
#pragma once

#include "cuda/common/device.cuh"
#include "cuda/decode/params.h"

namespace turnout::cuda {

/// A grid barrier that a CTA can opt out of. It settles which CTAs are resident together, because
/// only those may wait for each other. A CTA that waits too long opts out and exits, which makes
/// room for the rest. None can opt out once all have arrived, so the last one always stays, and all
/// that stay agree on their number. On a GPU with room for the whole grid, all stay.
///
/// Its state is one word of the workspace: a mark, the CTAs that opted out, and those that arrived.
/// A workspace may hold anything, so a word without the mark counts as empty, and no launch leaves
/// the mark behind. Its 44 bits are no value that Turnout writes, in any type.
class GridBarrier {
 public:
  TURNOUT_DEVICE explicit GridBarrier(uint64_t* word) : word_(word) {}

  TURNOUT_DEVICE void arrive() const {
    for (uint64_t expected = 0;;) {
      const uint64_t held = ptx::compare_and_swap(word_, expected, mark << 2 * count_bits);
      if (held == expected || held >> 2 * count_bits == mark) break;
      expected = held;
    }
    ptx::add_release(word_, 1);
  }

  /// How many CTAs stay, or 0 if this one opts out.
  TURNOUT_DEVICE int wait_for_all() {
    for (int polls = 0;; ++polls) {
      held_ = ptx::load_acquire(word_);
      if ((held_ & count_mask) == gridDim.x) break;
      if (polls < max_polls) {
        ptx::poll_again();
      } else if (ptx::compare_and_swap(word_, held_, held_ + (1 << count_bits)) == held_) {
        return 0;
      }
    }
    return static_cast<int>(gridDim.x - (held_ >> count_bits & count_mask));
  }

  /// Removes the mark. Called by the last CTA to pass the barrier.
  TURNOUT_DEVICE void reset() const { ptx::compare_and_swap(word_, held_, 0); }

 private:
  static constexpr uint64_t mark = 0xFFB580FFD38;
  static constexpr int count_bits = 10;
  static constexpr uint64_t count_mask = (1 << count_bits) - 1;
  static constexpr int max_polls = 48;  // About 30 microseconds.
  static_assert(max_decode_ctas <= count_mask);

  uint64_t* word_;
  uint64_t held_ = 0;
};

/// One warp. Each CTA first marks its part of the exchanged rows as unwritten, so passing the
/// barrier also means that the rows may be written and polled.
TURNOUT_DEVICE void join_grid_barrier(const DecodeParams& params, DecodeStorage& storage,
                                      int lane) {
  const int step = static_cast<int>(gridDim.x) * tile::warp_threads;
  for (int quad = static_cast<int>(blockIdx.x) * tile::warp_threads + lane;
       quad < params.exchanged_quads; quad += step) {
    params.exchanged[quad] = {unwritten, unwritten, unwritten, unwritten};
  }
  ptx::warp_sync();
  if (lane != 0) return;
  GridBarrier grid_barrier(params.grid_barrier);
  grid_barrier.arrive();
  const int size = grid_barrier.wait_for_all();
  const auto announce = [&](int rank) TURNOUT_INLINED {
    storage.resident_rank = rank;
    storage.resident_ctas = size;
    ptx::mbarrier_arrive(ptx::shared_address(&storage.barrier_passed));
  };
  if (size == 0) return announce(0);
  const bool all_stay = size == static_cast<int>(gridDim.x);
  if (all_stay) announce(static_cast<int>(blockIdx.x));
  // The counter starts at `unwritten`, which is -1.
  const int rank = atomicAdd(reinterpret_cast<int*>(params.exchanged), 1) + 1;
  if (!all_stay) announce(rank);
  if (rank == size - 1) grid_barrier.reset();
}

TURNOUT_DEVICE Slots* slots_by_expert(const DecodeParams& params, DecodeStorage& storage) {
  return ptx::shared_pointer<Slots>(ptx::shared_address(&storage) + params.shared.slots);
}

/// The loader warp, in every CTA alike. An expert's first route starts its job, which takes along
/// the later tokens' routes. A token's second route to one expert is a job of its own.
/// Returns the number of jobs.
TURNOUT_DEVICE int list_jobs(const DecodeParams& params, DecodeStorage& storage, int lane) {
  const int routes = params.tokens * params.slots;
  const int listed = params.experts - (params.has_shared_gemms() ? 1 : 0);
  if (params.has_shared_gemms() && lane == 0) {
    storage.job_slots[shared_job] = params.shared_slots;
    storage.job_experts[shared_job] = 0;
  }
  ptx::mbarrier_wait(ptx::shared_address(&storage.routed), 0);
  int jobs = 0;
#pragma unroll 1
  for (int route = lane; route - lane < routes; route += tile::warp_threads) {
    const int token = min(params.by_slots.into(route), params.tokens - 1);
    const int slot = route - token * params.slots;
    const int expert = route < routes ? storage.ids[route] : -1;
    const Slots own = Slots::only(token, slot);
    Slots slots = params.tokens > 1 && expert >= 0 ? slots_by_expert(params, storage)[expert] : own;
    if (slots.of(token) != slot) slots = own;
    const bool starts =
        expert >= 0 && expert < listed && (~slots.bytes & ((uint64_t{1} << 8 * token) - 1)) == 0;
    const uint32_t starters = ptx::ballot(starts);
    if (starts) {
      const int job = jobs + __popc(starters & ((1U << lane) - 1));
      storage.job_slots[job] = slots;
      storage.job_experts[job] = expert;
    }
    jobs += __popc(starters);
  }
  ptx::warp_sync();
  return jobs;
}

/// Returns how many CTAs are resident, or 0 if this one has opted out.
TURNOUT_DEVICE int wait_for_grid_barrier(const DecodeStorage& storage) {
  ptx::mbarrier_wait(ptx::shared_address(&storage.barrier_passed), 0);
  return ptx::shuffle(storage.resident_ctas, 0);
}

/// Takes a CTA's shares from the first loader warp to the others. Each warp counts them itself.
class ShareQueue {
 public:
  TURNOUT_DEVICE explicit ShareQueue(DecodeStorage& storage) : storage_(storage) {}

  TURNOUT_DEVICE void put(const Share& share) {
    const unsigned slot = count_ % queued_shares;
    if (count_ >= queued_shares) {
      ptx::mbarrier_wait(ptx::shared_address(&storage_.share_empty[slot]),
                         ~count_ / queued_shares % 2);
    }
    if (ptx::elect_one()) storage_.shares[slot] = share;
    // Each lane releases the jobs that it listed itself, which racecheck can follow.
    ptx::mbarrier_arrive(ptx::shared_address(&storage_.share_full[slot]));
    ++count_;
  }

  TURNOUT_DEVICE Share take() {
    const unsigned slot = count_ % queued_shares;
    ptx::mbarrier_wait(ptx::shared_address(&storage_.share_full[slot]),
                       count_++ / queued_shares % 2);
    const Share share = storage_.shares[slot];
    ptx::mbarrier_arrive(ptx::shared_address(&storage_.share_empty[slot]));
    // Shuffles tell the compiler that the warp agrees, so a share may live in uniform registers.
    const int kind = ptx::shuffle(share.gemm * 2 + (share.is_tentative ? 1 : 0), 0);
    return {static_cast<int16_t>(kind >> 1), (kind & 1) != 0, ptx::shuffle(share.first, 0),
            ptx::shuffle(share.end, 0), ptx::shuffle(share.step, 0)};
  }

 private:
  DecodeStorage& storage_;
  unsigned count_ = 0;
};

/// Cuts one GEMM's panels into a share for each of some CTAs.
class Partition {
 public:
  TURNOUT_DEVICE Partition(const DecodeGemm& gemm, unsigned jobs, unsigned ctas)
      : gemm_(gemm), panels_(gemm.layout.panels), jobs_(jobs), ctas_(ctas) {}

  TURNOUT_DEVICE Share share(unsigned number) const {
    if (!gemm_.stages_by_job || jobs_ == 0) return dealt_out(number);
    return jobs_ * least_ctas_per_job <= ctas_ ? within_one_job(number) : by_bytes(number);
  }

 private:
  static constexpr unsigned least_ctas_per_job = 4;  ///< Chosen on an H100, at 2 to 8 tokens.

  static TURNOUT_DEVICE Share range(unsigned first, unsigned end, unsigned step) {
    return {0, false, static_cast<int>(first), static_cast<int>(end), static_cast<int>(step)};
  }

  /// From the last CTA down, so the first jobs finish first, and the first CTAs have one panel
  /// less. Where some would have one and some two, fewer take two each, and finish together.
  TURNOUT_DEVICE Share dealt_out(unsigned number) const {
    const unsigned all = jobs_ * panels_;
    const unsigned first = ctas_ - 1 - number;
    const unsigned step = all > ctas_ && all <= 2 * ctas_ ? ceil_div(all, 2U) : ctas_;
    return range(first < step ? first : all, all, step);
  }

  /// With few jobs, latency counts: a CTA that served two would wait for rows twice.
  TURNOUT_DEVICE Share within_one_job(unsigned number) const {
    const unsigned part = number / jobs_;
    const unsigned job = number - part * jobs_;
    const unsigned parts = (ctas_ - 1 - job) / jobs_ + 1;
    return range(job * panels_ + ceil_div(part * panels_, parts),
                 job * panels_ + ceil_div((part + 1) * panels_, parts), 1);
  }

  /// With many, bandwidth counts: a CTA that had one up panel less takes as many more bytes here.
  TURNOUT_DEVICE Share by_bytes(unsigned number) const {
    const unsigned lighter = ctas_ - 1 - (jobs_ * gemm_.dealt_panels + ctas_ - 1) % ctas_;
    const unsigned all = jobs_ * panels_;
    const unsigned extra = min(gemm_.panels_per_dealt_panel, all / max(lighter, 1U));
    const auto start = [&](unsigned cta) TURNOUT_INLINED {
      return min(cta, lighter) * extra + cta * (all - lighter * extra) / ctas_;
    };
    return range(start(number), start(number + 1), 1);
  }

  const DecodeGemm& gemm_;
  unsigned panels_;
  unsigned jobs_;
  unsigned ctas_;
};

/// Lists a CTA's shares in order, for the loader warp.
///
/// Each GEMM is cut into one share for each CTA of the grid. A CTA finishes all its shares of the
/// up GEMM before it waits for any row, so CTAs cannot wait for each other in a cycle. A shared
/// expert with GEMMs of its own takes the first shares of both.
class ShareScheduler {
 public:
  TURNOUT_DEVICE ShareScheduler(const DecodeParams& params, const DecodeStorage& storage, int jobs)
      : params_(params), storage_(storage), jobs_(jobs), number_(static_cast<int>(blockIdx.x)) {
    if (!params.has_shared_gemms()) return;
    // Its part of the bytes, but a CTA for each up panel, which is the longest wait of all.
    const int ctas = static_cast<int>(gridDim.x);
    const float part =
        params.shared_size * ptx::reciprocal_approx(params.shared_size + static_cast<float>(jobs));
    const int wanted = max(static_cast<int>(part * static_cast<float>(ctas)),
                           min(params.gemms[2].layout.panels, ctas / 4));
    shared_ctas_ = min(max(wanted, 1), ctas - 1);
  }

  TURNOUT_DEVICE Share share() const {
    const bool is_shared = number_ < shared_ctas_;
    const int gemm = gemm_ + (is_shared ? 2 : 0);
    const int ctas = is_shared ? shared_ctas_ : static_cast<int>(gridDim.x) - shared_ctas_;
    Share share = Partition(params_.gemms[gemm], is_shared ? 1 : jobs_, ctas)
                      .share(number_ - (is_shared ? 0 : shared_ctas_));
    share.gemm = static_cast<int16_t>(gemm);
    share.is_tentative = is_first_;
    return share;
  }

  /// A CTA begins its own share of the up GEMM before the grid barrier completes. If any CTA opts
  /// out, that work is dropped and the resident ones share it out anew, so each word is written
  /// once.
  TURNOUT_DEVICE bool advance() {
    const int ctas = static_cast<int>(gridDim.x);
    const int size = wait_for_grid_barrier(storage_);
    if (size == 0) return false;
    const int rank = ptx::shuffle(storage_.resident_rank, 0);
    number_ = is_first_ && size != ctas ? rank : number_ + size;
    is_first_ = false;
    if (number_ < ctas) return true;
    number_ = rank;
    return ++gemm_ < 2;
  }

 private:
  const DecodeParams& params_;
  const DecodeStorage& storage_;
  int jobs_;
  int number_;
  int shared_ctas_ = 0;
  int gemm_ = 0;
  bool is_first_ = true;
};

/// How many warpgroups have a panel in the round that starts at `share.first`. Where shared
/// memory holds only one job's rows, a round stays within that job.
TURNOUT_DEVICE int round_size(const DecodeGemm& gemm, const Share& share) {
  const int job_end = (gemm.by_panels.into(share.first) + 1) * gemm.layout.panels;
  const int end = gemm.stages_by_job ? min(share.end, job_end) : share.end;
  int size = 0;
#pragma unroll
  for (int i = 0; i < decode_warpgroups; ++i) size += share.first + i * share.step < end ? 1 : 0;
  return size;
}

}  // namespace turnout::cuda
