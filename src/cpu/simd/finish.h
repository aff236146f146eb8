// What follows a product: scales, bias, activation and narrowing, and the sum over routes.
#pragma once

#include "cpu/simd/activation.h"
#include "cpu/simd/convert.h"

namespace turnout::cpu {
namespace {

/// For `int8_linear`: exact sums, or those times alpha as int8.
inline void finish_integers(const Tile& tile, const Epilogue& epilogue) {
  if (epilogue.dtype == DType::int32) return;
  for (int i = 0; i < tile.row_count * panel_channels; i += lanes) {
    const Floats scaled = to_floats(load<Ints>(tile.sums + i)) * epilogue.alpha;
    const Floats clamped = at_most(at_least(scaled, -128.0F), 127.0F);
    store(tile.sums + i, to_ints(scaled == scaled ? round_to_integer(clamped) : Floats{}));
  }
}

inline void read_bias(float* values, const Span& bias, int64_t first, int outputs, int width) {
  if (bias.data == nullptr) {
    std::fill_n(values, width, 0.0F);
  } else {
    read_floats(values, bias.from(first), outputs, width);
  }
}

inline void scale_and_add_bias(const Tile tile, const Epilogue& epilogue, int64_t first,
                               int outputs) {
  const Layout& weight = tile.product->weight;
  alignas(cache_line) float bias[panel_channels];
  read_bias(bias, epilogue.bias, first, outputs, weight.panel_outputs());
  if (weight.gated)
    read_bias(bias + half_channels, epilogue.gate_bias, first, outputs, half_channels);

  const bool are_integers = weight.format == Format::int8 && weight.compute == Compute::int8;
  const std::byte* factors = weight.has_factors ? tile.panel : nullptr;
  float* results = epilogue.dense != nullptr ? epilogue.dense : tile.sums;
  for (int row = 0; row < tile.row_count; ++row) {
    float scale = load<float>(tile.rows[row] + tile.product->scale_offset);
    if (epilogue.row_factors != nullptr) scale *= epilogue.row_factors[row];
    const float* sums = tile.sums + row * panel_channels;
    TURNOUT_UNROLL
    for (int i = 0; i < panel_channels; i += lanes) {
      Floats sum = are_integers ? to_floats(load<Ints>(sums + i)) : load<Floats>(sums + i);
      if (factors != nullptr) sum *= load<Floats>(factors + i * 4);
      store(results + row * panel_channels + i,
            multiply_add(sum, splat(scale), load<Floats>(bias + i)));
    }
  }
}

/// Leaves each row's results at its start.
inline void activate_rows(const Tile tile, const Activation activation) {
  const bool gated = tile.product->weight.gated;
  const int width = tile.product->weight.panel_outputs();
  for (int row = 0; row < tile.row_count; ++row) {
    float* up = tile.sums + row * panel_channels;
    const float* gate = gated ? up + half_channels : up;
    for (int i = 0; i < width; i += lanes) {
      Floats result = activate(activation, load<Floats>(gate + i));
      if (gated) result *= shape_up(activation, load<Floats>(up + i));
      store(up + i, result);
    }
  }
}

template <DType Type>
void write_rows(const Tile& tile, const Epilogue& epilogue, int64_t first, int outputs) {
  const int64_t stride = epilogue.stride;
  const float* values = tile.sums;
  for (int row = 0, rows = tile.row_count; row < rows; ++row, values += panel_channels) {
    write_floats(Span{epilogue.targets[row], Type, stride}.from(first), values, outputs);
  }
}

inline void finish(const Tile& tile, const Epilogue& epilogue, int64_t first, int outputs) {
  if (epilogue.dtype == DType::int32 || epilogue.dtype == DType::int8) {
    finish_integers(tile, epilogue);
  } else {
    scale_and_add_bias(tile, epilogue, first, outputs);
  }
  if (epilogue.dense != nullptr) return;
  if (epilogue.activation != nullptr) activate_rows(tile, *epilogue.activation);
  switch (epilogue.dtype) {
    case DType::bfloat16: return write_rows<DType::bfloat16>(tile, epilogue, first, outputs);
    case DType::float16: return write_rows<DType::float16>(tile, epilogue, first, outputs);
    case DType::int8: return write_rows<DType::int8>(tile, epilogue, first, outputs);
    default: return write_rows<DType::float32>(tile, epilogue, first, outputs);
  }
}

inline void combine(const Combination& job) {
  constexpr int vectors = panel_channels / lanes;
  alignas(cache_line) float totals[panel_channels];
  for (int64_t first = 0; first < job.outputs; first += panel_channels) {
    const auto count = static_cast<int>(std::min<int64_t>(panel_channels, job.outputs - first));
    Floats sums[vectors] = {};
    for (int route = 0; route < job.routes; ++route) {
      const float* values = job.values[route] + first / panel_channels * job.panel_stride;
      TURNOUT_UNROLL
      for (int i = 0; i < vectors; ++i) {
        sums[i] =
            multiply_add(load<Floats>(values + i * lanes), splat(job.weights[route]), sums[i]);
      }
    }
    const bool has_addend = job.addend.data != nullptr;
    if (has_addend) read_floats(totals, job.addend.from(first), count, panel_channels);
    TURNOUT_UNROLL
    for (int i = 0; i < vectors; ++i) {
      store(totals + i * lanes, has_addend ? sums[i] + load<Floats>(totals + i * lanes) : sums[i]);
    }
    write_floats(job.target.from(first), totals, count);
  }
}

}  // namespace
}  // namespace turnout::cpu
