// The one row of activations that a job multiplies, in shared memory and in the compute type.
//
// wgmma takes at least eight columns, whose 16-byte parts lie one after the other. Only the first
// column is used, so a descriptor that steps along K by one part reads a plain row; the other
// columns are whatever follows. A row that is narrowed stays where it arrived, in every second
// part.
#pragma once

#include "cuda/activations/quantize_piece.cuh"
#include "cuda/decode/agenda.cuh"
#include "turnout/tile/ptx/copy.h"
#include "turnout/tile/ptx/flags.h"
#include "turnout/tile/shared_tile.h"

namespace turnout::cuda {

TURNOUT_DEVICE void sync_math_warps() { ptx::bar_sync(1, decode_math_threads); }

template <class Policy>
class SharedRow {
 public:
  using Element = typename Policy::Element;

  TURNOUT_DEVICE SharedRow(const DecodeParams& params, DecodeStorage& storage)
      : params_(params), storage_(storage), thread_(static_cast<int>(threadIdx.x)) {}

  /// All math warps. Starts to copy a token. A load that follows the weights' waits microseconds
  /// behind them, so the first job's token is guessed before the routing is known.
  TURNOUT_DEVICE void request(int token) {
    const DecodeProduct& up = params_.products[0];
    const auto* from = &up.source.at<uint16_t>(token, 0);
#pragma unroll 1
    for (int piece = thread_; piece < pieces_of(up); piece += decode_math_threads) {
      const bool inside = piece * piece_columns < up.inputs;
      ptx::cp_async_16(address() + piece * piece_pitch, from + (inside ? piece * piece_columns : 0),
                       inside ? 16 : 0);
    }
    requested_ = token;
  }

  /// All math warps. Returns the row's scale.
  TURNOUT_DEVICE float fill(const Job& job) {
    const DecodeProduct& product = params_.products[job.product];
    const int pieces = pieces_of(product);
    if (job.product == 1 || job.route / params_.top_k != requested_) {
      ptx::cp_async_wait_all();
      sync_math_warps();  // The last row has been read.
      job.product == 0 ? request(job.route / params_.top_k) : poll(product, job.route, pieces);
    }
    ptx::cp_async_wait_all();
    requested_ = -1;
    const bool narrows = Element::bytes == 1 || (is_f16 && job.product == 1);
    const float scale = narrows ? narrow(product, job.expert, pieces) : 1.0F;
    ptx::fence_proxy_async();
    sync_math_warps();
    return scale;
  }

  TURNOUT_DEVICE tile::Descriptor<Element> step(int index) const {
    return {tile::detail::descriptor_bits((address() >> 4) + index * (2 * part_pitch >> 4),
                                          part_pitch, 0, false)};
  }

  /// This lane's address for `StepPair::read`, which makes every column the row.
  TURNOUT_DEVICE tile::SharedAddress part(int step) const {
    return address() + (2 * step + (thread_ >> 3 & 3)) * part_pitch;
  }

  TURNOUT_DEVICE float& block_scale(int block) const {
    return *ptx::shared_pointer<float>(ptx::shared_address(&storage_) +
                                       params_.shared.block_scales + block * 4);
  }

 private:
  static constexpr bool is_f16 = tile::same_type<Element, tile::f16>;
  static constexpr int part_pitch = tile::same_type<Element, tile::bf16> ? 16 : 32;
  static constexpr int piece_pitch = is_f16 ? 32 : 16;
  static constexpr DType type =
      is_f16 ? DType::float16
             : (tile::same_type<Element, tile::s8> ? DType::int8 : DType::float8_e4m3);
  static constexpr int batch = 5;  ///< Loads that a thread has in flight.

  TURNOUT_DEVICE tile::SharedAddress address() const {
    return ptx::shared_address(&storage_) + params_.shared.row;
  }

  static TURNOUT_DEVICE int pieces_of(const DecodeProduct& product) {
    return product.layout.blocks * (product.layout.block_inputs / piece_columns);
  }

  template <class T>
  TURNOUT_DEVICE T& at(int offset) const {
    return *ptx::shared_pointer<T>(address() + offset);
  }

  static TURNOUT_DEVICE bool is_incomplete(const tile::Quad& quad) {
    return max(max(quad.word[0], quad.word[1]), max(quad.word[2], quad.word[3])) == unwritten;
  }

