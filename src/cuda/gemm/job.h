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
  bool has_row_offsets = false;  ///< See EpilogueParams.
  int64_t experts = weight.spec.experts;
  WeightLayout layout = weight_layout(weight);

  /// What a math warpgroup needs after its own storage.
  int row_offset_bytes(int width) const { return has_row_offsets ? round_up(width, 64) * 8 : 0; }
  int64_t shared_rows() const { return shared != nullptr ? tokens : 0; }
};

/// Which of the epilogue's paths serves a GEMM.
enum class EpiloguePath : int32_t {
  general,
  linear,    ///< Staged, with no activation, and the route weight first.
  weighted,  ///< The same as bfloat16, with the route weight last.
  /// With the default Activation: staged as inner rows, or for int8_group into contiguous FP32
  /// ones.
  swiglu,
  clamped_swiglu,  ///< Staged as bfloat16, with any gated SiLU.
};

/// out = activation(sum * factor * token scale + bias), with the route weight before or after.
struct EpilogueParams {
  Matrix out = {};
  /// For an E4M3 `out`, one for each 128 channels. With `overflows`, each row's mark.
  Matrix out_scales = {};
  Matrix overflows = {};  ///< If given, `out` has inner rows in float16. See rescale_rows.h.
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

/// Lets the down GEMM start on the SMs that the up GEMM has left, while others finish their last
/// tiles. Each math warp of the up GEMM counts itself once it has written its part of the first row
/// tiles. The down GEMM waits for that count, and only for later tiles for the whole kernel.
struct HandOver {
  int32_t early_row_tiles = 0;
  int32_t writers = 0;
};

struct GemmJob {
  const char* name;  ///< For the report of kernels.
  const GemmShape& shape;
  Tokens tokens = {};
  TileTable table = {};  ///< Only a width, for a dense GEMM.
  int index = 0;         ///< Among the GEMMs that share the table.
  bool load_weights_early = false;
  HandOver hand_over = {};
  /// What follows from the weight and `out` is filled in.
  EpilogueParams epilogue = {};
  bool out_is_padded = false;  ///< Its rows may be written up to the next 16 bytes.
};

}  // namespace turnout::cuda
