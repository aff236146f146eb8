// From a tile's accumulators to rows of output: scales, bias, activation, route weight, narrowing.
//
// The tensor cores idle meanwhile, and a warp issues only every second or third cycle, so every
// instruction costs time. The common cases are unrolled. Everything else
// goes through one small loop that does the same arithmetic.
#pragma once

#include "cuda/activations/activate.cuh"
#include "cuda/formats/dequantizer.cuh"
#include "cuda/gemm/tiles.cuh"
#include "cuda/weights/strided.cuh"

namespace turnout::cuda {

inline constexpr int panel_values = chunk_tokens / 2;  ///< Of one thread and chunk.

/// A thread's place in the current tile. For a chunk of tokens, its `values` are
///     [panel][8 tokens][row half][token]
/// and a gated GEMM has results only in the first row half.
struct TilePlace {
  tile::SharedAddress storage;  ///< The warpgroup's EpilogueStorage.
  int warpgroup;
  uint32_t thread;
  int first_panel;
  int first_row;
  int rows;

  /// The warpgroup's own barrier, which guards its EpilogueStorage.
  TURNOUT_DEVICE void sync() const { ptx::bar_sync(1 + warpgroup, tile::warpgroup_threads); }
};

/// Accumulators are channel-major. A transposing stmatrix turns them into 16-bit token rows in
/// shared memory, which then leave in whole cache lines. Where chunks alternate between two
/// buffers, one barrier between `stage` and `fetch` is all that a chunk needs. Without stmatrix,
/// each thread stores its own values, for which the swizzle spreads the banks just as well.
template <class Schedule, bool Gated, bool HasStmatrix>
class RowWriter {
  static constexpr int panels = Schedule::panels;
  static constexpr int panel_channels = Gated ? panel_rows / 2 : panel_rows;
  static constexpr int row_pieces = panels * panel_channels / 8;
  static constexpr int pass_tokens = tile::warpgroup_threads / row_pieces;
  static constexpr int passes = ceil_div(chunk_tokens, pass_tokens);

 public:
  struct Pieces {
    tile::Quad piece[passes];
    int64_t offset[passes];  ///< Those of `row_offsets` load while the next chunk is worked out.
  };

  TURNOUT_DEVICE RowWriter(const EpilogueParams& params, const TilePlace& place)
      : stride_bytes_(static_cast<uint32_t>(params.out.row_stride) * 2),
        row_offsets_(Gated ? nullptr : params.row_offsets) {
    const uint32_t warp = place.thread / 32;
    const uint32_t half = place.thread / 8 % 2;
#pragma unroll
    for (int panel = 0; panel < panels; ++panel) {
      const uint32_t piece =
          Gated ? (half * panels + panel) * 4 + warp : panel * 8 + warp * 2 + half;
      staged_[panel] = place.storage + offset(place.thread % 32 / 16 * 8 + place.thread % 8, piece);
      if constexpr (!HasStmatrix) {
        staged_[panel] =
            place.storage + place.thread % 32 / 4 * 2 +
            offset(place.thread % 4 * 2, Gated ? panel * 4 + warp : panel * 8 + warp * 2);
      }
    }
    const uint32_t piece = place.thread % row_pieces;
    const uint32_t token = place.thread / row_pieces;
    const int channel = place.first_panel * panel_channels + static_cast<int>(piece) * 8;
    const bool writes = channel < params.channels && token < chunk_tokens;
    rows_ = writes ? place.rows - static_cast<int>(token) : 0;
    fetched_ = place.storage + offset(token % chunk_tokens, piece);
    first_row_ = place.first_row + static_cast<int>(token);
    out_ = static_cast<uint8_t*>(params.out.data) + int64_t{channel} * 2 +
           int64_t{row_offsets_ != nullptr ? 0 : first_row_} * stride_bytes_;
  }

