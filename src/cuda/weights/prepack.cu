// One kernel both packs and unpacks, so each position is computed in one place. A CTA moves one
// block of one panel.
#include "cuda/weights/prepack.h"

#include "core/activation_scale.h"
#include "cuda/common/matrix.h"
#include "cuda/common/runtime.h"
#include "cuda/weights/panel_tile.h"
#include "cuda/weights/transfer.cuh"

namespace turnout::cuda {
namespace {

using Params = TransferParams;

template <bool Packing>
class BlockMover {
 public:
  TURNOUT_DEVICE explicit BlockMover(const Params& params)
      : params_(params),
        layout_(params.layout),
        format_(params.up.spec.format),
        thread_(static_cast<int>(threadIdx.x)),
        index_(static_cast<int>(blockIdx.x % layout_.blocks)),
        panel_(static_cast<int>(blockIdx.x / layout_.blocks % layout_.panels)),
        expert_(blockIdx.x / layout_.blocks / layout_.panels),
        block_(params.packed + layout_.block_at(expert_, panel_, index_)) {}

  TURNOUT_DEVICE void run() const {
    if (layout_.order == Order::tile) {
      for (int i = thread_; i < panel_rows * 8; i += tile::warpgroup_threads)
        move_piece(i / 8, i % 8);
    } else {
      for (int span = 0; span < block_spans; ++span) move_span(span);
    }
    if (format_ == Format::fp8_block) return move_block_scales();
    for (int i = thread_; i < layout_.block.groups * panel_rows; i += tile::warpgroup_threads) {
      move_group(i / panel_rows, i % panel_rows / 2, i % 2);
    }
  }

 private:
  TURNOUT_DEVICE PortableRow row(int panel_row) const {
    return portable_row(params_, expert_, panel_ * panel_rows + panel_row);
  }

  /// Moves a value that the packed form holds with `offset` added. Padding packs as zero.
  template <class T>
  static TURNOUT_DEVICE void move(uint8_t* packed, uint8_t* portable, int offset = 0) {
    auto* inside = reinterpret_cast<T*>(packed);
    auto* outside = reinterpret_cast<T*>(portable);
    if constexpr (Packing) {
      *inside = outside != nullptr ? static_cast<T>(*outside + offset) : T{};
    } else if (outside != nullptr) {
      *outside = static_cast<T>(*inside - offset);
    }
  }

  static TURNOUT_DEVICE void move_element(uint8_t* packed, uint8_t* portable, int bytes) {
    if (bytes == 1) move<uint8_t>(packed, portable);
    if (bytes == 2) move<uint16_t>(packed, portable);
    if (bytes == 4) move<uint32_t>(packed, portable);
  }

  TURNOUT_DEVICE void move_piece(int panel_row, int piece) const {
    const PortableRow source = row(panel_row);
    const TensorView& codes = source.weight->codes;
    const int bytes = element_bytes(codes.dtype);
    const int first = index_ * layout_.block_inputs + piece * 16 / bytes;
    uint8_t* packed = block_ + PanelTile<void>::offset(panel_row, piece * 16);
    uint8_t* start = source.at(codes, first);
    if (codes.strides[2] == 1 && source.at(codes, first + 16 / bytes - 1) != nullptr &&
        reinterpret_cast<uintptr_t>(start) % 16 == 0) {
      *reinterpret_cast<tile::Quad*>(Packing ? packed : start) =
          *reinterpret_cast<const tile::Quad*>(Packing ? start : packed);
      return;
    }
    for (int byte = 0; byte < 16; byte += bytes) {
      move_element(packed + byte, source.at(codes, first + byte / bytes), bytes);
    }
  }

  /// The dequantizer of INT8 wants unsigned codes and zero points.
  TURNOUT_DEVICE int code_offset() const { return format_ == Format::int8 ? 128 : 0; }

  TURNOUT_DEVICE uint32_t recode(uint32_t word) const {
    switch (layout_.recoding) {
      case Recoding::scramble_fp4: return Packing ? scramble_fp4(word) : unscramble_fp4(word);
      case Recoding::sign_code: return Packing ? sign_code(word) : undo_sign_code(word);
      default: return word;
    }
  }

