// The decoders for bfloat16 operands, two inputs to a lane. Every code less its zero
// point is exact in bfloat16. They need `lookup_halves`, from a table of 32 entries.
#pragma once

#include "cpu/simd/decode.h"

namespace turnout::cpu {
namespace {

/// Joins two parts of a decoder for float32 operands.
template <WeightDecoder Floating>
struct Paired : Floating {
  TURNOUT_INLINE static Ints get(const std::byte* step, int half, int first, int part, Ints zeros) {
    const Words even = Words(Floating::get(step, half, first, 2 * part, zeros));
    return Floating::get(step, half, first, 2 * part + 1, zeros) | Ints(even >> 16);
  }
};

using PairTable = std::array<uint16_t, 32>;

template <class ValueOf>
consteval PairTable pair_table(ValueOf value_of) {
  PairTable table{};
  for (size_t i = 0; i < table.size(); ++i) {
    const float value = value_of(static_cast<int>(i));
    table[i] = static_cast<uint16_t>(__builtin_bit_cast(uint32_t, value) >> 16);
  }
  return table;
}

// The first two repeat after 16 entries, so that an index needs no mask.
constexpr PairTable int4_pairs = pair_table([](int i) { return static_cast<float>(i % 16 - 8); });
constexpr PairTable e2m1_pairs = pair_table([](int i) {
  constexpr float magnitudes[] = {0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
  return i % 16 < 8 ? magnitudes[i % 8] : -magnitudes[i % 8];
});
/// Indexed by a difference modulo 32.
constexpr PairTable difference_pairs =
    pair_table([](int i) { return static_cast<float>(i < 16 ? i : i - 32); });

/// Shifts a part's two codes into the low four bits of each half of a lane. Other bits are not
/// cleared.
TURNOUT_INLINE Halves shifted_codes(const std::byte* step, int half, int first, int part) {
  return Halves(load<Words>(step + first * 4) >> (part * 8 + half * 4));
}

template <const PairTable& Table>
struct LookUpPairs : DecoderBase<128> {
  TURNOUT_INLINE static Ints get(const std::byte* step, int half, int first, int part, Ints) {
    return Ints(lookup_halves(load<Halves>(&Table), shifted_codes(step, half, first, part)));
  }
};

struct Int4WithZerosToPairs : DecoderBase<128> {
  TURNOUT_INLINE static Ints zeros(const std::byte* stored) { return load_bytes(stored) * 0x10001; }

  TURNOUT_INLINE static Ints get(const std::byte* step, int half, int first, int part, Ints zeros) {
    const Halves differences = (shifted_codes(step, half, first, part) & 15) - Halves(zeros);
    return Ints(lookup_halves(load<Halves>(&difference_pairs), differences));
  }
};

/// Calls `Multiply::run<Decoder>(tile)` with the decoder of the tile's weight.
template <class Multiply>
void with_pair_decoder(const Tile& tile) {
  const Layout& weight = tile.gemm->weight;
  switch (weight.code) {
    case CodeKind::uint4:
      if (weight.has_group_zeros || weight.has_row_zeros) {
        return Multiply::template run<Int4WithZerosToPairs>(tile);
      }
      return Multiply::template run<LookUpPairs<int4_pairs>>(tile);
    case CodeKind::int8: return Multiply::template run<Paired<Int8ToFloat>>(tile);
    case CodeKind::e4m3: return Multiply::template run<Paired<Fp8ToFloat>>(tile);
    case CodeKind::e2m1: return Multiply::template run<LookUpPairs<e2m1_pairs>>(tile);
    case CodeKind::gguf:  // These three never get bfloat16 operands: see `gemm_of`.
    case CodeKind::float32:
    case CodeKind::float16:
    case CodeKind::bfloat16: return Multiply::template run<Plain<2>>(tile);
  }
}

}  // namespace
}  // namespace turnout::cpu
