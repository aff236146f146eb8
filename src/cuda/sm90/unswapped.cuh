// The main loop and epilogue without swap-AB, for large FP8 tiles with block scales: tokens take
// wgmma's 64-row side.
//
// FP8 partial sums are promoted after every block. While wgmma runs, the register file has
// bandwidth for about one other instruction in four cycles, which the promotion fills. With
// swap-AB, each accumulator also needs its own product of two scales; here a thread has two tokens,
// and needs only four. The results are those of PromotedLoops, bit for bit.
#pragma once

#include "cuda/activations/activate.cuh"
#include "cuda/activations/piece.cuh"
#include "cuda/sm90/mainloop.cuh"
#include "cuda/sm90/params.h"
#include "cuda/sm90/scheduler.cuh"
#include "cuda/weights/panel_tile.h"

namespace turnout::cuda::sm90 {

/// Twins are two panels that lie back to back, as one wgmma operand. They share a pair of scales,
/// which follows them.
inline constexpr int twin_rows = 2 * panel_rows;
using TwinAccumulator = Accumulator<float, twin_rows>;

template <class Policy>
class UnswappedMainloop {
 public:
  using Accumulators = TwinAccumulator[Unswapped::tile_panels / 2];

  TURNOUT_DEVICE UnswappedMainloop(const GemmParams& params, tile::SharedAddress base,
                                   Stages<Policy, Unswapped>& stages, int warp)
      : params_(params),
        base_(base),
        stages_(stages),
        warpgroup_(warp / 4),
        token_(warp * 16 + static_cast<int>(threadIdx.x % tile::warp_threads / 4)) {}

  /// Accumulates the first `panels`. If their number is odd, the last one's twin gets garbage.
  template <int Twins = 1>
  TURNOUT_DEVICE void run(Accumulators& accumulators, int first_row, int panels) {
    if constexpr (Twins == 1) {
      if (panels > 2) return run<2>(accumulators, first_row, panels);
    }
    scales_ = base_ + (token_ + (params_.bulk_scales ? first_row & 3 : 0)) * 4;
    TwinAccumulator partial = {};
    stages_.wait_for_stage();
    Scales next = read_scales(0, panels);
    // All other work for a block overlaps this warpgroup's own wgmma. Shared memory is slow then,
    // so scales are read one wgmma batch ahead.
#pragma unroll 1
    for (int block = params_.weights.layout.blocks; block > 0; --block) {
#pragma unroll
      for (int twin = 0; twin < Twins; ++twin) {
        multiply(partial, twin);
        float scales[4];
        multiply_scales(scales, next);
        if (twin == Twins - 1) {
          stages_.advance();
          if (block > 1) {
            stages_.wait_for_stage();
            next = read_scales(0, panels);
          }
        } else {
          next.channels = read_scales(1, panels).channels;
        }
        ptx::wgmma_wait<0>();
        if (twin == Twins - 1) stages_.release_previous();
        promote(accumulators[twin], partial, scales);
      }
    }
  }

 private:
  using Element = typename Policy::Element;

  struct Scales {
    tile::FloatPair tokens;
    tile::FloatPair channels;
  };

  TURNOUT_DEVICE int twin_offset(int twin) const {
    return params_.shared.weights.at(stages_.stage()) + twin * 2 * params_.shared.panel_stride;
  }

  TURNOUT_DEVICE void multiply(TwinAccumulator& partial, int twin) const {
    const SwizzledTile<Element> tokens{within_cta(base_) +
                                       params_.shared.tokens.at(stages_.stage()) +
                                       warpgroup_ * 64 * tile::slab_bytes};
    const PanelTile<Element> weights{within_cta(base_) + twin_offset(twin)};
    pin<twin_rows>(partial);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < slab_steps; ++step) {
      wgmma<twin_rows>(partial, tokens.step(step), weights.step(step), step > 0);
    }
    ptx::wgmma_commit();
  }

  TURNOUT_DEVICE Scales read_scales(int twin, int panels) const {
    const auto* tokens =
        ptx::shared_pointer<const float>(scales_ + params_.shared.block_scales.at(stages_.stage()));
    const int after_codes = twin_offset(twin) + min(panels - 2 * twin, 2) * code_bytes;
    return {{tokens[0], tokens[8]},
            *ptx::shared_pointer<const tile::FloatPair>(base_ + after_codes)};
  }

  /// [gate or up][token half]
  static TURNOUT_DEVICE void multiply_scales(float (&scales)[4], const Scales& own) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scales[i] = (i < 2 ? own.channels.low : own.channels.high) *
                  (i % 2 == 0 ? own.tokens.low : own.tokens.high);
    }
