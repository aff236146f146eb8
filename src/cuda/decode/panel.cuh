// A warpgroup's product of one panel and the row. Sums take the same steps as in gemm/mainloop.cuh
// and gemm/epilogue.cuh, so a token has the same bits whichever kernel serves it.
#pragma once

#include <type_traits>

#include "cuda/activations/activate.cuh"
#include "cuda/decode/row.cuh"
#include "cuda/decode/stream.cuh"
#include "cuda/formats/warp_steps.cuh"
#include "turnout/tile/register_tile.h"

namespace turnout::cuda {

template <class Policy>
class PanelProduct {
 public:
  TURNOUT_DEVICE PanelProduct(const DecodeParams& params, const SharedRow<Policy>& row,
                              const Job& job, int panel)
      : params_(params),
        product_(params.products[job.product]),
        row_(row),
        thread_(static_cast<int>(threadIdx.x % tile::warpgroup_threads)),
        first_row_(panel * panel_rows + pair_row(thread_ / 4, 0)) {
    if (!product_.bias.present() && !product_.gate_bias.present()) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowOrigin origin = row_origin(first_row_ + half * 8, product_.gated);
      const Matrix& bias = origin.is_gate ? product_.gate_bias : product_.bias;
      if (bias.present() && origin.channel < product_.channels) {
        bias_[half] = bias.real(job.expert, origin.channel);
      }
    }
  }

  TURNOUT_DEVICE void multiply(WeightReader& reader) {
    constexpr int count = Policy::chunk_blocks;
    const int blocks = product_.layout.blocks;
    int block = 0;
#pragma unroll 1
    for (; block + count <= blocks; block += count) multiply_chunk<count>(reader, block);
    if constexpr (count > 1) {
#pragma unroll 1
      for (; block < blocks; block += count) multiply_chunk<1>(reader, block);
    }
    if constexpr (Policy::is_transposed) {
      if (product_.layout.gate == GatePlace::alternating) {
        pair_alternating_rows(totals_.value[0], totals_.value[2], thread_ % tile::warp_threads);
      }
    }
  }

  TURNOUT_DEVICE void store(const Job& job, float row_scale, float route_weight) const {
    const float scale = product_.weight_first ? row_scale * route_weight : row_scale;
    float values[4] = {};  // Only the first of each pair belongs to the row.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto sum = static_cast<float>(totals_.value[half * 2]);
      values[half * 2] = fmaf(sum * factor_[half], scale, bias_[half]);
    }
    if (product_.gated) {
      activate_gated(values, params_.activation);
    } else if (job.product == 0) {
      apply_function<1>(values, params_.activation);
    } else if (product_.weight_last) {
      values[0] *= route_weight;
      values[2] *= route_weight;
    }
    const int channel = row_origin(first_row_, product_.gated).channel;
    store_channel(job.route, channel, values[0]);
    if (!product_.gated) store_channel(job.route, channel + 8, values[2]);
  }

 private:
  using Element = typename Policy::Element;
  using Block = typename Policy::Block;
  using Sum = typename Element::Sum;
  using Operand =
      std::conditional_t<Policy::in_registers, tile::Fragment<Element>, tile::Descriptor<Element>>;
  static constexpr int width = 8;
  static constexpr int steps = Policy::slabs * tile::slab_steps;

  template <int Count>
  TURNOUT_DEVICE void multiply_chunk(WeightReader& reader, int first_block) {
    const tile::SharedAddress stage = reader.wait_for_chunk();
    if (Policy::has_factors && first_block == 0 && product_.layout.factor_offset != 0) {
      const auto* factors = ptx::shared_pointer<const float>(stage + params_.shared.factor_offset);
      factor_[0] = factors[first_row_ % panel_rows];
      factor_[1] = factors[first_row_ % panel_rows + 8];
    }
    const int last_offset = (Count - 1) * product_.layout.block.bytes;
    const Block blocks[2] = {Block(stage, product_.groups, thread_),
                             Block(stage + last_offset, product_.groups, thread_)};
    if constexpr (multiplies_by_warp<Policy>) {
      add_by_warp<Count>(blocks, first_block);
    } else if constexpr (Policy::promote_steps == 0) {
      add_in_place<Count>(blocks, first_block);
    } else {
      add_promoted<Count>(blocks, first_block);
    }
    reader.release_chunk();
  }

  static TURNOUT_DEVICE void unpack(Operand (&batch)[steps], const Block& block) {
#pragma unroll
    for (int step = 0; step < steps; ++step) batch[step] = block.operand(step);
    if constexpr (Policy::in_registers) {
#pragma unroll
      for (Operand& operand : batch) tile::pin(operand);
    }
  }

  template <int Count>
  TURNOUT_DEVICE void add_by_warp(const Block (&blocks)[2], int first_block) {
#pragma unroll
    for (int step = 0; step < Count * steps; step += 2) {
      StepPair<Element, width> pair;
      pair.read(blocks[step / steps], step % steps, row_.part(first_block * steps + step));
      pair.add_to(totals_);
    }
  }

  template <int Count>
  TURNOUT_DEVICE void add_in_place(const Block (&blocks)[2], int first_block) {
    static_assert(!Policy::in_registers);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < Count * steps; ++step) {
      tile::warpgroup::multiply<width>(totals_, blocks[step / steps].operand(step % steps),
                                       row_.step(first_block * steps + step),
                                       step > 0 || first_block > 0);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    tile::pin<width>(totals_);
  }

  /// Sums this narrow take few registers, so all of a chunk's groups are in flight together.
  template <int Count>
  TURNOUT_DEVICE void add_promoted(const Block (&blocks)[2], int first_block) {
    constexpr int groups = steps / Policy::promote_steps;
    tile::SumTile<Sum, width> partials[Count * groups] = {};
    Operand operands[Count][steps];
#pragma unroll
    for (auto& partial : partials) tile::pin<width>(partial);
#pragma unroll
    for (int block = 0; block < Count; ++block) {
      unpack(operands[block], blocks[block]);
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < steps; ++step) {
        tile::warpgroup::multiply<width>(
            partials[block * groups + step / Policy::promote_steps], operands[block][step],
            row_.step((first_block + block) * steps + step), step % Policy::promote_steps > 0);
      }
      ptx::wgmma_commit();
    }
    tile::FloatPair scales[Count * groups];