  TURNOUT_DEVICE void stage(int first, const float (&values)[panels * panel_values],
                            bool is_bf16) const {
#pragma unroll
    for (int panel = 0; panel < panels; ++panel) {
      tile::Quad matrices;
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        // stmatrix takes four matrices, so a gated GEMM's two are also stored where nobody reads
        // them.
        const float* pair = values + panel * panel_values + (Gated ? m / 2 * 4 : m * 2);
        matrices.word[m] = is_bf16 ? ptx::narrow_pair<tile::bf16>(pair[0], pair[1])
                                   : ptx::narrow_pair<tile::f16>(pair[0], pair[1]);
      }
      if constexpr (HasStmatrix) {
        ptx::stmatrix_transposed(staged_[panel] + offset(buffer_of(first), 0), matrices);
      } else {
        store_halves(staged_[panel], first, matrices);
      }
    }
  }

  TURNOUT_DEVICE Pieces fetch(int first) const {
    Pieces pieces;
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      pieces.piece[pass] = *ptx::shared_pointer<const tile::Quad>(
          fetched_ + offset(buffer_of(first), 0) + offset(pass * pass_tokens, 0));
      const int token = first + pass * pass_tokens;
      pieces.offset[pass] = int64_t{token} * stride_bytes_;
      if (row_offsets_ != nullptr && token < rows_)
        pieces.offset[pass] = row_offsets_[first_row_ + token];
    }
    return pieces;
  }

  TURNOUT_DEVICE void write(int first, const Pieces& pieces) const {
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      const int token = first + pass * pass_tokens;
      auto* to = reinterpret_cast<tile::Quad*>(out_ + pieces.offset[pass]);
      if (token < rows_) *to = pieces.piece[pass];
    }
  }

 private:
  /// The first row of a chunk's buffer.
  static TURNOUT_DEVICE int buffer_of(int first) {
    return first & (Schedule::staged_chunks - 1) * chunk_tokens;
  }

  /// The next token and the next piece both flip the lowest bit of the swizzled piece.
  static TURNOUT_DEVICE void store_halves(tile::SharedAddress own, int first,
                                          const tile::Quad& matrices) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int half = i / 2 % 2;
      if (Gated && half == 1) continue;
      const int token = buffer_of(first) + i / 4 * 8 + i % 2;
      *ptx::shared_pointer<uint16_t>((own ^ (half ^ i % 2) * 16) +
                                     token * EpilogueStorage<Schedule>::row_bytes) =
          static_cast<uint16_t>(matrices.word[i / 2] >> i % 2 * 16);
    }
  }

  /// Where 16-byte `piece` of a token's row lies in the staging buffers.
  static TURNOUT_DEVICE uint32_t offset(uint32_t token, uint32_t piece) {
    return token * EpilogueStorage<Schedule>::row_bytes + (piece ^ (token % 8)) * 16;
  }

  uint32_t stride_bytes_;
  const int64_t* row_offsets_;
  int first_row_;  ///< Of this thread.
  int rows_;       ///< From there on.
  tile::SharedAddress staged_[panels];
  tile::SharedAddress fetched_;
  uint8_t* out_;
};

template <class T, int Count, class Narrow>
TURNOUT_DEVICE void store_elements(const EpilogueParams& params, const TilePlace& place,
                                   const float (&values)[Count], int first, Narrow narrow) {
  const int token = first + static_cast<int>(place.thread % 4) * 2;
#pragma unroll
  for (int line = 0; line < Count / panel_values * 2; ++line) {
    const int row = (place.first_panel + line / 2) * panel_rows +
                    pair_row(static_cast<int>(place.thread / 4), line % 2);
    const int channel = row_origin(row, params.gated).channel;
    if (channel >= params.channels || (params.gated && line % 2 == 1)) continue;
#pragma unroll
    for (int i = 0; i < panel_values / 2; ++i) {
      const int column = token + i / 2 * 8 + i % 2;
      if (column < place.rows) {
        params.out.at<T>(place.first_row + column, channel) =
            narrow(values[line / 2 * panel_values + i / 2 * 4 + line % 2 * 2 + i % 2]);
      }
    }
  }
}

