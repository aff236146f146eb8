// The prepacked layout, the same for every instruction set. strips.h has that of GGUF's formats.
//
//     expert: [panel]
//     panel:  header, [group]       64 channels; if gated, 32 of up and then the same 32 of gate
//     header: factors, row scales, row zero points      each [64], and only where needed
//     group:  scales, zero points, [step]
//     step:   the codes of 4 inputs for the 64 channels; see `code_offset`
//
// A kernel reads a panel front to back, with one channel in each 32-bit lane.
#pragma once

#include <cstdint>

#include "core/activation_scale.h"
#include "turnout/weight.h"

namespace turnout::cpu {

inline constexpr int cache_line = 64;
inline constexpr uintptr_t huge_page_bytes = 2 << 20;
inline constexpr int panel_channels = 64;
inline constexpr int half_channels = panel_channels / 2;
inline constexpr int step_inputs = 4;
inline constexpr int smallest_group = 16;
inline constexpr int largest_group = 128;
/// Inputs are padded with zeros to the depth of an AMX tile of bytes.
inline constexpr int input_padding = 64;

/// The scales in front of each group.
enum class GroupScales {
  none,
  float32,
  bfloat16,
  float16,
  e8m0,
  e4m3,
  per_half,  ///< Block scales: each half of a panel lies in one block, and has one float32.
};

struct Layout {
  CodeKind code = CodeKind::bfloat16;
  Compute compute = Compute::native;
  bool gated = false;
  int64_t panels = 0;
  int64_t inputs = 0;  ///< Padded. The last group may be shorter than the others.
  int group_inputs = 0;
  int code_bits = 0;
  int step_bytes = 0;

  /// A float32 for each channel, which the epilogue multiplies by: the scale of its row or matrix.
  /// It is NaN where a row holds an FP8 NaN, which spares the kernels a test on every code.
  bool has_factors = false;
  bool has_row_scales = false;  ///< Float32, kept for `unpack`.
  bool has_row_zeros = false;
  int header_bytes = 0;

  GroupScales group_scales = GroupScales::none;
  bool has_group_zeros = false;
  int scale_bytes = 0;         ///< In front of a group's zero points.
  int group_header_bytes = 0;  ///< In front of a group's codes.
  int group_bytes = 0;
  int64_t panel_bytes = 0;

  /// With CodeKind::gguf, for each half of a panel. The fields on groups and headers are unused.
  Format strip_formats[2] = {};
  int64_t strip_bytes[2] = {};

  static constexpr int row_scales_offset = panel_channels * 4;
  static constexpr int row_zeros_offset = panel_channels * 8;

  /// How many of the weight's outputs a panel gives.
  int panel_outputs() const { return gated ? half_channels : panel_channels; }
  int64_t expert_bytes() const { return panels * panel_bytes; }
  int64_t group_offset(int64_t group) const { return header_bytes + group * group_bytes; }
};

Layout layout_of(const PackedWeight& weight);

/// Added to stored int8 codes and zero points, since x86 multiplies unsigned by signed bytes.
inline constexpr int int8_bias = 128;

/// The byte of a step at which a code starts. The order suits the instruction that will read it:
/// dot products take four integer or 4-bit codes, or two bfloat16 values, from one 32-bit lane, and
/// the other codes are widened from a plain row of channels. A 4-bit code shares its byte with the
/// channel 32 places on, which takes the high bits.
constexpr int code_offset(CodeKind code, Compute compute, int channel, int input) {
  switch (code) {
    case CodeKind::float32: return (input * panel_channels + channel) * 4;
    case CodeKind::float16: return (input * panel_channels + channel) * 2;
    case CodeKind::bfloat16: return (input / 2 * panel_channels + channel) * 4 + input % 2 * 2;
    case CodeKind::e4m3: return input * panel_channels + channel;
    case CodeKind::int8: return channel * 4 + input;
    case CodeKind::gguf:  // Not in this layout.
    case CodeKind::uint4:
    case CodeKind::e2m1: break;
  }
  // For float operands, inputs lie in the order 0, 2, 1, 3. One shift of the lane then moves inputs
  // 0 and 1, or 2 and 3, into the two halves of a bfloat16 pair.
  const int place = is_integer(compute) ? input : input % 2 * 2 + input / 2;
  return channel % half_channels * 4 + place;
}

}  // namespace turnout::cpu