#pragma unroll
    for (float& scale : scales) ptx::pin(scale);
  }

  static TURNOUT_DEVICE void promote(TwinAccumulator& total, TwinAccumulator& partial,
                                     const float (&scales)[4]) {
    pin<twin_rows>(partial);
#pragma unroll
    for (int i = 0; i < TwinAccumulator::count; ++i) {
      total.value[i] = fmaf(partial.value[i], scales[i / 2 % 4], total.value[i]);
    }
    pin<twin_rows>(total);
  }

  const GemmParams& params_;
  tile::SharedAddress base_;
  Stages<Policy, Unswapped>& stages_;
  int warpgroup_;
  int token_;  ///< The first of this thread's two.
  tile::SharedAddress scales_ = 0;
};

/// The two common cases of epilogue.cuh. A warp has 16 tokens and every channel, so no warp waits
/// for another, and a token's block of 128 results can be quantized on the spot.
template <class Policy>
class UnswappedEpilogue {
 public:
  using Accumulators = typename UnswappedMainloop<Policy>::Accumulators;

  /// Made before the tile's main loop, which hides the loads that start here.
  TURNOUT_DEVICE UnswappedEpilogue(const GemmParams& params, tile::SharedAddress base,
                                   const Tile& tile, int warp)
      : params_(params),
        epilogue_(params.epilogue),
        storage_(base + params.shared.epilogue.offset + warp * sizeof(Storage)),
        lane_(threadIdx.x % tile::warp_threads),
        first_row_(tile.first_row + warp * tokens),
        rows_(tile.rows - warp * tokens),
        channel_tile_(tile.channel_tile) {
    if (epilogue_.route_weights != nullptr && static_cast<int>(lane_) < min(rows_, tokens)) {
      ptx::cp_async_4(storage_ + offsetof(Storage, route_weight) + lane_ * 4,
                      epilogue_.route_weights + first_row_ + lane_);
    }
  }

  TURNOUT_DEVICE void run(const Accumulators& accumulators) {
    // Without this pin, addresses are computed early and take registers through the main loop.
    ptx::pin(lane_);
    if (epilogue_.route_weights != nullptr) {
      ptx::cp_async_wait_all();
      ptx::warp_sync();
      scale_[0] = storage().route_weight[lane_ / 4];
      scale_[1] = storage().route_weight[lane_ / 4 + 8];
    }
    if (epilogue_.path == EpiloguePath::linear) return store_linear(accumulators);
    Pairs pairs;
    activate(pairs, accumulators);
    if (epilogue_.out_scales.present()) return store_codes(pairs);
    store_pairs(pairs);
  }

 private:
  using Storage = UnswappedStorage;
  static constexpr int tokens = 16;
  static constexpr int panels = Unswapped::tile_panels;
  static constexpr int groups = panel_rows / 8;  ///< Of eight columns, in a panel.
  /// A gated tile's results in bfloat16: [group of eight channels][token half].
  using Pairs = uint32_t[panels * groups / 2][2];

  TURNOUT_DEVICE Storage& storage() const { return *ptx::shared_pointer<Storage>(storage_); }

  /// This thread's two values of one token in `group` of the tile's 32.
  TURNOUT_DEVICE tile::FloatPair results(const Accumulators& accumulators, int group,
                                         int half) const {
    const float* accumulator =
        accumulators[group / (2 * groups)].value + group % (2 * groups) * 4 + half * 2;
    return {fmaf(accumulator[0], scale_[half], 0.0F), fmaf(accumulator[1], scale_[half], 0.0F)};
  }

  /// `byte` of this thread's token's 128 in the staging.
  template <class T>
  TURNOUT_DEVICE T& staged(int half, int byte) const {
    const uint32_t own = SwizzledTile<void>::offset(lane_ / 4, lane_ % 4 * sizeof(T));
    return *ptx::shared_pointer<T>(storage_ + (own ^ byte) + half * 8 * tile::slab_bytes);
  }

  /// Writes the staging to `first_byte` of each token's row, which has `row_bytes`.
  TURNOUT_DEVICE void flush(int first_byte, int row_bytes, int value_bytes,
                            const int64_t* row_offsets = nullptr) const {
    ptx::warp_sync();
    const int token = static_cast<int>(lane_ / 8);
    const int byte = static_cast<int>(lane_ % 8 * 16);
    tile::Quad pieces[tokens / 4];
#pragma unroll
    for (int i = 0; i < tokens / 4; ++i) {
      pieces[i] = *ptx::shared_pointer<const tile::Quad>(
          storage_ + SwizzledTile<void>::offset(token + i * 4, byte));
    }
    ptx::warp_sync();
    const int stride = static_cast<int>(epilogue_.out.row_stride) * value_bytes;
    uint8_t* out = static_cast<uint8_t*>(epilogue_.out.data) + first_byte + byte;
    const int rows = first_byte + byte < row_bytes ? rows_ - token : 0;
    int64_t offsets[tokens / 4];
#pragma unroll
    for (int i = 0; i < tokens / 4; ++i) {
      const int row = first_row_ + token + i * 4;
      offsets[i] =
          row_offsets != nullptr && i * 4 < rows ? row_offsets[row] : int64_t{row} * stride;
    }
#pragma unroll
    for (int i = 0; i < tokens / 4; ++i) {
      if (i * 4 < rows) *reinterpret_cast<tile::Quad*>(out + offsets[i]) = pieces[i];
    }
  }

