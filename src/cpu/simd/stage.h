// Stages a row of activations as rows.h describes, quantizing by core/activation_scale.h.
#pragma once

#include "cpu/simd/convert.h"

namespace turnout::cpu {
namespace {

/// A row goes through in pieces, which are also the blocks of fp8_block.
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
  if (source.static_scale != nullptr) return *source.static_scale;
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

/// Writes the codes and terms of inputs [first, end), whole groups. `codes_at(i)` gives a vector.
template <class Codes>
TURNOUT_INLINE void write_int8(std::byte* row, const Product& product, int64_t first, int64_t end,
                               const Codes& codes_at) {
  const Layout& weight = product.weight;
  const int group_inputs = weight.group_inputs;
  int32_t zero = weight.format == Format::int4 ? 8 : byte_bias;
  if (weight.has_group_zeros || weight.has_row_zeros) zero = 1;
  std::byte* term = row + product.terms_offset + first / group_inputs * 4;
  for (int64_t i = first; i < end; term += 4) {
    Ints sums{};
    for (const int64_t group_end = i + group_inputs; i < group_end; i += lanes) {
      const Ints codes = to_ints(codes_at(i));
      store_bytes(row + i, codes);
      sums += codes;
    }
    store(term, -zero * reduce(sums, [](auto a, auto b) { return a + b; }));
  }
}

struct StoredCodes {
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

inline void stage(std::byte* row, const Product& product, const RowSource& source) {
  const Compute compute = product.weight.compute;
  const bool quantizes = compute != Compute::native && element_bytes(source.values.dtype) > 1;
  float scale = product.has_block_scales ? 1.0F : scale_of(source, compute, 0, 0, product.inputs);
  store(row + product.scale_offset, scale);

  int64_t first = 0;
  // The usual row, in one pass.
  if (compute == Compute::int8 && is_plain_bfloat16(source.values)) {
    first = product.inputs / piece_inputs * piece_inputs;
    write_int8(row, product, 0, first,
               QuantizedBfloat16{source.values.data, source.multiplier, 1.0F / scale});
  }
  alignas(cache_line) float values[piece_inputs];
  for (; first < product.inputs; first += piece_inputs) {
    if (product.has_block_scales) {
      const int64_t block = first / piece_inputs;
      scale =
          scale_of(source, compute, block, first, std::min(first + piece_inputs, product.inputs));
      store(row + product.terms_offset + block * 4, scale);
    }
    read_piece(values, source.values, first, product.inputs);
    if (quantizes) quantize_piece(values, compute, source.multiplier, scale);
    if (product.operand == Operand::int8) {
      write_int8(row, product, first, first + piece_inputs, StoredCodes{values, first});
    } else {
      const DType type = product.operand == Operand::bfloat16 ? DType::bfloat16 : DType::float32;
      write_floats(Span{row, type}.from(first), values, piece_inputs);
    }
  }
}

}  // namespace
}  // namespace turnout::cpu
