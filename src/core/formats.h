// The one definition of each weight format, and of how each compute type quantizes activations.
//
// Validation, messages, the quantizer, both prepacked layouts and Python read this table. Code that
// differs between formats tests a field of the row, and a switch over an enum of this file or over
// Format lists every case, so that the compiler points to each place that a new value concerns.
#pragma once

#include <cstdint>

#include "core/gguf.h"
#include "core/portable.h"
#include "turnout/weight.h"

namespace turnout {

/// The number that is stored for each weight. Kernels have one decoder for each kind.
enum class CodeKind : int32_t { float32, bfloat16, float16, uint4, int8, e4m3, e2m1, gguf };

enum class ScaleKind : int32_t {
  none,
  floats,  ///< float32, bfloat16 or float16, as `WeightSpec::scale_type` says.
  e8m0,
  e4m3,
  gguf,  ///< They lie among the codes: see `FormatInfo::gguf`.
};

enum class OffsetKind : int32_t {
  none,
  zero_point,  ///< An integer that is subtracted from the code. A weight may store its own.
};

inline constexpr int fp8_block_size = 128;
inline constexpr int int8_group_size = 32;

template <class... Computes>
TURNOUT_HOST_DEVICE constexpr uint32_t compute_set(Computes... computes) {
  return (0U | ... | (1U << static_cast<uint32_t>(computes)));
}

struct FormatInfo {
  const char* name = nullptr;
  CodeKind code = CodeKind::float32;
  int code_bits = 0;
  DType code_type = DType::uint8;  ///< Of the portable tensors of codes and of zero points.
  ScaleKind scale = ScaleKind::none;
  /// The values that `WeightSpec::group_size` may take besides 0: powers of two, ORed together.
  int group_sizes = 0;
  int block_inputs = 0;   ///< The inputs that share a scale, or 0 if the format leaves that open.
  int block_outputs = 1;  ///< The outputs that share a scale.
  OffsetKind offset = OffsetKind::none;
  int default_zero = 0;           ///< The zero point of a weight that stores none.
  bool has_global_scale = false;  ///< One float32 for each expert multiplies all its scales.
  uint32_t computes = 0;          ///< The compute types besides `native`, which every format has.
  /// More compute types, for weights with one scale for each row and no zero points.
  uint32_t per_channel_computes = 0;
  bool reads_in_place = false;  ///< Kernels can read the portable form, without `prepack`.
  GgufBlock gguf = {};

