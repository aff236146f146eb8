// How the decode kernel's operands reach shared memory: weights by TMA, and one row at a time.
#pragma once

#include "cuda/activations/piece.cuh"
#include "cuda/decode/scheduler.cuh"
#include "cuda/weights/strided.cuh"

namespace turnout::cuda {

/// How many warpgroups have a panel in the round that starts at `panel`.
TURNOUT_DEVICE int round_size(const Job& job, int panel, int panels) {
  int size = 0;
#pragma unroll
  for (int i = 0; i < decode_warpgroups; ++i) size += panel + i * job.panel_step < panels ? 1 : 0;
  return size;
}

/// Fills the pipeline through which a CTA's weights flow, from its first up panel to its last down
/// panel. A stage is a chunk of consecutive blocks of one panel. The math warpgroups take a round
/// of panels, one each, and stages go to them in turn, so a lone busy warpgroup has the whole
/// pipeline. Each has its own `full` barrier for a stage, since it does not see the phases that the
/// others wait for. The threads that read a stage arrive on its `empty` barrier, for which the
/// loader waits.
template <class Policy>
class WeightLoader {
 public:
  TURNOUT_DEVICE WeightLoader(const DecodeParams& params, DecodeStorage& storage)
      : params_(params), storage_(storage) {}

  /// A whole warp.
  TURNOUT_DEVICE void load(const Job& job) {
    const DecodeGemm& gemm = params_.gemms[job.gemm];
    const WeightLayout layout = gemm.layout;
    const int64_t panel_step_bytes = layout.block_at(0, job.panel_step, 0);
#pragma unroll 1
    for (int panel = job.first_panel; panel < layout.panels;
         panel += decode_warpgroups * job.panel_step) {
      const int size = round_size(job, panel, layout.panels);
      const uint8_t* chunk = gemm.data + layout.block_at(job.expert, panel, 0);
      const uint8_t* factors = gemm.data + layout.factor_at(job.expert, panel * panel_rows);
#pragma unroll 1
      for (int block = 0; block < layout.blocks; block += Policy::chunk_blocks) {
        const int bytes = min(Policy::chunk_blocks, layout.blocks - block) * layout.block.bytes;
        const bool with_factors = Policy::has_factors && block == 0 && layout.factor_offset != 0;
#pragma unroll 1
        for (int warpgroup = 0; warpgroup < size; ++warpgroup) {
          const auto copy = [&](tile::SharedAddress to, tile::SharedAddress full) TURNOUT_INLINED {
            if constexpr (Policy::is_strided) {
              copy_strided_block<Policy>(to, &params_.weight_maps[job.gemm * 2], layout.gate,
                                         job.expert, panel + warpgroup * job.panel_step, block,
                                         full, params_.eviction);
            } else {
              ptx::tma_load_bulk(to, chunk + warpgroup * panel_step_bytes, bytes, full,
                                 params_.eviction);
            }
            if (with_factors) {
              ptx::tma_load_bulk(to + params_.shared.factor_offset,
                                 factors + warpgroup * job.panel_step * factor_bytes, factor_bytes,
                                 full, params_.eviction);
            }
          };
          fill_stage(warpgroup, bytes + (with_factors ? factor_bytes : 0), copy);
        }
        chunk += bytes;
      }
    }
  }

 private:
  static constexpr int factor_bytes = panel_rows * 4;

  /// `copy(stage, barrier)` starts the copies of `bytes` bytes.
  template <class Copy>
  TURNOUT_DEVICE void fill_stage(int warpgroup, int bytes, const Copy& copy) {
    const tile::SharedAddress full = ptx::shared_address(&storage_.full[warpgroup][stage_]);
    const tile::SharedAddress to =
        ptx::shared_address(&storage_) + params_.shared.pipeline.at(stage_);
    if (laps_ > 0) ptx::mbarrier_wait(ptx::shared_address(&storage_.empty[stage_]), ~laps_ & 1);
    if (ptx::elect_one()) {
      ptx::mbarrier_arrive_expect(full, bytes);
      copy(to, full);
    }
    if (++stage_ == params_.shared.stages) {
      stage_ = 0;
      ++laps_;
    }
  }

  const DecodeParams& params_;
  DecodeStorage& storage_;
  int stage_ = 0;
  uint32_t laps_ = 0;
};

/// A math warp's place in the pipeline.
class WeightReader {
 public:
  TURNOUT_DEVICE WeightReader(const DecodeParams& params, DecodeStorage& storage, int warpgroup)
      : shared_(params.shared), storage_(storage), warpgroup_(warpgroup) {}

  /// Every warpgroup, also one that has no panel in the round.
  TURNOUT_DEVICE void begin_round(int size, int chunks) {
    step_ = size;
    stage_ = wrapped(next_round_ + warpgroup_);
    next_round_ = static_cast<int>(static_cast<unsigned>(next_round_ + size * chunks) %
                                   static_cast<unsigned>(shared_.stages));
  }

  TURNOUT_DEVICE tile::SharedAddress wait_for_chunk() const {
    ptx::mbarrier_wait(ptx::shared_address(&storage_.full[warpgroup_][stage_]),
                       parities_ >> stage_ & 1);
    return ptx::shared_address(&storage_) + shared_.pipeline.at(stage_);
  }

  TURNOUT_DEVICE void release_chunk() {
    ptx::mbarrier_arrive(ptx::shared_address(&storage_.empty[stage_]));
    parities_ ^= 1U << stage_;
    stage_ = wrapped(stage_ + step_);
  }

