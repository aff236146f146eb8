// Recognizes the nodes that llama.cpp builds for a layer's experts:
//
//     MUL_MAT_ID (ADD_ID) for gate and up, or one for both and two views
//     GLU
//     MUL_MAT_ID (ADD_ID) for down
//     MUL by the route weights
//     a view for each slot, and the ADDs that sum them
#pragma once

#include <ggml.h>

#include <optional>
#include <vector>

#include "turnout/experts.h"

namespace turnout::ggml {

struct ExpertBlock {
  Experts experts = {};
  const ggml_tensor* x = nullptr;        ///< [hidden, 1, token]
  const ggml_tensor* ids = nullptr;      ///< [slot, token]
  const ggml_tensor* weights = nullptr;  ///< [1, slot, token]
  int64_t slots = 0;                     ///< Those that the nodes have summed so far.
  std::vector<const ggml_tensor*> nodes = {};
};

/// The block up to and including `node`, if that is a GLU, an ADD_ID, a MUL or an ADD of one.
std::optional<ExpertBlock> block_until(const ggml_tensor& node);

/// For a MUL_MAT or a MUL_MAT_ID. A graph may ask for activations of more than 8 bits.
Compute compute_of(const ggml_tensor& product);

}  // namespace turnout::ggml
