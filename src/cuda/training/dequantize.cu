// A backward pass multiplies by a weight's transpose. Its scales then vary along the sum, which no
// GEMM of ours allows, so a part at a time is expanded into a packed 16-bit weight. The forward
// GEMM's own dequantizers do that.
#include "cuda/activations/input.h"
#include "cuda/common/runtime.h"
#include "cuda/formats/bytes.cuh"
#include "cuda/formats/choose.h"
#include "cuda/formats/fp4.cuh"
#include "cuda/formats/gguf.cuh"
#include "cuda/formats/int4.cuh"
#include "cuda/formats/int4_to_8.cuh"
#include "cuda/formats/passthrough.cuh"
#include "cuda/formats/strided.cuh"
#include "cuda/training/kernels.h"

namespace turnout::cuda {
namespace {

constexpr int threads = 128;  // The warpgroup for which a block is packed.
using TargetTile = PanelTile<tile::bf16>;
constexpr int target_input_bytes = panel_rows * 2;

struct Params {
  const uint8_t* source;
  uint8_t* target;
  WeightLayout from;
  WeightLayout to;
  GroupReading groups;
  int32_t first_block;
  int32_t blocks;
  int32_t outputs;
  bool is_float16;
};

/// A router's. Only its own kernel reads it, so it has no dequantizer.
struct Float32 : FormatDefaults {
  static constexpr bool has_factors = false;
};

/// Writes a thread's values of the block to shared memory, as [input][row].
class Transposer {
 public:
  TURNOUT_DEVICE Transposer(const Params& params, uint8_t* target, int thread)
      : target_(target), pair_(thread / 4), is_float16_(params.is_float16) {}

  template <class Policy>
  TURNOUT_DEVICE void find_factors(const Params& params, int expert, int panel) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = panel * panel_rows + pair_row(pair_, half);
      exists_[half] = row < params.outputs;
      factors_[half] = Policy::fixed_factor;
      if (Policy::has_factors && params.from.factor_offset != 0) {
        factors_[half] =
            *reinterpret_cast<const float*>(params.source + params.from.factor_at(expert, row));
      }
    }
  }

  /// Two consecutive inputs of one of the thread's rows.
  TURNOUT_DEVICE void write(int half, int input, tile::FloatPair values, float scale) const {
    const float low = values.low * scale * factors_[half];
    const float high = values.high * scale * factors_[half];
    uint32_t pair = is_float16_ ? ptx::narrow_pair<tile::f16>(low, high)
                                : ptx::narrow_pair<tile::bf16>(low, high);
    if (!exists_[half]) pair = 0;
    uint8_t* first = target_ + TargetTile::offset(input, pair_row(pair_, half) * 2);
    *reinterpret_cast<uint16_t*>(first) = static_cast<uint16_t>(pair);
    *reinterpret_cast<uint16_t*>(first + TargetTile::offset(1, 0)) =
        static_cast<uint16_t>(pair >> 16);
  }

 private:
  uint8_t* target_;
  int pair_;
  bool is_float16_;
  bool exists_[2] = {};
  float factors_[2] = {};
};

template <class Code>
TURNOUT_DEVICE tile::FloatPair widen_codes(uint32_t two) {
  if constexpr (tile::same_type<Code, tile::s8>) {
    return {static_cast<float>(static_cast<int8_t>(two)),
            static_cast<float>(static_cast<int8_t>(two >> 8))};
  } else {
    return ptx::widen_pair<tile::f16>(ptx::widen_e4m3_pair(static_cast<uint16_t>(two)));
  }
}

template <class Policy>
TURNOUT_DEVICE void decode(const Transposer& out, const uint8_t* packed, const Params& params,
                           int thread) {
  using Element = typename Policy::Element;
  constexpr int word_inputs = 4 / Element::bytes;
  const typename Policy::Block block(ptx::shared_address(packed), params.groups, thread);
#pragma unroll
  for (int step = 0; step < Policy::slabs * slab_steps; ++step) {
    const Fragment<Element> fragment = block.operand(step);
    tile::FloatPair scales = {1.0F, 1.0F};
    if constexpr (Policy::promote_steps != 0) scales = block.scale(step);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = fragment.registers.word[i];
      const int input = (step * 8 + i / 2 * 4 + thread % 4) * word_inputs;
      const float scale = i % 2 == 0 ? scales.low : scales.high;
      if constexpr (Element::bytes == 2) {
        out.write(i % 2, input, ptx::widen_pair<Element>(word), scale);
      } else {
        out.write(i % 2, input, widen_codes<Element>(word), scale);
        out.write(i % 2, input + 2, widen_codes<Element>(word >> 16), scale);
      }
    }
  }
}