  TURNOUT_DEVICE void store_linear(const Accumulators& accumulators) const {
    const bool is_bf16 = epilogue_.out.dtype == DType::bfloat16;
#pragma unroll
    for (int panel = 0; panel < panels; ++panel) {
#pragma unroll
      for (int i = 0; i < groups * 2; ++i) {
        const tile::FloatPair pair = results(accumulators, panel * groups + i / 2, i % 2);
        staged<uint32_t>(i % 2, i / 2 * 16) =
            is_bf16 ? ptx::narrow_pair<tile::bf16>(pair.low, pair.high)
                    : ptx::narrow_pair<tile::f16>(pair.low, pair.high);
      }
      flush((channel_tile_ * panels + panel) * tile::slab_bytes, epilogue_.channels * 2, 2,
            epilogue_.row_offsets);
    }
  }

  TURNOUT_DEVICE void activate(Pairs& pairs, const Accumulators& accumulators) const {
#pragma unroll
    for (int i = 0; i < panels * groups; ++i) {
      const tile::FloatPair gate = results(accumulators, i / 2 * 2, i % 2);
      const tile::FloatPair up = results(accumulators, i / 2 * 2 + 1, i % 2);
      float values[4] = {gate.low, gate.high, up.low, up.high};
      activate_gated(values, Activation{});
      pairs[i / 2][i % 2] = ptx::narrow_pair<tile::bf16>(values[0], values[1]);
    }
  }

  TURNOUT_DEVICE void store_pairs(const Pairs& pairs) const {
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
#pragma unroll
      for (int i = 0; i < groups * 2; ++i) {
        staged<uint32_t>(i % 2, i / 2 * 16) = pairs[slab * groups + i / 2][i % 2];
      }
      flush((channel_tile_ * 2 + slab) * tile::slab_bytes, epilogue_.channels * 2, 2);
    }
  }

  /// Quantizes the results for the down GEMM, with the bits that convert_rows.cuh would give.
  /// Panels past the matrix's end hold garbage, and are left out of the scale.
  TURNOUT_DEVICE void store_codes(const Pairs& pairs) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float largest = 0.0F;
#pragma unroll
      for (int panel = 0; panel < panels; ++panel) {
        if (channel_tile_ * panels + panel >= params_.weights.layout.panels) break;
#pragma unroll
        for (int group = panel * groups / 2; group < (panel + 1) * groups / 2; ++group) {
          const tile::FloatPair pair = ptx::widen_pair<tile::bf16>(pairs[group][half]);
          largest = ptx::max_nan(ptx::max_nan(largest, fabsf(pair.low)), fabsf(pair.high));
        }
      }
#pragma unroll
      for (const uint32_t bit : {1, 2}) {
        largest = ptx::max_nan(largest, ptx::shuffle(largest, static_cast<int>(lane_ ^ bit)));
      }
      const float scale = dynamic_scale(largest, Compute::fp8);
      const int token = static_cast<int>(lane_ / 4) + half * 8;
      if (lane_ % 4 == 0 && token < rows_) {
        epilogue_.out_scales.template at<float>(first_row_ + token, channel_tile_) = scale;
      }
      const float inverse = 1.0F / scale;
#pragma unroll
      for (int group = 0; group < panels * groups / 2; ++group) {
        const tile::FloatPair pair = ptx::widen_pair<tile::bf16>(pairs[group][half]);
        staged<uint16_t>(half, group * 8) =
            static_cast<uint16_t>(ptx::narrow_e4m3_pair(pair.low * inverse, pair.high * inverse));
      }
    }
    flush(channel_tile_ * tile::slab_bytes, epilogue_.channels, 1);
  }

  const GemmParams& params_;
  const EpilogueParams& epilogue_;
  tile::SharedAddress storage_;
  uint32_t lane_;
  int first_row_;
  int rows_;  ///< From this warp's first on.
  int channel_tile_;
  float scale_[2] = {1.0F, 1.0F};
};

}  // namespace turnout::cuda::sm90
