// From a tile's accumulators to rows of output: scales, bias, activation, route weight, narrowing.
//
// The tensor cores idle meanwhile, and a warp issues only every second or third cycle, so every
// instruction costs time. The common cases are unrolled. Everything else
// goes through one small loop that does the same arithmetic.
#pragma once

#include "cuda/activations/activate.cuh"
#include "cuda/activations/narrow_inner.cuh"
#include "cuda/formats/dequantizer.cuh"
#include "cuda/gemm/tiles.cuh"
#include "cuda/gemm/writers.cuh"
#include "cuda/weights/strided.cuh"

namespace turnout::cuda {

/// Of the one channel that a lane fetches for its warp.
struct LaneChannel {
  float factor = 0.0F;
  float bias = 0.0F;
};

template <class Policy, class Schedule>
class Epilogue {
 public:
  template <class Params>
  TURNOUT_DEVICE Epilogue(const Params& params, tile::SharedAddress base, const Tile& tile,
                          int warpgroup, uint32_t thread)
      : params_(params),
        epilogue_(params.epilogue),
        place_{base + params.shared.epilogue.at(warpgroup),
               warpgroup,
               thread,
               (tile.channel_tile * params.warpgroups + warpgroup) * panels,
               tile.first_row,
               tile.rows},
        storage_bytes_(params.shared.epilogue.item_bytes),
        expert_(tile.expert) {}

  /// Before the tile's main loop, which hides the loads that start here. The result is all that
  /// `run` needs of it, so that may be another object's.
  TURNOUT_DEVICE LaneChannel start() const {
    const LaneChannel channel = has_spare_registers ? fetch_channel() : LaneChannel{};
    fetch_tokens();
    return channel;
  }

  template <class Accumulators>
  TURNOUT_DEVICE void run(const Accumulators& accumulators, LaneChannel channel) {
    // Without this pin, addresses are computed early and take registers through the main loop.
    ptx::pin(place_.thread);
    if constexpr (!has_spare_registers) channel = fetch_channel();
    finish_token_scales();
#pragma unroll
    for (int i = 0; i < panels * 2; ++i) {
      const int lane = i * 8 + static_cast<int>(place_.thread % 32 / 4);
      factor_[i] = Policy::has_factors ? ptx::shuffle(channel.factor, lane) : 1.0F;
      bias_[i] = ptx::shuffle(channel.bias, lane);
    }
    // After a barrier, the tokens' scales are in place, and the last tile has left the staging.
    if constexpr (Policy::has_block_scales && Policy::has_wgmma) {
      if (epilogue_.out_scales.present()) {
        CodeWriter<Schedule>::sync();
        return write_chunks<EpiloguePath::swiglu>(
            CodeWriter<Schedule>(epilogue_, place_, storage_bytes_), accumulators, true);
      }
    }
    place_.sync();
    using enum EpiloguePath;
    const EpiloguePath path = epilogue_.path;
    if (path == linear) {
      const bool is_bf16 = Element::bytes == 2 ? !is_f16 : epilogue_.out.dtype == DType::bfloat16;
      is_bf16 ? run_unrolled<linear>(accumulators, true)
              : run_unrolled<linear>(accumulators, false);
    } else if (path == swiglu) {
      if constexpr (has_wide_inner<Policy> && !is_f16) {
        run_float32_swiglu(accumulators);
      } else {
        run_unrolled<swiglu>(accumulators, !is_f16);
      }
    } else if (unrolls_variants && path == weighted) {
      if constexpr (unrolls_variants) run_unrolled<weighted>(accumulators, true);
    } else if (unrolls_variants && path == clamped_swiglu) {
      if constexpr (unrolls_variants) run_unrolled<clamped_swiglu>(accumulators, true);
    } else {
      run_general(accumulators);
    }
    // All have read the offsets before the next tile's overwrite them.
    if (epilogue_.row_offsets != nullptr) place_.sync();
  }

