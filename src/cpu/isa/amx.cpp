// AMX for int8 and bfloat16 operands, with AVX-512 around it. Sixteen channels of a panel's steps
// are already the layout of a weight tile. The eight tile registers are:
//
//     0 to 3   accumulators [upper or lower rows][left or right channels]
//     4, 5     upper and lower rows
//     6, 7     left and right weights
#include "cpu/isa/x86.h"
#include "cpu/simd/prelude.h"

TURNOUT_BEGIN_TARGET(
    "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,amx-tile,amx-int8,amx-bf16,"
    "prfchw")

#include "cpu/isa/avx512.h"
#include "cpu/simd/chunk.h"
#include "cpu/simd/decode_pairs.h"
#include "cpu/simd/dot.h"
#include "cpu/simd/epilogue.h"
#include "cpu/simd/stage.h"
#include "cpu/simd/step.h"
#include "cpu/simd/transpose.h"

namespace turnout::cpu {
namespace {

constexpr int tile_rows = 16;
constexpr int chunk_inputs = 256;
constexpr int panel_row_bytes = panel_channels * 4;  ///< Of operands and of accumulators.

/// GCC's tile intrinsics do not tell it that they touch memory.
TURNOUT_INLINE void order_memory() { std::atomic_signal_fence(std::memory_order_seq_cst); }

/// `depth_bytes` of each row go into one instruction.
void configure_tiles(int height, int depth_bytes) {
  struct alignas(cache_line) {
    uint8_t palette = 1;
    uint8_t unused[15] = {};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};
  } config;
  for (int tile = 0; tile < 8; ++tile) {
    config.row_bytes[tile] = static_cast<uint16_t>(tile == 4 || tile == 5 ? depth_bytes : 64);
    config.rows[tile] = static_cast<uint8_t>(tile < 6 ? height : depth_bytes / 4);
  }
  // The address escapes here, so that the fence keeps every store above.
  const void* volatile address = &config;
  order_memory();
  _tile_loadconfig(address);
  order_memory();
}

/// Up to two tiles of rows, passing over one chunk.
template <class Dot, class Prefetch>
class Pass {
 public:
  static constexpr int operand_size = Dot::parts;
  static constexpr int row_stride = chunk_inputs * operand_size;

  /// `prefetcher` advances twice for each `depth_bytes` of a row.
  Pass(const Tile& tile, const Chunk& chunk, int first_row, int height, int depth_bytes,
       Prefetch& prefetcher)
      : chunk_(chunk),
        gemm_(*tile.gemm),
        rows_(tile.rows + first_row),
        accumulators_(tile.accumulators + first_row * panel_channels),
        count_(std::min(2 * height, tile.row_count - first_row)),
        height_(height),
        depth_bytes_(depth_bytes),
        prefetcher_(prefetcher) {
    // A tile load needs evenly spaced rows. Those that only fill a tile repeat the last one.
    for (int row = 0; row < (has_lower() ? 2 * height : height); ++row) {
      const std::byte* source = rows_[std::min(row, count_ - 1)] + chunk.first_input * operand_size;
      for (int i = 0; i < chunk.inputs * operand_size; i += vector_bytes) {
        store(gathered_ + row * row_stride + i, load<Ints>(source + i));
      }
    }
    order_memory();
  }

  /// Without group scales, the tile registers load and store the accumulators themselves.
  void run_unscaled() {
    for (int half = 0; half < 2; ++half) {
      float* upper = accumulators_ + half * half_channels;
      float* lower = upper + height_ * panel_channels;
      _tile_loadd(0, upper, panel_row_bytes);
      _tile_loadd(1, upper + lanes, panel_row_bytes);
      if (has_lower()) {
        _tile_loadd(2, lower, panel_row_bytes);
        _tile_loadd(3, lower + lanes, panel_row_bytes);
      }
      for (int group = 0; chunk_.has(group); ++group) multiply(group, half);
      store_tiles(upper, panel_channels);
    }
  }

