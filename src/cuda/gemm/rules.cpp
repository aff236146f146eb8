#include "cuda/gemm/rules.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "turnout/error.h"

namespace turnout::cuda {

double mean_rows(const GemmShape& shape) {
  return static_cast<double>(shape.expected_rows) / static_cast<double>(shape.experts);
}

double busy_rows(const GemmShape& shape) {
  const double mean = mean_rows(shape);
  return std::min(mean + 3 * std::sqrt(mean), static_cast<double>(shape.tokens));
}

int roomy_width(const GemmShape& shape) {
  const double rows = shape.forced.width > 0
                          ? shape.forced.width
                          : std::min(2 * busy_rows(shape), static_cast<double>(shape.tokens));
  return rows <= 8 ? 8 : round_up(static_cast<int>(std::ceil(std::min(rows, 1024.0))), 16);
}

double expected_row_tiles(const GemmShape& shape, int width) {
  const auto experts = static_cast<double>(shape.experts);
  const auto shared = static_cast<double>(ceil_div<int64_t>(shape.shared_rows(), width));
  if (shape.experts == 1) return shared + std::ceil(mean_rows(shape) / width);
  const auto tokens = static_cast<double>(shape.tokens);
  const double hit = experts * (1 - std::pow(1 - std::min(mean_rows(shape) / tokens, 1.0), tokens));
  return shared + (busy_rows(shape) <= width
                       ? hit
                       : static_cast<double>(shape.expected_rows) / width + hit / 2);
}

int64_t most_row_tiles(const GemmShape& shape, int width) {
  return most_row_tiles(shape.rows, shape.experts, width) +
         ceil_div<int64_t>(shape.shared_rows(), width);
}

bool fills_gpu(const GemmShape& shape, int width, int panels) {
  return expected_row_tiles(shape, width) * ceil_div(shape.layout.panels, panels) >=
         0.7 * shape.gpu.sm_count;
}

bool has_many_waves(const GemmShape& shape, int width) {
  return expected_row_tiles(shape, width) * shape.layout.panels > 8.0 * shape.gpu.sm_count;
}

int balanced_warpgroups(const GemmShape& shape, int width, int most) {
  const auto cost = [&](int warpgroups) {
    const double tiles =
        expected_row_tiles(shape, width) * ceil_div(shape.layout.panels, warpgroups);
    return std::ceil(tiles / shape.gpu.sm_count - 1e-6) * (warpgroups + 0.75);
  };
  int best = most;
  for (int warpgroups = best - 1; warpgroups > 0; --warpgroups) {
    if (cost(warpgroups) < cost(best)) best = warpgroups;
  }
  return best;
}

void check_fit(int warpgroups, int most_warpgroups, int stages, int most_stages) {
  if (warpgroups <= most_warpgroups && stages >= 2 && stages <= most_stages) return;
  throw ValueError("a GEMM of " + std::to_string(warpgroups) + " warpgroups and " +
                   std::to_string(stages) + " stages does not fit an SM; use at most " +
                   std::to_string(most_warpgroups) + " warpgroups, and 2 to " +
                   std::to_string(most_stages) + " stages");
}

}  // namespace turnout::cuda
