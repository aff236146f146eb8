// Weight quantization: the loops around core/quantize.h, written so that they vectorize.
#include "core/quantize.h"

#include <algorithm>
#include <cstdint>

#include "cpu/backend.h"
#include "cpu/threads.h"

namespace turnout::cpu {
namespace {

using quantization::Range;
using quantization::Region;
using quantization::Scale;
using quantization::Search;

constexpr int piece_inputs = Search::most_values;

template <DType Type>
void read_as(float* values, const TensorView& source, int64_t first, int count) {
  if (source.strides[2] == 1) {
    for (int i = 0; i < count; ++i) values[i] = load_float(source.data, Type, first + i);
    return;
  }
  for (int i = 0; i < count; ++i) {
    values[i] = load_float(source.data, Type, first + i * source.strides[2]);
  }
}

/// Calls `visit(values, count, channel, first_input)` on each piece of a region's rows.
template <class Visit>
void for_each_piece(const TensorView& source, const Region& region, const Visit& visit) {
  const auto read = source.dtype == DType::float32    ? read_as<DType::float32>
                    : source.dtype == DType::bfloat16 ? read_as<DType::bfloat16>
                                                      : read_as<DType::float16>;
  float values[piece_inputs];
  const int64_t end_input = region.first_input + region.inputs;
  for (int64_t row = 0; row < region.channels; ++row) {
    const int64_t channel = region.first_channel + row;
    for (int64_t input = region.first_input; input < end_input; input += piece_inputs) {
      const auto count = static_cast<int>(std::min<int64_t>(piece_inputs, end_input - input));
      read(values, source, quantization::index_of(source, region.expert, channel, input), count);
      visit(values, count, channel, input);
    }
  }
}

Range range_of(const TensorView& source, const Region& region) {
  Range range;
  for_each_piece(source, region, [&](const float* values, int count, int64_t, int64_t) {
    Range piece;
    for (int i = 0; i < count; ++i) piece.add(values[i]);
    range.merge(piece);
  });
  return range;
}

template <CodeKind Codes, int Bits>
void quantize_region(const WeightView& weight, const TensorView& source, const Region& region) {
  const auto feed = [&](Search& search) {
    for_each_piece(source, region, [&](const float* values, int count, int64_t, int64_t) {
      int16_t fixed[piece_inputs];
      for (int i = 0; i < count; ++i) fixed[i] = search.fixed(values[i]);
      search.add(fixed, count);
    });
  };
  const Scale scale =
      quantization::write_scale(weight, region, range_of(source, region), true, feed);
  constexpr int per_byte = 8 / Bits;
  const int64_t stride = weight.codes.strides[2];
  const auto write = [&](const float* values, int count, int64_t channel, int64_t input) {
    uint8_t codes[piece_inputs + 1];
    for (int i = 0; i < count; ++i) codes[i] = quantization::encode(Codes, values[i], scale);
    codes[count] = 0;
    uint8_t* target =
        static_cast<uint8_t*>(weight.codes.data) +
        quantization::index_of(weight.codes, region.expert, channel, input / per_byte);
    for (int i = 0; i < ceil_div(count, per_byte); ++i) {
      target[i * stride] =
          per_byte == 1 ? codes[i] : static_cast<uint8_t>(codes[2 * i] | codes[2 * i + 1] << 4);
    }
  };
  for_each_piece(source, region, write);
}

using Quantizer = void (*)(const WeightView&, const TensorView&, const Region&);

Quantizer quantizer_of(CodeKind code) {
  switch (code) {
    case CodeKind::uint4: return quantize_region<CodeKind::uint4, 4>;
    case CodeKind::int8: return quantize_region<CodeKind::int8, 8>;
    case CodeKind::e4m3: return quantize_region<CodeKind::e4m3, 8>;
    case CodeKind::e2m1: return quantize_region<CodeKind::e2m1, 4>;
    case CodeKind::gguf:
    case CodeKind::float32:
    case CodeKind::bfloat16:
    case CodeKind::float16: break;  // The API refuses to quantize to these.
  }
  return nullptr;
}

}  // namespace

void CpuBackend::quantize(const WeightView& quantized, const TensorView& source,
                          const Resources& resources) const {
  const WeightSpec& spec = quantized.spec;
  const FormatInfo format = format_info(spec.format);
  const int threads = thread_count(
      resources, static_cast<double>(spec.experts * spec.out_features * spec.in_features));
  if (format.has_global_scale) {
    const TensorView& globals = quantized.global_scales;
    in_parallel(threads, [&] {
#pragma omp for schedule(static) nowait
      for (int64_t expert = 0; expert < spec.experts; ++expert) {
        const Region matrix{
            .expert = expert, .channels = spec.out_features, .inputs = spec.in_features};
        static_cast<float*>(globals.data)[expert * globals.strides[0]] =
            quantization::global_scale(spec.format, range_of(source, matrix));
      }
    });
  }
  const quantization::Grid grid = quantization::grid_of(quantized);
  const Quantizer quantizer = quantizer_of(format.code);
  in_parallel(threads, [&] {
#pragma omp for schedule(guided) nowait
    for (int64_t row = 0; row < spec.experts * grid.rows; ++row) {
      for (int64_t column = 0; column < grid.columns; ++column) {
        quantizer(quantized, source,
                  quantization::region_at(spec, grid, row / grid.rows, row % grid.rows, column));
      }
    }
  });
}

}  // namespace turnout::cpu
