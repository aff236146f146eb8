// Writes a panel's values transposed, as packed float32 panels, for the backward pass.
#pragma once

#include "cpu/simd/multiply.h"
#include "cpu/simd/transpose.h"

namespace turnout::cpu {
namespace {

/// `values` is [64 inputs, 64 channels], and `target` gets [channel, input].
inline void write_transposed(float* target, const float* values, const float* factors) {
  for (int input = 0; input < panel_channels; input += lanes) {
    for (int channel = 0; channel < panel_channels; channel += lanes) {
      const Floats factor = factors != nullptr ? load<Floats>(factors + channel) : splat(1.0F);
      Words square[lanes];
      TURNOUT_UNROLL
      for (int i = 0; i < lanes; ++i)
        square[i] = Words(load<Floats>(values + (input + i) * panel_channels + channel) * factor);
      transpose(square);
      TURNOUT_UNROLL
      for (int i = 0; i < lanes; ++i)
        store(target + (channel + i) * panel_channels + input, square[i]);
    }
  }
}

/// The values of 64 inputs, before the channels' factors. A group of 128 has two such halves.
template <WeightDecoder Decoder>
void dequantize_as(float* values, const Tile& tile, int64_t first_input) {
  const Layout& weight = tile.gemm->weight;
  const auto skipped = static_cast<int>(first_input % weight.group_inputs);
  alignas(cache_line) float scales[scales_in(panel_channels)];
  Chunk chunk = chunk_at(tile, first_input - skipped, panel_channels, scales, Decoder::unit);
  chunk.codes += skipped / step_inputs * Decoder::step_bytes;
  decode_chunk<Decoder, 4>(reinterpret_cast<std::byte*>(values), chunk);
  // For integer operands, 4-bit codes lie in order, where the decoder expects 0, 2, 1, 3.
  const bool swaps = weight.code_bits == 4 && is_integer(weight.compute);
  for (int input = 0; input < panel_channels; input += step_inputs) {
    const float* group = scales + input / weight.group_inputs * panel_channels;
    for (int channel = 0; channel < panel_channels; channel += lanes) {
      float* step = values + input * panel_channels + channel;
      const auto scale = load<Floats>(group + channel);
      Floats four[step_inputs];
      TURNOUT_UNROLL
      for (int i = 0; i < step_inputs; ++i) four[i] = load<Floats>(step + i * panel_channels);
      TURNOUT_UNROLL
      for (int i = 0; i < step_inputs; ++i)
        store(step + i * panel_channels, (swaps ? four[i % 2 * 2 + i / 2] : four[i]) * scale);
    }
  }
}

inline void dequantize_strips(float* values, const Tile& tile, int64_t first_input,
                              StripScales (&scales)[2]) {
  const Layout& weight = tile.gemm->weight;
  Chunk chunk{};
  chunk.first_input = first_input;
  chunk.inputs = static_cast<int>(std::min<int64_t>(panel_channels, weight.inputs - first_input));
  std::fill(values + chunk.inputs * panel_channels, values + panel_channels * panel_channels, 0.0F);
  for (int half = 0; half < 2; ++half) {
    with_gguf_format<DequantizeStrip>(weight.strip_formats[half], values + half * half_channels,
                                      half == 0 ? tile.panel : tile.second_strip, chunk,
                                      scales[half]);
  }
}

inline void dequantize_transposed(float* target, int64_t panel_stride, const Tile& tile,
                                  int64_t first_input) {
  static_assert(transposed_inputs == StripScales::inputs);
  const Layout& weight = tile.gemm->weight;
  const float* factors = weight.has_factors ? reinterpret_cast<const float*>(tile.panel) : nullptr;
  alignas(cache_line) float values[panel_channels * panel_channels];
  StripScales scales[2];
  const int64_t end = std::min(first_input + transposed_inputs, weight.inputs);
  for (int64_t input = first_input; input < end; input += panel_channels, target += panel_stride) {
    switch (weight.code) {
      case CodeKind::float32: dequantize_as<Plain<4>>(values, tile, input); break;
      case CodeKind::bfloat16: dequantize_as<Bf16ToFloat>(values, tile, input); break;
      case CodeKind::float16: dequantize_as<Fp16ToFloat>(values, tile, input); break;
      case CodeKind::uint4: dequantize_as<Int4ToFloat>(values, tile, input); break;
      case CodeKind::int8: dequantize_as<Int8ToFloat>(values, tile, input); break;
      case CodeKind::e4m3: dequantize_as<Fp8ToFloat>(values, tile, input); break;
      case CodeKind::e2m1: dequantize_as<E2m1ToFloat>(values, tile, input); break;
      case CodeKind::gguf: dequantize_strips(values, tile, input, scales); break;
    }
    write_transposed(target, values, factors);
  }
}

}  // namespace
}  // namespace turnout::cpu
