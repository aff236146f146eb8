// Decides whether a product reads its activations in place, and how they are converted if not.
#pragma once

#include <cstdint>

#include "core/workspace.h"
#include "cuda/activations/convert_rows.h"
#include "cuda/sm90/launch.h"
#include "turnout/weight.h"

namespace turnout::cuda {

/// The type in which activations of type `given` enter a product with `weight`.
DType product_type(const PackedWeight& weight, DType given);

/// What the up product writes. FP16 could overflow there, so it goes through FP32 and a row scale.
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
