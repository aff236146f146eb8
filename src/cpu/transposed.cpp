// The product with a weight's transpose. A task has a block of rows and 256 of the weight's inputs.
// It dequantizes them 256 outputs at a time, into memory that stays in its core's L2, and passes
// over that with the float32 GEMM. A sum has one task, so the bits repeat with any threads.
#include <algorithm>
#include <vector>

#include "cpu/scheduler.h"
#include "cpu/threads.h"
#include "cpu/training.h"

namespace turnout::cpu {
namespace {

constexpr int slice_panels = 4;
constexpr int target_panels = transposed_inputs / panel_channels;
constexpr int target_panel_floats = slice_panels * panel_channels * panel_channels;
constexpr int thread_floats = target_panels * target_panel_floats;

PackedWeight float_weight(int64_t inputs) {
  return {.spec = {Format::float32, 1, panel_channels, inputs}};
}

class Transposed {
 public:
  Transposed(const TransposedCall& call, const Scratch& scratch)
      : call_(call),
        kernels_(*instruction_set(float_weight(1)).kernels),
        packed_{.weight = layout_of(call.weight)},
        staging_(gemm_of(float_weight(call.weight.spec.out_features), DType::float32, false)),
        staged_(scratch.take<std::byte>(call.rows.values.shape[0] * staging_.row_bytes)) {
    const auto first_row = [&](int64_t expert) {
      return static_cast<int32_t>(call.offsets.present() ? load_integer(call.offsets, expert)
                                                         : expert * call.out.shape[0]);
    };
    for (int32_t expert = 0; expert < call.weight.spec.experts; ++expert) {
      const int32_t end = first_row(expert + 1);
      for (int32_t row = first_row(expert); row < end; row += blocks_.back().rows) {
        const int32_t left = end - row;
        blocks_.push_back({expert, row, ceil_div(left, ceil_div(left, largest_block_rows))});
      }
    }
  }

  /// All threads of a parallel region call this, each with `thread_floats` of its own.
  void run(float* values) const {
#pragma omp for schedule(static)
    for (int64_t row = 0; row < call_.rows.values.shape[0]; ++row) {
      kernels_.stage(staged_ + row * staging_.row_bytes, staging_,
                     {row_of(call_.rows.values, row)});
    }
    const int64_t across = ceil_div<int64_t>(call_.out.shape[1], transposed_inputs);
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < std::ssize(blocks_) * across; ++task) {
      for (int64_t panel = 0; panel < packed_.weight.panels; panel += slice_panels) {
        add_slice(values, blocks_[static_cast<size_t>(task / across)],
                  task % across * transposed_inputs, panel);
      }
    }
  }

 private:
  void dequantize(float* values, int64_t expert, int64_t first_input, int64_t panel) const {
    const Layout& layout = packed_.weight;
    const std::byte* start = static_cast<const std::byte*>(call_.weight.data) +
                             (expert * layout.panels + panel) * layout.panel_bytes;
    kernels_.dequantize_transposed(
        values, target_panel_floats,
        {.gemm = &packed_, .panel = start, .second_strip = start + layout.strip_bytes[0]},
        first_input);
  }

  void add_slice(float* values, const Block& block, int64_t first_input,
                 int64_t first_panel) const {
    const int64_t panels = std::min<int64_t>(slice_panels, packed_.weight.panels - first_panel);
    for (int64_t i = 0; i < panels; ++i) {
      dequantize(values + i * panel_channels * panel_channels, block.expert, first_input,
                 first_panel + i);
    }
    const std::byte* rows[largest_block_rows];
    for (int i = 0; i < block.rows; ++i) {
      rows[i] = staged_ + source_row(call_.rows, block.first_row + i) * staging_.row_bytes +
                first_panel * panel_channels * 4;
    }
    const Gemm gemm = gemm_of(float_weight(panels * panel_channels), DType::float32, false);
    alignas(cache_line) float accumulators[largest_block_rows * panel_channels];
    const int64_t end = std::min(first_input + transposed_inputs, call_.out.shape[1]);
    for (int64_t input = first_input; input < end; input += panel_channels) {
      const auto* panel = reinterpret_cast<const std::byte*>(
          values + (input - first_input) / panel_channels * target_panel_floats);
      kernels_.multiply({.gemm = &gemm,
                         .panel = panel,
                         .next_panel = panel,
                         .rows = rows,
                         .row_count = block.rows,
                         .accumulators = accumulators,
                         .upcoming = {.targets = const_cast<std::byte* const*>(rows)}});
      for (int i = 0; i < block.rows; ++i) {
        float* out = floats_of(call_.out, block.first_row + i) + input;
        const float* sums = accumulators + i * panel_channels;
        if (first_panel == 0) std::fill_n(out, panel_channels, 0.0F);
#pragma omp simd
        for (int k = 0; k < panel_channels; ++k) out[k] += sums[k];
      }
    }
  }

  const TransposedCall& call_;
  const Kernels& kernels_;
  Gemm packed_;
  Gemm staging_;
  std::byte* staged_;
  std::vector<Block> blocks_;
};

}  // namespace

void CpuTraining::transposed_linear(const TransposedCall& call, const Scratch& scratch) const {
  static_assert(row_padding % panel_channels == 0);
  const Transposed product(call, scratch);
  const WeightSpec& spec = call.weight.spec;
  const int threads = thread_count({.threads = scratch.threads},
                                   static_cast<double>(call.out.shape[0] + 16) *
                                       static_cast<double>(spec.out_features * spec.in_features) /
                                       (2 * panel_channels));
  auto* const values = scratch.take<float>(int64_t{threads} * thread_floats);
  in_parallel(threads,
              [&] { product.run(values + int64_t{omp_get_thread_num()} * thread_floats); });
}

}  // namespace turnout::cpu
