// The rows of activations that the decode kernel multiplies, in shared memory and in the compute
// type: all tokens for the up GEMM, and one job's routes for the down GEMM.
#pragma once

#include "cuda/activations/narrow_inner.cuh"
#include "cuda/decode/params.h"
#include "cuda/formats/dequantizer.cuh"

namespace turnout::cuda {

TURNOUT_DEVICE void sync_math_warps() { ptx::bar_sync(1, decode_math_threads); }

/// A token's row is always the same column of the tensor cores' eight. Only the call's tokens get
/// room. The other columns read whatever they find, and their results are never stored.
///
/// For mma.sync each row is whole, and `pitch` from the next. For wgmma the tokens' 16-byte parts
/// lie together, and `pitch` from their next ones. It is an odd number of parts, which spreads both
/// over the banks.
template <class Policy>
class SharedRows {
 public:
  using Element = typename Policy::Element;

  TURNOUT_DEVICE SharedRows(const DecodeParams& params, DecodeStorage& storage, int warp)
      : params_(params),
        storage_(storage),
        warp_(warp),
        lane_(fresh_thread_index() % tile::warp_threads) {}

  /// The math warps from `first_staging_warp` on. The rows are there after `finish`.
  TURNOUT_DEVICE void stage_tokens() const {
    if constexpr (Element::bytes == 1) {
      stage(params_.gemms[0], false, {0}, 0, params_.first_staging_warp);
    } else {
      const DecodeGemm& up = params_.gemms[0];
      const int first_warp = params_.first_staging_warp;
#pragma unroll 1
      for (int item = warp_ - first_warp; item < params_.tokens * up.runs;
           item += decode_math_warps - first_warp) {
        const int token = up.by_runs.into(item);
        const int piece = (item - token * up.runs) * tile::warp_threads + lane_;
        const bool inside = piece * piece_columns < up.inputs;
        if (piece >= pieces_of(up)) continue;
        ptx::cp_async_16(place(token, piece),
                         &up.source.at<uint16_t>(token, 0) + (inside ? piece * piece_columns : 0),
                         inside ? 16 : 0);
      }
    }
  }

  /// All math warps. The down GEMM's rows are still being written by other CTAs.
  TURNOUT_DEVICE void stage_job(int gemm, int job) const {
    const bool is_inner = Element::bytes == 2 || params_.gemms[gemm].is_down;
    sync_math_warps();  // The last rows have been read.
    stage(params_.gemms[gemm], is_inner, storage_.job_slots[job], storage_.job_experts[job], 0);
    finish();
  }

  /// All math warps.
  TURNOUT_DEVICE void finish() const {
    ptx::cp_async_wait_all();
    if constexpr (!has_mma_sync<Policy>) ptx::fence_proxy_async();
    sync_math_warps();
  }

  TURNOUT_DEVICE Descriptor<Element> step(int index) const {
    const int pitch = params_.shared.pitch;
    return {
        tile::detail::descriptor_bits((place(0, 0) >> 4) + index * (pitch >> 3), pitch, 0, false)};
  }

  /// This lane's address for `StepPair::read`.
  TURNOUT_DEVICE tile::SharedAddress part(int step) const {
    return place(min(lane_ & 7, params_.tokens - 1), lane_ >> 3) + step * step_bytes;
  }

  /// These two are for the thread's two columns.
  TURNOUT_DEVICE tile::FloatPair block_scales(int group) const {
    return *ptx::shared_pointer<const tile::FloatPair>(block_scale_at(group, lane_ % 4 * 2));
  }

  TURNOUT_DEVICE tile::FloatPair row_scales(bool is_inner) const {
    if (!has_row_scales(is_inner)) return {1.0F, 1.0F};
    return {storage_.row_scales[lane_ % 4 * 2], storage_.row_scales[lane_ % 4 * 2 + 1]};
  }

 private:
  static constexpr bool is_f16 = tile::same_type<Element, tile::f16>;
  static constexpr DType type =
      is_f16 ? DType::float16
             : (tile::same_type<Element, tile::s8> ? DType::int8 : DType::float8_e4m3);
  static constexpr int piece_quads = has_wide_inner<Policy> ? 2 : 1;
  static constexpr int batch = 4 - piece_quads;  ///< The pieces that a thread has in flight.
  static constexpr bool in_groups = token_groups<Policy> > 1;