/// Any type and strides. Eight lanes hold consecutive channels, so 4-byte results fill a sector.
template <int Count>
TURNOUT_DEVICE void store_directly(const EpilogueParams& params, const TilePlace& place,
                                   const float (&values)[Count], int first) {
  const DType dtype = params.out.dtype;
  if (dtype == DType::float32 || dtype == DType::int32) {
    store_elements<uint32_t>(params, place, values, first,
                             [](float value) TURNOUT_INLINED { return __float_as_uint(value); });
  } else if (dtype == DType::int8) {
    store_elements<int8_t>(params, place, values, first, [](float value) TURNOUT_INLINED {
      return static_cast<int8_t>(ptx::narrow_s8(value));
    });
  } else {
    store_elements<uint16_t>(params, place, values, first, [dtype](float value) TURNOUT_INLINED {
      return static_cast<uint16_t>(dtype == DType::bfloat16
                                       ? ptx::narrow_pair<tile::bf16>(value, 0.0F)
                                       : ptx::narrow_pair<tile::f16>(value, 0.0F));
    });
  }
}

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
      factor_[i] = Policy::has_factors ? ptx::shuffle(channel.factor, lane) : Policy::fixed_factor;
      bias_[i] = ptx::shuffle(channel.bias, lane);
    }
    place_.sync();  // The tokens' scales are in place, and the last tile has left the staging.
    using enum EpiloguePath;
    const EpiloguePath path = epilogue_.path;
    if (path == linear) {
      const bool is_bf16 = Element::bytes == 2 ? !is_f16 : epilogue_.out.dtype == DType::bfloat16;
      is_bf16 ? run_unrolled<linear>(accumulators, true)
              : run_unrolled<linear>(accumulators, false);
    } else if (path == swiglu) {
      if constexpr (has_wide_inner<Policy>) {
        run_float32_swiglu(accumulators);
      } else {
        run_unrolled<swiglu>(accumulators, true);
      }
    } else if (unrolls_variants && path == weighted) {
      if constexpr (unrolls_variants) run_unrolled<weighted>(accumulators, true);
    } else if (unrolls_variants && path == clamped_swiglu) {
      if constexpr (unrolls_variants) run_unrolled<clamped_swiglu>(accumulators, true);
    } else {
      run_general(accumulators);
    }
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
                    [&](float value, float scale, int row)
                        TURNOUT_INLINED { return fmaf(value, scale, bias_[row]); });
  }

  template <EpiloguePath Path, class Accumulators>
  TURNOUT_DEVICE void run_unrolled(const Accumulators& accumulators, bool is_bf16) const {
    constexpr bool gated = Path == EpiloguePath::swiglu || Path == EpiloguePath::clamped_swiglu;
    const Writer<gated> writer(epilogue_, place_);
    stage_from<Path, 0>(writer, accumulators, is_bf16);
    const int last = (place_.rows - 1) & -chunk_tokens;
    writer.write(last, writer.fetch(last));
  }

  /// One chunk leaves for global memory while the next is worked out.
  template <EpiloguePath Path, int First, bool Gated, class Accumulators>
  TURNOUT_DEVICE void stage_from(const Writer<Gated>& writer, const Accumulators& accumulators,
                                 bool is_bf16) const {
    typename Writer<Gated>::Pieces previous = {};
    if constexpr (First > 0) previous = writer.fetch(First - chunk_tokens);
    float values[count];
    take_chunk(values, accumulators, First / chunk_tokens, false);
    scale_and_shift(values, First);
    if constexpr (Path == EpiloguePath::swiglu) activate_gated(values, Activation{});
    if constexpr (Path == EpiloguePath::weighted) weigh(values, First);
    if constexpr (Path == EpiloguePath::clamped_swiglu) {
      Activation silu = epilogue_.activation;
      silu.kind = ActivationKind::silu;  // So that no other function is compiled.
      activate_gated(values, silu);
    }
    if constexpr (First > 0) writer.write(First - chunk_tokens, previous);
    if constexpr (First > 0 && Schedule::staged_chunks == 1) place_.sync();  // All have fetched.
    writer.stage(First, values, is_bf16);
    place_.sync();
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
  int expert_;
  float factor_[panels * 2];
  float bias_[panels * 2];
};

}  // namespace turnout::cuda
