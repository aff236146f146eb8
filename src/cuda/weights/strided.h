// 16-bit weights that are read where they lie, by TMA copies or by cp.async in their place.
//
// A block of a panel is 64 rows by 64 inputs, as in the packed layout. With contiguous inputs, it
// arrives as a SwizzledTile of [row][input], and with contiguous outputs as one of [input][row]. A
// gate that lies apart from its up projection makes that two halves of 32 rows, so the halves of
// [input][row] are 64 bytes wide, and have the swizzle of that width.
#pragma once

#include "cuda/common/matrix.h"
#include "cuda/weights/layout.h"
#include "turnout/tile/types.h"

namespace turnout::cuda {

inline constexpr int strided_block_inputs = 64;
inline constexpr int half_block_bytes = code_bytes / 2;
/// Of a block in shared memory, for the swizzle.
inline constexpr int strided_alignment = 1024;

/// Whether TMA copies can describe a weight that is read in place.
bool has_tensor_maps(const PackedWeight& weight);

/// Fills `tensors[0]`, and with GatePlace::first_half also `tensors[1]`, for the up projection.
void describe_weight(ByteTensor* tensors, const PackedWeight& weight, const WeightLayout& layout);

/// The same, for TMA.
void map_weight(tile::TensorMap* maps, const PackedWeight& weight, const WeightLayout& layout);

}  // namespace turnout::cuda