  /// One piece of a row for each lane.
  struct Run {
    int token;  ///< Past the last run, `max_decode_tokens` or more.
    int piece;
    tile::Quad quads[piece_quads];
  };

  static constexpr TURNOUT_DEVICE bool has_row_scales(bool is_inner) {
    return Element::bytes == 1 ? !Policy::has_block_scales : is_f16 && is_inner;
  }

  static TURNOUT_DEVICE int pieces_of(const DecodeGemm& gemm) {
    return gemm.layout.blocks * (gemm.layout.block_inputs / piece_columns);
  }

  TURNOUT_DEVICE tile::SharedAddress place(int token, int part) const {
    return ptx::shared_address(&storage_) + params_.shared.rows +
           (has_mma_sync<Policy> ? token * params_.shared.pitch + part * 16
                                 : part * params_.shared.pitch + token * 16);
  }

  TURNOUT_DEVICE tile::SharedAddress block_scale_at(int group, int token) const {
    return ptx::shared_address(&storage_) + params_.shared.block_scales +
           (group * max_decode_tokens + token) * 4;
  }

  /// A row's scale takes a first pass. If that was a single batch, its values are still at hand.
  TURNOUT_DEVICE void stage(const DecodeGemm& gemm, bool is_inner, Slots slots, int expert,
                            int first_warp) const {
    const uint32_t tokens =
        ptx::ballot(lane_ < params_.tokens && slots.of(lane_ & 7) != Slots::none);
    const int tokens_so_far = __popc(tokens << (31 - lane_));
    const int items = __popc(tokens) * gemm.runs;
    const int warps = decode_math_warps - first_warp;
    Run runs[batch] = {};
    float inverse = 1.0F;  // Of the scale of token `lane_ % 8`.
#pragma unroll 1
    for (int pass = has_row_scales(true) ? 0 : 1; pass < 2; ++pass) {
      const bool is_at_hand = has_row_scales(true) && pass == 1 && items <= batch * warps;
      uint32_t magnitude = 0;
#pragma unroll 1
      for (int first = warp_ - first_warp; first < items; first += batch * warps) {
        if (!is_at_hand) {
#pragma unroll
          for (int i = 0; i < batch; ++i) {
            const int row = gemm.by_runs.into(first + i * warps);
            runs[i] = {__popc(ptx::ballot(tokens_so_far <= row)),
                       (first + i * warps - row * gemm.runs) * tile::warp_threads + lane_,
                       {}};
          }
          fetch(runs, gemm, is_inner, slots);
        }
#pragma unroll
        for (const Run& run : runs) {
          if (run.token >= max_decode_tokens) break;
          if (pass == 1) {
            store(gemm, run, inverse);
          } else if constexpr (has_row_scales(true)) {
            const uint32_t largest = ptx::warp_max(magnitude_of(widen(gemm, run.quads)));
            if (lane_ == run.token) magnitude = max(magnitude, largest);
          }
        }
      }
      if (pass == 0) inverse = 1.0F / agree_on_scale(gemm, expert, magnitude);
    }
  }

