// Writes one chunk of a warpgroup's results. `values` is [panel][8 tokens][row half][token], and a
// gated product has results only in the first row half.
#pragma once

#include "cuda/gemm/params.h"
#include "cuda/gemm/schedule.h"
#include "turnout/tile/ptx/arithmetic.h"
#include "turnout/tile/ptx/barrier.h"
#include "turnout/tile/ptx/shared.h"

namespace turnout::cuda {

namespace ptx = tile::ptx;

/// A thread's place in the tile in hand.
struct TilePlace {
  tile::SharedAddress storage;  ///< The warpgroup's EpilogueStorage.
  int warpgroup;
  int thread;
  int first_panel;
  int first_row;
  int rows;

  /// The warpgroup's own barrier, which guards its EpilogueStorage.
  TURNOUT_DEVICE void sync() const { ptx::bar_sync(1 + warpgroup, tile::warpgroup_threads); }
};

/// Where 16-byte `piece` of a token's row lies in the staging buffer.
template <class Schedule>
TURNOUT_DEVICE unsigned staging_offset(unsigned token, unsigned piece) {
  return token * EpilogueStorage<Schedule>::row_bytes + (piece ^ (token % 8)) * 16;
}

template <class T, class Schedule, bool Gated, int Count>
TURNOUT_DEVICE void stage_rows(tile::SharedAddress staging, unsigned thread,
                               const float (&values)[Count]) {
  constexpr int panels = Schedule::panels;
  const unsigned warp = thread / 32;
  const unsigned half = thread / 8 % 2;
  const unsigned token = thread % 32 / 16 * 8 + thread % 8;
#pragma unroll
  for (int panel = 0; panel < panels; ++panel) {
    tile::Quad matrices;
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      // A gated product's results are stored twice, the copy where nobody reads it.
      const int at = panel * 8 + (Gated ? m / 2 * 4 : m * 2);
      matrices.word[m] = ptx::narrow_pair<T>(values[at], values[at + 1]);
    }
    const unsigned piece = Gated ? (half * panels + panel) * 4 + warp : panel * 8 + warp * 2 + half;
    ptx::stmatrix_transposed(staging + staging_offset<Schedule>(token, piece), matrices);
  }
}

template <class Schedule, bool Gated, int Count>
TURNOUT_DEVICE void store_rows(const EpilogueParams& params, const TilePlace& place,
                               const float (&values)[Count], int first) {
  // Chunks take turns with two buffers, so one barrier a chunk is enough.
  const tile::SharedAddress staging =
      place.storage + staging_offset<Schedule>(first & chunk_tokens, 0);
  if (params.out.dtype == DType::bfloat16) {
    stage_rows<tile::bf16, Schedule, Gated>(staging, place.thread, values);
  } else {
    stage_rows<tile::f16, Schedule, Gated>(staging, place.thread, values);
  }
  place.sync();
  constexpr int panel_channels = Gated ? panel_rows / 2 : panel_rows;
  constexpr int pieces = Schedule::panels * panel_channels / 8;
  constexpr int pass_tokens = tile::warpgroup_threads / pieces;
  const int piece = place.thread & (pieces - 1);
  const int token = static_cast<int>(static_cast<unsigned>(place.thread) / pieces);
  const int channel = place.first_panel * panel_channels + piece * 8;
  const int tokens = channel < params.channels ? min(place.rows - first, chunk_tokens) : 0;
  uint16_t* to = static_cast<uint16_t*>(params.out.data) +
                 (place.first_row + first + token) * params.out.row_stride + channel;
  const tile::SharedAddress from = staging + staging_offset<Schedule>(token, piece);
#pragma unroll
  for (int done = 0; done < chunk_tokens; done += pass_tokens) {
    if (token + done < tokens) {
      *reinterpret_cast<tile::Quad*>(to + done * params.out.row_stride) =
          *ptx::shared_pointer<const tile::Quad>(from + staging_offset<Schedule>(done, 0));
    }
  }
}

/// Sums are channel-major. A transposing store to shared memory turns them into token rows, which
/// then leave in whole cache lines.
template <class Schedule, int Count>
TURNOUT_DEVICE void store_staged(const EpilogueParams& params, const TilePlace& place,
                                 const float (&values)[Count], int first) {
  if (params.gated) {
    store_rows<Schedule, true>(params, place, values, first);
  } else {
    store_rows<Schedule, false>(params, place, values, first);
  }
}

template <class T, class Schedule, int Count, class Narrow>
TURNOUT_DEVICE void store_elements(const EpilogueParams& params, const TilePlace& place,
                                   const float (&values)[Count], int first, Narrow narrow) {
  constexpr int panel_count = chunk_tokens / 2;
  const int token = first + place.thread % 4 * 2;
#pragma unroll
  for (int line = 0; line < Schedule::panels * 2; ++line) {
    const int row =
        (place.first_panel + line / 2) * panel_rows + pair_row(place.thread / 4, line % 2);
    const int channel = row_origin(row, params.gated).channel;
    if (channel >= params.channels || (params.gated && line % 2 == 1)) continue;
    T* to = static_cast<T*>(params.out.data) + params.out.index(place.first_row + token, channel);
#pragma unroll
    for (int i = 0; i < panel_count / 2; ++i) {
      if (token + i / 2 * 8 + i % 2 < place.rows) {
        *to = narrow(values[line / 2 * panel_count + i / 2 * 4 + line % 2 * 2 + i % 2]);
      }
      to += params.out.row_stride * (i % 2 == 0 ? 1 : 7);
    }
  }
}

/// Any type and strides. Eight lanes hold consecutive channels, so 4-byte results fill a sector.
template <class Schedule, int Count>
TURNOUT_DEVICE void store_directly(const EpilogueParams& params, const TilePlace& place,
                                   const float (&values)[Count], int first) {
  const DType dtype = params.out.dtype;
  if (dtype == DType::float32 || dtype == DType::int32) {
    store_elements<uint32_t, Schedule>(params, place, values, first,
                                       [](float value) { return __float_as_uint(value); });
  } else if (dtype == DType::int8) {
    store_elements<int8_t, Schedule>(params, place, values, first, [](float value) {
      return static_cast<int8_t>(ptx::narrow_s8(value));
    });
  } else {
    store_elements<uint16_t, Schedule>(params, place, values, first, [dtype](float value) {
      return static_cast<uint16_t>(dtype == DType::bfloat16
                                       ? ptx::narrow_pair<tile::bf16>(value, 0.0F)
                                       : ptx::narrow_pair<tile::f16>(value, 0.0F));
    });
  }
}

}  // namespace turnout::cuda
