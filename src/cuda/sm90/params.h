// What the host tells the GEMM kernel.
#pragma once

#include <cstdint>

#include "cuda/common/matrix.h"
#include "cuda/routing/row_tiles.h"
#include "cuda/weights/layout.h"
#include "turnout/activation.h"
#include "turnout/tile/types.h"

namespace turnout::cuda {

/// How to read a block's scales and zero points, whatever their type, group size or absence,
/// without a branch in the main loop.
struct GroupReading {
  int32_t scale_offsets[block_spans] = {};
  int32_t zero_offsets[block_spans] = {};
  int32_t pair_bytes = 0;
  int32_t second_word = 0;     ///< The offset of the word with the second row's scale.
  uint32_t selectors[2] = {};  ///< For `ptx::permute`: a float from such a word, or from 1.0.
  bool is_float16 = false;
  uint32_t zero_mask = 0;
  uint32_t fixed_zeros = 0;
  bool has_halves = false;  ///< GatePlace::first_half
};

struct WeightParams {
  const uint8_t* data = nullptr;
  WeightLayout layout = {};
  GroupReading groups = {};
  tile::Eviction eviction = tile::Eviction::normal;
  /// The tile table was complete before the previous kernel began, so weights load while it runs.
  bool load_early = false;
};

struct TokenParams {
  tile::GlobalRows rows = {};
  const int32_t* gather = nullptr;  ///< row -> row of `rows`. If null, rows load by tensor copy.
  int32_t box_rows = 0;             ///< A power of two.
  Matrix scales = {};               ///< float32 [row of `rows`, 1 or block]
  /// A stage's scales come by one bulk copy, from the 16 bytes that hold its first row's.
  bool bulk_scales = false;
};

/// Tiles are numbered band by band. Within a band the row tile moves fastest, so that the blocks
/// running at one time share both weights and tokens in L2.
struct TileParams {
  TileTable table = {};  ///< Without `tiles`, one expert has all the rows.
  int32_t rows = 0;
  int32_t* claims = nullptr;  ///< Starts at zero. If null, blocks take tiles in turn.
  int32_t most_row_tiles = 0;
  int32_t channel_tiles = 0;
  int32_t band = 1;  ///< Row tiles.
};

/// Which of the epilogue's paths serves a product.
enum class Finish : int32_t {
  general,
  linear,  ///< Staged, with no activation, and the route weight first.
  swiglu,  ///< Staged as bfloat16, with the default Activation.
};

/// out = activation(sum * factor * token scale + bias), with the route weight before or after.
struct EpilogueParams {
  Matrix out = {};
  Matrix out_scales = {};  ///< If given, `out` is E4M3, with one of these for each 128 channels.
  int32_t channels = 0;
  Finish finish = Finish::general;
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

/// One array in shared memory.
struct SharedArray {
  int32_t offset = 0;
  int32_t item_bytes = 0;

  TURNOUT_HOST_DEVICE int at(int index) const { return offset + index * item_bytes; }
};

/// In a cluster, an address also names its block. A descriptor has no room for that.
TURNOUT_HOST_DEVICE constexpr tile::SharedAddress within_block(tile::SharedAddress address) {
  return address & 0xFFFFFF;
}

inline constexpr int queued_tiles = 8;
inline constexpr int queued_tile_bytes = 16;
inline constexpr int inbox_slot_bytes = 16;

struct SharedLayout {
  int32_t stages = 0;
  int32_t slab_stride = 0;
  int32_t panel_stride = 0;
  SharedArray tokens = {};        ///< [stage][slab], each a SwizzledTile
  SharedArray weights = {};       ///< [stage][panel], each a block
  SharedArray block_scales = {};  ///< [stage][token]
  SharedArray epilogue = {};      ///< [math warpgroup]
  int32_t inbox = 0;  ///< The numbers that a pair's first block has claimed, each with a barrier.
  int32_t queue = 0;  ///< Tiles, then their barriers.
  int32_t barriers = 0;
  int32_t bytes = 0;
};

struct GemmParams {
  tile::TensorMap token_map = {};
  WeightParams weights = {};
  TokenParams tokens = {};
  TileParams tiles = {};
  EpilogueParams epilogue = {};
  SharedLayout shared = {};
  int32_t warpgroups = 0;               ///< Of math. The loader warps follow them.
  tile::TensorMap weight_maps[2] = {};  ///< See strided.h.
};

}  // namespace turnout::cuda
