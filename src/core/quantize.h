// Round-to-nearest weight quantization, shared by the back ends so that all give the same codes.
//
// A region is the rectangle of one expert's weights that shares a scale. A back end finds its
// Range, calls `write_scale`, and then `encode` on each value. Codes are chosen against the scale
// as it is stored. A NaN or an infinity makes its region's scale NaN.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/formats.h"
#include "core/numbers.h"
#include "core/portable.h"

namespace turnout::quantization {

struct Region {
  int64_t expert = 0;
  int64_t first_channel = 0;
  int64_t channels = 0;
  int64_t first_input = 0;
  int64_t inputs = 0;
  int64_t scale_row = 0;  ///< With `scale_column`, the region's place among its expert's scales.
  int64_t scale_column = 0;
};

/// How regions tile each expert's matrix.
struct Grid {
  int64_t channels = 1;  ///< Of a whole region, as is `inputs`.
  int64_t inputs = 1;
  int64_t rows = 0;  ///< Regions down one matrix.
  int64_t columns = 0;
};

TURNOUT_HOST_DEVICE Grid grid_of(const WeightView& weight) {
  const WeightSpec& spec = weight.spec;
  const int group = scale_group(spec);
  const bool one_scale = weight.scales.strides[1] == 0;
  Grid grid;
  grid.channels = one_scale ? spec.out_features : format_info(spec.format).block_outputs;
  grid.inputs = group != 0 ? group : spec.in_features;
  grid.rows = ceil_div(spec.out_features, grid.channels);
  grid.columns = ceil_div(spec.in_features, grid.inputs);
  return grid;
}

TURNOUT_HOST_DEVICE Region region_at(const WeightSpec& spec, const Grid& grid, int64_t expert,
                                     int64_t row, int64_t column) {
  Region region{expert, row * grid.channels, 0, column * grid.inputs, 0, row, column};
  const int64_t channels_left = spec.out_features - region.first_channel;
  const int64_t inputs_left = spec.in_features - region.first_input;
  region.channels = channels_left < grid.channels ? channels_left : grid.channels;
  region.inputs = inputs_left < grid.inputs ? inputs_left : grid.inputs;
  return region;
}

TURNOUT_HOST_DEVICE int64_t index_of(const TensorView& tensor, int64_t expert, int64_t row,
                                     int64_t column) {
  return expert * tensor.strides[0] + row * tensor.strides[1] + column * tensor.strides[2];
}

/// The largest magnitude on each side of zero, as FP32 bits. Those order as the numbers do, with
/// NaN on top, so an integer maximum finds them in any order.
struct Range {
  int32_t below = 0;
  int32_t above = 0;

  TURNOUT_HOST_DEVICE void merge(Range other) {
    below = other.below > below ? other.below : below;
    above = other.above > above ? other.above : above;
  }

  TURNOUT_HOST_DEVICE void add(float value) {
    const uint32_t bits = float_to_bits(value);
    merge({static_cast<int32_t>(bits ^ 0x80000000U), static_cast<int32_t>(bits)});
  }

  TURNOUT_HOST_DEVICE float magnitude() const {
    const auto bits = static_cast<uint32_t>(below > above ? below : above);
    return bits_to_float(bits < float_infinity_bits ? bits : float_nan_bits);
  }
};

/// value = (code - zero) * step
struct Scale {
  float step = 1.0F;
  float zero = 0.0F;
};

/// Rounds to nearest even within [low, high]. NaN gives `low`.
TURNOUT_HOST_DEVICE float round_and_clamp(float value, float low, float high) {
  constexpr float aligner = 0x1.8p23F;  // Its last place is 1.
  const float raised = value > low ? value : low;
  return ((raised < high ? raised : high) + aligner) - aligner;
}

/// Rounds `step` up to a number of `type`, or to the largest finite one. Rounding down
/// could push the largest weight more than half a step past the last code.
TURNOUT_HOST_DEVICE float storable_step(float step, DType type) {
  if (step == 0.0F) return 1.0F;
  if (type == DType::float32 || step != step) return step;
  if (type == DType::bfloat16) return bits_to_float((float_to_bits(step) + 0xFFFF) & 0xFFFF0000);
  const uint16_t nearest = float_to_fp16(step);
  const int code = nearest + (fp16_to_float(nearest) < step ? 1 : 0);
  return fp16_to_float(static_cast<uint16_t>(code < 0x7BFF ? code : 0x7BFF));
}

/// The value, in steps, that a symmetric scale gives a region's largest magnitude.
TURNOUT_HOST_DEVICE constexpr float largest_value(CodeKind code) {
  switch (code) {
    case CodeKind::uint4: return 8.0F;
    case CodeKind::int8: return 127.0F;
    case CodeKind::e4m3: return 448.0F;
    case CodeKind::e2m1: return 6.0F;
    case CodeKind::gguf:
    case CodeKind::float32:
    case CodeKind::bfloat16:
    case CodeKind::float16: break;  // Never quantized.
  }
  return 1.0F;
}

/// For the formats with float scales.
TURNOUT_HOST_DEVICE Scale choose_scale(const WeightSpec& spec, Range range) {
  const FormatInfo format = format_info(spec.format);
  const float magnitude = range.magnitude();
  if (!spec.has_zeros) {
    return {storable_step(magnitude / largest_value(format.code), spec.scale_type),
            static_cast<float>(format.default_zero)};
  }
  const float below = bits_to_float(static_cast<uint32_t>(range.below));
  const float above = bits_to_float(static_cast<uint32_t>(range.above));
  const auto steps = static_cast<float>((1 << format.code_bits) - 1);
  const float exact = magnitude == magnitude ? below / steps + above / steps : magnitude;
  const float step = storable_step(exact, spec.scale_type);
  const float signed_offset = format.code == CodeKind::int8 ? 128.0F : 0.0F;
  return {step, round_and_clamp(below / step, 0.0F, steps) - signed_offset};
}

/// Finds an int4 region's scale. Each trial stretches the values over the codes by another amount,
/// which clips more or less, and fits a step to the resulting codes by least squares. Without zero
/// points the largest magnitude goes to the side of -8, so the step is negative half of the time.
///
/// Values are in 16-bit fixed point. Sums are therefore exact, and alike on every back end.
class Search {
 public:
  static constexpr int most_values = 256;  ///< In one call of `add`, which sums in 32 bits.

