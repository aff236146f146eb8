// Activations as the kernels read them. Each row is staged once: converted or quantized from any
// type and strides into
//
//     values [padded inputs], a 32-bit word for each group of the weight, the row's float32 scale
//
// With int8 operands, a group's word is its zero-point compensation: minus the sum of its values,
// times the weight's zero point if all channels share one. With FP8 block scales, it is the float32
// scale of the group's values.
//
// With int8_group, the row's scale is 1, and is followed by a float32 scale for each run of 32
// inputs. The compensation is then a float32, summed over the values times those scales.
// For GGUF's formats it is another form, in strips.h, and is followed by that scale of 1.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/portable.h"
#include "cpu/layout.h"
#include "cpu/strided.h"
#include "cpu/strips.h"
#include "turnout/tensor.h"

namespace turnout::cpu {

/// The type in which both sides enter a GEMM. FP8 codes are exact in either float type.
enum class Operand { float32, bfloat16, int8 };

constexpr int operand_bytes(Operand operand) {
  return operand == Operand::float32 ? 4 : operand == Operand::bfloat16 ? 2 : 1;
}

/// The layouts of both sides of a GEMM: the packed weight, and the staged rows that multiply it.
struct Gemm {
  Layout weight = {};
  Operand operand = Operand::float32;
  int64_t inputs = 0;  ///< Not padded.
  bool has_block_scales = false;
  /// Whether each two vectors of values hold their even inputs first, and then the odd ones. That
  /// is the order in which a kernel widens a bfloat16 weight that it reads in place.
  bool splits_pairs = false;
  int64_t group_words_offset = 0;
  int64_t scale_offset = 0;
  int64_t run_scales_offset = 0;
  int64_t row_bytes = 0;
};

/// `x_type` is the activations' type. Rows are largest without `has_bfloat16`, so that case
/// sizes the workspace.
inline Gemm gemm_of(const PackedWeight& weight, DType x_type, bool has_bfloat16) {
  Gemm gemm{.weight = layout_of(weight), .inputs = weight.spec.in_features};
  const CodeKind code = gemm.weight.code;
  const ActivationQuantization quantization = activation_quantization(weight);
  const bool is_int8 = quantization.type == DType::int8;
  const bool fits_bfloat16 = code != CodeKind::float32 && code != CodeKind::float16 &&
                             code != CodeKind::gguf &&
                             (x_type == DType::bfloat16 || quantization.type == DType::float8_e4m3);
  if (has_bfloat16 && fits_bfloat16) gemm.operand = Operand::bfloat16;
  if (is_int8) gemm.operand = Operand::int8;
  gemm.has_block_scales = !is_int8 && quantization.group != 0;

  gemm.splits_pairs = weight.in_place.present && code == CodeKind::bfloat16 &&
                      gemm.operand == Operand::float32 &&
                      !matrix_of(weight, gemm.weight, 0).is_transposed();

  const int64_t padded = round_up<int64_t>(gemm.inputs, largest_group);
  if (code == CodeKind::gguf && is_int8) {
    gemm.scale_offset = padded / run_inputs * int64_t{sizeof(RunRecord)};
    gemm.row_bytes = gemm.scale_offset + cache_line;
    return gemm;
  }
  const int64_t words = quantization.present() ? padded / gemm.weight.group_inputs : 0;
  gemm.group_words_offset = padded * operand_bytes(gemm.operand);
  gemm.scale_offset = gemm.group_words_offset + words * 4;
  gemm.run_scales_offset = gemm.scale_offset + 4;
  const int64_t runs = is_int8 && quantization.group != 0 ? padded / quantization.group : 0;
  // An odd number of cache lines in a row spreads a tile's rows over the cache's sets.
  gemm.row_bytes =
      (ceil_div<int64_t>(gemm.run_scales_offset + runs * 4, cache_line) | 1) * cache_line;
  return gemm;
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
