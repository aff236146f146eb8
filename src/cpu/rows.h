// Activations as the kernels read them. Each row is staged once, whatever its type and strides:
//
//     row: values [padded inputs], one 32-bit term for each group of the weight, a float32 scale
//
// For int8 operands a group's term is minus the sum of its values, times the weight's zero point if
// all channels share one. For fp8_block with fp8 compute it is the group's float32 scale.
//
// With int8_group, a float32 scale for each run of 32 inputs follows the row's own, which is 1. The
// terms are then float32, and sum the values times those scales.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/portable.h"
#include "cpu/layout.h"
#include "cpu/strided.h"
#include "turnout/tensor.h"

namespace turnout::cpu {

/// The type in which both sides enter a product. FP8 codes are exact in either float type.
enum class Operand { float32, bfloat16, int8 };

constexpr int operand_bytes(Operand operand) {
  return operand == Operand::float32 ? 4 : operand == Operand::bfloat16 ? 2 : 1;
}

/// A weight's layout, and the rows that multiply it.
struct Product {
  Layout weight = {};
  Operand operand = Operand::float32;
  int64_t inputs = 0;  ///< Not padded.
  bool has_block_scales = false;
  /// For bfloat16 rows that are read in place: of every two vectors of float32 values, the first
  /// has the even inputs and the second the odd ones.
  bool splits_pairs = false;
  int64_t terms_offset = 0;
  int64_t scale_offset = 0;
  int64_t run_scales_offset = 0;
  int64_t row_bytes = 0;
};

/// `x_type` is the activations' type. Rows are never larger than without `has_bfloat16`.
inline Product product_of(const PackedWeight& weight, DType x_type, bool has_bfloat16) {
  Product product{.weight = layout_of(weight), .inputs = weight.spec.in_features};
  const Format format = weight.spec.format;
  const bool fits_bfloat16 = format != Format::float32 && format != Format::float16 &&
                             (x_type == DType::bfloat16 || weight.compute == Compute::fp8);
  if (has_bfloat16 && fits_bfloat16) product.operand = Operand::bfloat16;
  if (is_integer(weight.compute)) product.operand = Operand::int8;
  product.has_block_scales = format == Format::fp8_block && weight.compute == Compute::fp8;

  product.splits_pairs = weight.in_place.present && format == Format::bfloat16 &&
                         product.operand == Operand::float32 &&
                         !matrix_of(weight, 0).is_transposed();

  const int64_t padded = round_up<int64_t>(product.inputs, largest_group);
  const int64_t terms =
      weight.compute == Compute::native ? 0 : padded / product.weight.group_inputs;
  product.terms_offset = padded * operand_bytes(product.operand);
  product.scale_offset = product.terms_offset + terms * 4;
  product.run_scales_offset = product.scale_offset + 4;
  const int64_t runs = weight.compute == Compute::int8_group ? padded / int8_group_size : 0;
  // An odd number of lines spreads a tile's rows over the cache's sets.
  product.row_bytes =
      (ceil_div<int64_t>(product.run_scales_offset + runs * 4, cache_line) | 1) * cache_line;
  return product;
}

/// One row of a tensor.
struct Span {
  std::byte* data = nullptr;
  DType dtype = DType::float32;
  int64_t stride = 1;

  Span from(int64_t first) const {
    return {data + first * stride * element_bytes(dtype), dtype, stride};
  }
};

/// Has no data if `matrix` was left out.
inline Span row_of(const TensorView& matrix, int64_t row) {
  if (!matrix.present()) return {};
  auto* data = static_cast<std::byte*>(matrix.data);
  return {data + row * matrix.strides[0] * element_bytes(matrix.dtype), matrix.dtype,
          matrix.strides[1]};
}

/// What a row is staged from.
struct RowSource {
  Span values = {};
  Span scales = {};  ///< Given exactly if `values` are 8-bit codes.
  const float* static_scale = nullptr;
  float multiplier = 1.0F;  ///< Applied before a static scale, and only then.
};

/// Null if `scales`, float32 [E], was left out.
inline const float* static_scale_of(const TensorView& scales, int64_t expert) {
  if (!scales.present()) return nullptr;
  return static_cast<const float*>(scales.data) + expert * scales.strides[0];
}

/// Element `index` of an int32 or int64 tensor.
inline int64_t load_integer(const TensorView& tensor, int64_t index) {
  if (tensor.dtype == DType::int64) return static_cast<const int64_t*>(tensor.data)[index];
  return static_cast<const int32_t*>(tensor.data)[index];
}

}  // namespace turnout::cpu
