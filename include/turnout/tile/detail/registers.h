// Which elements of a tile or vector a thread holds, and access to them two at a time.
#pragma once

#include "turnout/tile/convert.h"
#include "turnout/tile/group.h"
#include "turnout/tile/register_tile.h"

namespace turnout::tile::detail {

template <class T>
inline constexpr bool is_register_tile = false;
template <class T, int Columns>
inline constexpr bool is_register_tile<RegisterTile<T, Columns>> = true;

template <class T>
inline constexpr bool is_per_row = false;
template <class T>
inline constexpr bool is_per_row<PerRow<T>> = true;

template <class T>
inline constexpr bool is_per_column = false;
template <class T, int Columns>
inline constexpr bool is_per_column<PerColumn<T, Columns>> = true;

template <class T>
concept RegisterVector = is_per_row<T> || is_per_column<T>;

/// Value i of a thread's share of a tile goes with these values of its share of a vector.
__host__ __device__ constexpr int row_slot(int i) { return i / 2 % 2; }
__host__ __device__ constexpr int column_slot(int i) { return i / 4 * 2 + i % 2; }

TURNOUT_DEVICE int row_of(int slot) {
  const unsigned thread = warpgroup::thread_index();
  return static_cast<int>(thread / warp_threads * 16 + thread % warp_threads / 4) + slot * 8;
}

TURNOUT_DEVICE int column_of(int slot) {
  return static_cast<int>(threadIdx.x % 4 * 2) + slot / 2 * 8 + slot % 2;
}

template <RegisterVector V>
TURNOUT_DEVICE int position_of(int slot) {
  return is_per_row<V> ? row_of(slot) : column_of(slot);
}

/// Several threads hold each value of a vector. This is true in one of them.
template <RegisterVector V>
TURNOUT_DEVICE bool is_first_holder() {
  return is_per_row<V> ? threadIdx.x % 4 == 0 : warpgroup::thread_index() < 4;
}

/// Values i and i + 1, for an even i.
template <class Registers>
TURNOUT_DEVICE auto pair_at(const Registers& from, int i) {
  using T = typename Registers::Element;
  if constexpr (is_half<T>) {
    return __builtin_bit_cast(Pair<T>, from.step[i / 8].registers.word[i / 2 % 4]);
  } else {
    return Pair<T>{from.value[i], from.value[i + 1]};
  }
}

template <class Registers, class From>
TURNOUT_DEVICE void set_pair(Registers& to, int i, Pair<From> given) {
  using T = typename Registers::Element;
  const Pair<T> pair = convert_pair<T>(given);
  if constexpr (is_half<T>) {
    to.step[i / 8].registers.word[i / 2 % 4] = __builtin_bit_cast(uint32_t, pair);
  } else {
    to.value[i] = pair.low;
    to.value[i + 1] = pair.high;
  }
}

/// Calls `visit` with the row, the first column and the values, as To, of each pair of a thread.
template <class To, class T, int Columns, class Visit>
TURNOUT_DEVICE void for_each_pair(const RegisterTile<T, Columns>& tile, Visit visit) {
#pragma unroll
  for (int i = 0; i < Columns / 2; i += 2) {
    visit(row_of(row_slot(i)), column_of(column_slot(i)), convert_pair<To>(pair_at(tile, i)));
  }
}

/// A warp. As `for_each_pair` for a 16-bit To, but with eight neighbours at a time: the four lanes
/// that share a row first transpose their pairs of 32 columns.
template <class To, class T, int Columns, class Visit>
TURNOUT_DEVICE void for_each_quad(const RegisterTile<T, Columns>& tile, Visit visit) {
  const int lane = static_cast<int>(threadIdx.x % warp_threads);
#pragma unroll
  for (int i = 0; i < Columns / 16; ++i) {
    Quad quad;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const Pair<To> pair = convert_pair<To>(pair_at(tile, i / 2 * 16 + word * 4 + i % 2 * 2));
      quad.word[word] = __builtin_bit_cast(uint32_t, pair);
    }
#pragma unroll
    for (int bit = 1; bit <= 2; ++bit) {
      const bool upper = (lane & bit) != 0;
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        if ((word & bit) != 0) continue;
        const uint32_t low = quad.word[word];
        const uint32_t high = quad.word[word + bit];
        const uint32_t received = ptx::shuffle(upper ? low : high, lane ^ bit);
        quad.word[word] = upper ? received : low;
        quad.word[word + bit] = upper ? high : received;
      }
    }
    visit(row_of(i % 2), i / 2 * 32 + lane % 4 * 8, quad);
  }
}

/// Value i as a float, or as an int32_t if it is one.
template <class Registers>
TURNOUT_DEVICE auto value_at(const Registers& from, int i) {
  if constexpr (is_half<typename Registers::Element>) {
    const auto pair = pair_at(from, i - i % 2);
    return convert<float>(i % 2 == 0 ? pair.low : pair.high);
  } else {
    return from.value[i];
  }
}

}  // namespace turnout::tile::detail
