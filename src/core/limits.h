// The largest problems that every back end takes. The API refuses anything above them.
#pragma once

#include <cstdint>

namespace turnout::limits {

/// A CTA of the plan keeps a counter per expert and warp in shared memory.
inline constexpr int64_t experts = 4096;
/// A routing warp keeps the chosen experts two to a lane.
inline constexpr int64_t top_k = 64;
/// Tokens times top_k, or the rows of a GEMM. Rows are int32, with room for padding.
inline constexpr int64_t routes = int64_t{1} << 30;
/// The ranks whose addresses a kernel takes as parameters: the largest NVLink domain.
inline constexpr int64_t peers = 72;
inline constexpr int64_t features = int64_t{1} << 20;
/// With int8 compute, one more input could take an accumulator of (-128) * (-128) to 2^31.
inline constexpr int64_t int8_in_features = (int64_t{1} << 17) - 1;

}  // namespace turnout::limits
