// Reads and writes runs of numbers of any type and stride, as FP32.
#pragma once

#include "cpu/simd/vector.h"

namespace turnout::cpu {
namespace {

TURNOUT_INLINE bool is_plain_bfloat16(const Span& row) {
  return row.dtype == DType::bfloat16 && row.stride == 1;
}

TURNOUT_INLINE Floats load_bf16(const void* source) { return Floats(load_halves(source) << 16); }

TURNOUT_INLINE void store_bf16(void* target, Floats values) {
  const Words bits = Words(values);
  const Words rounded = bits + 0x7FFF + ((bits >> 16) & 1);
  store_halves(target, (values == values ? rounded : Words{} + float_nan_bits) >> 16);
}

TURNOUT_INLINE Floats load_e4m3_or_nan(const void* source) {
  const Ints is_nan = (load_bytes(source) & 0x7F) == 0x7F;
  return Floats(Ints(load_e4m3(source) * 256.0F) | is_nan);
}

TURNOUT_INLINE Floats load_e8m0(const void* source) {
  const Ints codes = load_bytes(source);
  // Setting the top mantissa bit turns 0 into 2^-127, and infinity into NaN.
  return Floats((codes << 23) | (((codes == 0) | (codes == 255)) & (1 << 22)));
}

TURNOUT_INLINE Floats load_as(DType type, const void* source) {
  switch (type) {
    case DType::bfloat16: return load_bf16(source);
    case DType::float16: return load_fp16(source);
    case DType::float8_e4m3: return load_e4m3_or_nan(source);
    case DType::int8: return to_floats((load_bytes(source) ^ 128) - 128);
    default: return load<Floats>(source);
  }
}

/// Integer types take the lanes' bits as int32.
TURNOUT_INLINE void store_as(DType type, void* target, Floats values) {
  switch (type) {
    case DType::bfloat16: return store_bf16(target, values);
    case DType::float16: return store_fp16(target, values);
    case DType::int8: return store_bytes(target, Ints(values));
    default: return store(target, values);
  }
}

inline void copy_strided(std::byte* target, int64_t target_stride, const std::byte* source,
                         int64_t source_stride, int count, int size) {
  for (int i = 0; i < count; ++i, target += target_stride * size, source += source_stride * size) {
    if (size == 4) store(target, load<uint32_t>(source));
    if (size == 2) store(target, load<uint16_t>(source));
    if (size == 1) *target = *source;
  }
}

/// Fills `values[0, padded)` with `count` elements and then zeros. `padded` is in whole vectors.
TURNOUT_INLINE void read_floats(float* values, const Span& source, int count, int padded) {
  const int size = element_bytes(source.dtype);
  const int in_place = source.stride == 1 ? count & -lanes : 0;
  int i = 0;
  for (; i < in_place; i += lanes) {
    store(values + i, load_as(source.dtype, source.data + i * size));
  }
  for (; i < count; i += lanes) {
    std::byte gathered[vector_bytes] = {};
    copy_strided(gathered, 1, source.from(i).data, source.stride, std::min(lanes, count - i), size);
    store(values + i, load_as(source.dtype, gathered));
  }
  for (; i < padded; i += lanes) store(values + i, Floats{});
}

/// `values` is readable to the end of its last vector.
TURNOUT_INLINE void write_floats(const Span& target, const float* values, int count) {
  const int size = element_bytes(target.dtype);
  const int in_place = target.stride == 1 ? count & -lanes : 0;
  int i = 0;
  for (; i < in_place; i += lanes) {
    store_as(target.dtype, target.data + i * size, load<Floats>(values + i));
  }
  for (; i < count; i += lanes) {
    std::byte narrowed[vector_bytes];
    store_as(target.dtype, narrowed, load<Floats>(values + i));
    copy_strided(target.from(i).data, target.stride, narrowed, 1, std::min(lanes, count - i), size);
  }
}

}  // namespace
}  // namespace turnout::cpu
