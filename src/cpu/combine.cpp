// The layer's last step alone, for route outputs that other processes computed.
#include <algorithm>
#include <cstdint>

#include "core/limits.h"
#include "cpu/backend.h"
#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace turnout::cpu {

void CpuBackend::combine(const CombineCall& call, const Resources& resources) const {
  const Kernels& kernels = *instruction_set({}).kernels;
  const int64_t tokens = call.rows.shape[0];
  const int64_t top_k = call.rows.shape[1];
  const int64_t hidden = call.out.shape[1];
  const auto* outputs = static_cast<const float*>(call.route_outputs.data);

  const auto combine_token = [&](int64_t token) {
    // The kernel loads whole panels, so each is copied out of its row, which may end within one.
    alignas(cache_line) float panels[limits::top_k][panel_channels];
    const float* sources[limits::top_k];
    const float* values[limits::top_k];
    float weights[limits::top_k];
    int routes = 0;
    for (int64_t route = token * top_k; route < (token + 1) * top_k; ++route) {
      const int64_t row = static_cast<const int64_t*>(call.rows.data)[route];
      if (row < 0 || row >= call.route_outputs.shape[0]) continue;
      sources[routes] = outputs + row * hidden;
      values[routes] = panels[routes];
      weights[routes++] = static_cast<const float*>(call.weights.data)[route];
    }
    for (int64_t first = 0; first < hidden; first += panel_channels) {
      const int64_t count = std::min<int64_t>(panel_channels, hidden - first);
      for (int route = 0; route < routes; ++route) {
        float* end = std::copy_n(sources[route] + first, count, panels[route]);
        std::fill_n(end, panel_channels - count, 0.0F);
      }
      kernels.combine({row_of(call.out, token).from(first), {}, count, routes, values, weights, 0});
    }
  };
  in_parallel(thread_count(resources, 0.25 * static_cast<double>(tokens * top_k * hidden)), [&] {
#pragma omp for
    for (int64_t token = 0; token < tokens; ++token) combine_token(token);
  });
}

}  // namespace turnout::cpu
