// What the kernels that pack and unpack share.
#pragma once

#include <cuda_runtime.h>

#include "cuda/common/device.cuh"
#include "cuda/weights/layout.h"

namespace turnout::cuda {

struct TransferParams {
  WeightView up;
  WeightView gate;
  WeightLayout layout;
  uint8_t* packed;
  bool gated;
};

/// One row of the portable form.
struct PortableRow {
  const WeightView* weight;
  int64_t expert;
  int channel;

  TURNOUT_DEVICE bool exists() const { return channel < weight->spec.out_features; }

  TURNOUT_DEVICE uint8_t* element(const TensorView& tensor, int64_t line, int64_t column) const {
    const int64_t index =
        expert * tensor.strides[0] + line * tensor.strides[1] + column * tensor.strides[2];
    return static_cast<uint8_t*>(tensor.data) + index * element_bytes(tensor.dtype);
  }

  /// Null for padding.
  TURNOUT_DEVICE uint8_t* at(const TensorView& tensor, int64_t column) const {
    return exists() && column < tensor.shape[2] ? element(tensor, channel, column) : nullptr;
  }
};

TURNOUT_DEVICE PortableRow portable_row(const TransferParams& params, int64_t expert, int row) {
  const RowOrigin origin = row_origin(row, params.gated);
  return {origin.is_gate ? &params.gate : &params.up, expert, origin.channel};
}

/// For a portable form in GGUF's blocks. The factors are in place, if the layout has any.
void move_gguf_blocks(const TransferParams& params, bool packing, cudaStream_t stream);

}  // namespace turnout::cuda
