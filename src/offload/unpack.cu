// Reads the CPU's prepacked layouts on a GPU, so that system memory holds each expert in one form.
#include "cpu/strips.h"
#include "cuda/common/device.cuh"
#include "cuda/common/runtime.h"
#include "offload/gpu.h"

namespace turnout::offload {
namespace {

using cpu::code_offset;
using cpu::half_channels;
using cpu::panel_channels;
using cpu::step_inputs;
namespace ptx = tile::ptx;

constexpr int threads = 256;
constexpr uint32_t in_each_byte = 0x01010101;

struct Params {
  WeightView weights[2];  ///< For each half of a panel.
  cpu::Layout layout;
  const uint8_t* packed;
  uint32_t panel_ctas;
};

/// The panel that this CTA works in.
struct Panel {
  TURNOUT_DEVICE explicit Panel(const Params& params)
      : part(static_cast<int>(blockIdx.x % params.panel_ctas)) {
    const uint32_t index = blockIdx.x / params.panel_ctas;
    const auto panels = static_cast<uint32_t>(params.layout.panels);
    const int outputs = params.layout.gated ? half_channels : panel_channels;
    data = params.packed + index * params.layout.panel_bytes;
    expert = index / panels;
    first_row = static_cast<int>(index % panels) * outputs;
    second_half = outputs - half_channels;
  }

  TURNOUT_DEVICE int row_of(int lane) const {
    return first_row + lane / half_channels * second_half + lane % half_channels;
  }

  template <class T>
  TURNOUT_DEVICE T* row(const TensorView& tensor, int index) const {
    return static_cast<T*>(tensor.data) + expert * tensor.strides[0] + index * tensor.strides[1];
  }

  int part;  ///< Among the panel's CTAs.
  const uint8_t* data;
  int64_t expert;
  int first_row;
  int second_half;  ///< Its first row, from `first_row`.
};

template <class T>
TURNOUT_DEVICE T load(const uint8_t* from) {
  return *reinterpret_cast<const T*>(from);
}

constexpr int thread_inputs = 32;
constexpr int cta_inputs = threads / panel_channels * thread_inputs;

/// 32 inputs of one channel, in the layout of cpu/layout.h. A warp reads whole cache lines.
class Segment {
 public:
  TURNOUT_DEVICE explicit Segment(const Params& params)
      : layout_(params.layout),
        panel_(params),
        lane_(static_cast<int>(threadIdx.x % panel_channels)),
        weight_(params.weights[lane_ / half_channels]),
        row_(panel_.row_of(lane_)),
        first_(panel_.part * cta_inputs +
               static_cast<int>(threadIdx.x / panel_channels) * thread_inputs) {}

  TURNOUT_DEVICE void run() const {
    if (row_ >= weight_.spec.out_features || first_ >= weight_.spec.in_features) return;
    if (first_ == 0) move_panel_header();
    if (layout_.group_scales != cpu::GroupScales::none) {
      if ((first_ & (layout_.group_inputs - 1)) == 0) move_group_header(first_);
      const int second = first_ + cpu::smallest_group;
      if (layout_.group_inputs == cpu::smallest_group && second < weight_.spec.in_features)
        move_group_header(second);
    }
    switch (layout_.code) {
      case CodeKind::float32:  // No GPU runs such experts.
      case CodeKind::gguf: return;
      case CodeKind::bfloat16: return move_codes<CodeKind::bfloat16, 16>();
      case CodeKind::float16: return move_codes<CodeKind::float16, 16>();
      case CodeKind::int8: return move_codes<CodeKind::int8, 8>();
      case CodeKind::e4m3: return move_codes<CodeKind::e4m3, 8>();
      case CodeKind::uint4:
      case CodeKind::e2m1: break;
    }
    if (is_integer(layout_.compute)) return move_codes<CodeKind::uint4, 4, Compute::int8>();
    move_codes<CodeKind::uint4, 4>();
  }

 private:
  TURNOUT_DEVICE int group_of(int input) const {
    return input >> (__ffs(layout_.group_inputs) - 1);
  }

  TURNOUT_DEVICE const uint8_t* step_of(int input) const {
    return panel_.data + layout_.header_bytes + (group_of(input) + 1) * layout_.group_header_bytes +
           input / step_inputs * layout_.step_bytes;
  }