  /// The vector units scale the results of each half group while the tile unit works on the next.
  void run_scaled() {
    int unit = 0;
    for (; chunk_.has(unit / 2); ++unit) {
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
      multiply(unit / 2, unit % 2);
      if (unit > 0) scale_and_add((unit - 1) / 2, (unit - 1) % 2);
      store_tiles(group_results_, half_channels);
    }
    scale_and_add((unit - 1) / 2, (unit - 1) % 2);
  }

 private:
  bool has_lower() const { return count_ > height_; }

  TURNOUT_INLINE void multiply(int group, int half) {
    constexpr bool is_float = std::is_same_v<typename Dot::Accumulator, Floats>;
    const std::byte* weights = chunk_.codes + group * chunk_.group_bytes + half * half_channels * 4;
    const std::byte* x = gathered_ + group * chunk_.group_inputs * operand_size;
    const std::byte* end = x + chunk_.inputs_of(group) * operand_size;
    for (; x != end; x += depth_bytes_, weights += depth_bytes_ * panel_channels) {
      _tile_loadd(4, x, row_stride);
      _tile_loadd(6, weights, panel_row_bytes);
      _tile_loadd(7, weights + vector_bytes, panel_row_bytes);
      if constexpr (is_float) {
        _tile_dpbf16ps(0, 4, 6);
        _tile_dpbf16ps(1, 4, 7);
      } else {
        _tile_dpbsud(0, 4, 6);
        _tile_dpbsud(1, 4, 7);
      }
      prefetcher_.advance();
      if (!has_lower()) continue;
      _tile_loadd(5, x + height_ * row_stride, row_stride);
      if constexpr (is_float) {
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
      } else {
        _tile_dpbsud(2, 5, 6);
        _tile_dpbsud(3, 5, 7);
      }
    }
  }

  TURNOUT_INLINE void store_tiles(float* upper, int stride) {
    float* lower = upper + height_ * stride;
    order_memory();
    _tile_stored(0, upper, stride * 4);
    _tile_stored(1, upper + lanes, stride * 4);
    if (has_lower()) {
      _tile_stored(2, lower, stride * 4);
      _tile_stored(3, lower + lanes, stride * 4);
    }
    order_memory();
  }

  TURNOUT_INLINE void scale_and_add(int group, int half) {
    const int first = half * half_channels;
    const float* scale = chunk_.scales + group * panel_channels + first;
    const Floats scales[] = {load<Floats>(scale), load<Floats>(scale + lanes)};
    const std::byte* zeros[] = {chunk_.zeros_of(group, first),
                                chunk_.zeros_of(group, first + lanes)};
    const int64_t word_offset = gemm_.group_words_offset + (chunk_.first_group + group) * 4;
    const bool word_is_scale = gemm_.has_block_scales;
    const std::byte* const* rows = rows_;
    float* accumulators = accumulators_ + first;
    for (int row = 0, count = count_; row < count; ++row, accumulators += panel_channels) {
      const std::byte* word = rows[row] + word_offset;
      TURNOUT_UNROLL
      for (int v = 0; v < 2; ++v) {
        auto acc =
            load<typename Dot::Accumulator>(group_results_ + row * half_channels + v * lanes);
        if constexpr (operand_size == 1) acc += Dot::start(word, zeros[v]);
        Dot::add(accumulators + v * lanes, acc, scales[v], word_is_scale ? word : nullptr);
      }
    }
  }

