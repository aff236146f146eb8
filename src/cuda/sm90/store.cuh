// Writes a warpgroup's results, a chunk of tokens at a time. A thread's `values` are
// [panel][8 tokens][row half][token], and a gated product has results only in the first row half.
#pragma once

#include "cuda/sm90/params.h"
#include "cuda/sm90/schedule.h"
#include "turnout/tile/ptx/arithmetic.h"
#include "turnout/tile/ptx/barrier.h"
#include "turnout/tile/ptx/shared.h"

namespace turnout::cuda {

namespace ptx = tile::ptx;

inline constexpr int panel_values = chunk_tokens / 2;  ///< Of one thread and chunk.

/// A thread's place in the tile in hand.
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

/// Sums are channel-major. A transposing store to shared memory turns them into 16-bit token rows,
/// which then leave in whole cache lines. Chunks take turns with two buffers, so one barrier
/// between `stage` and `fetch` is all that a chunk needs.
template <class Schedule, bool Gated>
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
      : stride_bytes_(static_cast<uint32_t>(params.out.row_stride) * 2) {
    const uint32_t warp = place.thread / 32;
    const uint32_t half = place.thread / 8 % 2;
#pragma unroll
    for (int panel = 0; panel < panels; ++panel) {
      const uint32_t piece =
          Gated ? (half * panels + panel) * 4 + warp : panel * 8 + warp * 2 + half;
      staged_[panel] = place.storage + offset(place.thread % 32 / 16 * 8 + place.thread % 8, piece);
    }
    const uint32_t piece = place.thread % row_pieces;
    const uint32_t token = place.thread / row_pieces;
    const int channel = place.first_panel * panel_channels + static_cast<int>(piece) * 8;
    const bool writes = channel < params.channels && token < chunk_tokens;
    rows_ = writes ? place.rows - static_cast<int>(token) : 0;
    fetched_ = place.storage + offset(token % chunk_tokens, piece);
    out_ = static_cast<uint8_t*>(params.out.data) + int64_t{channel} * 2 +
           int64_t{place.first_row + static_cast<int>(token)} * stride_bytes_;
  }

  TURNOUT_DEVICE void stage(int first, const float (&values)[panels * panel_values],
                            bool is_bf16) const {
#pragma unroll
    for (int panel = 0; panel < panels; ++panel) {
      tile::Quad matrices;
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        // A gated product's results are stored twice, the copy where nobody reads it.
        const float* pair = values + panel * panel_values + (Gated ? m / 2 * 4 : m * 2);
        matrices.word[m] = is_bf16 ? ptx::narrow_pair<tile::bf16>(pair[0], pair[1])
                                   : ptx::narrow_pair<tile::f16>(pair[0], pair[1]);
      }
      ptx::stmatrix_transposed(staged_[panel] + offset(first & chunk_tokens, 0), matrices);
    }
  }

  TURNOUT_DEVICE Pieces fetch(int first) const {
    Pieces pieces;
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      pieces.piece[pass] = *ptx::shared_pointer<const tile::Quad>(
          fetched_ + offset(first & chunk_tokens, 0) + offset(pass * pass_tokens, 0));
    }
    return pieces;
  }

  TURNOUT_DEVICE void write(int first, const Pieces& pieces) const {
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      const int token = first + pass * pass_tokens;
      auto* to = reinterpret_cast<tile::Quad*>(out_ + uint64_t{static_cast<uint32_t>(token)} *
                                                          stride_bytes_);
      if (token < rows_) *to = pieces.piece[pass];
    }
  }

 private:
  /// Where 16-byte `piece` of a token's row lies in the staging buffers.
  static TURNOUT_DEVICE uint32_t offset(uint32_t token, uint32_t piece) {
    return token * EpilogueStorage<Schedule>::row_bytes + (piece ^ (token % 8)) * 16;
  }

  uint32_t stride_bytes_;
  int rows_;  ///< From this thread's first token on.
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

}  // namespace turnout::cuda
