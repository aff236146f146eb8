// Stages a row of activations as rows.h describes, quantizing by core/activation_scale.h.
#pragma once

#include "cpu/simd/convert.h"
#include "cpu/simd/transpose.h"

namespace turnout::cpu {
namespace {

/// A row is staged in pieces of this size, which is also that of an FP8 scale block.
constexpr int piece_inputs = largest_group;
static_assert(piece_inputs == fp8_block_size);

inline void read_piece(float* values, const Span& row, int64_t first, int64_t inputs) {
  const auto count = static_cast<int>(std::min<int64_t>(piece_inputs, inputs - first));
  read_floats(values, row.from(first), count, piece_inputs);
}

/// The largest magnitude in [first, end). As integers, the bits of a NaN are larger than any other.
inline float magnitude_of(const Span& row, int64_t first, int64_t end) {
  const auto larger = [](auto a, auto b) { return a > b ? a : b; };
  alignas(cache_line) float values[piece_inputs];
  Ints largest{};
  if (is_plain_bfloat16(row)) {
    Shorts pairs{};
    for (; first + 2 * lanes <= end; first += 2 * lanes) {
      const Shorts bits = load<Shorts>(row.data + first * 2) & 0x7FFF;
      pairs = bits > pairs ? bits : pairs;
    }
    const Ints low = Ints(pairs) << 16;
    const Ints high = Ints(pairs) & ~0xFFFF;
    largest = low > high ? low : high;
  }
  for (; first < end; first += piece_inputs) {
    read_piece(values, row, first, end);
    for (int i = 0; i < piece_inputs; i += lanes) {
      const Ints bits = Ints(absolute(load<Floats>(values + i)));
      largest = bits > largest ? bits : largest;
    }
  }
  return bits_to_float(static_cast<uint32_t>(reduce(largest, larger)));
}

/// The scale of the run of inputs [first, end), which is the row's `index`th.
inline float scale_of(const RowSource& source, Compute compute, int64_t index, int64_t first,
                      int64_t end) {
  if (source.scales.data != nullptr) return load<float>(source.scales.from(index).data);
  if (source.static_scale != nullptr) {
    if (compute != Compute::int8) return *source.static_scale;
    // int8 has no code for a NaN, so the row's scale carries it.
    const float magnitude = magnitude_of(source.values, first, end) * source.multiplier;
    return magnitude == magnitude ? *source.static_scale : magnitude;
  }
  if (compute == Compute::native || element_bytes(source.values.dtype) == 1) return 1.0F;
  return dynamic_scale(magnitude_of(source.values, first, end), compute);
}

TURNOUT_INLINE Floats round_to_int8(Floats values) {
  const Floats clamped = at_most(at_least(values, -127.0F), 127.0F);
  return values == values ? round_to_integer(clamped) : Floats{};
}

TURNOUT_INLINE Floats round_to_e4m3(Floats values) {
  const Floats magnitude = at_most(absolute(values), 448.0F);
  // The last place of `aligner` is that of the code, so adding it does the rounding.
  const Floats power = Floats(Words(magnitude) & float_infinity_bits);
  const Floats aligner = at_least(power, 0x1p-6F) * 0x1p20F;
  return Floats(Words((magnitude + aligner) - aligner) | (Words(values) & 0x80000000U));
}

inline void quantize_piece(float* values, Compute compute, float multiplier, float scale) {
  const float reciprocal = 1.0F / scale;
  for (int i = 0; i < piece_inputs; i += lanes) {
    const Floats scaled = load<Floats>(values + i) * multiplier * reciprocal;
    store(values + i, compute == Compute::int8 ? round_to_int8(scaled) : round_to_e4m3(scaled));
  }
}

inline void split_pairs(float* values) {
  for (int i = 0; i < piece_inputs; i += 2 * lanes) {
    const Floats both[] = {load<Floats>(values + i), load<Floats>(values + i + lanes)};
    store(values + i, every_second<0>(both[0], both[1]));
    store(values + i + lanes, every_second<1>(both[0], both[1]));
  }
}

/// The factor of the compensation in rows.h. It is 1 where each channel has its own zero point,
/// which the kernel multiplies by.
inline int32_t shared_zero(const Layout& weight) {
  if (weight.has_group_zeros || weight.has_row_zeros) return 1;
  return weight.code == CodeKind::uint4 ? 8 : byte_bias;
}

/// Writes the codes and compensations of inputs [first, end), whole groups. `codes_at(i)` gives a
/// vector.
template <class Codes>
TURNOUT_INLINE void write_int8(std::byte* row, const Gemm& gemm, int64_t first, int64_t end,
                               const Codes& codes_at) {
  const Layout& weight = gemm.weight;
  const int group_inputs = weight.group_inputs;
  const int32_t zero = shared_zero(weight);
  std::byte* compensation = row + gemm.group_words_offset + first / group_inputs * 4;
  for (int64_t i = first; i < end; compensation += 4) {
    Ints sums{};
    for (const int64_t group_end = i + group_inputs; i < group_end; i += lanes) {
      const Ints codes = to_ints(codes_at(i));
      store_bytes(row + i, codes);
      sums += codes;
    }
    store(compensation, -zero * reduce(sums, [](auto a, auto b) { return a + b; }));
  }
}

struct StoredFloats {
  const float* values;
  int64_t first;

