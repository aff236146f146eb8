// What an instruction set gives to the drivers in step.cpp.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/step.h"
#include "cpu/rows.h"

namespace turnout::cpu {

/// One or two query heads that share their keys and values.
struct AttentionJob {
  Span out = {};                   ///< [head, width]
  const float* queries = nullptr;  ///< [head, width]
  int heads = 0;
  int width = 0;
  DType cache_type = DType::float32;
  const std::byte* keys = nullptr;  ///< Of the first token.
  const std::byte* values = nullptr;
  int64_t key_stride = 0;  ///< In bytes, from token to token.
  int64_t value_stride = 0;
  int64_t tokens = 0;
  Span mask = {};   ///< Optional, [token]
  Span sinks = {};  ///< Optional, [head]
  float scale = 1.0F;
};

struct StepKernels {
  void (*normalize)(const NormCall& call, int64_t row);
  /// `source` times a matrix whose rows are `stride` apart. Without a matrix, it only converts.
  void (*rotate)(const Span& target, const Span& source, int width, const float* matrix,
                 int64_t stride);
  void (*attend)(const AttentionJob& job);
};

}  // namespace turnout::cpu
