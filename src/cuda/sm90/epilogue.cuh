// From a tile's sums to rows of output: scales, bias, activation, route weight, narrowing.
//
// The tensor cores idle meanwhile, and a warp issues only every second or third cycle, so every
// instruction shows. The two common cases are unrolled and free of choices. Everything else goes
// through one small loop that does the same arithmetic.
#pragma once

#include "cuda/activations/activate.cuh"
#include "cuda/sm90/params.h"
#include "cuda/sm90/schedule.h"
#include "cuda/sm90/scheduler.cuh"
#include "cuda/sm90/store.cuh"
#include "cuda/weights/strided.cuh"
#include "turnout/tile/ptx/copy.h"
#include "turnout/tile/ptx/warp.h"
#include "turnout/tile/ptx/wgmma.h"

namespace turnout::cuda {

template <class Policy, class Schedule>
class Epilogue {
 public:
  /// Made before the tile's main loop, which hides the loads that start here.
  TURNOUT_DEVICE Epilogue(const GemmParams& params, tile::SharedAddress base, const Tile& tile,
                          int warpgroup, uint32_t thread)
      : params_(params),
        epilogue_(params.epilogue),
        place_{base + params.shared.epilogue.at(warpgroup),
               warpgroup,
               thread,
               (tile.channel_tile * params.warpgroups + warpgroup) * panels,
               tile.first_row,
               tile.rows},
        expert_(tile.expert) {
    if constexpr (has_spare_registers) fetch_channel();
    fetch_tokens();
  }

  template <class Totals>
  TURNOUT_DEVICE void run(const Totals& totals) {
    ptx::pin(place_.thread);  // Or addresses are worked out early, and held through the main loop.
    if constexpr (!has_spare_registers) fetch_channel();
    finish_token_scales();
#pragma unroll
    for (int i = 0; i < panels * 2; ++i) {
      const int lane = i * 8 + static_cast<int>(place_.thread % 32 / 4);
      factor_[i] = Policy::has_factors ? ptx::shuffle(lane_factor_, lane) : Policy::fixed_factor;
      bias_[i] = ptx::shuffle(lane_bias_, lane);
    }
    place_.sync();  // The tokens' scales are in place, and the last tile has left the staging.
    if (epilogue_.finish == Finish::linear) {
      const bool is_bf16 = Element::bytes == 2 ? !is_f16 : epilogue_.out.dtype == DType::bfloat16;
      is_bf16 ? run_unrolled<false>(totals, true) : run_unrolled<false>(totals, false);
    } else if (!is_f16 && epilogue_.finish == Finish::swiglu) {
      run_unrolled<true>(totals, true);
    } else {
      run_general(totals);
    }
  }

 private:
  using Element = typename Policy::Element;
  using Storage = EpilogueStorage<Schedule>;
  static constexpr int panels = Schedule::panels;
  static constexpr int count = panels * panel_values;
  static constexpr bool has_spare_registers =
      panels == 1 || !Policy::in_registers || Policy::promote_steps == 0;
  static constexpr bool is_f16 = tile::same_type<Element, tile::f16>;
  static constexpr bool integer_sums =
      tile::same_type<Element, tile::s8> && Policy::promote_steps == 0;

  static constexpr TURNOUT_DEVICE int row_of(int i) { return i / panel_values * 2 + i / 2 % 2; }

  TURNOUT_DEVICE Storage& storage() const { return *ptx::shared_pointer<Storage>(place_.storage); }

  TURNOUT_DEVICE bool has_token_scales() const {
    return !Policy::has_block_scales && params_.tokens.scales.present();
  }

  TURNOUT_DEVICE bool weighs_first() const {
    return epilogue_.route_weights != nullptr && !epilogue_.weight_last;
  }