template <>
TURNOUT_DEVICE void decode<Float32>(const Transposer& out, const uint8_t* packed,
                                    const Params& params, int thread) {
  for (int input = thread % 4 * 2; input < params.from.block_inputs; input += 8) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int offset = TargetTile::offset(pair_row(thread / 4, half), input * 4);
      out.write(half, input, *reinterpret_cast<const tile::FloatPair*>(packed + offset), 1.0F);
    }
  }
}

/// A CTA has one block.
template <class Policy>
__global__ void __launch_bounds__(threads) dequantize(const __grid_constant__ Params params) {
  const WeightLayout& from = params.from;
  const int thread = static_cast<int>(threadIdx.x);
  const int block = static_cast<int>(blockIdx.x % params.blocks);
  const int panel = static_cast<int>(blockIdx.x / params.blocks % from.panels);
  const int expert = static_cast<int>(blockIdx.x / params.blocks / from.panels);
  uint8_t* const values = ptx::shared_memory();
  uint8_t* const packed = values + from.block_inputs * target_input_bytes;

  const uint8_t* source = params.source + from.block_at(expert, panel, params.first_block + block);
#pragma unroll 4
  for (int at = thread * 16; at < from.block.bytes; at += threads * 16) {
    *reinterpret_cast<tile::Quad*>(packed + at) = *reinterpret_cast<const tile::Quad*>(source + at);
  }
  Transposer transposer(params, values, thread);
  transposer.find_factors<Policy>(params, expert, panel);
  ptx::block_sync();
  decode<Policy>(transposer, packed, params, thread);
  ptx::block_sync();

  // Each 64 inputs are a panel of the target, and this panel is a block of it.
  const int bytes = from.block_inputs * target_input_bytes;
  for (int at = thread * 16; at < bytes; at += threads * 16) {
    const int place = block * bytes + at;
    if (place / code_bytes >= params.to.panels) break;
    uint8_t* target = params.target + params.to.block_at(expert, place / code_bytes, panel);
    *reinterpret_cast<tile::Quad*>(target + place % code_bytes) =
        *reinterpret_cast<const tile::Quad*>(values + at);
  }
}

using Kernel = void (*)(Params);

struct Instances {
  template <class Policy>
  static Kernel kernels() {
    // A weight in place needs none: its transpose is one too.
    if constexpr (Policy::is_strided) {
      return nullptr;
    } else {
      return dequantize<Policy>;
    }
  }
};

}  // namespace

void dequantize_transposed(const PackedWeight& target, const PackedWeight& weight,
                           int64_t first_expert, int64_t first_input, cudaStream_t stream) {
  const WeightLayout from = weight_layout(weight);
  const Format format = weight.spec.format;
  const bool is_float16 = target.spec.format == Format::float16;
  const Params params = {
      .source = static_cast<const uint8_t*>(weight.data) + first_expert * from.expert_bytes,
      .target = static_cast<uint8_t*>(target.data),
      .from = from,
      .to = weight_layout(target),
      .groups = group_reading(format, from),
      .first_block = static_cast<int32_t>(first_input / from.block_inputs),
      .blocks = ceil_div(static_cast<int32_t>(target.spec.out_features), from.block_inputs),
      .outputs = static_cast<int32_t>(weight.spec.out_features),
      .is_float16 = is_float16};
  const DType tokens = operand_type(weight, is_float16 ? DType::float16 : DType::bfloat16);
  launch(format == Format::float32 ? dequantize<Float32>
                                   : choose_kernels<Instances>(format, from, tokens),
         {.ctas = target.spec.experts * from.panels * params.blocks,
          .threads = threads,
          .shared_bytes = from.block_inputs * target_input_bytes + from.block.bytes},
         params, stream);
}

}  // namespace turnout::cuda
