// The plugin's buffers. They hold matrices in GGUF's formats prepacked, and other tensors as they
// are.
#pragma once

#include <ggml-backend.h>

#include <cstddef>

#include "turnout/weight.h"

namespace turnout::ggml {

/// `device` becomes its owner.
ggml_backend_buffer_type_t buffer_type(ggml_backend_dev_t device);

bool is_ours(ggml_backend_buffer_type_t type);

/// Whether a model has been loaded into such a buffer.
bool holds_weights();

/// Whether the tensor is a stack of matrices that our buffers prepack.
bool can_pack(const ggml_tensor& tensor);

inline bool is_packed(const ggml_tensor& tensor) {
  return tensor.buffer != nullptr && is_ours(ggml_backend_buffer_get_type(tensor.buffer)) &&
         can_pack(tensor);
}

/// 2 for a tensor that has each expert's gate and then its up. They are packed as two weights.
int part_count(const ggml_tensor& tensor);

PackedWeight packed_part(const ggml_tensor& tensor, int part);

}  // namespace turnout::ggml
