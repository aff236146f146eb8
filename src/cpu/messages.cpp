// The steps of core/messages.h.
#include "core/messages.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/activation_scale.h"
#include "core/limits.h"
#include "cpu/backend.h"
#include "cpu/kernels.h"
#include "cpu/rows.h"
#include "cpu/threads.h"

namespace turnout::cpu {
namespace {

template <class Function>
void for_rows(int64_t rows, int64_t work_each, const Resources& resources, Function function) {
  in_parallel(thread_count(resources, 0.25 * static_cast<double>(rows * work_each)), [&] {
#pragma omp for
    for (int64_t row = 0; row < rows; ++row) function(row);
  });
}

float value_of(const TensorView& tensor, int64_t row, int64_t column) {
  return load_float(tensor.data, tensor.dtype,
                    row * tensor.strides[0] + column * tensor.strides[1]);
}

/// A panel's worth of a row from `first` on, with zeros past its end.
void widen_panel(float* values, const TensorView& tensor, int64_t row, int64_t first) {
  const int64_t count = std::min<int64_t>(panel_channels, tensor.shape[1] - first);
  for (int64_t i = 0; i < count; ++i) values[i] = value_of(tensor, row, first + i);
  std::fill(values + count, values + panel_channels, 0.0F);
}

void copy_row(const TensorView& out, int64_t row, const TensorView& in, int64_t token) {
  const int64_t bytes = element_bytes(in.dtype);
  const int64_t run = in.strides[1] == 1 ? in.shape[1] : 1;
  auto* to = static_cast<std::byte*>(out.data) + row * out.strides[0] * bytes;
  const auto* from = static_cast<const std::byte*>(in.data) + token * in.strides[0] * bytes;
  for (int64_t i = 0; i < in.shape[1]; i += run)
    std::memcpy(to + i * bytes, from + i * in.strides[1] * bytes, run * bytes);
}

void quantize_row(const TokenRows& out, int64_t row, const TensorView& in, int64_t token) {
  const Compute compute = out.x.dtype == DType::int8 ? Compute::int8 : Compute::fp8;
  const int64_t group = out.scales.shape[1] == 1 ? in.shape[1] : fp8_block_size;
  uint8_t* const codes = &element_of<uint8_t>(out.x, row);
  for (int64_t first = 0; first < in.shape[1]; first += group) {
    const int64_t end = std::min(first + group, in.shape[1]);
    uint32_t largest = 0;  // As bits, among which a NaN is the largest.
    for (int64_t i = first; i < end; ++i)
      largest = std::max(largest, float_to_bits(value_of(in, token, i)) & float_magnitude_mask);
    const float scale = dynamic_scale(bits_to_float(largest), compute);
    element_of<float>(out.scales, row, first / group) = scale;
    const float inverse = 1.0F / scale;
    for (int64_t i = first; i < end; ++i) {
      const float value = std::isnan(scale) ? 0.0F : value_of(in, token, i) * inverse;
      codes[i] =
          compute == Compute::int8 ? static_cast<uint8_t>(std::lrint(value)) : float_to_e4m3(value);
    }
  }
}

}  // namespace

void CpuBackend::address_routes(const AddressCall& call, const Resources& resources) const {
  const int64_t top_k = call.ids.shape[1];
  for_rows(call.ids.shape[0], top_k * top_k, resources, [&](int64_t token) {
    for (int64_t slot = 0; slot < top_k; ++slot) call.address(token, slot);
  });
}

void CpuBackend::pack_messages(const PackCall& call, const Resources& resources) const {
  for_rows(call.tokens.shape[0], call.in.x.shape[1], resources, [&](int64_t row) {
    const int32_t token = element_of<int32_t>(call.tokens, row);
    call.out.x.dtype == call.in.x.dtype ? copy_row(call.out.x, row, call.in.x, token)
                                        : quantize_row(call.out, row, call.in.x, token);
    call.pack_routes(row, 0, 1);
  });
}

void CpuBackend::combine(const CombineCall& call, const Resources& resources) const {
  const Kernels& kernels = *instruction_set({}).kernels;
  const int64_t top_k = call.rows.shape[1];
  const int64_t hidden = call.out.shape[1];
  for_rows(call.rows.shape[0], top_k * hidden, resources, [&](int64_t token) {
    // The kernel loads whole panels, so each is copied out of its row, which may end within one.
    alignas(cache_line) float panels[limits::top_k][panel_channels];
    int32_t rows[limits::top_k];
    const float* values[limits::top_k];
    float weights[limits::top_k];
    int routes = 0;
    for (int64_t slot = 0; slot < top_k; ++slot) {
      rows[routes] = element_of<int32_t>(call.rows, token, slot);
      if (rows[routes] < 0) continue;
      values[routes] = panels[routes];
      weights[routes++] = call.weights.present() ? value_of(call.weights, token, slot) : 1.0F;
    }
    const Span addend = row_of(call.addend, token);
    for (int64_t first = 0; first < hidden; first += panel_channels) {
      for (int route = 0; route < routes; ++route)
        widen_panel(panels[route], call.results, rows[route], first);
      kernels.combine({row_of(call.out, token).from(first),
                       addend.data != nullptr ? addend.from(first) : addend,
                       std::min<int64_t>(panel_channels, hidden - first), routes, values, weights,
                       0});
    }
  });
}

}  // namespace turnout::cpu
