// The two common cases of epilogue.cuh, for tiles in which a warp has 16 tokens and every channel.
// So no warp waits for another, and a token's block of 128 results can be quantized on the spot.
#pragma once

#include "cuda/activations/activate.cuh"
#include "cuda/activations/quantize_piece.cuh"
#include "cuda/sm90/scheduler.cuh"
#include "cuda/sm90/unswapped_mainloop.cuh"
#include "turnout/tile/ptx/copy.h"

namespace turnout::cuda {

template <class Policy>
class UnswappedEpilogue {
 public:
  using Totals = typename UnswappedMainloop<Policy>::Totals;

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

  TURNOUT_DEVICE void run(const Totals& totals) {
    ptx::pin(lane_);  // Or addresses are worked out early, and held through the main loop.
    if (epilogue_.route_weights != nullptr) {
      ptx::cp_async_wait_all();
      ptx::warp_sync();
      scale_[0] = storage().route_weight[lane_ / 4];
      scale_[1] = storage().route_weight[lane_ / 4 + 8];
    }
    if (epilogue_.finish == Finish::linear) return store_linear(totals);
    Pairs pairs;
    activate(pairs, totals);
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
  TURNOUT_DEVICE tile::FloatPair results(const Totals& totals, int group, int half) const {
    const float* sums = totals[group / (2 * groups)].value + group % (2 * groups) * 4 + half * 2;
    return {fmaf(sums[0], scale_[half], 0.0F), fmaf(sums[1], scale_[half], 0.0F)};
  }

  /// `byte` of this thread's token's 128 in the staging.
  template <class T>
  TURNOUT_DEVICE T& staged(int half, int byte) const {
    const uint32_t own = tile::SwizzledTile<void>::offset(lane_ / 4, lane_ % 4 * sizeof(T));
    return *ptx::shared_pointer<T>(storage_ + (own ^ byte) + half * 8 * tile::slab_bytes);
  }

  /// Writes the staging to `first_byte` of each token's row, which has `row_bytes`.
  TURNOUT_DEVICE void flush(int first_byte, int row_bytes, int value_bytes) const {
    ptx::warp_sync();
    const int token = static_cast<int>(lane_ / 8);
    const int byte = static_cast<int>(lane_ % 8 * 16);
    tile::Quad pieces[tokens / 4];
#pragma unroll
    for (int i = 0; i < tokens / 4; ++i) {
      pieces[i] = *ptx::shared_pointer<const tile::Quad>(
          storage_ + tile::SwizzledTile<void>::offset(token + i * 4, byte));
    }
    ptx::warp_sync();
    const int stride = static_cast<int>(epilogue_.out.row_stride) * value_bytes;
    uint8_t* out = static_cast<uint8_t*>(epilogue_.out.data) +
                   int64_t{first_row_ + token} * stride + first_byte + byte;
    const int rows = first_byte + byte < row_bytes ? rows_ - token : 0;
    const int64_t step = int64_t{stride} * 4;
    const int64_t offsets[] = {0, step, 2 * step, 3 * step};
#pragma unroll
    for (int i = 0; i < tokens / 4; ++i) {
      if (i * 4 < rows) *reinterpret_cast<tile::Quad*>(out + offsets[i]) = pieces[i];
    }
  }

  TURNOUT_DEVICE void store_linear(const Totals& totals) const {
    const bool is_bf16 = epilogue_.out.dtype == DType::bfloat16;
#pragma unroll
    for (int panel = 0; panel < panels; ++panel) {
#pragma unroll
      for (int i = 0; i < groups * 2; ++i) {
        const tile::FloatPair pair = results(totals, panel * groups + i / 2, i % 2);
        staged<uint32_t>(i % 2, i / 2 * 16) =
            is_bf16 ? ptx::narrow_pair<tile::bf16>(pair.low, pair.high)
                    : ptx::narrow_pair<tile::f16>(pair.low, pair.high);
      }
      flush((channel_tile_ * panels + panel) * tile::slab_bytes, epilogue_.channels * 2, 2);
    }
  }

  TURNOUT_DEVICE void activate(Pairs& pairs, const Totals& totals) const {
#pragma unroll
    for (int i = 0; i < panels * groups; ++i) {
      const tile::FloatPair gate = results(totals, i / 2 * 2, i % 2);
      const tile::FloatPair up = results(totals, i / 2 * 2 + 1, i % 2);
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

  /// As convert_rows.cuh would do it next. A missing panel's results are garbage.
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

}  // namespace turnout::cuda
