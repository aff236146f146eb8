// The prepacked layout of GGUF's formats, which takes exactly their size. Each half of a panel is a
// strip that stands alone, so a gate can have another format than up, and lie elsewhere.
//
//     strip:  [block]     32 channels, with 32 bytes for each byte of the file's block
//     block:  scales where the file has them, each byte or float16 as [32]; likewise [run]
//     run:    the codes of 32 inputs: their low bits and then their high ones, each as [line]
//     line:   a word for each channel, with a byte for each input of a step. Its lowest bits are
//             the first step's, and those above the next steps'.
//
// With int8_group, a staged row is a `RunRecord` for each run.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/formats.h"
#include "cpu/layout.h"

namespace turnout::cpu {

inline constexpr int run_inputs = int8_group_size;
inline constexpr int run_steps = run_inputs / step_inputs;
inline constexpr int line_bytes = half_channels * 4;

struct alignas(cache_line) RunRecord {
  int8_t codes[run_inputs];
  float scale;
  float sum;  ///< Of the codes times the scale. It multiplies the weights' minimums.
  float half_sums[2];
  /// [strip, group]: what a dot product starts from, so that it takes off the codes' centre.
  int32_t starts[2][2];
};

/// With int8_group, our own mxfp4 is packed as GGUF's, whose kernels it then shares.
constexpr bool has_strips(Format format, Compute compute) {
  return format_info(format).is_gguf() || (format == Format::mxfp4 && compute != Compute::native);
}
constexpr Format strip_format(Format format) {
  return format == Format::mxfp4 ? Format::gguf_mxfp4 : format;
}

/// Without VNNI, sums of 16 products of 5-bit codes, or 8 of 6-bit ones, are kept in 16 bits. They
/// fit only if -128 never meets the lowest code. So such codes are complemented, and the sign of
/// their scale is changed: less their centre, they then run from -15 to 16, or from -31 to 32.
constexpr bool is_complemented(const GgufBlock& block) { return block.zero >= 16; }

/// Where a run's codes start in a strip.
constexpr int64_t run_offset(const GgufBlock& block, int64_t run) {
  const int runs = block.inputs / run_inputs;
  return (run / runs * block.bytes + block.codes_offset()) * half_channels +
         run % runs * block.codes.bits() * line_bytes;
}

/// Calls `Function::run<format>(arguments...)`, for one of GGUF's formats.
template <class Function, int Number = 0, class... Arguments>
void with_gguf_format(Format format, Arguments&&... arguments) {
  if constexpr (Number < format_count) {
    if constexpr (format_info(Format{Number}).is_gguf()) {
      if (format == Format{Number}) return Function::template run<Format{Number}>(arguments...);
    }
    with_gguf_format<Function, Number + 1>(format, arguments...);
  }
}

/// Moves 32 rows from `first_row` on, or those that are left, into a strip or out of it.
void pack_strip(uint8_t* strip, const WeightView& weight, int64_t expert, int64_t first_row);
void unpack_strip(const WeightView& weight, int64_t expert, int64_t first_row, uint8_t* strip);

}  // namespace turnout::cpu
