// Exchanges of lanes between vectors.
#pragma once

#include "cpu/simd/vector.h"

namespace turnout::cpu {
namespace {

template <class Vector, class Index, size_t... Lane>
TURNOUT_INLINE Vector shuffle_lanes(Vector a, Vector b, std::index_sequence<Lane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, Index()(static_cast<int>(Lane))...);
}

/// Lane i of the result is lane `index(i)` of `a` followed by `b`. `index` captures nothing.
template <class Vector, class Index>
TURNOUT_INLINE Vector shuffle(Vector a, Vector b, Index /*index*/) {
  return shuffle_lanes<Vector, Index>(a, b, std::make_index_sequence<sizeof(a) / sizeof(a[0])>());
}

/// Within each 16 bytes, takes `Width` lanes from `a` and `b` in turn, from lane `First` on.
template <int Width, int First>
TURNOUT_INLINE Words zip(Words a, Words b) {
  return shuffle(a, b, [](int i) {
    return i / 4 * 4 + First + i % 4 / Width % 2 * lanes + (Width == 1 ? i % 4 / 2 : i % 2);
  });
}

/// Transposes the 4 x 4 matrix that four vectors have in each 16 bytes.
TURNOUT_INLINE void transpose_fours(Words* rows) {
  const Words early[] = {zip<1, 0>(rows[0], rows[1]), zip<1, 0>(rows[2], rows[3])};
  const Words late[] = {zip<1, 2>(rows[0], rows[1]), zip<1, 2>(rows[2], rows[3])};
  rows[0] = zip<2, 0>(early[0], early[1]);
  rows[1] = zip<2, 2>(early[0], early[1]);
  rows[2] = zip<2, 0>(late[0], late[1]);
  rows[3] = zip<2, 2>(late[0], late[1]);
}

/// Exchanges the two blocks off the diagonal, in each square of `2 * Size` rows and lanes.
template <int Size>
TURNOUT_INLINE void transpose_blocks(Words (&rows)[lanes]) {
  if constexpr (Size < lanes) {
    TURNOUT_UNROLL
    for (int r = 0; r < lanes; ++r) {
      if ((r & Size) != 0) continue;
      const Words a = rows[r];
      const Words b = rows[r + Size];
      rows[r] = shuffle(a, b, [](int i) { return (i & Size) != 0 ? i - Size + lanes : i; });
      rows[r + Size] = shuffle(a, b, [](int i) { return (i & Size) != 0 ? i + lanes : i + Size; });
    }
    transpose_blocks<2 * Size>(rows);
  }
}

TURNOUT_INLINE void transpose(Words (&rows)[lanes]) {
  TURNOUT_UNROLL
  for (int r = 0; r < lanes; r += 4) transpose_fours(rows + r);
  transpose_blocks<4>(rows);
}

/// The even lanes of `a` and then of `b`, or with `First` 1 the odd ones.
template <int First, class Vector>
TURNOUT_INLINE Vector every_second(Vector a, Vector b) {
  return shuffle(a, b, [](int i) { return 2 * i + First; });
}

/// The even 16-bit values of two rows, or with `odd` 1 the others, with the two in one lane.
TURNOUT_INLINE Words pair_rows(Words first, Words second, int odd) {
  return odd == 0 ? (first & 0xFFFF) | second << 16 : first >> 16 | (second & 0xFFFF0000U);
}

/// Combines the lanes of each of four vectors. The four results repeat through the lanes.
template <class Operation>
TURNOUT_INLINE Words reduce_four(Words (&parts)[4], const Operation& operation) {
  transpose_fours(parts);
  Words all = operation(operation(parts[0], parts[1]), operation(parts[2], parts[3]));
  if constexpr (lanes > 4) all = operation(all, shuffle(all, all, [](int i) { return i ^ 4; }));
  if constexpr (lanes > 8) {
    all = operation(all, shuffle(all, all, [](int i) { return (i ^ 8) % lanes; }));
  }
  return all;
}

}  // namespace
}  // namespace turnout::cpu