  alignas(cache_line) std::byte gathered_[2 * tile_rows * row_stride];
  alignas(cache_line) float group_results_[2 * tile_rows * half_channels];
  const Chunk chunk_;
  const Gemm& gemm_;
  const std::byte* const* rows_;
  float* accumulators_;
  int count_;
  int height_;
  int depth_bytes_;
  Prefetch& prefetcher_;
};

/// Applies the compensation and the decoder's unit, which `run_unscaled` leaves out.
template <class Dot, WeightDecoder Decoder>
void correct_unscaled(const Tile& tile) {
  const Gemm& gemm = *tile.gemm;
  for (int row = 0; row < tile.row_count; ++row) {
    float* accumulators = tile.accumulators + row * panel_channels;
    if constexpr (std::is_same_v<Dot, Int8Dot>) {
      uint32_t compensation = 0;
      for (int64_t at = gemm.group_words_offset; at < gemm.scale_offset; at += 4) {
        compensation += load<uint32_t>(tile.rows[row] + at);
      }
      for (int i = 0; i < panel_channels; i += lanes)
        store(accumulators + i, load<Words>(accumulators + i) + compensation);
    } else if constexpr (Decoder::unit != 1.0F) {
      for (int i = 0; i < panel_channels; ++i) accumulators[i] *= Decoder::unit;
    }
  }
}

template <class Dot, WeightDecoder Decoder>
void multiply_as(const Tile& tile) {
  const Layout& weight = tile.gemm->weight;
  // int4 always goes group by group, to keep the bits that AVX-512 gives it for a few rows.
  const bool is_scaled = weight.group_scales != GroupScales::none || std::is_same_v<Dot, Int4Dot>;
  const int tiles = ceil_div(tile.row_count, tile_rows);
  const int height = ceil_div(tile.row_count, tiles);
  const int depth_bytes = std::min(64, weight.group_inputs * Dot::parts);
  std::memset(tile.accumulators, 0, static_cast<size_t>(tiles * height) * panel_row_bytes);
  configure_tiles(height, depth_bytes);

  alignas(cache_line) float scales[scales_in(chunk_inputs)];
  alignas(cache_line) std::byte operands[chunk_inputs * panel_channels * Dot::parts];
  const int chunks = ceil_div(static_cast<int>(weight.inputs), chunk_inputs);
  UpcomingFetcher fetcher(tile, chunks * ceil_div(tiles, 2));
  for (int64_t input = 0; input < weight.inputs; input += chunk_inputs) {
    Chunk chunk = chunk_at(tile, input, chunk_inputs, scales, Decoder::unit);
    if constexpr (!std::is_same_v<Decoder, Plain<Dot::parts>>) {
      decode_chunk<Decoder, Dot::parts>(operands, chunk);
    }
    const int share = ceil_div(chunk.stored_bytes, ceil_div(tiles, 2));
    int64_t ahead = chunk.prefetch + chunk.stored_bytes;
    for (int row = 0; row < tile.row_count; row += 2 * height, ahead += share) {
      Prefetcher prefetcher(tile, ahead, share, 2 * chunk.inputs * Dot::parts / depth_bytes);
      Pass<Dot, Prefetcher> pass(tile, chunk, row, height, depth_bytes, prefetcher);
      fetcher.advance();
      is_scaled ? pass.run_scaled() : pass.run_unscaled();
    }
  }
  _tile_release();
  if (!is_scaled) correct_unscaled<Dot, Decoder>(tile);
}

struct Bf16Dot : FloatDot {
  static constexpr int parts = 2;