 private:
  TURNOUT_DEVICE int wrapped(int stage) const {
    return stage < shared_.stages ? stage : stage - shared_.stages;
  }

  const DecodeShared& shared_;
  DecodeStorage& storage_;
  int warpgroup_;
  int stage_ = 0;
  int step_ = 0;
  int next_round_ = 0;
  uint32_t parities_ = 0;
};

TURNOUT_DEVICE void sync_math_warps() { ptx::bar_sync(1, decode_math_threads); }

/// The one row of activations that a job multiplies, in shared memory and in the compute type.
///
/// The tensor cores take at least eight columns, whose 16-byte parts lie one after the other. Only
/// the first column is used, so a descriptor that steps along K by one part reads a plain row; the
/// other columns are whatever follows. A row that is narrowed stays where it arrived, in every
/// second part.
template <class Policy>
class SharedRow {
 public:
  using Element = typename Policy::Element;

  TURNOUT_DEVICE SharedRow(const DecodeParams& params, DecodeStorage& storage)
      : params_(params), storage_(storage), thread_(static_cast<int>(threadIdx.x)) {}

  /// All math warps. Starts to copy a token. A load that is issued after the weights' waits for
  /// microseconds behind them, so the first job's token is guessed before the routing is known.
  TURNOUT_DEVICE void request(int token) {
    const DecodeGemm& up = params_.gemms[0];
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
    const DecodeGemm& gemm = params_.gemms[job.gemm];
    const int pieces = pieces_of(gemm);
    if (job.gemm == 1 || job.route / params_.top_k != requested_) {
      ptx::cp_async_wait_all();
      sync_math_warps();  // Every warp has finished with the previous row.
      job.gemm == 0 ? request(job.route / params_.top_k) : poll(gemm, job.route, pieces);
    }
    ptx::cp_async_wait_all();
    requested_ = -1;
    const bool narrows = Element::bytes == 1 || (is_f16 && job.gemm == 1);
    const float scale = narrows ? narrow(gemm, job.expert, pieces) : 1.0F;
    ptx::fence_proxy_async();
    sync_math_warps();
    return scale;
  }

  TURNOUT_DEVICE Descriptor<Element> step(int index) const {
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

  static TURNOUT_DEVICE int pieces_of(const DecodeGemm& gemm) {
    return gemm.layout.blocks * (gemm.layout.block_inputs / piece_columns);
  }

  template <class T>
  TURNOUT_DEVICE T& at(int offset) const {
    return *ptx::shared_pointer<T>(address() + offset);
  }

  static TURNOUT_DEVICE bool is_incomplete(const tile::Quad& quad) {
    return max(max(quad.word[0], quad.word[1]), max(quad.word[2], quad.word[3])) == unwritten;
  }

  /// Copies a row that other CTAs are still writing, and pads it with zeros to a whole block. It
  /// polls the values themselves: a separate flag would cost a fence and another access to L2.
  TURNOUT_DEVICE void poll(const DecodeGemm& gemm, int row, int pieces) const {
    constexpr int piece_quads = is_f16 ? 2 : 1;
    const int present = gemm.inputs / piece_columns * piece_quads;
    const auto* from = static_cast<const tile::Quad*>(gemm.source.data) +
                       row * gemm.source.row_stride / piece_columns * piece_quads;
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

  TURNOUT_DEVICE float row_scale(const DecodeGemm& gemm, int expert, int pieces) const {
    const bool is_static = gemm.static_scales.present();
    const float given = is_static ? gemm.static_scales.at<float>(expert, 0) : 0.0F;
    if (is_static && type != DType::int8) return given;
    uint32_t magnitude = 0;
#pragma unroll 1
    for (int index = thread_; index < pieces; index += decode_math_threads) {
      magnitude = max(magnitude, magnitude_of(piece_at(index, gemm.source.dtype)));
    }
    magnitude = ptx::warp_max(magnitude);
    if (thread_ % tile::warp_threads == 0) storage_.magnitudes[thread_ / 32] = magnitude;
    sync_math_warps();
    constexpr int warps = decode_math_threads / tile::warp_threads;
    magnitude = ptx::warp_max(storage_.magnitudes[min(thread_ % 32, warps - 1)]);
    return is_static ? static_scale_for(magnitude, given) : scale_for(magnitude, type);
  }

  TURNOUT_DEVICE float narrow(const DecodeGemm& gemm, int expert, int pieces) const {
    if constexpr (is_f16) sync_math_warps();  // Two threads copied each FP32 piece.
    const float scale = Policy::has_block_scales ? 1.0F : row_scale(gemm, expert, pieces);
    float inverse = 1.0F / scale;
#pragma unroll 1
    for (int index = thread_; index - thread_ % 32 < pieces; index += decode_math_threads) {
      const bool inside = index < pieces;
      const Piece piece = inside ? piece_at(index, gemm.source.dtype) : Piece{};
      if constexpr (Policy::has_block_scales) {
        constexpr int block_pieces = fp8_block_size / piece_columns;
        const float own = scale_for(block_magnitude(piece, thread_), type);
        if (inside && index % block_pieces == 0) block_scale(index / block_pieces) = own;
        inverse = 1.0F / own;
      }
      // Two lanes' codes overwrite the first one's piece, so both must have read.
      ptx::warp_sync();
      // Padding stays zero even where the scale is not finite.
      if (index * piece_columns >= gemm.inputs) inverse = 0.0F;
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
