// The ways in which the epilogue's results reach global memory, a chunk of tokens at a time.
#pragma once

#include "cuda/activations/piece.cuh"
#include "cuda/formats/dequantizer.cuh"
#include "cuda/gemm/params.h"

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
  };

  TURNOUT_DEVICE RowWriter(const EpilogueParams& params, const TilePlace& place)
      : place_(place),
        has_row_offsets_(!Gated && params.row_offsets != nullptr),
        stride_bytes_(has_row_offsets_ ? 0 : static_cast<uint32_t>(params.out.row_stride) * 2) {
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
    row_offsets_ = place.storage + sizeof(EpilogueStorage<Schedule>) + token * 8;
    out_ = static_cast<uint8_t*>(params.out.data) + int64_t{channel} * 2 +
           int64_t{place.first_row + static_cast<int>(token)} * stride_bytes_;
    // Without these pins, each store works its address out from the parameters again.
    ptx::pin(out_);
    ptx::pin(stride_bytes_);
  }

  TURNOUT_DEVICE void sync() const { place_.sync(); }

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
    }
    return pieces;
  }

  TURNOUT_DEVICE void write(int first, const Pieces& pieces) const {
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      const int token = first + pass * pass_tokens;
      uint8_t* to = out_ + uint64_t{static_cast<uint32_t>(token)} * stride_bytes_;
      if (has_row_offsets_) to += *ptx::shared_pointer<const int64_t>(row_offsets_ + token * 8);
      if (token < rows_) ptx::store_global(reinterpret_cast<tile::Quad*>(to), pieces.piece[pass]);
    }
  }

 protected:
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

  const TilePlace& place_;

 private:
  bool has_row_offsets_;
  uint32_t stride_bytes_;
  int rows_;  ///< From this thread's first token on, as are the offsets.
  tile::SharedAddress row_offsets_;
  tile::SharedAddress staged_[panels];
  tile::SharedAddress fetched_;
  uint8_t* out_;
};

/// For a gated tile with the 128 channels of an FP8 scale. The warpgroups stage as above, and then
/// 16 lanes quantize a token's row from all their buffers, with the bits of convert_rows.cuh.
template <class Schedule>
class CodeWriter : RowWriter<Schedule, true, true> {
  using Rows = RowWriter<Schedule, true, true>;
  using Rows::place_;
  static constexpr int row_pieces = fp8_block_size / piece_columns;
  static constexpr int panel_pieces = panel_rows / 2 / piece_columns;
  static constexpr int own_pieces = Schedule::panels * panel_pieces;  ///< Of a warpgroup.
  static constexpr int warpgroups = row_pieces / own_pieces;

 public:
  using Pieces = tile::Quad;
  using Rows::stage;

  TURNOUT_DEVICE CodeWriter(const EpilogueParams& params, const TilePlace& place, int storage_bytes)
      : Rows(params, place),
        params_(params),
        piece_(static_cast<int>(place.thread % row_pieces)),
        token_(place.warpgroup * (tile::warpgroup_threads / row_pieces) +
               static_cast<int>(place.thread / row_pieces)),
        block_(place.first_panel / (row_pieces / panel_pieces)),
        fetched_(place.storage + (piece_ / own_pieces - place.warpgroup) * storage_bytes +
                 Rows::offset(token_ % chunk_tokens, piece_ % own_pieces)) {}

  static TURNOUT_DEVICE void sync() {
    ptx::bar_sync(1 + warpgroups, warpgroups * tile::warpgroup_threads);
  }

  /// Panels past the matrix's end hold garbage.
  TURNOUT_DEVICE Pieces fetch(int first) const {
    if (!has_token() || channel() >= params_.channels) return {};
    return *ptx::shared_pointer<const tile::Quad>(fetched_ +
                                                  Rows::offset(Rows::buffer_of(first), 0));
  }

  TURNOUT_DEVICE void write(int first, const Pieces& pairs) const {
    if (!has_token()) return;
    const Piece piece = widen_piece<tile::bf16>(pairs);
    const float scale =
        scale_for(block_magnitude(piece, static_cast<int>(place_.thread)), DType::float8_e4m3);
    const uint64_t codes = byte_codes(scaled(piece, 1.0F / scale), DType::float8_e4m3, false);
    if (first + token_ >= place_.rows || channel() >= params_.channels) return;
    const int row = place_.first_row + first + token_;
    *reinterpret_cast<uint64_t*>(&params_.out.template at<uint8_t>(row, 0) + channel()) = codes;
    if (piece_ == 0) params_.out_scales.template at<float>(row, block_) = scale;
  }

 private:
  /// Two warpgroups are enough for a chunk.
  TURNOUT_DEVICE bool has_token() const { return warpgroups == 2 || place_.warpgroup < 2; }
  TURNOUT_DEVICE int channel() const { return block_ * fp8_block_size + piece_ * piece_columns; }

  const EpilogueParams& params_;
  int piece_;
  int token_;  ///< Within a chunk.
  int block_;
  tile::SharedAddress fetched_;
};

/// Calls `visit(row, channel, value)` for those of a chunk's values that lie inside the matrix.
template <int Count, class Visit>
TURNOUT_DEVICE void for_results(const TilePlace& place, int channels, bool gated,
                                const float (&values)[Count], int first, Visit visit) {
  const int token = first + static_cast<int>(place.thread % 4) * 2;
#pragma unroll
  for (int line = 0; line < Count / panel_values * 2; ++line) {
    const int row = (place.first_panel + line / 2) * panel_rows +
                    pair_row(static_cast<int>(place.thread / 4), line % 2);
    const int channel = row_origin(row, gated).channel;
    if (channel >= channels || (gated && line % 2 == 1)) continue;
#pragma unroll
    for (int i = 0; i < panel_values / 2; ++i) {
      const int column = token + i / 2 * 8 + i % 2;
      if (column < place.rows) {
        visit(place.first_row + column, channel,
              values[line / 2 * panel_values + i / 2 * 4 + line % 2 * 2 + i % 2]);
      }
    }
  }
}

template <class T, int Count, class Narrow>
TURNOUT_DEVICE void store_elements(const EpilogueParams& params, const TilePlace& place,
                                   const float (&values)[Count], int first, Narrow narrow) {
  for_results(place, params.channels, params.gated, values, first,
              [&](int row, int channel, float value)
                  TURNOUT_INLINED { params.out.at<T>(row, channel) = narrow(value); });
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

}  // namespace turnout::cuda
