// Packs and unpacks GGUF's blocks. A CTA holds 256 inputs of one panel in shared memory, in both
// forms, and moves each field of bits from one to the other. A thread has one input.
#include "cuda/common/runtime.h"
#include "cuda/weights/gguf_places.h"
#include "cuda/weights/transfer.cuh"

namespace turnout::cuda {
namespace {

constexpr int cta_blocks = 2;
constexpr int block_inputs = block_spans * span_inputs;
constexpr int cta_inputs = cta_blocks * block_inputs;
constexpr int row_words = 69;  ///< Q8_0 takes 68. An odd number spreads the rows over the banks.

struct Params {
  TransferParams transfer;
  GgufBlock source;
};

/// Two bits of a number of `SubScales::six_bits`, from the start of the twelve bytes.
TURNOUT_DEVICE int six_bit_third(int kind, int group, int third) {
  if (group < 4) return (kind * 4 + group) * 8 + third * 2;
  return third < 2 ? (group + 4) * 8 + kind * 4 + third * 2 : (kind * 4 + group - 4) * 8 + 6;
}

template <bool Packing>
class FieldMover {
 public:
  TURNOUT_DEVICE explicit FieldMover(const Params& params)
      : params_(params.transfer),
        source_(params.source),
        layout_(params_.layout),
        thread_(static_cast<int>(threadIdx.x)),
        first_block_(static_cast<int>(blockIdx.x % runs()) * cta_blocks),
        panel_(static_cast<int>(blockIdx.x / runs() % layout_.panels)),
        expert_(blockIdx.x / runs() / layout_.panels),
        rows_(reinterpret_cast<uint32_t*>(ptx::shared_memory())),
        blocks_(rows_ + panel_rows * row_words) {}

  TURNOUT_DEVICE void run() const {
    const int words = panel_rows * row_words + cta_blocks * block_words();
    for (int i = thread_; i < words; i += cta_inputs) rows_[i] = 0;
    ptx::block_sync();
    Packing ? copy_rows() : copy_blocks();
    ptx::block_sync();
    if (first_block_ * block_inputs + thread_ < params_.up.spec.in_features) move_fields();
    ptx::block_sync();
    Packing ? copy_blocks() : copy_rows();
  }

 private:
  TURNOUT_DEVICE int runs() const { return ceil_div(layout_.blocks, cta_blocks); }
  TURNOUT_DEVICE int block_words() const { return layout_.block.bytes / 4; }

  TURNOUT_DEVICE PortableRow row(int index) const {
    return portable_row(params_, expert_, panel_ * panel_rows + index);
  }

  TURNOUT_DEVICE void copy_rows() const {
    const int bytes = cta_inputs / source_.inputs * source_.bytes;
    for (int index = thread_ / tile::warp_threads; index < panel_rows;
         index += cta_inputs / tile::warp_threads) {
      const PortableRow portable = row(index);
      auto* inside = reinterpret_cast<uint8_t*>(rows_ + index * row_words);
      for (int byte = thread_ % tile::warp_threads; byte < bytes; byte += tile::warp_threads) {
        uint8_t* outside =
            portable.at(portable.weight->codes, first_block_ / cta_blocks * bytes + byte);
        if (outside == nullptr) break;
        *(Packing ? inside + byte : outside) = *(Packing ? outside : inside + byte);
      }
    }
  }

  TURNOUT_DEVICE void copy_blocks() const {
    auto* outside = reinterpret_cast<uint32_t*>(params_.packed +
                                                layout_.block_at(expert_, panel_, first_block_));
    const int words = min(cta_blocks, layout_.blocks - first_block_) * block_words();
    for (int i = thread_; i < words; i += cta_inputs) {
      const bool is_scrambled =
          layout_.recoding == Recoding::scramble_fp4 && i % block_words() < nibble_code_bytes / 4;
      if constexpr (Packing) {
        outside[i] = is_scrambled ? scramble_fp4(blocks_[i]) : blocks_[i];
      } else {
        blocks_[i] = is_scrambled ? unscramble_fp4(outside[i]) : outside[i];
      }
    }
  }

  /// What the packed form adds to a row's scales.
  TURNOUT_DEVICE int scale_shift(int index) const {
    if (source_.scale != GgufScale::e8m0) return 0;
    const int64_t kept = layout_.kept_at(expert_, panel_ * panel_rows + index);
    return top_e8m0_scale - *reinterpret_cast<const int32_t*>(params_.packed + kept);
  }

  TURNOUT_DEVICE void move_fields() const {
    const int input = thread_ % source_.inputs;
    const auto bit_in = [&](const BitPlane& plane) {
      return plane.bits == 0 ? 0 : plane.byte_of(input) * 8 + plane.shift_of(input);
    };
    const BitPlanes& codes = source_.codes;
    const int low = bit_in(codes.low);
    const int high = bit_in(codes.high);
    const int start = thread_ / source_.inputs * source_.bytes * 8;
    const bool leads_group = input % source_.group == 0;
    uint32_t* const block = blocks_ + thread_ / block_inputs * block_words();
    for (int index = 0; index < panel_rows; ++index) {
      if (!row(index).exists()) continue;
      const GgufPlaces places(layout_.block, codes.bits(), index, thread_ % block_inputs);
      const auto move = [&](int packed, int portable, int bits, int added = 0) {
        uint32_t* const words = rows_ + index * row_words;
        const int to = Packing ? packed : start + portable;
        const uint32_t value = Packing ? field_at(words, start + portable, bits) + added
                                       : field_at(block, packed, bits) - added;
        atomicOr((Packing ? block : words) + to / 32, (value & ((1U << bits) - 1)) << to % 32);
      };
      move(places.code(), low, codes.low.bits, source_.code == GgufCode::int8 ? 128 : 0);
      if (codes.high.bits != 0) move(places.high_bits(), high, codes.high.bits);
      if (!leads_group) continue;
      move(places.scale(), source_.scale_offset * 8, places.scale_bits(), scale_shift(index));
      if (source_.has_minimums()) move(places.minimum(), source_.minimum_offset * 8, 16);
      const int subs = source_.subs.low.offset * 8;
      const int group = input / source_.group;
      if (source_.sub_scales == SubScales::int8) move(places.sub_byte(), subs + group * 8, 8);
      for (int i = 0; source_.sub_scales == SubScales::six_bits && i < 6; ++i) {
        move(places.sub_third(i / 3, i % 3), subs + six_bit_third(i / 3, group, i % 3), 2);
      }
    }
  }

  const TransferParams& params_;
  const GgufBlock& source_;
  const WeightLayout& layout_;
  int thread_;
  int first_block_;
  int panel_;
  int64_t expert_;
  uint32_t* rows_;
  uint32_t* blocks_;
};

template <bool Packing>
__global__ void __launch_bounds__(cta_inputs) move_fields(const __grid_constant__ Params params) {
  FieldMover<Packing>(params).run();
}

}  // namespace

void move_gguf_blocks(const TransferParams& params, bool packing, cudaStream_t stream) {
  const WeightLayout& layout = params.layout;
  const WeightSpec& spec = params.up.spec;
  launch(packing ? move_fields<true> : move_fields<false>,
         {.ctas = spec.experts * layout.panels * ceil_div(layout.blocks, cta_blocks),
          .threads = cta_inputs,
          .shared_bytes = panel_rows * row_words * 4 + cta_blocks * layout.block.bytes},
         Params{params, format_info(spec.format).gguf}, stream);
}

}  // namespace turnout::cuda
