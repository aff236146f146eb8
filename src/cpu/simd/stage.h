// Stages a row of activations as rows.h describes, quantizing by core/activation_scale.h.
#pragma once

#include "cpu/simd/convert.h"
#include "cpu/simd/decode_strips.h"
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

using FourFloats = float __attribute__((vector_size(16)));

/// For int8_group: the scales of the four runs of the piece that starts at input `first`.
template <class Values>
TURNOUT_INLINE FourFloats run_scales(int64_t first, const Values& values_at) {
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
  return load<FourFloats>(&scales);
}

TURNOUT_INLINE Ints round_in_run(Floats scaled) {
  const Floats clamped = scaled < 127.0F ? scaled : splat(127.0F);  // A NaN becomes 127 too.
  // Adding this rounds to an integer, which then is the difference of the bits.
  const Floats aligner = splat(0x1.8p23F);
  return Ints(clamped + aligner) - Ints(aligner);
}

/// The form of rows.h.
struct GroupForm {
  TURNOUT_INLINE static void write_scales(std::byte* row, const Gemm& gemm, int64_t first,
                                          FourFloats scales) {
    store(row + gemm.run_scales_offset + first / int8_group_size * 4, scales);
  }

  /// The codes and compensations of the same piece.
  template <class Values>
  TURNOUT_INLINE static void write_codes(std::byte* row, const Gemm& gemm, int64_t first,
                                         const Values& values_at) {
    const auto scales =
        load<FourFloats>(row + gemm.run_scales_offset + first / int8_group_size * 4);
    const FourFloats reciprocals = 1.0F / scales;
    Words sums[4] = {};
    TURNOUT_UNROLL
    for (int i = 0; i < piece_inputs; i += lanes) {
      const Ints codes = round_in_run(values_at(first + i) * reciprocals[i / int8_group_size]);
      store_bytes(row + first + i, codes);
      sums[i / int8_group_size] += Words(codes);
    }
    const Floats run_sums = to_floats(Ints(reduce_four(sums, SumOfWords())));
    const Layout& weight = gemm.weight;
    const FourFloats by_run =
        load<FourFloats>(&run_sums) * static_cast<float>(-shared_zero(weight)) * scales;
    std::byte* target = row + gemm.group_words_offset;
    if (weight.group_inputs == 32) {
      store(target + first / 8, by_run);
    } else if (weight.group_inputs == 64) {
      store(target + first / 16, std::array{by_run[0] + by_run[1], by_run[2] + by_run[3]});
    } else {
      store(target + first / 32, (by_run[0] + by_run[1]) + (by_run[2] + by_run[3]));
    }
  }
};

/// The form of strips.h.
struct RecordForm {
  TURNOUT_INLINE static std::byte* record_at(std::byte* row, int64_t input) {
    return row + input / run_inputs * int64_t{sizeof(RunRecord)};
  }

  TURNOUT_INLINE static void write_scales(std::byte* row, const Gemm& /*gemm*/, int64_t first,
                                          FourFloats scales) {
    for (int run = 0; run < 4; ++run) {
      store<float>(record_at(row, first + run * run_inputs) + offsetof(RunRecord, scale),
                   scales[run]);
    }
  }

  template <class Values>
  TURNOUT_INLINE static void write_codes(std::byte* row, const Gemm& /*gemm*/, int64_t first,
                                         const Values& values_at) {
    for (const int64_t end = first + piece_inputs; first < end; first += run_inputs) {
      std::byte* record = record_at(row, first);
      const float reciprocal = 1.0F / load<float>(record + offsetof(RunRecord, scale));
      TURNOUT_UNROLL
      for (int i = 0; i < run_inputs; i += lanes) {
        store_bytes(record + i, round_in_run(values_at(first + i) * reciprocal));
      }
    }
  }

  using EightShorts = int16_t __attribute__((vector_size(16)));

