#include "cuda/weights/strided.h"

#include "cuda/common/runtime.h"

namespace turnout::cuda {
namespace {

constexpr int value_bytes = 2;

/// The bytes of the gate, which may include the up projection's, or of a weight without a gate.
ByteTensor first_tensor(const PackedWeight& weight, const WeightLayout& layout) {
  const WeightSpec& spec = weight.spec;
  const InPlace& place = weight.in_place;
  const bool by_rows = layout.order == Order::strided_rows;
  const int64_t outputs = spec.out_features * (layout.gate == GatePlace::alternating ? 2 : 1);
  ByteTensor tensor = {
      .data = weight.gated ? place.gate : weight.data,
      .row_bytes = (by_rows ? spec.in_features : outputs) * value_bytes,
      .rows = by_rows ? outputs : spec.in_features,
      .row_stride = (by_rows ? place.output_stride : place.input_stride) * value_bytes,
      .depth = spec.experts,
      .depth_stride = place.expert_stride * value_bytes};
  // The driver checks even a stride that is never taken.
  if (tensor.rows == 1) tensor.row_stride = 16;
  if (tensor.depth == 1) tensor.depth_stride = 16;
  return tensor;
}

bool is_aligned(const void* data) { return reinterpret_cast<uintptr_t>(data) % 16 == 0; }

}  // namespace

bool has_tensor_maps(const PackedWeight& weight) {
  const WeightLayout layout = weight_layout(weight);
  const InPlace& place = weight.in_place;
  const ByteTensor tensor = first_tensor(weight, layout);
  const auto fits = [](int64_t stride) {
    return stride > 0 && stride % 16 == 0 && stride < int64_t{1} << 40;
  };
  if (!is_aligned(tensor.data) || !fits(tensor.row_stride) || !fits(tensor.depth_stride)) {
    return false;
  }
  if (layout.gate == GatePlace::alternating) {
    return static_cast<const uint8_t*>(place.gate) + value_bytes == weight.data;
  }
  return is_aligned(weight.data) && (place.input_stride == 1 || place.output_stride == 1);
}

void describe_weight(ByteTensor* tensors, const PackedWeight& weight, const WeightLayout& layout) {
  tensors[0] = first_tensor(weight, layout);
  if (layout.gate != GatePlace::first_half) return;
  tensors[1] = tensors[0];
  tensors[1].data = weight.data;
}

void map_weight(tile::TensorMap* maps, const PackedWeight& weight, const WeightLayout& layout) {
  const bool has_halves = layout.gate == GatePlace::first_half;
  const int rows = has_halves ? panel_rows / 2 : panel_rows;
  const bool by_rows = layout.order == Order::strided_rows;
  const int box_rows = by_rows ? rows : strided_block_inputs;
  const int box_row_bytes = (by_rows ? strided_block_inputs : rows) * value_bytes;
  ByteTensor tensors[2];
  describe_weight(tensors, weight, layout);
  for (int i = 0; i < (has_halves ? 2 : 1); ++i)
    maps[i] = map_matrices(tensors[i], box_rows, box_row_bytes);
}

}  // namespace turnout::cuda
