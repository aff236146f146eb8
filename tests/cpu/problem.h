// Random tensors and weights for check_kernels.cpp, and what they mean in FP64.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <random>
#include <vector>

#include "core/activation_scale.h"
#include "core/backend.h"
#include "core/numbers.h"
#include "core/quantize.h"

namespace turnout::check {

using Row = std::vector<double>;

inline float e2m1_to_float(uint8_t code) {
  constexpr float magnitudes[] = {0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
  return code < 8 ? magnitudes[code] : -magnitudes[code - 8];
}

/// Starts out as 0xFF bytes, which are NaN in every float type.
class Tensor {
 public:
  Tensor() = default;
  Tensor(DType dtype, std::initializer_list<int64_t> shape) {
    view.dtype = dtype;
    for (const int64_t extent : shape) view.shape[view.rank++] = extent;
    for (int i = view.rank - 1; i >= 0; size *= view.shape[i--]) view.strides[i] = size;
    const auto bytes = static_cast<size_t>(size * element_bytes(dtype));
    memory_.reset(new (alignment) uint8_t[bytes],
                  [](uint8_t* p) { operator delete[](p, alignment); });
    std::fill_n(memory_.get(), bytes, uint8_t{0xFF});
    view.data = memory_.get();
  }

  static Tensor random(DType dtype, std::initializer_list<int64_t> shape, float spread = 1.0F) {
    static std::mt19937 generator;
    std::uniform_real_distribution<float> uniform(-spread, spread);
    Tensor tensor(dtype, shape);
    for (int64_t i = 0; i < tensor.size; ++i)
      store_float(tensor.view.data, dtype, i, uniform(generator));
    return tensor;
  }

  template <class T>
  T& at(int64_t index) const {
    return static_cast<T*>(view.data)[index];
  }
  float operator[](int64_t index) const { return load_float(view.data, view.dtype, index); }

  Row row(int64_t index) const {
    Row values(static_cast<size_t>(view.shape[1]));
    for (size_t i = 0; i < values.size(); ++i) values[i] = (*this)[index * view.shape[1] + i];
    return values;
  }

  TensorView rows(int64_t first, int64_t count) const {
    TensorView part = view;
    part.data = &at<uint8_t>(first * view.strides[0] * element_bytes(view.dtype));
    part.shape[0] = count;
    return part;
  }

  bool operator==(const Tensor& other) const {
    const uint8_t* bytes = memory_.get();
    return !bytes ||
           std::equal(bytes, bytes + size * element_bytes(view.dtype), other.memory_.get());
  }

  TensorView view;
  int64_t size = 1;

 private:
  static constexpr std::align_val_t alignment{workspace_alignment};
  std::shared_ptr<uint8_t> memory_;
};

inline Tensor bytes(size_t count) { return {DType::uint8, {static_cast<int64_t>(count)}}; }

struct Weight {
  /// Allocates the tensors and leaves them unset.
  explicit Weight(const WeightSpec& weight_spec) : spec(weight_spec) {
    const int64_t e = spec.experts, n = spec.out_features, k = spec.in_features;
    const Format format = spec.format;
    if (is_float()) {
      const DType narrow = format == Format::bfloat16 ? DType::bfloat16 : DType::float16;
      codes = Tensor(format == Format::float32 ? DType::float32 : narrow, {e, n, k});
      return;
    }
    codes = format_info(format).code_bits == 4
                ? Tensor(DType::uint8, {e, n, (k + 1) / 2})
                : Tensor(format == Format::int8 ? DType::int8 : DType::float8_e4m3, {e, n, k});
    DType scale_type = spec.scale_type;
    group = spec.group_size != 0 ? spec.group_size : k;
    if (format == Format::fp8_block) group = block = fp8_block_size;
    if (format == Format::mxfp4) group = 32, scale_type = DType::uint8;
    if (format == Format::nvfp4) group = 16, scale_type = DType::float8_e4m3;
    scales = Tensor(scale_type, {e, ceil_div(n, block), ceil_div(k, group)});
    if (spec.has_zeros) zeros = Tensor(codes.view.dtype, {e, n, ceil_div(k, group)});
    if (format == Format::nvfp4) globals = Tensor(DType::float32, {e});
  }

  static Weight random(const WeightSpec& spec) {
    Weight weight(spec);
    const DType type = weight.is_float() ? weight.codes.view.dtype : DType::float32;
    const Tensor source = Tensor::random(type, {spec.experts, spec.out_features, spec.in_features},
                                         2.0F / std::sqrt(static_cast<float>(spec.in_features)));
    if (weight.is_float()) {
      weight.codes = source;
    } else {
      cpu_backend().quantize(weight.view(), source.view, {});
    }
    return weight;
  }

  bool is_float() const { return !format_info(spec.format).is_quantized(); }
  WeightView view() const { return {spec, codes.view, scales.view, zeros.view, globals.view}; }

  double value(int64_t e, int64_t n, int64_t k) const {
    using quantization::index_of;
    if (is_float()) return codes[index_of(codes.view, e, n, k)];
    const int64_t at = index_of(scales.view, e, n / block, k / group);
    const uint8_t code =
        format_info(spec.format).code_bits == 4
            ? codes.at<uint8_t>(index_of(codes.view, e, n, k / 2)) >> k % 2 * 4 & 15
            : codes.at<uint8_t>(index_of(codes.view, e, n, k));
    const int zero = spec.has_zeros ? zeros.at<int8_t>(at) : spec.format == Format::int4 ? 8 : 0;
    switch (spec.format) {
      case Format::int4: return (code - zero) * double{scales[at]};
      case Format::int8: return (static_cast<int8_t>(code) - zero) * double{scales[at]};
      case Format::mxfp4:
        return e2m1_to_float(code) * double{e8m0_to_float(scales.at<uint8_t>(at))};
      case Format::nvfp4:
        return e2m1_to_float(code) * double{e4m3_to_float(scales.at<uint8_t>(at))} * globals[e];
      case Format::fp8:
      case Format::fp8_block: return e4m3_to_float(code) * double{scales[at]};
      default: break;
    }
    std::abort();  // Float weights have returned above.
  }

  /// Expert `e` times `x`, which is first quantized as `compute` asks.
  Row times(int64_t e, Row x, Compute compute) const {
    const auto inputs = static_cast<int64_t>(x.size());
    const int64_t run = block == 1 ? inputs : block;
    for (int64_t first = 0; compute != Compute::native && first < inputs; first += run) {
      const int64_t end = std::min(first + run, inputs);
      double magnitude = 0;
      for (int64_t k = first; k < end; ++k) magnitude = std::max(magnitude, std::fabs(x[k]));
      const float scale = dynamic_scale(static_cast<float>(magnitude), compute);
      for (int64_t k = first; k < end; ++k) {
        const float code = static_cast<float>(x[k]) * (1.0F / scale);
        x[k] = double{scale} * (compute == Compute::int8 ? std::nearbyint(code)
                                                         : e4m3_to_float(float_to_e4m3(code)));
      }
    }
    Row y(static_cast<size_t>(spec.out_features));
    for (int64_t n = 0; n < spec.out_features; ++n) {
      for (int64_t k = 0; k < inputs; ++k) y[n] += value(e, n, k) * x[k];
    }
    return y;
  }

  WeightSpec spec;
  Tensor codes, scales, zeros, globals;
  int64_t group = 1;  ///< Inputs that share a scale.
  int64_t block = 1;  ///< Channels that share a scale.
};

struct Packed {
  Packed(const Weight& up, const Weight* gate, Compute compute)
      : weight{.spec = up.spec, .compute = compute, .gated = gate != nullptr},
        memory(bytes(cpu_backend().packed_expert_bytes(weight) * up.spec.experts)) {
    weight.data = memory.view.data;
    const WeightView gate_view = gate != nullptr ? gate->view() : WeightView{};
    cpu_backend().prepack(weight, up.view(), gate != nullptr ? &gate_view : nullptr, {});
  }

  PackedWeight weight;
  Tensor memory;
};

/// The largest difference, over the largest expected magnitude. NaN if there is one.
inline double error_of(const Row& actual, const Row& expected) {
  double worst = 0, magnitude = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    const double difference = std::fabs(actual[i] - expected[i]);
    if (std::isnan(difference)) return difference;
    worst = std::max(worst, difference);
    magnitude = std::max(magnitude, std::fabs(expected[i]));
  }
  return worst == 0 ? 0 : worst / magnitude;
}

}  // namespace turnout::check