  TURNOUT_HOST_DEVICE static bool applies(const WeightSpec& spec, Range range) {
    return format_info(spec.format).code == CodeKind::uint4 && range.magnitude() > 0.0F;
  }

  TURNOUT_HOST_DEVICE Search(const WeightSpec& spec, Range range) : magnitude_(range.magnitude()) {
    // The steps that a trial gives the largest magnitude, or with zero points the whole range. On
    // Granite's experts these come within 1% of the error that 42 trials reach.
    constexpr float signed_spans[trials] = {8.0F, 7.25F, 8.5F, 9.0F, 9.75F, 11.0F};
    constexpr float spans[trials] = {15.0F, 14.5F, 15.5F, 16.0F, 17.0F, 19.0F};
    const int32_t below = fixed(bits_to_float(static_cast<uint32_t>(range.below)));
    const int32_t width = below + fixed(bits_to_float(static_cast<uint32_t>(range.above)));
    for (int t = 0; t < trials; ++t) {
      Trial& trial = trials_[t];
      if (spec.has_zeros) {
        const auto halves = static_cast<int32_t>(2.0F * spans[t]);
        trial.factor = static_cast<int16_t>(halves * (factor_one / 2) * one / width);
        // Both ends lose as much. A range that ends at zero keeps that end.
        const int32_t zero = (2 * halves * below + (32 - halves) * width) / (4 * width);
        trial.zero = static_cast<int16_t>(zero < 0 ? 0 : zero > 15 ? 15 : zero);
      } else {
        const auto factor = static_cast<int32_t>(signed_spans[t] * factor_one);
        trial.factor = static_cast<int16_t>(range.above > range.below ? -factor : factor);
      }
    }
  }

  TURNOUT_HOST_DEVICE int16_t fixed(float value) const {
    return static_cast<int16_t>(round_and_clamp(value / magnitude_ * one, -one, one));
  }

  /// `values` come from `fixed`.
  TURNOUT_HOST_DEVICE void add(const int16_t* values, int count) {
    for (Trial& trial : trials_) {
      const int16_t factor = trial.factor;
      const auto low = static_cast<int16_t>(-trial.zero);
      const auto high = static_cast<int16_t>(15 - trial.zero);
      int32_t products = 0;
      int32_t squares = 0;
      for (int i = 0; i < count; ++i) {
        const auto steps = static_cast<int16_t>(values[i] * factor >> 16);  // In 256ths.
        const auto nearest = static_cast<int16_t>(static_cast<int16_t>(steps + 128) >> 8);
        const int16_t raised = nearest > low ? nearest : low;
        const int16_t code = raised < high ? raised : high;
        products += values[i] * code;
        squares += code * code;
      }
      trial.products += products;
      trial.squares += squares;
    }
  }

  /// The trial that leaves the least squared error, with its step rounded to `type`.
  TURNOUT_HOST_DEVICE Scale best(DType type) const {
    Scale scale;
    float most_explained = -1.0F;
    for (const Trial& trial : trials_) {
      const auto products = static_cast<float>(trial.products);
      const float step = products / static_cast<float>(trial.squares);
      if (step * products <= most_explained) continue;
      most_explained = step * products;
      scale = {step, static_cast<float>(trial.zero)};
    }
    // `storable_step` rounds up, so the fixed point's error must not lift a step past an exact one.
    const float slack = type == DType::float32 ? 1.0F : 1.0F - 0x1p-12F;
    const float sign = scale.step < 0.0F ? -1.0F : 1.0F;
    return {sign * storable_step(sign * scale.step / one * slack * magnitude_, type), scale.zero};
  }

