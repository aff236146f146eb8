// From a tile's sums to rows of output: scales, bias, activation, route weight, narrowing.
//
// It loops over chunks of tokens, and only the copy of a chunk out of the sums is unrolled. So one
// small body serves every width, activation and output type, and stays in the instruction cache.
#pragma once

#include "cuda/gemm/activate.cuh"
#include "cuda/gemm/params.h"
#include "cuda/gemm/schedule.h"
#include "cuda/gemm/store.cuh"
#include "cuda/gemm/tile_walker.cuh"
#include "turnout/tile/ptx/copy.h"
#include "turnout/tile/ptx/warp.h"
#include "turnout/tile/ptx/wgmma.h"

namespace turnout::cuda {

template <class Policy, class Schedule>
class Epilogue {
 public:
  /// Made before the tile's main loop, which hides the loads that start here.
  TURNOUT_DEVICE Epilogue(const GemmParams& params, tile::SharedAddress base, const Tile& tile,
                          int warpgroup, int thread)
      : params_(params),
        place_{base + params.shared.epilogue.at(warpgroup),
               warpgroup,
               thread,
               (tile.channel_tile * params.warpgroups + warpgroup) * panels,
               tile.first_row,
               tile.rows} {
    fetch_channel(tile.expert);
    fetch_tokens();
  }

  template <class Totals>
  TURNOUT_DEVICE void run(const Totals& totals) const {
    const EpilogueParams& epilogue = params_.epilogue;
    float factor[panels * 2];
    float bias[panels * 2];
#pragma unroll
    for (int i = 0; i < panels * 2; ++i) {
      factor[i] = ptx::shuffle(lane_factor_, i * 8 + place_.thread % 32 / 4);
      bias[i] = ptx::shuffle(lane_bias_, i * 8 + place_.thread % 32 / 4);
    }
    ptx::cp_async_wait_all();
    place_
        .sync();  // The tokens' scales have landed, and the last tile has left the staging buffers.
#pragma unroll 1
    for (int first = 0; first < place_.rows; first += chunk_tokens) {
      float values[count];
      take_chunk(values, totals, first, factor);
      if (!is_integer()) transform(values, first, bias);
      TilePlace place = place_;
      ptx::pin(
          place.thread);  // Or every kind of store keeps its addresses in registers throughout.
      if (epilogue.staged) {
        store_staged<Schedule>(epilogue, place, values, first);
      } else {
        store_directly<Schedule>(epilogue, place, values, first);
      }
    }
    if (!epilogue.staged) place_.sync();  // The next tile's scales may land.
  }

 private:
  using Storage = EpilogueStorage<Schedule>;
  static constexpr int panels = Schedule::panels;
  static constexpr int panel_count = chunk_tokens / 2;
  static constexpr int count = panels * panel_count;  ///< [panel][eighth][row half][column]
  static constexpr bool integer_sums =
      tile::same_type<typename Policy::Element, tile::s8> && Policy::promote_steps == 0;

  TURNOUT_DEVICE bool is_integer() const {
    return integer_sums && (params_.epilogue.out.dtype == DType::int32 ||
                            params_.epilogue.out.dtype == DType::int8);
  }

  TURNOUT_DEVICE bool has_token_scales() const {
    return !Policy::has_block_scales && params_.tokens.scales.present();
  }

  /// A warp has 16 rows of each panel, so each lane fetches one row's factor and bias.
  TURNOUT_DEVICE void fetch_channel(int expert) {
    const EpilogueParams& epilogue = params_.epilogue;
    const WeightLayout& layout = params_.weights.layout;
    const int lane = place_.thread % 32;
    const int row = (place_.first_panel + lane / 16 % panels) * panel_rows +
                    place_.thread / 32 * 16 + lane % 16;
    const RowOrigin origin = row_origin(row, epilogue.gated);
    lane_factor_ = epilogue.alpha;
    if (origin.channel >= epilogue.channels || is_integer()) return;
    if (layout.factor_offset != 0) {
      lane_factor_ =
          *reinterpret_cast<const float*>(params_.weights.data + layout.factor_at(expert, row));
    }
    const Matrix& bias = origin.is_gate ? epilogue.gate_bias : epilogue.bias;
    if (bias.present()) lane_bias_ = bias.real(expert, origin.channel);
  }

