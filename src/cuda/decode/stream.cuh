// The ring through which a block's weights flow, from its first up panel to its last down panel.
//
// A stage is a chunk of consecutive blocks of one panel. The math warpgroups take a round of
// panels, one each, and stages go to them in turn, so one busy warpgroup has the whole ring. Each
// has its own `full` barrier for a stage, since it does not see the phases that the others wait
// for. The threads that read a stage arrive on its `empty` barrier, for which the loader waits.
#pragma once

#include "cuda/decode/agenda.cuh"
#include "cuda/weights/strided.cuh"
#include "turnout/tile/ptx/copy.h"

namespace turnout::cuda {

/// How many warpgroups have a panel in the round that starts at `panel`.
TURNOUT_DEVICE int round_size(const Job& job, int panel, int panels) {
  int size = 0;
#pragma unroll
  for (int i = 0; i < decode_warpgroups; ++i) size += panel + i * job.panel_step < panels ? 1 : 0;
  return size;
}

template <class Policy>
class WeightLoader {
 public:
  TURNOUT_DEVICE WeightLoader(const DecodeParams& params, DecodeStorage& storage)
      : params_(params), storage_(storage) {}

  /// A whole warp.
  TURNOUT_DEVICE void load(const Job& job) {
    const DecodeProduct& product = params_.products[job.product];
    const WeightLayout layout = product.layout;
    const int64_t step_bytes = layout.block_at(0, job.panel_step, 0);
#pragma unroll 1
    for (int panel = job.first_panel; panel < layout.panels;
         panel += decode_warpgroups * job.panel_step) {
      const int size = round_size(job, panel, layout.panels);
      const uint8_t* chunk = product.data + layout.block_at(job.expert, panel, 0);
      const uint8_t* factors = product.data + layout.factor_at(job.expert, panel * panel_rows);
#pragma unroll 1
      for (int block = 0; block < layout.blocks; block += Policy::chunk_blocks) {
        const int bytes = min(Policy::chunk_blocks, layout.blocks - block) * layout.block.bytes;
        const bool with_factors = Policy::has_factors && block == 0 && layout.factor_offset != 0;
#pragma unroll 1
        for (int warpgroup = 0; warpgroup < size; ++warpgroup) {
          const auto copy = [&](tile::SharedAddress to, tile::SharedAddress full) TURNOUT_INLINED {
            if constexpr (Policy::is_strided) {
              copy_strided_block<Policy>(to, &params_.weight_maps[job.product * 2], layout.gate,
                                         job.expert, panel + warpgroup * job.panel_step, block,
                                         full, params_.eviction);
            } else {
              ptx::bulk_copy(to, chunk + warpgroup * step_bytes, bytes, full, params_.eviction);
            }
            if (with_factors) {
              ptx::bulk_copy(to + params_.shared.factor_offset,
                             factors + warpgroup * job.panel_step * factor_bytes, factor_bytes,
                             full, params_.eviction);
            }
          };
          fill_stage(warpgroup, bytes + (with_factors ? factor_bytes : 0), copy);
        }
        chunk += bytes;
      }
    }
  }

 private:
  static constexpr int factor_bytes = panel_rows * 4;

  /// `copy(stage, barrier)` starts the copies of `bytes` bytes.
  template <class Copy>
  TURNOUT_DEVICE void fill_stage(int warpgroup, int bytes, const Copy& copy) {
    const tile::SharedAddress full = ptx::shared_address(&storage_.full[warpgroup][stage_]);
    const tile::SharedAddress to = ptx::shared_address(&storage_) + params_.shared.ring.at(stage_);
    if (laps_ > 0) ptx::mbarrier_wait(ptx::shared_address(&storage_.empty[stage_]), ~laps_ & 1);
    if (ptx::elect_one()) {
      ptx::mbarrier_arrive_expect(full, bytes);
      copy(to, full);
    }
    if (++stage_ == params_.shared.stages) {
      stage_ = 0;
      ++laps_;
    }
  }

  const DecodeParams& params_;
  DecodeStorage& storage_;
  int stage_ = 0;
  uint32_t laps_ = 0;
};

/// A math warp's place in the ring.
class WeightReader {
 public:
  TURNOUT_DEVICE WeightReader(const DecodeParams& params, DecodeStorage& storage, int warpgroup)
      : shared_(params.shared), storage_(storage), warpgroup_(warpgroup) {}

  /// Every warpgroup, also one that has no panel in the round.
  TURNOUT_DEVICE void begin_round(int size, int chunks) {
    step_ = size;
    stage_ = wrapped(next_round_ + warpgroup_);
    next_round_ = static_cast<int>(static_cast<unsigned>(next_round_ + size * chunks) %
                                   static_cast<unsigned>(shared_.stages));
  }

  TURNOUT_DEVICE tile::SharedAddress wait_for_chunk() const {
    ptx::mbarrier_wait(ptx::shared_address(&storage_.full[warpgroup_][stage_]),
                       parities_ >> stage_ & 1);
    return ptx::shared_address(&storage_) + shared_.ring.at(stage_);
  }

  TURNOUT_DEVICE void release_chunk() {
    ptx::mbarrier_arrive(ptx::shared_address(&storage_.empty[stage_]));
    parities_ ^= 1U << stage_;
    stage_ = wrapped(stage_ + step_);
  }

 private:
  TURNOUT_DEVICE int wrapped(int stage) const {
    return stage < shared_.stages ? stage : stage - shared_.stages;
  }

  const DecodeShared& shared_;
  DecodeStorage& storage_;
  int warpgroup_;
  int stage_ = 0;
  int step_ = 0;
  int next_round_ = 0;
  uint32_t parities_ = 0;
};

}  // namespace turnout::cuda