  template <WeightDecoder Decoder>
  static void run(const Tile& tile) {
    multiply_as<Bf16Dot, Decoder>(tile);
  }
};

/// Chosen with benchmarks/in_place.py on a Xeon, where longer stripes were up to a sixth slower.
int stripe_inputs(const StridedMatrix& matrix) { return matrix.is_transposed() ? 128 : 256; }

Stripe stripe_of(const StridedTile& tile, int64_t first_input) {
  if (tile.panels == 0) return {};
  return tile.matrix.stripe(tile.first_panel, tile.panels, first_input, stripe_inputs(tile.matrix));
}

// A bfloat16 panel that is read in place is packed a chunk at a time, since AMX's operands must be
// in memory. Each packing function advances the fetcher once for every KiB that it writes.
constexpr int pack_inputs = 128;
constexpr int pack_share_inputs = 8;

TURNOUT_INLINE std::byte* pair_at(std::byte* chunk, int channel, int input) {
  return chunk + code_offset(CodeKind::bfloat16, Compute::native, channel, input);
}

/// From contiguous inputs, by transposing squares of pairs.
inline void pack_rows(std::byte* chunk, const std::byte* const (&halves)[2], int64_t stride,
                      int inputs, StripeFetcher& fetcher) {
  for (int channel = 0; channel < panel_channels; channel += lanes) {
    const std::byte* rows = halves[channel / half_channels] + channel % half_channels * stride;
    for (int input = 0; input < inputs; input += 2 * lanes, rows += vector_bytes) {
      fetcher.advance();
      Words square[lanes];
      TURNOUT_UNROLL
      for (int i = 0; i < lanes; ++i) square[i] = load<Words>(rows + i * stride);
      transpose(square);
      std::byte* target = pair_at(chunk, channel, input);
      TURNOUT_UNROLL
      for (int i = 0; i < lanes; ++i) store(pair_at(target, 0, 2 * i), square[i]);
    }
  }
}

/// From contiguous outputs, or from gate and up outputs that alternate from `halves[1]` on.
template <bool Alternates>
void pack_columns(std::byte* chunk, const std::byte* const (&halves)[2], int64_t stride, int inputs,
                  StripeFetcher& fetcher) {
  const std::byte* rows[] = {halves[0], halves[1]};
  for (int input = 0; input < inputs; input += 2, chunk = pair_at(chunk, 0, 2)) {
    if (input % pack_share_inputs == 0) fetcher.advance();
    TURNOUT_UNROLL
    for (int channel = 0; channel < panel_channels; channel += lanes) {
      const int half = channel / half_channels;
      Words pairs;
      if constexpr (Alternates) {
        const std::byte* at = rows[1] + channel % half_channels * 4;
        pairs = pair_rows(load<Words>(at), load<Words>(at + stride), 1 - half);
      } else {
        const std::byte* at = rows[half] + channel % half_channels * 2;
        pairs = load_halves(at) | load_halves(at + stride) << 16;
      }
      store(pair_at(chunk, channel, 0), pairs);
    }
    for (const std::byte*& row : rows) row += 2 * stride;
  }
}

/// A chunk that reaches past the matrix, or has other strides, is first copied into padded rows.
__attribute__((noinline)) inline void pack_padded(std::byte* chunk, const StridedMatrix& matrix,
                                                  int64_t panel, int64_t first_input, int inputs,
                                                  StripeFetcher& fetcher) {
  const auto present = static_cast<int>(std::min<int64_t>(inputs, matrix.inputs - first_input));
  alignas(cache_line) std::byte rows[2][half_channels][pack_inputs * 2] = {};
  for (int half = 0; half < 2; ++half) {
    const HalfPanel source = matrix.half_of(panel, half);
    for (int row = 0; row < source.outputs; ++row) {
      const std::byte* values =
          source.data + row * matrix.output_stride + first_input * matrix.input_stride;
      if (matrix.has_contiguous_inputs()) {
        std::copy_n(values, present * 2, rows[half][row]);
      } else {
        copy_strided(rows[half][row], 1, values, matrix.input_stride / 2, present, 2);
      }
    }
  }
  pack_rows(chunk, {rows[0][0], rows[1][0]}, pack_inputs * 2, inputs, fetcher);
}

/// `inputs` includes the padding of the packed layout.
inline void pack_pairs(std::byte* chunk, const StridedMatrix& matrix, int64_t panel,
                       int64_t first_input, int inputs, StripeFetcher& fetcher) {
  const HalfPanel second = matrix.half_of(panel, 1);
  const int64_t offset = first_input * matrix.input_stride;
  const std::byte* const halves[] = {matrix.half_of(panel, 0).data + offset, second.data + offset};
  const bool is_whole = second.outputs == half_channels && first_input + inputs <= matrix.inputs;
  if (is_whole && matrix.has_contiguous_inputs()) {
    pack_rows(chunk, halves, matrix.output_stride, inputs, fetcher);
  } else if (is_whole && matrix.alternates()) {
    pack_columns<true>(chunk, halves, matrix.input_stride, inputs, fetcher);
  } else if (is_whole && matrix.is_transposed()) {
    pack_columns<false>(chunk, halves, matrix.input_stride, inputs, fetcher);
  } else {
    pack_padded(chunk, matrix, panel, first_input, inputs, fetcher);
  }
}

/// Bfloat16 weights in place. Each chunk is packed into L1, and then gives a packed weight's bits.
void multiply_strided(const Tile& whole, const StridedTile& strided, const StridedTile& next) {
  if (whole.gemm->operand != Operand::bfloat16) {
    return avx512_kernels.multiply_strided(whole, strided, next);
  }
  constexpr int depth_bytes = 64;
  const auto inputs = static_cast<int>(whole.gemm->weight.inputs);
  const int tiles = ceil_div(whole.row_count, tile_rows);
  const int height = ceil_div(whole.row_count, tiles);
  const int passes = ceil_div(tiles, 2);
  for (int panel = 0; panel < strided.panels; ++panel) {
    std::fill_n(whole.accumulators + panel * strided.accumulator_stride(),
                tiles * height * panel_channels, 0.0F);
  }
  configure_tiles(height, depth_bytes);

  alignas(cache_line) std::byte codes[pack_inputs * panel_channels * 2];
  Chunk chunk{};
  chunk.group_inputs = pack_inputs;
  chunk.codes = codes;
  Tile tile = whole;
  StripeFetcher fetcher;
  UpcomingFetcher upcoming(tile, ceil_div(inputs, pack_inputs) * strided.panels * passes);
  for (int first = 0, end = 0; first < inputs; first = end) {
    end = std::min(first + stripe_inputs(strided.matrix), inputs);
    const int width = (end - first) * strided.panels;
    fetcher.start(end < inputs ? stripe_of(strided, end) : stripe_of(next, 0),
                  width / pack_share_inputs + passes * width * 4 / depth_bytes);
    for (int input = first; input < end; input += pack_inputs) {
      chunk.first_input = input;
      chunk.inputs = std::min(pack_inputs, end - input);
      for (int panel = 0; panel < strided.panels; ++panel) {
        pack_pairs(codes, strided.matrix, strided.first_panel + panel, input, chunk.inputs,
                   fetcher);
        tile.accumulators = whole.accumulators + panel * strided.accumulator_stride();
        for (int row = 0; row < tile.row_count; row += 2 * height) {
          upcoming.advance();
          Pass<Bf16Dot, StripeFetcher>(tile, chunk, row, height, depth_bytes, fetcher)
              .run_unscaled();
        }
      }
    }
  }
  _tile_release();
}

/// Each group's sums leave the tile registers through memory to be scaled. On a Xeon, that makes
/// groups of 128 level with AVX-512 at 32 rows, and groups of 32 slower at any number.
constexpr int int4_vector_rows = 32;

/// Integer accumulation is exact, so a few rows can run on AVX-512 and stay batch-invariant.
/// Bfloat16 rounds differently there, so it always runs on AMX.
void multiply(const Tile& tile) {
  const Operand operand = tile.gemm->operand;
  if (operand == Operand::bfloat16) return with_pair_decoder<Bf16Dot>(tile);
  const Layout& weight = tile.gemm->weight;
  const bool is_int4 = weight.code == CodeKind::uint4;
  const bool gains = is_int4 ? tile.row_count > int4_vector_rows && weight.group_inputs >= 128
                             : tile.row_count > integer_rows;
  if (weight.compute != Compute::int8 || !gains) return avx512_kernels.multiply(tile);
  is_int4 ? multiply_as<Int4Dot, Nibbles>(tile) : multiply_as<Int8Dot, Plain<1>>(tile);
}

void dequantize_transposed(float* target, int64_t stride, const Tile& tile, int64_t first_input) {
  avx512_kernels.dequantize_transposed(target, stride, tile, first_input);
}

}  // namespace

constinit const Kernels amx_kernels = {stage,   multiply,     multiply_strided,     run_epilogue,
                                       combine, step_kernels, dequantize_transposed};

}  // namespace turnout::cpu

TURNOUT_END_TARGET