 private:
  using Element = typename Policy::Element;
  using Storage = EpilogueStorage<Schedule>;
  template <bool Gated>
  using Writer = RowWriter<Schedule, Gated, Policy::has_wgmma>;
  static constexpr int panels = Schedule::panels;
  static constexpr int count = panels * panel_values;
  static constexpr bool has_spare_registers =
      panels == 1 || !Policy::in_registers || Policy::promote_steps == 0;
  static constexpr bool is_f16 = tile::same_type<Element, tile::f16>;
  /// Biases and clamps come with bfloat16 models, and their cost shows only in prefill.
  static constexpr bool unrolls_variants = panels > 1 && tile::same_type<Element, tile::bf16>;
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
  TURNOUT_DEVICE LaneChannel fetch_channel() const {
    LaneChannel channel = {epilogue_.alpha, 0.0F};
    if (!epilogue_.reads_channels) return channel;
    const WeightLayout& layout = params_.weights.layout;
    const uint32_t lane = place_.thread % 32;
    const int row =
        place_.first_panel * panel_rows +
        static_cast<int>(lane / 16 % panels * panel_rows + place_.thread / 32 * 16 + lane % 16);
    if (Policy::has_factors && layout.factor_offset != 0 && row < layout.panels * panel_rows) {
      channel.factor = *reinterpret_cast<const float*>(params_.weights.data.of(expert_, layout) +
                                                       layout.factor_at(0, row));
    }
    if (!epilogue_.bias.present() && !epilogue_.gate_bias.present()) return channel;
    const RowOrigin origin = row_origin(row, epilogue_.gated);
    const Matrix& bias = origin.is_gate ? epilogue_.gate_bias : epilogue_.bias;
    if (bias.present() && origin.channel < epilogue_.channels) {
      channel.bias = bias.real(expert_, origin.channel);
    }
    return channel;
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
    if (epilogue_.row_offsets == nullptr) return;
#pragma unroll 1
    for (int token = fresh_thread_index() % tile::warpgroup_threads; token < place_.rows;
         token += tile::warpgroup_threads) {
      load_row_offset(place_.storage + sizeof(Storage) + token * 8,
                      epilogue_.row_offsets + place_.first_row + token);
    }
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

  /// With `exact`, `values` get the bits of the int32 accumulators, unconverted.
  template <class Accumulators>
  TURNOUT_DEVICE void take_chunk(float (&values)[count], const Accumulators& accumulators,
                                 int chunk, bool exact) const {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const auto sum =
          accumulators[i / panel_values].value[chunk * panel_values + i % panel_values];
      values[i] = exact ? __uint_as_float(static_cast<uint32_t>(sum))
                        : static_cast<float>(sum) * factor_[row_of(i)];
    }
  }

  TURNOUT_DEVICE void scale_and_shift(float (&values)[count], int first) const {
    map_with_tokens(values, storage().token_scale, first,
                    [&](float value, float scale, int row) TURNOUT_INLINED {
                      return fmaf(value, scale * Policy::fixed_factor, bias_[row]);
                    });
  }

  template <EpiloguePath Path, class Accumulators>
  TURNOUT_DEVICE void run_unrolled(const Accumulators& accumulators, bool is_bf16) const {
    constexpr bool gated = Path == EpiloguePath::swiglu || Path == EpiloguePath::clamped_swiglu;
    write_chunks<Path>(Writer<gated>(epilogue_, place_), accumulators, is_bf16);
  }

  template <EpiloguePath Path, class Rows, class Accumulators>
  TURNOUT_DEVICE void write_chunks(const Rows& writer, const Accumulators& accumulators,
                                   bool is_bf16) const {
    stage_from<Path, 0>(writer, accumulators, is_bf16);
    const int last = (place_.rows - 1) & -chunk_tokens;
    writer.write(last, writer.fetch(last));
  }

  /// One chunk leaves for global memory while the next is worked out.
  template <EpiloguePath Path, int First, class Rows, class Accumulators>
  TURNOUT_DEVICE void stage_from(const Rows& writer, const Accumulators& accumulators,
                                 bool is_bf16) const {
    typename Rows::Pieces previous = {};
    if constexpr (First > 0) previous = writer.fetch(First - chunk_tokens);
    float values[count];
    take_chunk(values, accumulators, First / chunk_tokens, false);
    scale_and_shift(values, First);
    if constexpr (Path == EpiloguePath::swiglu) activate_gated(values, Activation{});
    if constexpr (Path == EpiloguePath::swiglu && is_f16) apply_inner_gain(values, First, true);
    if constexpr (Path == EpiloguePath::weighted) weigh(values, First);
    if constexpr (Path == EpiloguePath::clamped_swiglu) {
      Activation silu = epilogue_.activation;
      silu.kind = ActivationKind::silu;  // So that no other function is compiled.
      activate_gated(values, silu);
    }
    if constexpr (First > 0) writer.write(First - chunk_tokens, previous);
    if constexpr (First > 0 && Schedule::staged_chunks == 1) writer.sync();  // All have fetched.
    writer.stage(First, values, is_bf16);
    writer.sync();
    if constexpr (First + chunk_tokens < Schedule::max_width) {
      if (place_.rows > First + chunk_tokens)
        stage_from<Path, First + chunk_tokens>(writer, accumulators, is_bf16);
    }
  }