#pragma unroll
    for (int i = 0; i < Count * groups; ++i) {
      scales[i] = blocks[i / groups].scale(i % groups * Policy::promote_steps);
      if constexpr (Policy::has_block_scales) {
        const float column = row_.block_scale(first_block + i / groups);
        scales[i] = {scales[i].low * column, scales[i].high * column};
      }
    }
    ptx::wgmma_wait<0>();
#pragma unroll
    for (int i = 0; i < Count * groups; ++i) {
      tile::pin<width>(partials[i]);
      float(&sums)[4] = totals_.value;
      sums[0] = fmaf(static_cast<float>(partials[i].value[0]), scales[i].low, sums[0]);
      sums[2] = fmaf(static_cast<float>(partials[i].value[2]), scales[i].high, sums[2]);
    }
  }

  /// Rows are written in whole words, and as far as their readers wait: to the end of a piece.
  TURNOUT_DEVICE void store_channel(int route, int channel, float value) const {
    const Matrix& out = product_.out;
    if (channel >= product_.channels) value = 0.0F;
    const float next = ptx::shuffle(value, thread_ + 4);
    if (channel >= round_up(product_.channels, piece_columns)) return;
    auto* words = static_cast<uint32_t*>(out.data);
    const int index = route * static_cast<int>(out.row_stride) + channel;
    if (tile::same_type<Element, tile::f16> && out.dtype == DType::float32) {
      if (thread_ % 4 == 0) {
        ptx::store_relaxed(words + index, min(__float_as_uint(value), unwritten - 1));
      }
    } else if (thread_ % 8 == 0) {
      ptx::store_relaxed(words + index / 2, out.dtype == DType::bfloat16
                                                ? ptx::narrow_pair<tile::bf16>(value, next)
                                                : ptx::narrow_pair<tile::f16>(value, next));
    }
  }

  const DecodeParams& params_;
  const DecodeProduct& product_;
  const SharedRow<Policy>& row_;
  int thread_;
  int first_row_;  ///< Of this thread's two.
  float factor_[2] = {Policy::fixed_factor, Policy::fixed_factor};
  float bias_[2] = {};
  tile::SumTile<std::conditional_t<Policy::promote_steps == 0, Sum, float>, width> totals_ = {};
};

}  // namespace turnout::cuda
