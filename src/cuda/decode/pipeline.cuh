// The pipeline through which the decode kernel's weights flow.
#pragma once

#include "cuda/common/bulk_copy.cuh"
#include "cuda/decode/scheduler.cuh"
#include "cuda/weights/strided.cuh"

namespace turnout::cuda {

/// Fills the pipeline, from a CTA's first up panel to its last down panel. A stage is a chunk of
/// consecutive blocks of one panel. The math warpgroups take a round of panels, one each, and
/// stages go to them in turn, so a lone busy warpgroup has the whole pipeline. Each has its own
/// `full` barrier for a stage, since it does not see the phases that the others wait for. The
/// threads that read a stage arrive on its `empty` barrier, for which the loader waits.
template <class Policy>
class WeightLoader {
 public:
  /// Of two loaders, each copies one `half` of every chunk.
  TURNOUT_DEVICE WeightLoader(const DecodeParams& params, DecodeStorage& storage, int half)
      : params_(params), storage_(storage), half_(half) {}

  /// A whole warp.
  TURNOUT_DEVICE void load(Share share) {
    const DecodeGemm& gemm = params_.gemms[share.gemm];
#pragma unroll 1
    while (share.first < share.end) {
      const int size = round_size(gemm, share);
      load_round(gemm, share, size);
      share.first += size * share.step;
    }
  }

 private:
  static constexpr int factor_bytes = panel_rows * 4;

  TURNOUT_DEVICE void load_round(const DecodeGemm& gemm, const Share& share, int size) {
    const WeightLayout layout = gemm.layout;
    int experts[decode_warpgroups] = {};
    int panels[decode_warpgroups] = {};
    const uint8_t* chunks[decode_warpgroups] = {};
#pragma unroll
    for (int i = 0; i < decode_warpgroups; ++i) {
      if (i >= size) break;
      const int index = share.first + i * share.step;
      experts[i] = ptx::shuffle(storage_.job_experts[gemm.job_of(index)], 0);
      panels[i] = gemm.panel_of(index);
      chunks[i] = gemm.weights.of(experts[i], layout) + layout.block_at(0, panels[i], 0);
    }
#pragma unroll 1
    for (int block = 0; block < layout.blocks; block += gemm.chunk_blocks) {
      const int bytes = min(gemm.chunk_blocks, layout.blocks - block) * layout.block.bytes;
      const bool with_factors = Policy::has_factors && block == 0 && layout.factor_offset != 0;
#pragma unroll
      for (int i = 0; i < decode_warpgroups; ++i) {
        if (i >= size) break;
        const auto copy = [&](tile::SharedAddress to, tile::SharedAddress full) TURNOUT_INLINED {
          if constexpr (!Policy::is_strided) {
            const int first = half_ * half_block_bytes;
            const int end = ptx::has_tma() || half_ == 1 ? bytes : half_block_bytes;
            copy_run(to + first, chunks[i] + first, end - first, full, params_.eviction);
          } else if (ptx::has_tma()) {
            copy_strided_block<Policy>(to, &params_.weight_maps[share.gemm * 2], layout.gate,
                                       experts[i], panels[i], block, full, params_.eviction);
          } else {
            gather_strided_block<Policy, 2>(to, &params_.weight_tensors[share.gemm * 2],
                                            layout.gate, experts[i], panels[i], block,
                                            fresh_thread_index() % tile::warp_threads, half_);
          }
          if (with_factors && half_ == 0) {
            copy_run(
                to + params_.shared.factor_offset,
                gemm.weights.of(experts[i], layout) + layout.factor_at(0, panels[i] * panel_rows),
                factor_bytes, full, params_.eviction);
          }
        };
        fill_next(i, bytes + (with_factors ? factor_bytes : 0), copy);
        chunks[i] += bytes;
      }
    }
  }

  /// `copy(stage, barrier)` starts the copies of `bytes` bytes.
  template <class Copy>
  TURNOUT_DEVICE void fill_next(int warpgroup, int bytes, const Copy& copy) {
    const tile::SharedAddress full = ptx::shared_address(&storage_.full[warpgroup][stage_]);
    const tile::SharedAddress to =
        ptx::shared_address(&storage_) + params_.shared.pipeline.at(stage_);
    if (laps_ > 0) ptx::mbarrier_wait(ptx::shared_address(&storage_.empty[stage_]), ~laps_ & 1);
    fill_stage(full, bytes, [&]() TURNOUT_INLINED { copy(to, full); });
    if (++stage_ == params_.shared.stages) {
      stage_ = 0;
      ++laps_;
    }
  }

  const DecodeParams& params_;
  DecodeStorage& storage_;
  int half_;
  int stage_ = 0;
  uint32_t laps_ = 0;
};

/// A math warp's place in the pipeline.
class WeightReader {
 public:
  TURNOUT_DEVICE WeightReader(const DecodeParams& params, DecodeStorage& storage, int warpgroup)
      : shared_(params.shared), storage_(storage), warpgroup_(warpgroup) {}

  /// Every warpgroup, also one that has no panel in the round.
  TURNOUT_DEVICE void begin_round(int size, int chunks) {
    step_ = size;
    stage_ = wrapped(next_round_ + warpgroup_);
    next_round_ += size * chunks;
    next_round_ -= shared_.by_stages.into(next_round_) * shared_.stages;
  }

  TURNOUT_DEVICE tile::SharedAddress wait_for_chunk() const {
    ptx::mbarrier_wait(ptx::shared_address(&storage_.full[warpgroup_][stage_]),
                       parities_ >> stage_ & 1);
    return ptx::shared_address(&storage_) + shared_.pipeline.at(stage_);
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