  template <CodeKind Code, int Bits, Compute Type>
  TURNOUT_DEVICE uint32_t code_at(const uint8_t* step, int input) const {
    const uint8_t* lane = step + code_offset(Code, Type, lane_, 0);
    const int offset = code_offset(Code, Type, 0, input);
    if constexpr (Bits == 4) {
      return load<uint32_t>(lane) >> lane_ / half_channels * 4 >> offset * 8 & 15;
    } else if constexpr (Code == CodeKind::int8) {
      return (load<uint32_t>(lane) >> offset * 8 & 255) ^ cpu::int8_bias;
    } else if constexpr (Bits == 8) {
      return lane[offset];
    } else {
      return load<uint16_t>(lane + offset);
    }
  }

  template <CodeKind Code, int Bits, Compute Type = Compute::native>
  TURNOUT_DEVICE void move_codes() const {
    constexpr int quad_inputs = 128 / Bits;
    const auto row_bytes = static_cast<int>(ceil_div<int64_t>(weight_.spec.in_features * Bits, 8));
    uint8_t* row = static_cast<uint8_t*>(weight_.codes.data) +
                   (panel_.expert * weight_.spec.out_features + row_) * row_bytes;
#pragma unroll
    for (int start = 0; start < thread_inputs; start += quad_inputs) {
      tile::Quad quad = {};  // The layout has zeros up to a multiple of 64 inputs.
#pragma unroll
      for (int i = 0; i < quad_inputs; ++i) {
        const int input = start + i;
        const uint8_t* step = step_of(first_ + input / cpu::smallest_group * cpu::smallest_group) +
                              input % cpu::smallest_group / step_inputs * layout_.step_bytes;
        quad.word[i * Bits / 32] |= code_at<Code, Bits, Type>(step, i % step_inputs)
                                    << i * Bits % 32;
      }
      const int byte = (first_ + start) * Bits / 8;
      if (byte + 16 <= row_bytes && reinterpret_cast<uintptr_t>(row + byte) % 16 == 0) {
        *reinterpret_cast<tile::Quad*>(row + byte) = quad;
        continue;
      }
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        if (byte + i < row_bytes)
          row[byte + i] = static_cast<uint8_t>(quad.word[i / 4] >> i % 4 * 8);
      }
    }
  }

  TURNOUT_DEVICE void move_widened(const TensorView& scales, int row, int column,
                                   const uint8_t* from) const {
    const int64_t index = panel_.expert * scales.strides[0] + row * scales.strides[1] + column;
    store_float(scales.data, scales.dtype, index, load<float>(from));
  }

  TURNOUT_DEVICE void move_zero(const uint8_t* zeros, int group) const {
    const int bias = layout_.code == CodeKind::int8 ? cpu::int8_bias : 0;
    panel_.row<uint8_t>(weight_.zeros, row_)[group] = static_cast<uint8_t>(zeros[lane_] ^ bias);
  }

  TURNOUT_DEVICE void move_panel_header() const {
    const uint8_t* factor = panel_.data + lane_ * 4;
    if (layout_.has_row_scales)
      move_widened(weight_.scales, row_, 0, factor + cpu::Layout::row_scales_offset);
    if (layout_.has_row_zeros) move_zero(panel_.data + cpu::Layout::row_zeros_offset, 0);
    if (weight_.global_scales.present() && row_ == 0)
      static_cast<float*>(weight_.global_scales.data)[panel_.expert] = load<float>(factor);
  }

  template <class T>
  TURNOUT_DEVICE void move_scale(const uint8_t* header, int group) const {
    panel_.row<T>(weight_.scales, row_)[group] = load<T>(header + lane_ * sizeof(T));
  }

  TURNOUT_DEVICE void move_group_header(int input) const {
    const int group = group_of(input);
    const uint8_t* header = step_of(input) - layout_.group_header_bytes;
    if (layout_.group_scales == cpu::GroupScales::per_half) {
      if (row_ % fp8_block_size != 0) return;
      return move_widened(weight_.scales, row_ / fp8_block_size, group,
                          header + lane_ / half_channels * 4);
    }
    const int bytes = layout_.scale_bytes / panel_channels;
    if (bytes == 1) move_scale<uint8_t>(header, group);
    if (bytes == 2) move_scale<uint16_t>(header, group);
    if (bytes == 4) move_scale<uint32_t>(header, group);
    if (layout_.has_group_zeros) move_zero(header + layout_.scale_bytes, group);
  }