  /// Copies a row that other blocks are writing, and fills the last block with zeros. The row is
  /// its own flag: a separate one would cost a fence and another trip to L2.
  TURNOUT_DEVICE void poll(const DecodeProduct& product, int row, int pieces) const {
    constexpr int piece_quads = is_f16 ? 2 : 1;
    const int present = product.inputs / piece_columns * piece_quads;
    const auto* from = static_cast<const tile::Quad*>(product.source.data) +
                       row * product.source.row_stride / piece_columns * piece_quads;
#pragma unroll 1
    for (int first = thread_; first < pieces * piece_quads; first += batch * decode_math_threads) {
      tile::Quad quads[batch] = {};
      bool wanted[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) wanted[i] = first + i * decode_math_threads < present;
      for (bool waits = true; waits;) {
#pragma unroll
        for (int i = 0; i < batch; ++i) {
          if (wanted[i]) quads[i] = ptx::load_relaxed(from + first + i * decode_math_threads);
        }
        waits = false;
#pragma unroll
        for (int i = 0; i < batch; ++i) waits |= wanted[i] = is_incomplete(quads[i]);
        if (waits) ptx::poll_again();
      }
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const int quad = first + i * decode_math_threads;
        if (quad < pieces * piece_quads)
          at<tile::Quad>(quad * (piece_pitch / piece_quads)) = quads[i];
      }
    }
  }

  TURNOUT_DEVICE Piece piece_at(int index, DType source) const {
    const auto quad = at<tile::Quad>(index * piece_pitch);
    if constexpr (is_f16) {
      return float_piece(quad, at<tile::Quad>(index * piece_pitch + 16));
    } else {
      return source == DType::bfloat16 ? widen_piece<tile::bf16>(quad)
                                       : widen_piece<tile::f16>(quad);
    }
  }

  TURNOUT_DEVICE float row_scale(const DecodeProduct& product, int expert, int pieces) const {
    const bool is_static = product.static_scales.present();
    const float given = is_static ? product.static_scales.at<float>(expert, 0) : 0.0F;
    if (is_static && type != DType::int8) return given;
    uint32_t magnitude = 0;
#pragma unroll 1
    for (int index = thread_; index < pieces; index += decode_math_threads) {
      magnitude = max(magnitude, magnitude_of(piece_at(index, product.source.dtype)));
    }
    magnitude = ptx::warp_max(magnitude);
    if (thread_ % tile::warp_threads == 0) storage_.magnitudes[thread_ / 32] = magnitude;
    sync_math_warps();
    constexpr int warps = decode_math_threads / tile::warp_threads;
    magnitude = ptx::warp_max(storage_.magnitudes[min(thread_ % 32, warps - 1)]);
    return is_static ? static_scale_for(magnitude, given) : scale_for(magnitude, type);
  }

  TURNOUT_DEVICE float narrow(const DecodeProduct& product, int expert, int pieces) const {
    if constexpr (is_f16) sync_math_warps();  // A piece came through two threads.
    const float scale = Policy::has_block_scales ? 1.0F : row_scale(product, expert, pieces);
    float inverse = 1.0F / scale;
#pragma unroll 1
    for (int index = thread_; index - thread_ % 32 < pieces; index += decode_math_threads) {
      const bool inside = index < pieces;
      const Piece piece = inside ? piece_at(index, product.source.dtype) : Piece{};
      if constexpr (Policy::has_block_scales) {
        constexpr int block_pieces = fp8_block_size / piece_columns;
        const float own = scale_for(block_magnitude(piece, thread_), type);
        if (inside && index % block_pieces == 0) block_scale(index / block_pieces) = own;
        inverse = 1.0F / own;
      }
      ptx::warp_sync();  // Two lanes' codes replace the first one's piece.
      // Padding stays zero even where the scale is not finite.
      if (index * piece_columns >= product.inputs) inverse = 0.0F;
      if (inside) store(index, scaled(piece, inverse));
    }
    return scale;
  }

  TURNOUT_DEVICE void store(int index, const Piece& piece) const {
    if constexpr (is_f16) {
      at<tile::Quad>(index * part_pitch) = narrow_piece<tile::f16>(piece);
    } else {
      at<uint64_t>(index / 2 * part_pitch + index % 2 * 8) = byte_codes(piece, type);
    }
  }

  const DecodeParams& params_;
  DecodeStorage& storage_;
  int thread_;
  int requested_ = -1;
};

}  // namespace turnout::cuda
