// One dense or grouped GEMM, as the layer describes it to any kernel family.
#pragma once

#include <cstdint>

#include "core/tuning.h"
#include "cuda/activations/input.h"
#include "cuda/common/gpu.h"
#include "cuda/routing/row_tiles.h"
#include "cuda/weights/layout.h"
#include "turnout/activation.h"

namespace turnout::cuda {

/// What the host knows of a GEMM. The experts' row counts stay on the device.
struct GemmShape {
  const PackedWeight& weight;
  DType operand;  ///< The type in which it reads activations.
  int64_t rows;
  int64_t tokens;  ///< What one expert gets at most, unless ids repeat.
  const GpuProperties& gpu;
  const GemmTuning& forced;
  /// 16-bit rows that take whole 16-byte stores, no bias, and no activation but SwiGLU.
  bool has_plain_epilogue = false;
  bool splits_inputs = false;  ///< See router.h.
  /// A shared expert of the same layout. It comes last, and has all tokens as rows beyond `rows`.
  const PackedWeight* shared = nullptr;
  int64_t expected_rows = rows;  ///< Fewer, where most routes go to other ranks.
  int64_t experts = weight.spec.experts;
  WeightLayout layout = weight_layout(weight);

  int64_t shared_rows() const { return shared != nullptr ? tokens : 0; }
};

/// Which of the epilogue's paths serves a GEMM.
enum class EpiloguePath : int32_t {
  general,
  linear,    ///< Staged, with no activation, and the route weight first.
  weighted,  ///< The same as bfloat16, with the route weight last.
  /// With the default Activation: staged as bfloat16, or with `has_wide_inner` into contiguous FP32
  /// rows.
  swiglu,
  clamped_swiglu,  ///< Staged as bfloat16, with any gated SiLU.
};

/// out = activation(sum * factor * token scale + bias), with the route weight before or after.
struct EpilogueParams {
  Matrix out = {};
  Matrix out_scales = {};  ///< If given, `out` is E4M3, with one of these for each 128 channels.
  /// [row]: the bytes from the start of an ungated, staged `out`. If null, rows are in order.
  const int64_t* row_offsets = nullptr;
  int32_t channels = 0;
  EpiloguePath path = EpiloguePath::general;
  bool reads_channels = false;  ///< There are factors or biases to apply.
  bool gated = false;
  bool staged = false;  ///< 16-bit rows that take whole 16-byte stores.
  bool activated = false;
  bool weight_last = false;
  float alpha = 1.0F;                    ///< Takes the factor's place for an int8 `out`.
  const float* route_weights = nullptr;  ///< [row]
  Matrix bias = {};                      ///< [expert, channel]
  Matrix gate_bias = {};
  Activation activation = {};
};

/// Whether `out` has 16-bit rows that take whole 16-byte stores.
inline bool can_stage(const Matrix& out, int64_t channels) {
  return element_bytes(out.dtype) == 2 && has_aligned_rows(out) && out.row_stride < (1 << 30) &&
         channels % 8 == 0;
}

struct GemmJob {
  const char* name;  ///< For the report of kernels.
  const GemmShape& shape;
  Tokens tokens = {};
  TileTable table = {};  ///< Only a width, for a dense GEMM.
  int index = 0;         ///< Among the GEMMs that share the table.
  bool load_weights_early = false;
  /// What follows from the weight and `out` is filled in.
  EpilogueParams epilogue = {};
  bool out_is_padded = false;  ///< Its rows may be written up to the next 16 bytes.
};

}  // namespace turnout::cuda