  /// A warp has 16 rows of each panel, so each lane fetches one row's factor and bias.
  TURNOUT_DEVICE void fetch_channel() {
    lane_factor_ = epilogue_.alpha;
    if (!epilogue_.reads_channels) return;
    const WeightLayout& layout = params_.weights.layout;
    const uint32_t lane = place_.thread % 32;
    const int row =
        place_.first_panel * panel_rows +
        static_cast<int>(lane / 16 % panels * panel_rows + place_.thread / 32 * 16 + lane % 16);
    if (Policy::has_factors && layout.factor_offset != 0 && row < layout.panels * panel_rows) {
      lane_factor_ =
          *reinterpret_cast<const float*>(params_.weights.data + layout.factor_at(expert_, row));
    }
    if (!epilogue_.bias.present() && !epilogue_.gate_bias.present()) return;
    const RowOrigin origin = row_origin(row, epilogue_.gated);
    const Matrix& bias = origin.is_gate ? epilogue_.gate_bias : epilogue_.bias;
    if (bias.present() && origin.channel < epilogue_.channels) {
      lane_bias_ = bias.real(expert_, origin.channel);
    }
  }

  template <class Function>
  TURNOUT_DEVICE void for_own_tokens(Function function) const {
#pragma unroll
    for (int first = 0; first < Schedule::max_width; first += tile::warpgroup_threads) {
      const int token = first + static_cast<int>(place_.thread);
      if (token < place_.rows) function(token);
    }
  }

  TURNOUT_DEVICE void fetch_tokens() const {
    for_own_tokens([&](int token) TURNOUT_INLINED {
      const int row = place_.first_row + token;
      const tile::SharedAddress scale = place_.storage + offsetof(Storage, token_scale) + token * 4;
      const tile::SharedAddress weight =
          place_.storage + offsetof(Storage, route_weight) + token * 4;
      if (has_token_scales()) {
        const int source = params_.tokens.gather != nullptr ? params_.tokens.gather[row] : row;
        ptx::cp_async_4(scale, &params_.tokens.scales.template at<float>(source, 0));
      } else if (!weighs_first()) {
        storage().token_scale[token] = 1.0F;
      }
      if (epilogue_.route_weights != nullptr) {
        ptx::cp_async_4(weighs_first() && !has_token_scales() ? scale : weight,
                        epilogue_.route_weights + row);
      }
    });
  }

  TURNOUT_DEVICE void finish_token_scales() const {
    ptx::cp_async_wait_all();
    if (!has_token_scales() || !weighs_first()) return;
    for_own_tokens([&](int token) TURNOUT_INLINED {
      storage().token_scale[token] *= storage().route_weight[token];
    });
  }

  /// Replaces each value by `function(value, its token's entry of array, its row)`.
  template <class Function>
  TURNOUT_DEVICE void map_with_tokens(float (&values)[count], const float* array, int first,
                                      Function function) const {
    const auto* pairs = reinterpret_cast<const tile::FloatPair*>(array + first) + place_.thread % 4;
    const tile::FloatPair own[2] = {pairs[0], pairs[4]};
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const tile::FloatPair& pair = own[i % panel_values / 4];
      values[i] = function(values[i], i % 2 == 0 ? pair.low : pair.high, row_of(i));
    }
  }

