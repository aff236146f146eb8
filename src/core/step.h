// Private: what a model's decoding step needs on a CPU besides GEMMs. As torch operations these
// would be some thirty calls a layer, whose overhead exceeds the time of the GEMMs.
#pragma once

#include <cstdint>

#include "turnout/tensor.h"

namespace turnout {

/// `x / rms(x) * (offset + weight)`, in FP32. `out` may be `x`.
struct NormCall {
  TensorView out;     ///< [rows, width]
  TensorView x;       ///< [rows, width]
  TensorView weight;  ///< [width]
  float epsilon;
  float offset;
};

/// A head's width is a multiple of the first, and at most the second.
inline constexpr int head_width_multiple = 32;
inline constexpr int widest_head = 256;

/// Attention for one new token a sequence. Its key and value are written to the cache at
/// `position`, and it attends to the tokens from `first` to there.
struct AttentionCall {
  TensorView out;       ///< [batch, heads * width]
  TensorView heads;     ///< [batch, (heads + 2 * kv heads) * width]: queries, keys, values.
  TensorView rotation;  ///< Optional, float32 [batch, width, width]. Multiplies queries and keys.
  TensorView keys;      ///< [batch, kv heads, capacity, width]
  TensorView values;
  TensorView mask;   ///< Optional, float32 [batch, position + 1 - first]. Added to the scores.
  TensorView sinks;  ///< Optional, [heads]. The score of a token that has no value.
  int64_t first;
  int64_t position;
  float scale;
};

/// These check their arguments.
void rms_norm(const NormCall& call, const Resources& resources);
void attend(const AttentionCall& call, const Resources& resources);

namespace cpu {
void rms_norm(const NormCall& call, const Resources& resources);
void attend(const AttentionCall& call, const Resources& resources);
}  // namespace cpu

}  // namespace turnout