  /// Pieces beyond a row's end stay zero. The up GEMM's rows are polled for their values
  /// themselves: a separate flag would cost a fence and another access to L2.
  TURNOUT_DEVICE void fetch(Run (&runs)[batch], const DecodeGemm& gemm, bool is_inner,
                            Slots slots) const {
    const auto* rows = static_cast<const tile::Quad*>(gemm.source.data);
    const int row_pieces = static_cast<int>(gemm.source.row_stride >> 3);
    const int quads = is_inner ? piece_quads : 1;
    int wanted[batch];  // Where the piece is, or -1.
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const Run& run = runs[i];
      const int row = is_inner && gemm.first_job != shared_job
                          ? run.token * params_.slots + slots.of(run.token & 7)
                          : run.token;
      const bool exists = run.token < max_decode_tokens && run.piece * piece_columns < gemm.inputs;
      wanted[i] = exists ? (row * row_pieces + run.piece) * quads : -1;
    }
    for (bool waits = true; waits;) {
#pragma unroll
      for (int i = 0; i < batch * piece_quads; ++i) {
        const int from = wanted[i / piece_quads];
        if (from >= 0 && i % piece_quads < quads)
          runs[i / piece_quads].quads[i % piece_quads] =
              ptx::load_relaxed(rows + from + i % piece_quads);
      }
      waits = false;
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        if (!is_inner || !is_incomplete(runs[i].quads)) wanted[i] = -1;
        waits |= wanted[i] >= 0;
      }
      if (waits) ptx::poll_again();
    }
  }

  static TURNOUT_DEVICE bool is_incomplete(const tile::Quad (&quads)[piece_quads]) {
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < 4 * piece_quads; ++i) largest = max(largest, quads[i / 4].word[i % 4]);
    return largest == unwritten;
  }

  static TURNOUT_DEVICE Piece widen(const DecodeGemm& gemm,
                                    const tile::Quad (&quads)[piece_quads]) {
    if (is_f16 || (in_groups && gemm.is_down)) return float_piece(quads[0], quads[piece_quads - 1]);
    return gemm.source.dtype == DType::bfloat16 ? widen_piece<tile::bf16>(quads[0])
                                                : widen_piece<tile::f16>(quads[0]);
  }

  /// All math warps. Lane t brings its warp's largest magnitude of token t, and gets the scale of
  /// token t % 8.
  TURNOUT_DEVICE float agree_on_scale(const DecodeGemm& gemm, int expert,
                                      uint32_t magnitude) const {
    const bool is_static = gemm.static_scales.present();
    const float given = is_static ? gemm.static_scales.at<float>(expert, 0) : 0.0F;
    if (lane_ < max_decode_tokens) storage_.magnitudes[warp_][lane_] = magnitude;
    sync_math_warps();
    magnitude = 0;
#pragma unroll
    for (int warp = 0; warp < decode_math_warps; ++warp) {
      magnitude = max(magnitude, storage_.magnitudes[warp][lane_ & 7]);
    }
    const float fixed = type == DType::int8 ? static_scale_for(magnitude, given) : given;
    const float dynamic = is_f16 ? inner_scale(magnitude) : scale_for(magnitude, type);
    const float scale = is_static ? fixed : dynamic;
    if (warp_ == 0 && lane_ < max_decode_tokens) storage_.row_scales[lane_] = scale;
    return scale;
  }

  /// A whole warp.
  TURNOUT_DEVICE void store(const DecodeGemm& gemm, const Run& run, float inverses) const {
    const auto& [token, index, quads] = run;
    const bool inside = index < pieces_of(gemm);
    if constexpr (tile::same_type<Element, tile::bf16>) {
      if (inside) *ptx::shared_pointer<tile::Quad>(place(token, index)) = quads[0];
    } else {
      Piece piece = widen(gemm, quads);
      if constexpr (is_f16)
        piece = kept_values(narrow_piece<tile::f16>(scaled(piece, inner_gain)), piece);
      float inverse = 0.0F;
      if constexpr (Policy::has_block_scales) {
        constexpr int block_pieces = (in_groups ? int8_group_size : fp8_block_size) / piece_columns;
        const float scale =
            in_groups ? group_scale(piece, lane_) : scale_for(block_magnitude(piece, lane_), type);
        if (inside && index % block_pieces == 0) {
          *ptx::shared_pointer<float>(block_scale_at(index / block_pieces, token)) = scale;
        }
        inverse = 1.0F / scale;
      } else {
        inverse = ptx::shuffle(inverses, token);
      }
      // Padding stays zero even where the scale is not finite.
      const Piece narrow = scaled(piece, index * piece_columns < gemm.inputs ? inverse : 0.0F);
      if (!inside) return;
      if constexpr (is_f16) {
        *ptx::shared_pointer<tile::Quad>(place(token, index)) = narrow_piece<tile::f16>(narrow);
      } else {
        *ptx::shared_pointer<uint64_t>(place(token, index / 2) + index % 2 * 8) =
            byte_codes(narrow, type, in_groups);
      }
    }
  }

  const DecodeParams& params_;
  DecodeStorage& storage_;
  int warp_;
  int lane_;
};

}  // namespace turnout::cuda