  const cpu::Layout& layout_;
  Panel panel_;
  int lane_;
  const WeightView& weight_;
  int row_;
  int first_;
};

__global__ void __launch_bounds__(threads) unpack_panels(const __grid_constant__ Params params) {
  Segment(params).run();
}

constexpr int strip_inputs = 256;  ///< Of a CTA: whole blocks in every format.
constexpr int warps = threads / 32;
/// Q8_0's 272 bytes, and a word more, so that the rows start in different banks.
constexpr int staged_row_bytes = 276;
static_assert(every_format([](FormatInfo row) {
  return !row.is_gguf() || strip_inputs / row.gguf.inputs * row.gguf.bytes <= staged_row_bytes;
}));

/// Rebuilds the file's blocks from the layout of cpu/strips.h, with a channel in each lane.
template <Format F>
struct Blocks {
  /// The bits that the low or high plane has of the step at `input`, a byte for each input.
  template <bool High>
  static TURNOUT_DEVICE uint32_t step_at(const uint8_t* block, int input) {
    constexpr GgufBlock rules = format_info(F).gguf;
    constexpr BitPlane plane = High ? rules.codes.high : rules.codes.low;
    constexpr uint32_t signs = rules.code == GgufCode::int8 ? cpu::int8_bias * in_each_byte : 0;
    constexpr uint32_t flipped = cpu::is_complemented(rules) ? ~0U : signs;
    const int step = input % cpu::run_inputs / step_inputs;
    const int line = (High ? rules.codes.low.bits : 0) + step / plane.per_byte();
    const auto word = load<uint32_t>(block + cpu::run_offset(rules, input / cpu::run_inputs) +
                                     line * cpu::line_bytes + threadIdx.x % 32 * 4);
    return (word ^ flipped) >> step % plane.per_byte() * plane.bits & plane.mask() * in_each_byte;
  }

  template <bool High>
  static TURNOUT_DEVICE void move_plane(uint8_t* row, const uint8_t* strip, int blocks) {
    constexpr GgufBlock rules = format_info(F).gguf;
    constexpr BitPlane plane = High ? rules.codes.high : rules.codes.low;
    constexpr int words = rules.inputs * plane.bits / 32;
    for (auto i = static_cast<int>(threadIdx.x / 32); i < blocks * words; i += warps) {
      const uint8_t* block = strip + i / words * rules.bytes * half_channels;
      const int byte = i % words * 4;
      uint32_t word = 0;
#pragma unroll
      for (int place = 0; place < plane.per_byte(); ++place) {
        if constexpr (plane.stride == 1) {  // The product gathers a step's four bits at the top.
          const uint32_t step = step_at<High>(block, byte * 8 + place * step_inputs);
          word |= step * 0x1020408 >> 24 << place * step_inputs;
        } else {
          const int input =
              (byte / plane.stride * plane.per_byte() + place) * plane.stride + byte % plane.stride;
          word |= step_at<High>(block, input) << place * plane.bits;
        }
      }
      uint8_t* target = row + i / words * rules.bytes + plane.offset + byte;
#pragma unroll
      for (int j = 0; j < 4; ++j) target[j] = static_cast<uint8_t>(word >> 8 * j);
    }
  }