  /// Exact int32 sums travel as the bits of `values`.
  template <class Totals>
  TURNOUT_DEVICE void take_chunk(float (&values)[count], const Totals& totals, int chunk,
                                 bool exact) const {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const auto sum = totals[i / panel_values].value[chunk * panel_values + i % panel_values];
      values[i] = exact ? __uint_as_float(static_cast<uint32_t>(sum))
                        : static_cast<float>(sum) * factor_[row_of(i)];
    }
  }

  TURNOUT_DEVICE void scale_and_shift(float (&values)[count], int first) const {
    map_with_tokens(values, storage().token_scale, first,
                    [&](float value, float scale, int row)
                        TURNOUT_INLINED { return fmaf(value, scale, bias_[row]); });
  }

  template <bool Gated, class Totals>
  TURNOUT_DEVICE void run_unrolled(const Totals& totals, bool is_bf16) const {
    const RowWriter<Schedule, Gated> writer(epilogue_, place_);
    stage_from<0>(writer, totals, is_bf16);
    const int last = (place_.rows - 1) & -chunk_tokens;
    writer.write(last, writer.fetch(last));
  }

  /// One chunk leaves for global memory while the next is worked out.
  template <int First, bool Gated, class Totals>
  TURNOUT_DEVICE void stage_from(const RowWriter<Schedule, Gated>& writer, const Totals& totals,
                                 bool is_bf16) const {
    typename RowWriter<Schedule, Gated>::Pieces previous = {};
    if constexpr (First > 0) previous = writer.fetch(First - chunk_tokens);
    float values[count];
    take_chunk(values, totals, First / chunk_tokens, false);
    scale_and_shift(values, First);
    if constexpr (Gated) activate_gated(values, Activation{});
    if constexpr (First > 0) writer.write(First - chunk_tokens, previous);
    writer.stage(First, values, is_bf16);
    place_.sync();
    if constexpr (First + chunk_tokens < Schedule::max_width) {
      if (place_.rows > First + chunk_tokens)
        stage_from<First + chunk_tokens>(writer, totals, is_bf16);
    }
  }

  /// Registers take only constant indices, so each chunk has its own branch.
  template <int Low = 0, int High = Schedule::max_width / chunk_tokens, class Totals>
  TURNOUT_DEVICE void select_chunk(float (&values)[count], const Totals& totals, int first) {
    if constexpr (High - Low > 1) {
      constexpr int middle = (Low + High) / 2;
      if (first < middle * chunk_tokens) {
        select_chunk<Low, middle>(values, totals, first);
      } else {
        select_chunk<middle, High>(values, totals, first);
      }
    } else {
      // Unpinned, the products are hoisted out of the loop over chunks, and all of them spill.
#pragma unroll
      for (float& value : factor_) ptx::pin(value);
      take_chunk(values, totals, Low, integer_sums && epilogue_.out.dtype == DType::int32);
    }
  }

  template <class Totals>
  TURNOUT_DEVICE void run_general(const Totals& totals) {
    const DType dtype = epilogue_.out.dtype;
#pragma unroll 1
    for (int first = 0; first < place_.rows; first += chunk_tokens) {
      ptx::pin(place_.thread);  // Or every kind of store holds its addresses throughout.
      float values[count];
      select_chunk(values, totals, first);
      if (Policy::is_transposed && params_.weights.layout.gate == GatePlace::alternating) {
#pragma unroll
        for (int i = 0; i < count / 2; ++i) {
          const int low = i / 2 * 4 + i % 2;
          pair_alternating_rows(values[low], values[low + 2], static_cast<int>(place_.thread % 32));
        }
      }
      if (!integer_sums || (dtype != DType::int32 && dtype != DType::int8))
        transform(values, first);
      if (!epilogue_.staged) {
        store_directly(epilogue_, place_, values, first);
      } else if (epilogue_.gated) {
        store_staged<true>(values, first);
      } else {
        store_staged<false>(values, first);
      }
    }
    if (!epilogue_.staged) place_.sync();  // The next tile's scales may land.
  }

  TURNOUT_DEVICE void transform(float (&values)[count], int first) const {
    scale_and_shift(values, first);
    if (epilogue_.gated) {
      activate_gated(values, epilogue_.activation);
    } else if (epilogue_.activated) {
      apply_function<1>(values, epilogue_.activation);
    } else if (epilogue_.weight_last) {
      map_with_tokens(values, storage().route_weight, first,
                      [](float value, float weight, int)
                          TURNOUT_INLINED { return value * weight; });
    }
  }

  template <bool Gated>
  TURNOUT_DEVICE void store_staged(const float (&values)[count], int first) const {
    const RowWriter<Schedule, Gated> writer(epilogue_, place_);
    writer.stage(first, values, epilogue_.out.dtype == DType::bfloat16);
    place_.sync();
    writer.write(first, writer.fetch(first));
  }

  const GemmParams& params_;
  const EpilogueParams& epilogue_;
  TilePlace place_;
  int expert_;
  float lane_factor_ = 0.0F;
  float lane_bias_ = 0.0F;
  float factor_[panels * 2];
  float bias_[panels * 2];
};

}  // namespace turnout::cuda
