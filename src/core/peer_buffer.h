// The buffer that a rank's peers write to. See turnout/peers.h.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/limits.h"
#include "core/portable.h"

namespace turnout {

/// The two points of a call at which a rank waits for all others.
enum class Meeting : int32_t { dispatched, returned };

/// The start of the buffer. Only `flags` is written by other ranks.
struct PeerControl {
  static constexpr uint64_t failed = uint64_t{1} << 63;

  /// [Meeting][rank]: the number of that rank's call, from 1. Or `failed` and its `failure`.
  uint64_t flags[2][limits::peers];
  uint64_t calls;   ///< Those that are complete.
  int64_t failure;  ///< 0, or one plus the rank that was missing. It stays.
  /// The ids of this call are this much above the local ones. So those of earlier calls lie out of
  /// range, and nobody has to clear them.
  int64_t id_offset;
  int64_t distances[limits::peers];  ///< [rank]: the bytes from this buffer to that rank's.
};

/// The same on every rank. The inbox has a place for each token of each rank, as `rows`, `ids` and
/// `weights`, and `outputs` has a row for each of this rank's own routes.
struct PeerBuffer {
  PeerBuffer() = default;
  PeerBuffer(int64_t ranks, int64_t capacity, int64_t top_k, int64_t hidden)
      : row_bytes(round_up<int64_t>(hidden * 2, 128)),
        ids(after(0, sizeof(PeerControl))),
        weights(after(ids, ranks * capacity * top_k * 8)),
        rows(after(weights, ranks * capacity * top_k * 4)),
        outputs(after(rows, ranks * capacity * row_bytes)),
        bytes(after(outputs, capacity * top_k * row_bytes)) {}

  static constexpr int64_t alignment = 256;

  int64_t row_bytes = 0;
  int64_t ids = 0;
  int64_t weights = 0;
  int64_t rows = 0;
  int64_t outputs = 0;
  int64_t bytes = 0;

 private:
  static int64_t after(int64_t start, int64_t size) { return round_up(start + size, alignment); }
};

}  // namespace turnout