  /// Adds up the codes of each half run as the two narrow sums of a dot product would: the first
  /// two inputs of each step, and the last two. The four results repeat.
  TURNOUT_INLINE static EightShorts narrow_sums(const std::byte* record) {
    using EightHalves = uint16_t __attribute__((vector_size(16)));
    EightShorts pairs[2];
    for (int half = 0; half < 2; ++half) {
      const auto codes = load<EightHalves>(record + half * 16);
      pairs[half] = (EightShorts(codes << 8) >> 8) + (EightShorts(codes) >> 8);
    }
    const EightShorts fours =
        __builtin_shufflevector(pairs[0], pairs[1], 0, 1, 8, 9, 2, 3, 10, 11) +
        __builtin_shufflevector(pairs[0], pairs[1], 4, 5, 12, 13, 6, 7, 14, 15);
    return fours + __builtin_shufflevector(fours, fours, 4, 5, 6, 7, 0, 1, 2, 3);
  }

  TURNOUT_INLINE static uint32_t start_of(int early, int late, int centre) {
    if constexpr (!has_narrow_sums) return static_cast<uint32_t>(-centre * (early + late));
    return static_cast<uint16_t>(-centre * early) | static_cast<uint32_t>(-centre * late) << 16;
  }

  static void write_sums(std::byte* row, const Layout& weight) {
    int centres[2];
    bool by_halves[2];
    for (int strip = 0; strip < 2; ++strip) {
      const GgufBlock block = format_info(weight.strip_formats[strip]).gguf;
      centres[strip] = centre_of(block);
      by_halves[strip] = block.group < run_inputs;
    }
    for (std::byte* end = record_at(row, weight.inputs); row != end; row += sizeof(RunRecord)) {
      const EightShorts sums = narrow_sums(row);
      const int halves[] = {sums[0] + sums[1], sums[2] + sums[3]};
      const auto scale = load<float>(row + offsetof(RunRecord, scale));
      store(row + offsetof(RunRecord, sum), scale * static_cast<float>(halves[0] + halves[1]));
      for (int i = 0; i < 2; ++i) {
        store(row + offsetof(RunRecord, half_sums) + i * 4, scale * static_cast<float>(halves[i]));
        std::byte* starts = row + offsetof(RunRecord, starts) + i * sizeof(RunRecord::starts[0]);
        if (by_halves[i]) {
          store(starts, start_of(sums[0], sums[1], centres[i]));
          store(starts + 4, start_of(sums[2], sums[3], centres[i]));
        } else {
          store(starts, start_of(sums[0] + sums[2], sums[1] + sums[3], centres[i]));
        }
      }
    }
  }
};

template <class Form>
void stage_runs(std::byte* row, const Gemm gemm, const Span& source) {
  store(row + gemm.scale_offset, 1.0F);
  // Contiguous rows take two loops. In one, each piece's codes would stall on its maximum and its
  // division.
  const int64_t whole =
      source.stride == 1 && source.dtype != DType::float16 ? gemm.inputs & -piece_inputs : 0;
  const auto stage_whole = [&](const auto& plain) {
    for (int64_t i = 0; i < whole; i += piece_inputs)
      Form::write_scales(row, gemm, i, run_scales(i, plain));
    for (int64_t i = 0; i < whole; i += piece_inputs) Form::write_codes(row, gemm, i, plain);
  };
  is_plain_bfloat16(source)
      ? stage_whole(Bfloat16Values{source.data})
      : stage_whole(StoredFloats{reinterpret_cast<const float*>(source.data), 0});
  alignas(cache_line) float values[piece_inputs];
  for (int64_t first = whole; first < gemm.inputs; first += piece_inputs) {
    read_piece(values, source, first, gemm.inputs);
    Form::write_scales(row, gemm, first, run_scales(first, StoredFloats{values, first}));
    Form::write_codes(row, gemm, first, StoredFloats{values, first});
  }
}

inline void stage(std::byte* row, const Gemm& gemm, const RowSource& source) {
  const Compute compute = gemm.weight.compute;
  if (compute == Compute::int8_group) {
    if (gemm.weight.code != CodeKind::gguf) return stage_runs<GroupForm>(row, gemm, source.values);
    stage_runs<RecordForm>(row, gemm, source.values);
    return RecordForm::write_sums(row, gemm.weight);
  }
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