  /// Eight lanes hold consecutive channels, so each store fills its sectors.
  template <class Accumulators>
  TURNOUT_DEVICE void run_float32_swiglu(const Accumulators& accumulators) const {
    const int channel = place_.first_panel * panel_rows / 2 + static_cast<int>(place_.thread / 4);
    const int own_token = static_cast<int>(place_.thread % 4) * 2;
    const auto stride = static_cast<uint32_t>(epilogue_.out.row_stride);
    float* const to = &epilogue_.out.at<float>(place_.first_row + own_token, 0) + channel;
    int rows[panels];  // From this thread's first token on.
#pragma unroll
    for (int panel = 0; panel < panels; ++panel) {
      rows[panel] =
          channel + panel * panel_rows / 2 < epilogue_.channels ? place_.rows - own_token : 0;
    }
#pragma unroll
    for (int first = 0; first < Schedule::max_width; first += chunk_tokens) {
      if (first >= place_.rows) break;
      float values[count];
      take_chunk(values, accumulators, first / chunk_tokens, false);
      scale_and_shift(values, first);
      activate_gated(values, Activation{});
#pragma unroll
      for (int i = 0; i < count; ++i) {
        const int panel = i / panel_values;
        const int token = first + i % panel_values / 4 * 8 + i % 2;
        if (i % 4 < 2 && token < rows[panel])
          to[token * stride + panel * panel_rows / 2] = values[i];
      }
    }
    place_.sync();  // All have read the scales before the next tile's overwrite them.
  }

  TURNOUT_DEVICE void weigh(float (&values)[count], int first) const {
    map_with_tokens(values, storage().route_weight, first,
                    [](float value, float weight, int) TURNOUT_INLINED { return value * weight; });
  }

  /// Registers cannot be indexed at run time, so a binary search picks the chunk's accumulators.
  template <int Low = 0, int High = Schedule::max_width / chunk_tokens, class Accumulators>
  TURNOUT_DEVICE void select_chunk(float (&values)[count], const Accumulators& accumulators,
                                   int first) {
    if constexpr (High - Low > 1) {
      constexpr int middle = (Low + High) / 2;
      if (first < middle * chunk_tokens) {
        select_chunk<Low, middle>(values, accumulators, first);
      } else {
        select_chunk<middle, High>(values, accumulators, first);
      }
    } else {
      // Without this pin, the compiler scales all accumulators before the loop, and they spill.
#pragma unroll
      for (float& value : factor_) ptx::pin(value);
      take_chunk(values, accumulators, Low, integer_sums && epilogue_.out.dtype == DType::int32);
    }
  }

  template <class Accumulators>
  TURNOUT_DEVICE void run_general(const Accumulators& accumulators) {
    const DType dtype = epilogue_.out.dtype;
#pragma unroll 1
    for (int first = 0; first < place_.rows; first += chunk_tokens) {
      // Without this pin, the addresses of every kind of store stay in registers through the loop.
      ptx::pin(place_.thread);
      float values[count];
      select_chunk(values, accumulators, first);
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
    // All have read the scales before the next tile's overwrite them.
    if (!epilogue_.staged) place_.sync();
  }

  TURNOUT_DEVICE void transform(float (&values)[count], int first) const {
    scale_and_shift(values, first);
    if (epilogue_.gated) {
      activate_gated(values, epilogue_.activation);
    } else if (epilogue_.activated) {
      apply_function<1>(values, epilogue_.activation);
    } else if (epilogue_.weight_last) {
      weigh(values, first);
    }
    if constexpr (is_f16) {
      if (epilogue_.overflows.present()) apply_inner_gain(values, first, epilogue_.gated);
    }
  }

  /// Values that will overflow are saved first, and their rows marked.
  TURNOUT_DEVICE void apply_inner_gain(float (&values)[count], int first, bool gated) const {
    float largest = 0.0F;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if (!gated || i % 4 < 2) largest = fmaxf(largest, fabsf(values[i]));
    }
    if (largest >= least_overflow) [[unlikely]] {
      TilePlace place = place_;
      ptx::pin(place.thread);  // Or the addresses are worked out on the common path.
      const auto save = [&](int row, int channel, float value) TURNOUT_INLINED {
        if (!(fabsf(value) >= least_overflow)) return;
        (&epilogue_.overflows.template at<float>(row, 0))[channel] = value;
        static_cast<uint32_t*>(epilogue_.out_scales.data)[row] = overflow_mark;
      };
      for_results(place, epilogue_.channels, gated, values, first, save);
    }
#pragma unroll
    for (float& value : values) value *= inner_gain;
  }

  template <bool Gated>
  TURNOUT_DEVICE void store_staged(const float (&values)[count], int first) const {
    const Writer<Gated> writer(epilogue_, place_);
    if constexpr (Schedule::staged_chunks == 1) place_.sync();
    writer.stage(first, values, epilogue_.out.dtype == DType::bfloat16);
    place_.sync();
    writer.write(first, writer.fetch(first));
  }

  const CommonGemmParams& params_;
  const EpilogueParams& epilogue_;
  TilePlace place_;
  int storage_bytes_;
  int expert_;
  float factor_[panels * 2];
  float bias_[panels * 2];
};

}  // namespace turnout::cuda