  TURNOUT_INLINE Floats operator()(int64_t i) const { return load<Floats>(values + (i - first)); }
};

struct QuantizedBfloat16 {
  const std::byte* values;
  float multiplier;
  float reciprocal;

  TURNOUT_INLINE Floats operator()(int64_t i) const {
    return round_to_int8(load_bf16(values + i * 2) * multiplier * reciprocal);
  }
};

struct Bfloat16Values {
  const std::byte* values;

  TURNOUT_INLINE Floats operator()(int64_t i) const { return load_bf16(values + i * 2); }
};

struct LargerWords {
  TURNOUT_INLINE Words operator()(Words a, Words b) const { return a > b ? a : b; }
};

struct SumOfWords {
  TURNOUT_INLINE Words operator()(Words a, Words b) const { return a + b; }
};

/// For int8_group: the scales of the four runs of the piece that starts at input `first`.
template <class Values>
TURNOUT_INLINE void write_run_scales(std::byte* row, const Gemm& gemm, int64_t first,
                                     const Values& values_at) {
  static_assert(piece_inputs == 4 * int8_group_size);
  // With the sign as the lowest bit, one maximum finds both the magnitude and its sign.
  Words keys[4] = {};
  TURNOUT_UNROLL
  for (int i = 0; i < piece_inputs; i += lanes) {
    const Words bits = Words(values_at(first + i));
    keys[i / int8_group_size] = LargerWords()(keys[i / int8_group_size], bits << 1 | bits >> 31);
  }
  const Words key = reduce_four(keys, LargerWords());
  const Floats magnitude = at_least(Floats(key >> 1), smallest_magnitude);
  const Words is_not_finite = Words(key >= float_infinity_bits << 1);
  const Words scales = Words(magnitude * 0x1p-7F) | ~key << 31 | is_not_finite;
  std::memcpy(row + gemm.run_scales_offset + first / int8_group_size * 4, &scales, 16);
}

/// The codes and compensations of the same piece.
template <class Values>
TURNOUT_INLINE void write_runs(std::byte* row, const Gemm& gemm, int64_t first,
                               const Values& values_at) {
  using Four = float __attribute__((vector_size(16)));
  const auto scales = load<Four>(row + gemm.run_scales_offset + first / int8_group_size * 4);
  const Four reciprocals = 1.0F / scales;
  Words sums[4] = {};
  TURNOUT_UNROLL
  for (int i = 0; i < piece_inputs; i += lanes) {
    const Floats scaled = values_at(first + i) * reciprocals[i / int8_group_size];
    const Floats clamped = scaled < 127.0F ? scaled : splat(127.0F);  // A NaN becomes 127 too.
    // Adding this rounds to an integer, which then is the difference of the bits.
    const Floats aligner = splat(0x1.8p23F);
    const Ints codes = Ints(clamped + aligner) - Ints(aligner);
    store_bytes(row + first + i, codes);
    sums[i / int8_group_size] += Words(codes);
  }
  const Floats run_sums = to_floats(Ints(reduce_four(sums, SumOfWords())));
  const Layout& weight = gemm.weight;
  const Four by_run = load<Four>(&run_sums) * static_cast<float>(-shared_zero(weight)) * scales;
  std::byte* target = row + gemm.group_words_offset;
  if (weight.group_inputs == 32) {
    store(target + first / 8, by_run);
  } else if (weight.group_inputs == 64) {
    store(target + first / 16, std::array{by_run[0] + by_run[1], by_run[2] + by_run[3]});
  } else {
    store(target + first / 32, (by_run[0] + by_run[1]) + (by_run[2] + by_run[3]));
  }
}

inline void stage_runs(std::byte* row, const Gemm gemm, const Span& source) {
  store(row + gemm.scale_offset, 1.0F);
  // Contiguous rows take two loops. In one, each piece's codes would stall on its maximum and its
  // division.
  const int64_t whole =
      source.stride == 1 && source.dtype != DType::float16 ? gemm.inputs & -piece_inputs : 0;
  const auto stage_whole = [&](const auto& plain) {
    for (int64_t i = 0; i < whole; i += piece_inputs) write_run_scales(row, gemm, i, plain);
    for (int64_t i = 0; i < whole; i += piece_inputs) write_runs(row, gemm, i, plain);
  };
  is_plain_bfloat16(source)
      ? stage_whole(Bfloat16Values{source.data})
      : stage_whole(StoredFloats{reinterpret_cast<const float*>(source.data), 0});
  alignas(cache_line) float values[piece_inputs];
  for (int64_t first = whole; first < gemm.inputs; first += piece_inputs) {
    read_piece(values, source, first, gemm.inputs);
    write_run_scales(row, gemm, first, StoredFloats{values, first});
    write_runs(row, gemm, first, StoredFloats{values, first});
  }
}

inline void stage(std::byte* row, const Gemm& gemm, const RowSource& source) {
  const Compute compute = gemm.weight.compute;
  if (compute == Compute::int8_group) return stage_runs(row, gemm, source.values);
  const bool quantizes = compute != Compute::native && element_bytes(source.values.dtype) > 1;
  float scale = gemm.has_block_scales ? 1.0F : scale_of(source, compute, 0, 0, gemm.inputs);
  store(row + gemm.scale_offset, scale);

  int64_t first = 0;
  // Contiguous bfloat16 is quantized without a float32 copy.
  if (compute == Compute::int8 && is_plain_bfloat16(source.values)) {
    first = gemm.inputs / piece_inputs * piece_inputs;
    write_int8(row, gemm, 0, first,
               QuantizedBfloat16{source.values.data, source.multiplier, 1.0F / scale});
  }
  alignas(cache_line) float values[piece_inputs];
  for (; first < gemm.inputs; first += piece_inputs) {
    if (gemm.has_block_scales) {
      const int64_t block = first / piece_inputs;
      scale = scale_of(source, compute, block, first, std::min(first + piece_inputs, gemm.inputs));
      store(row + gemm.group_words_offset + block * 4, scale);
    }
    read_piece(values, source.values, first, gemm.inputs);
    if (gemm.splits_pairs) split_pairs(values);
    if (quantizes) quantize_piece(values, compute, source.multiplier, scale);
    if (gemm.operand == Operand::int8) {
      write_int8(row, gemm, first, first + piece_inputs, StoredFloats{values, first});
    } else {
      const DType type = gemm.operand == Operand::bfloat16 ? DType::bfloat16 : DType::float32;
      write_floats(Span{row, type}.from(first), values, piece_inputs);
    }
  }
}

}  // namespace
}  // namespace turnout::cpu