  constexpr bool is_quantized() const { return scale != ScaleKind::none; }
  constexpr bool is_gguf() const { return gguf.present(); }
  /// GPUs lack GGUF's codes of under four bits, its tables of values and its NVFP4.
  constexpr bool runs_on_gpu() const {
    return !is_gguf() ||
           (code_bits >= 4 && gguf.code != GgufCode::iq4 && gguf.scale != GgufScale::e4m3);
  }
  /// Whether it has a tensor of scales, which are also the formats that `quantize` writes.
  constexpr bool has_scales() const { return is_quantized() && !is_gguf(); }
  /// Whether `quantize` offers one scale for a whole matrix.
  constexpr bool quantizes_per_tensor() const { return code_bits == 8 && block_inputs == 0; }
};

TURNOUT_HOST_DEVICE constexpr FormatInfo gguf_format(const char* name, const GgufBlock& block) {
  return {.name = name,
          .code = CodeKind::gguf,
          .code_bits = block.codes.low.bits + block.codes.high.bits,
          .code_type = DType::uint8,
          .scale = ScaleKind::gguf,
          .block_inputs = block.inputs,
          .computes = compute_set(Compute::int8_group),
          .gguf = block};
}

/// The table. The row of a value that is no member of Format has no name.
TURNOUT_HOST_DEVICE constexpr FormatInfo format_info(Format format) {
  // clang-format off
  switch (format) {
    case Format::float32:
      return {.name = "float32", .code = CodeKind::float32, .code_bits = 32,
              .code_type = DType::float32, .reads_in_place = true};
    case Format::bfloat16:
      return {.name = "bfloat16", .code = CodeKind::bfloat16, .code_bits = 16,
              .code_type = DType::bfloat16, .reads_in_place = true};
    case Format::float16:
      return {.name = "float16", .code = CodeKind::float16, .code_bits = 16,
              .code_type = DType::float16, .reads_in_place = true};
    case Format::int4:
      return {.name = "int4", .code = CodeKind::uint4, .code_bits = 4, .code_type = DType::uint8,
              .scale = ScaleKind::floats, .group_sizes = 32 | 64 | 128,
              .offset = OffsetKind::zero_point, .default_zero = 8,
              .computes = compute_set(Compute::int8, Compute::int8_group, Compute::fp8)};
    case Format::int8:
      return {.name = "int8", .code = CodeKind::int8, .code_bits = 8, .code_type = DType::int8,
              .scale = ScaleKind::floats, .group_sizes = 32 | 64 | 128,
              .offset = OffsetKind::zero_point, .computes = compute_set(Compute::int8_group),
              .per_channel_computes = compute_set(Compute::int8)};
    case Format::fp8:
      return {.name = "fp8", .code = CodeKind::e4m3, .code_bits = 8,
              .code_type = DType::float8_e4m3, .scale = ScaleKind::floats,
              .computes = compute_set(Compute::fp8)};
    case Format::fp8_block:
      return {.name = "fp8_block", .code = CodeKind::e4m3, .code_bits = 8,
              .code_type = DType::float8_e4m3, .scale = ScaleKind::floats,
              .block_inputs = fp8_block_size, .block_outputs = fp8_block_size,
              .computes = compute_set(Compute::fp8)};
    case Format::mxfp4:
      return {.name = "mxfp4", .code = CodeKind::e2m1, .code_bits = 4, .code_type = DType::uint8,
              .scale = ScaleKind::e8m0, .block_inputs = 32,
              .computes = compute_set(Compute::int8_group)};
    case Format::nvfp4:
      return {.name = "nvfp4", .code = CodeKind::e2m1, .code_bits = 4, .code_type = DType::uint8,
              .scale = ScaleKind::e4m3, .block_inputs = 16, .has_global_scale = true};
    // A plane is {offset, bits, stride}.
    case Format::q4_0:
      return gguf_format("q4_0", {.type = "Q4_0", .inputs = 32, .bytes = 18, .codes = {{2, 4, 16}},
                                  .zero = 8});
    case Format::q4_1:
      return gguf_format("q4_1", {.type = "Q4_1", .inputs = 32, .bytes = 20, .codes = {{4, 4, 16}},
                                  .minimum_offset = 2});
    case Format::q5_0:
      return gguf_format("q5_0", {.type = "Q5_0", .inputs = 32, .bytes = 22,
                                  .codes = {{6, 4, 16}, {2, 1, 1}}, .zero = 16});
    case Format::q5_1:
      return gguf_format("q5_1", {.type = "Q5_1", .inputs = 32, .bytes = 24,
                                  .codes = {{8, 4, 16}, {4, 1, 1}}, .minimum_offset = 2});
    case Format::q8_0:
      return gguf_format("q8_0", {.type = "Q8_0", .inputs = 32, .bytes = 34, .codes = {{2, 8, 32}},
                                  .code = GgufCode::int8});
    case Format::q2_k:
      return gguf_format("q2_k", {.type = "Q2_K", .inputs = 256, .bytes = 84, .group = 16,
                                  .codes = {{16, 2, 32}}, .scale_offset = 80, .minimum_offset = 82,
                                  .sub_scales = SubScales::planes, .subs = {{0, 4, 16}}});
    case Format::q3_k:
      return gguf_format("q3_k", {.type = "Q3_K", .inputs = 256, .bytes = 110, .group = 16,
                                  .codes = {{32, 2, 32}, {0, 1, 32}}, .zero = 4,
                                  .scale_offset = 108, .sub_scales = SubScales::planes,
                                  .subs = {{96, 4, 8}, {104, 2, 4}}, .sub_zero = 32});
    case Format::q4_k:
      return gguf_format("q4_k", {.type = "Q4_K", .inputs = 256, .bytes = 144,
                                  .codes = {{16, 4, 32}}, .minimum_offset = 2,
                                  .sub_scales = SubScales::six_bits, .subs = {{4}}});
    case Format::q5_k:
      return gguf_format("q5_k", {.type = "Q5_K", .inputs = 256, .bytes = 176,
                                  .codes = {{48, 4, 32}, {16, 1, 32}}, .minimum_offset = 2,
                                  .sub_scales = SubScales::six_bits, .subs = {{4}}});
    case Format::q6_k:
      return gguf_format("q6_k", {.type = "Q6_K", .inputs = 256, .bytes = 210, .group = 16,
                                  .codes = {{0, 4, 64}, {128, 2, 32}}, .zero = 32,
                                  .scale_offset = 208, .sub_scales = SubScales::int8,
                                  .subs = {{192}}});
    case Format::iq4_nl:
      return gguf_format("iq4_nl", {.type = "IQ4_NL", .inputs = 32, .bytes = 18,
                                    .codes = {{2, 4, 16}}, .code = GgufCode::iq4});
    case Format::iq4_xs:
      return gguf_format("iq4_xs", {.type = "IQ4_XS", .inputs = 256, .bytes = 136,
                                    .codes = {{8, 4, 16}}, .code = GgufCode::iq4,
                                    .sub_scales = SubScales::planes,
                                    .subs = {{4, 4, 1}, {2, 2, 1}}, .sub_zero = 32});
    case Format::gguf_mxfp4:
      return gguf_format("gguf_mxfp4", {.type = "MXFP4", .inputs = 32, .bytes = 17,
                                        .codes = {{1, 4, 16}}, .code = GgufCode::e2m1,
                                        .scale = GgufScale::e8m0});
    case Format::gguf_nvfp4:
      return gguf_format("gguf_nvfp4", {.type = "NVFP4", .inputs = 64, .bytes = 36, .group = 16,
                                        .codes = {{4, 4, 8}}, .code = GgufCode::e2m1,
                                        .scale = GgufScale::e4m3});
  }
  // clang-format on
  return {};
}

/// Formats are numbered from 0, without gaps.
inline constexpr int format_count = [] {
  int count = 0;
  while (format_info(Format{count}).name != nullptr) ++count;
  return count;
}();

/// For a `static_assert` on what some code assumes, which then fails when a new row breaks it.
template <class Condition>
constexpr bool every_format(Condition holds) {
  for (int number = 0; number < format_count; ++number) {
    if (!holds(format_info(Format{number}))) return false;
  }
  return true;
}

/// By the values of Compute.
inline constexpr const char* compute_names[] = {"native", "int8", "fp8", "int8_group"};
inline constexpr int compute_count = sizeof(compute_names) / sizeof(compute_names[0]);

/// The inputs that share a scale, or 0 for a whole row.
TURNOUT_HOST_DEVICE constexpr int scale_group(const WeightSpec& spec) {
  const int fixed = format_info(spec.format).block_inputs;
  return fixed != 0 ? fixed : spec.group_size;
}

/// The type of the portable tensor of scales.
TURNOUT_HOST_DEVICE constexpr DType scale_type_of(const WeightSpec& spec) {
  switch (format_info(spec.format).scale) {
    case ScaleKind::e8m0: return DType::uint8;
    case ScaleKind::e4m3: return DType::float8_e4m3;
    case ScaleKind::none:
    case ScaleKind::gguf:
    case ScaleKind::floats: break;
  }
  return spec.scale_type;
}

/// Whether each output has one scale for all its inputs, and no zero point.
constexpr bool is_per_channel(const WeightSpec& spec) {
  return scale_group(spec) == 0 && !spec.has_zeros;
}

constexpr bool supports(const WeightSpec& spec, Compute compute) {
  const FormatInfo format = format_info(spec.format);
  const uint32_t supported = compute_set(Compute::native) | format.computes |
                             (is_per_channel(spec) ? format.per_channel_computes : 0);
  return static_cast<uint32_t>(compute) < compute_count && (supported & compute_set(compute)) != 0;
}

/// How activations are quantized for a GEMM. core/activation_scale.h has the arithmetic.
struct ActivationQuantization {
  DType type = DType::float32;  ///< int8 or float8_e4m3. float32 means that they are not quantized.
  int group = 0;                ///< The inputs that share a scale, or 0 for a whole row.

  constexpr bool present() const { return type != DType::float32; }
  constexpr bool takes_static_scales() const { return present() && group == 0; }
  constexpr int64_t scales_per_row(int64_t inputs) const {
    return group == 0 ? 1 : ceil_div<int64_t>(inputs, group);
  }
};

constexpr ActivationQuantization activation_quantization(Format format, Compute compute) {
  switch (compute) {
    case Compute::native: break;
    case Compute::int8: return {DType::int8};
    case Compute::int8_group: return {DType::int8, int8_group_size};
    // Weights with block scales meet activations that are scaled in the same blocks of inputs.
    case Compute::fp8: return {DType::float8_e4m3, format_info(format).block_inputs};
  }
  return {};
}

constexpr ActivationQuantization activation_quantization(const PackedWeight& weight) {
  return activation_quantization(weight.spec.format, weight.compute);
}

/// Whether the caller may pass activations that it has quantized itself, with their scales.
constexpr bool takes_given_scales(Compute compute) {
  return compute == Compute::int8 || compute == Compute::fp8;
}

}  // namespace turnout
