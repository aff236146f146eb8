// Decides whether a GEMM reads its activations in place, and how they are converted if not.
#pragma once

#include <cstdint>

#include "core/workspace.h"
#include "cuda/activations/convert_rows.h"
#include "turnout/weight.h"

namespace turnout::cuda {

/// Activations as the GEMM reads them: aligned rows of the compute type.
struct Tokens {
  Matrix rows = {};
  int64_t row_count = 0;
  Matrix scales = {};
  const int32_t* gather = nullptr;
  /// Each block's scales are a run, aligned and padded to 16 bytes.
  bool has_scale_columns = false;
};

/// The type in which activations of type `given` enter a GEMM with `weight`.
DType operand_type(const PackedWeight& weight, DType given);

/// The type that holds any result of the up GEMM. FP16 could overflow, so it is FP32 there, though
/// the GEMMs keep only such values in it (narrow_inner.cuh). It is FP32 for int8_group too, as
/// core/activation_scale.h says.
DType inner_type(const PackedWeight& down, DType given);

/// Rows that start on multiples of 128 bytes, so that no load straddles two cache lines.
Matrix take_rows(WorkspaceCutter& workspace, DType dtype, int64_t rows, int64_t columns);

/// Room for `rows` converted rows of `type`, and their scales. Those of one block lie together, as
/// a stage wants them.
Tokens take_tokens(WorkspaceCutter& workspace, const PackedWeight& weight, DType type,
                   int64_t rows);

bool readable_in_place(const Matrix& source, const PackedWeight& weight);

struct Input {
  ConvertParams convert = {};
  Tokens tokens = {};
};

/// The first `rows` rows of `source`, converted into `room`. `given_scales` belong to a source that
/// is already quantized.
Input converted_input(const Matrix& source, int64_t rows, const Matrix& given_scales,
                      const Matrix& static_scales, const PackedWeight& weight, const Tokens& room);

/// The same, unless the rows can be read in place.
Input prepare_input(const Matrix& source, int64_t rows, const Matrix& given_scales,
                    const Matrix& static_scales, const PackedWeight& weight, const Tokens& room);

}  // namespace turnout::cuda