  static TURNOUT_DEVICE void move(uint8_t* row, const uint8_t* strip, int blocks) {
    constexpr GgufBlock rules = format_info(F).gguf;
    constexpr int scale_bytes = rules.bytes - rules.code_bytes();
    const auto channel = static_cast<int>(threadIdx.x % 32);
    for (auto i = static_cast<int>(threadIdx.x / 32); i < blocks * scale_bytes; i += warps) {
      const int left = i % scale_bytes, start = i / scale_bytes * rules.bytes;
      const int at = left < rules.codes_offset() ? left : left + rules.code_bytes();
      const int even = at & ~1;
      const bool is_half =
          rules.scale == GgufScale::float16 &&
          (even == rules.scale_offset || (rules.has_minimums() && even == rules.minimum_offset));
      row[start + at] = is_half ? strip[(start + even) * half_channels + channel * 2 + at % 2]
                                : strip[(start + at) * half_channels + channel];
    }
    move_plane<false>(row, strip, blocks);
    if constexpr (rules.codes.high.bits != 0) move_plane<true>(row, strip, blocks);
  }
};

/// A warp. Our own mxfp4 has neighbours in a byte, where GGUF's has inputs that are 16 apart.
TURNOUT_DEVICE void write_mxfp4(const WeightView& weight, const Panel& panel, int row,
                                const uint8_t* staged, int first_block, int blocks) {
  constexpr int pairs = 16;
  const auto lane = static_cast<int>(threadIdx.x % 32);
  if (lane < blocks)
    panel.row<uint8_t>(weight.scales, row)[first_block + lane] = staged[lane * (1 + pairs)];
  for (int i = lane; i < blocks * pairs; i += 32) {
    const int column = first_block * pairs + i, shift = i % pairs / 8 * 4;
    const uint8_t* both = staged + i / pairs * (1 + pairs) + 1 + i % 8 * 2;
    if (column < weight.codes.shape[2]) {
      panel.row<uint8_t>(weight.codes, row)[column] =
          static_cast<uint8_t>((both[0] >> shift & 15) | both[1] >> shift << 4);
    }
  }
}

template <int Number = 0>
TURNOUT_DEVICE void unpack_strip(const Params& params, const Panel& panel, int half) {
  if constexpr (Number < format_count) {
    constexpr Format format{Number};
    if constexpr (format_info(format).is_gguf()) {
      if (params.layout.strip_formats[half] == format) {
        constexpr int bytes = format_info(format).gguf.bytes;
        constexpr int inputs = format_info(format).gguf.inputs;
        const WeightView& weight = params.weights[half];
        const int first = panel.part / 2 * (strip_inputs / inputs);
        const int blocks =
            min(strip_inputs / inputs, static_cast<int>(params.layout.inputs / inputs) - first);
        const uint8_t* strip = panel.data + half * params.layout.strip_bytes[0];
        uint8_t* staged = ptx::shared_memory();
        const auto lane = static_cast<int>(threadIdx.x % 32);
        Blocks<format>::move(staged + lane * staged_row_bytes,
                             strip + int64_t{first} * bytes * half_channels, blocks);
        ptx::block_sync();  // All have written a part of each row, and now each warp reads a few.
        for (auto channel = static_cast<int>(threadIdx.x / 32); channel < half_channels;
             channel += warps) {
          const int row = panel.row_of(half * half_channels + channel);
          const uint8_t* source = staged + channel * staged_row_bytes;
          if (row >= weight.spec.out_features) return;
          if (format == Format::gguf_mxfp4 && weight.spec.format == Format::mxfp4) {
            write_mxfp4(weight, panel, row, source, first, blocks);
            continue;
          }
          uint8_t* target = panel.row<uint8_t>(weight.codes, row) + first * bytes;
          for (int i = lane; i < blocks * bytes; i += 32) target[i] = source[i];
        }
        return;
      }
    }
    unpack_strip<Number + 1>(params, panel, half);
  }
}

__global__ void __launch_bounds__(threads) unpack_strips(const __grid_constant__ Params params) {
  const Panel panel(params);
  unpack_strip(params, panel, panel.part % 2);
}

}  // namespace

void unpack_host_layout(const WeightView& weight, const WeightView* gate, const void* packed,
                        const cpu::Layout& layout, void* stream) {
  const cuda::DeviceScope scope(weight.codes.device);
  const bool has_strips = layout.code == CodeKind::gguf;
  const int64_t panel_ctas = has_strips ? 2 * ceil_div<int64_t>(layout.inputs, strip_inputs)
                                        : ceil_div<int64_t>(layout.inputs, cta_inputs);
  const Params params = {{weight, gate != nullptr ? *gate : weight},
                         layout,
                         static_cast<const uint8_t*>(packed),
                         static_cast<uint32_t>(panel_ctas)};
  cuda::launch(has_strips ? unpack_strips : unpack_panels,
               {.ctas = weight.spec.experts * layout.panels * panel_ctas,
                .threads = threads,
                .shared_bytes = has_strips ? half_channels * staged_row_bytes : 0},
               params, static_cast<cudaStream_t>(stream));
}

}  // namespace turnout::offload
