// What the kernel families' rules share: estimates of a GEMM's tiles, from its shape alone.
#pragma once

#include <cstdint>

#include "cuda/gemm/job.h"

namespace turnout::cuda {

inline int pick(int forced, int chosen) { return forced > 0 ? forced : chosen; }

double mean_rows(const GemmShape& shape);

/// What the busier experts get under even routing.
double busy_rows(const GemmShape& shape);

/// The forced width, or one with rows to spare: 8 or a multiple of 16. A tile that is too wide
/// costs only stages, while one that is too narrow makes a popular expert load its weights again.
int roomy_width(const GemmShape& shape);

double expected_row_tiles(const GemmShape& shape, int width);

/// What any routing can need.
int64_t most_row_tiles(const GemmShape& shape, int width);

/// Whether tiles of so many panels give most SMs one.
bool fills_gpu(const GemmShape& shape, int width, int panels);

bool has_many_waves(const GemmShape& shape, int width);

/// With a panel for each warpgroup, the number that gives the busiest SM the least to do, given
/// that a lone warpgroup cannot keep its SM busy.
int balanced_warpgroups(const GemmShape& shape, int width, int most);

/// Throws ValueError for forced numbers that do not fit an SM.
void check_fit(int warpgroups, int most_warpgroups, int stages, int most_stages);

}  // namespace turnout::cuda