  TURNOUT_DEVICE void fetch_tokens() const {
#pragma unroll
    for (int first = 0; first < Schedule::max_width; first += tile::warpgroup_threads) {
      const int token = first + place_.thread;
      if (token >= place_.rows) return;
      const int row = place_.first_row + token;
      const tile::SharedAddress slot = place_.storage + token * 4;
      if (params_.epilogue.route_weights != nullptr) {
        ptx::cp_async_4(slot + offsetof(Storage, route_weight),
                        params_.epilogue.route_weights + row);
      }
      if (has_token_scales()) {
        const int source = params_.tokens.gather != nullptr ? params_.tokens.gather[row] : row;
        ptx::cp_async_4(slot + offsetof(Storage, token_scale),
                        &params_.tokens.scales.template at<float>(source, 0));
      }
    }
  }

  /// Registers take only constant indices, so each chunk has its own branch. Exact int32 sums
  /// travel as the bits of `values`.
  template <int Low = 0, int High = Schedule::max_width / chunk_tokens, class Totals>
  TURNOUT_DEVICE void take_chunk(float (&values)[count], const Totals& totals, int first,
                                 float (&factor)[panels * 2]) const {
    if constexpr (High - Low > 1) {
      constexpr int middle = (Low + High) / 2;
      if (first < middle * chunk_tokens) {
        take_chunk<Low, middle>(values, totals, first, factor);
      } else {
        take_chunk<middle, High>(values, totals, first, factor);
      }
    } else {
      // Unpinned, the products are hoisted out of the loop over chunks, and all of them spill.
#pragma unroll
      for (float& value : factor) ptx::pin(value);
      const bool exact = integer_sums && params_.epilogue.out.dtype == DType::int32;
#pragma unroll
      for (int i = 0; i < count; ++i) {
        const auto sum = totals[i / panel_count].value[Low * panel_count + i % panel_count];
        values[i] = exact ? __uint_as_float(static_cast<uint32_t>(sum))
                          : static_cast<float>(sum) * factor[row_of(i)];
      }
    }
  }

  static constexpr TURNOUT_DEVICE int row_of(int i) { return i / panel_count * 2 + i / 2 % 2; }
  static constexpr TURNOUT_DEVICE int column_of(int i) { return i % panel_count / 4 * 2 + i % 2; }

  /// Multiplies `columns` by this thread's entries of a per-token array.
  TURNOUT_DEVICE void scale_columns(float (&columns)[panel_count / 2], int array, int first) const {
    const auto* pairs = ptx::shared_pointer<const tile::FloatPair>(
        place_.storage + array + first * 4 + place_.thread % 4 * 8);
#pragma unroll
    for (int eighth = 0; eighth < panel_count / 4; ++eighth) {
      const tile::FloatPair pair = pairs[eighth * 4];
      columns[eighth * 2] *= pair.low;
      columns[eighth * 2 + 1] *= pair.high;
    }
  }

  TURNOUT_DEVICE void transform(float (&values)[count], int first,
                                const float (&bias)[panels * 2]) const {
    const EpilogueParams& epilogue = params_.epilogue;
    const bool weight_first = epilogue.route_weights != nullptr && !epilogue.weight_last;
    float columns[panel_count / 2];
    const auto reset = [&] {
#pragma unroll
      for (float& column : columns) column = 1.0F;
    };
    if (has_token_scales() || weight_first || epilogue.bias.present() ||
        epilogue.gate_bias.present()) {
      reset();
      if (has_token_scales()) scale_columns(columns, offsetof(Storage, token_scale), first);
      if (weight_first) scale_columns(columns, offsetof(Storage, route_weight), first);
#pragma unroll
      for (int i = 0; i < count; ++i) {
        values[i] = fmaf(values[i], columns[column_of(i)], bias[row_of(i)]);
      }
    }
    if (epilogue.gated) {
      activate_gated(values, epilogue.activation);
    } else if (epilogue.activated) {
      apply_function<1>(values, epilogue.activation);
    } else if (epilogue.weight_last) {
      reset();
      scale_columns(columns, offsetof(Storage, route_weight), first);
#pragma unroll
      for (int i = 0; i < count; ++i) values[i] *= columns[column_of(i)];
    }
  }

  const GemmParams& params_;
  TilePlace place_;
  float lane_factor_ = 1.0F;
  float lane_bias_ = 0.0F;
};

}  // namespace turnout::cuda
