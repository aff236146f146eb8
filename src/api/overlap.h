// Whether tensors share memory. The answers err only towards "they may".
#pragma once

#include <cstdint>

#include "turnout/tensor.h"

namespace turnout {

/// The bytes from a tensor's first element to the end of its last: 0 if it has none, and -1 if a
/// size or stride is negative or the sum overflows.
int64_t extent_bytes(const TensorView& tensor);

/// For a tensor that has elements: whether two of them may have the same address.
bool overlaps_itself(const TensorView& tensor);

/// For tensors whose extents meet: whether they provably take turns, as the left and right columns
/// of one matrix do.
bool interleaved(const TensorView& first, const TensorView& second);

bool has_no_gaps(const TensorView& tensor);
bool same_elements(const TensorView& first, const TensorView& second);

}  // namespace turnout