 private:
  static constexpr int trials = 6;
  static constexpr int32_t one = 1 << 14;
  static constexpr int32_t factor_one = 1 << 10;

  struct Trial {
    int16_t factor = 0;  ///< Steps for each unit of the largest magnitude.
    int16_t zero = 8;
    int64_t products = 0;  ///< The sum of value * (code - zero).
    int64_t squares = 0;
  };

  float magnitude_;
  Trial trials_[trials];
};

/// The power of two that brings the largest magnitude into [3.5, 7), which E2M1 rounds to at
/// most 6.
TURNOUT_HOST_DEVICE uint8_t e8m0_scale(Range range) {
  const float magnitude = range.magnitude();
  if (magnitude != magnitude) return 255;
  const uint32_t exponent = (float_to_bits(magnitude) + (1U << 21)) >> 23;
  return static_cast<uint8_t>(exponent > 2 ? exponent - 2 : 0);
}

/// From the range of a whole matrix: the global scale that lets its E4M3 scales use their full
/// range.
TURNOUT_HOST_DEVICE float global_scale(Format format, Range range) {
  const float largest = largest_value(format_info(format).code) * largest_value(CodeKind::e4m3);
  return storable_step(range.magnitude() / largest, DType::float32);
}

/// What `write_scale` assumes of a format.
constexpr bool has_scale_rule(FormatInfo row) {
  return row.has_global_scale == (row.scale == ScaleKind::e4m3) &&
         (row.scale != ScaleKind::e8m0 || row.code == CodeKind::e2m1);
}
static_assert(every_format(has_scale_rule));

/// Chooses a region's scale and zero point, and writes them if `store` is set. A format's global
/// scales must already be in place. `feed(search)` adds all of the region's values to a Search.
/// Where the format cannot be int4 it may be nullptr, which leaves the search out of the code.
template <class Feed>
TURNOUT_HOST_DEVICE Scale write_scale(const WeightView& weight, const Region& region, Range range,
                                      bool store, const Feed& feed) {
  const FormatInfo format = format_info(weight.spec.format);
  const int64_t at = index_of(weight.scales, region.expert, region.scale_row, region.scale_column);
  auto* bytes = static_cast<uint8_t*>(weight.scales.data);
  switch (format.scale) {
    case ScaleKind::e8m0: {
      const uint8_t code = e8m0_scale(range);
      if (store) bytes[at] = code;
      return {e8m0_to_float(code), 0.0F};
    }
    case ScaleKind::e4m3: {
      const TensorView& globals = weight.global_scales;
      const float global =
          static_cast<const float*>(globals.data)[region.expert * globals.strides[0]];
      const float exact = range.magnitude() / largest_value(format.code) / global;
      const uint8_t code = exact == exact ? float_to_e4m3(exact) : uint8_t{0x7F};
      if (store) bytes[at] = code;
      const float step = e4m3_to_float(code) * global;
      return {step == 0.0F ? bits_to_float(float_infinity_bits) : step, 0.0F};
    }
    case ScaleKind::none:
    case ScaleKind::gguf:
    case ScaleKind::floats: break;
  }
  Scale scale = choose_scale(weight.spec, range);
  if constexpr (!std::is_null_pointer_v<Feed>) {
    if (Search::applies(weight.spec, range)) {
      Search search(weight.spec, range);
      feed(search);
      scale = search.best(weight.spec.scale_type);
    }
  }
  if (!store) return scale;
  store_float(weight.scales.data, weight.spec.scale_type, at, scale.step);
  for (int64_t i = 0; weight.spec.has_zeros && i < region.channels; ++i) {
    const int64_t zero_at =
        index_of(weight.zeros, region.expert, region.first_channel + i, region.scale_column);
    static_cast<uint8_t*>(weight.zeros.data)[zero_at] =
        static_cast<uint8_t>(static_cast<int32_t>(scale.zero));
  }
  return scale;
}

TURNOUT_HOST_DEVICE uint8_t encode(CodeKind kind, float value, Scale scale) {
  const float exact = value / scale.step;
  const float steps = exact == exact ? exact : 0.0F;  // The sign of a NaN differs between devices.
  const auto integer = [&](float low, float high) {
    const float code = round_and_clamp(steps, low - scale.zero, high - scale.zero) + scale.zero;
    return static_cast<uint8_t>(static_cast<int32_t>(code));
  };
  switch (kind) {
    case CodeKind::uint4: return integer(0.0F, 15.0F);
    case CodeKind::int8: return integer(-128.0F, 127.0F);
    case CodeKind::e4m3: return float_to_e4m3(steps);
    case CodeKind::e2m1: return float_to_e2m1(steps);
    case CodeKind::gguf:
    case CodeKind::float32:
    case CodeKind::bfloat16:
    case CodeKind::float16: break;  // Never quantized.
  }
  return 0;
}

}  // namespace turnout::quantization