  TURNOUT_DEVICE void move_span(int span) const {
    const int count = span_words(layout_.order);
    for (int at = 0; at < count; ++at) {
      auto& stored =
          *reinterpret_cast<uint32_t*>(block_ + code_word_at(thread_, span * count + at));
      uint32_t word = Packing ? 0 : recode(stored);
      const int word_pairs = span_code_pairs / count;
      for (int i = at * word_pairs; i < (at + 1) * word_pairs; ++i) {
        move_pair(word, code_pair(layout_.order, thread_, i), span);
      }
      if constexpr (Packing) stored = recode(word);
    }
  }

  TURNOUT_DEVICE void move_pair(uint32_t& word, const CodePair& pair, int span) const {
    const PortableRow source = row(pair_row(thread_ / 4, pair.half));
    const TensorView& codes = source.weight->codes;
    const int input = index_ * layout_.block_inputs + span * span_inputs + pair.input;
    if (layout_.order == Order::bytes_to_16) {
      for (int odd = 0; odd < 2; ++odd) {
        const int shift = odd == 0 ? pair.even_shift : pair.odd_shift;
        auto code = static_cast<uint8_t>(word >> shift);
        move<uint8_t>(&code, source.at(codes, input + odd), code_offset());
        word |= uint32_t{code} << shift;
      }
    } else {
      auto both =
          static_cast<uint8_t>((word >> pair.even_shift & 15) | word >> pair.odd_shift << 4);
      move<uint8_t>(&both, source.at(codes, input / 2));
      word |= (both & 15U) << pair.even_shift | (both >> 4 & 15U) << pair.odd_shift;
    }
  }

  /// A panel's rows of one projection all lie in one block of 128.
  TURNOUT_DEVICE void move_block_scales() const {
    if (thread_ >= 2) return;
    const PortableRow source = row(pair_row(0, thread_));
    const TensorView& scales = source.weight->scales;
    auto* packed = reinterpret_cast<float*>(block_ + layout_.block.scale_offset) + thread_;
    const int first_channel = row(0).channel;
    uint8_t* portable = source.element(scales, first_channel / fp8_block_size, index_);
    if constexpr (Packing) {
      *packed = load_float(portable, scales.dtype, 0);
    } else {
      store_float(portable, scales.dtype, 0, *packed);
    }
  }

  TURNOUT_DEVICE void move_group(int group, int pair, int half) const {
    const BlockLayout& block = layout_.block;
    const PortableRow source = row(pair_row(pair, half));
    const int column = block.scale_offset != 0 ? index_ * block.groups + group : 0;
    if (block.zero_offset != 0) {
      move<uint8_t>(block_ + block.zero_at(group, pair) + half,
                    source.at(source.weight->zeros, column), code_offset());
    }
    if (block.scale_offset == 0) return;
    const int bytes = block.scale_pair_bytes / 2;
    uint8_t* packed = block_ + block.scale_at(group, pair) + half * bytes;
    uint8_t* portable = source.at(source.weight->scales, column);
    if (format_ == Format::mxfp4) {
      const int64_t kept = layout_.kept_at(expert_, panel_ * panel_rows + pair_row(pair, half));
      const int largest = *reinterpret_cast<const int32_t*>(params_.packed + kept);
      move<uint8_t>(packed, portable, top_e8m0_scale - largest);
    } else {
      move_element(packed, portable, bytes);
    }
  }

  const Params& params_;
  const WeightLayout& layout_;
  Format format_;
  int thread_;
  int index_;
  int panel_;
  int64_t expert_;
  uint8_t* block_;
};

template <bool Packing>
__global__ void __launch_bounds__(tile::warpgroup_threads)
    move_blocks(const __grid_constant__ Params params) {
  BlockMover<Packing>(params).run();
}

TURNOUT_DEVICE void pack_factor(float& factor, uint32_t& kept, const PortableRow& source) {
  const WeightView& weight = *source.weight;
  const FormatInfo format = format_info(weight.spec.format);
  if (format.scale == ScaleKind::e8m0) {
    for (int group = 0; group < weight.scales.shape[2]; ++group) {
      kept = max(kept, uint32_t{*source.at(weight.scales, group)});
    }
    factor = e8m0_to_float(static_cast<uint8_t>(kept)) * 0.5F;
  } else if (format.has_global_scale) {
    const TensorView& global = weight.global_scales;
    kept = static_cast<const uint32_t*>(global.data)[source.expert * global.strides[0]];
    factor = __uint_as_float(kept) * e4m3_scale_headroom;
  } else {
    factor = load_float(source.at(weight.scales, 0), weight.scales.dtype, 0);
  }
}

TURNOUT_DEVICE void unpack_factor(float factor, uint32_t kept, const PortableRow& target) {
  const WeightView& weight = *target.weight;
  const FormatInfo format = format_info(weight.spec.format);
  if (format.has_global_scale) {
    const TensorView& global = weight.global_scales;
    static_cast<uint32_t*>(global.data)[target.expert * global.strides[0]] = kept;
  } else if (format.scale != ScaleKind::e8m0) {
    store_float(target.at(weight.scales, 0), weight.scales.dtype, 0, factor);
  }
}

/// A CTA has one panel, and a thread one row.
template <bool Packing>
__global__ void __launch_bounds__(panel_rows) move_factors(const __grid_constant__ Params params) {
  const WeightLayout& layout = params.layout;
  const int64_t expert = blockIdx.x / layout.panels;
  const int row = static_cast<int>(blockIdx.x % layout.panels * panel_rows + threadIdx.x);
  const PortableRow portable = portable_row(params, expert, row);
  float& factor = *reinterpret_cast<float*>(params.packed + layout.factor_at(expert, row));
  uint32_t& kept = *reinterpret_cast<uint32_t*>(params.packed + layout.kept_at(expert, row));
  if constexpr (Packing) {
    float new_factor = 0.0F;
    uint32_t new_kept = 0;
    if (portable.exists()) pack_factor(new_factor, new_kept, portable);
    factor = new_factor;
    kept = new_kept;
  } else if (portable.exists()) {
    unpack_factor(factor, kept, portable);
  }
}

/// Shows the scales that lie among the codes of GGUF's MXFP4 as a tensor.
Params with_scale_tensors(Params params) {
  for (WeightView* weight : {&params.up, &params.gate}) {
    const GgufBlock block = format_info(weight->spec.format).gguf;
    if (!block.present()) continue;
    weight->spec = in_own_format(weight->spec);
    weight->scales = weight->codes;
    weight->scales.shape[2] /= block.bytes;
    weight->scales.strides[2] *= block.bytes;
  }
  return params;
}

template <bool Packing>
void move_weight(const PackedWeight& packed, const WeightView& weight, const WeightView* gate,
                 cudaStream_t stream) {
  const Params params = {weight, gate != nullptr ? *gate : WeightView{}, weight_layout(packed),
                         static_cast<uint8_t*>(packed.data), packed.gated};
  const int64_t panels = packed.spec.experts * params.layout.panels;
  if (params.layout.factor_offset != 0) {
    launch(move_factors<Packing>, {.ctas = panels, .threads = panel_rows},
           with_scale_tensors(params), stream);
  }
  if (format_info(weight.spec.format).is_gguf()) return move_gguf_blocks(params, Packing, stream);
  launch(move_blocks<Packing>,
         {.ctas = panels * params.layout.blocks, .threads = tile::warpgroup_threads}, params,
         stream);
}

}  // namespace

void prepack(const PackedWeight& packed, const WeightView& weight, const WeightView* gate,
             cudaStream_t stream) {
  move_weight<true>(packed, weight, gate, stream);
}

void unpack(const WeightView& weight, const WeightView* gate, const PackedWeight& packed,
            cudaStream_t stream) {
  move_weight<false>(packed, weight, gate, stream);
}

}  // namespace turnout::cuda
