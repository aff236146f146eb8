// A team of threads takes each region of core/quantize.h: it finds the range, then writes the
// codes.
#include "cuda/weights/prepack.h"

#include <algorithm>
#include <cstdint>

#include "core/quantize.h"
#include "cuda/common/device.cuh"
#include "cuda/common/runtime.h"

namespace turnout::cuda {
namespace {

using quantization::Grid;
using quantization::index_of;
using quantization::Range;
using quantization::Region;
using quantization::Scale;

constexpr int warp_threads = 32;
constexpr int large_team = 1024;

template <int Team>
constexpr int cta_threads = Team == large_team ? large_team : 128;

struct QuantizeParams {
  WeightView weight;
  TensorView source;
  Grid grid;
  bool finds_global_scales;  ///< In a first launch, over whole matrices.
};

/// Calls `visit(channel, input, even, odd, has_odd)` on a member's share of a region. Inputs go in
/// pairs, so that one thread writes both halves of a byte.
template <int Team, class Visit>
TURNOUT_DEVICE void for_each_pair(const TensorView& source, const Region& region, int member,
                                  const Visit& visit) {
  constexpr int across = Team < warp_threads ? Team : warp_threads;
  const int64_t end = region.first_input + region.inputs;
  for (int64_t row = member / across; row < region.channels; row += Team / across) {
    const int64_t channel = region.first_channel + row;
    for (int64_t input = region.first_input + member % across * 2; input < end;
         input += across * 2) {
      const int64_t at = index_of(source, region.expert, channel, input);
      const bool has_odd = input + 1 < end;
      const float odd =
          has_odd ? load_float(source.data, source.dtype, at + source.strides[2]) : 0.0F;
      visit(channel, input, load_float(source.data, source.dtype, at), odd, has_odd);
    }
  }
}

TURNOUT_DEVICE Range merge_warp(Range range) {
  return {static_cast<int32_t>(ptx::warp_max(static_cast<uint32_t>(range.below))),
          static_cast<int32_t>(ptx::warp_max(static_cast<uint32_t>(range.above)))};
}

template <int Team>
TURNOUT_DEVICE Range merge_team(Range range, int member) {
  if constexpr (Team >= warp_threads) range = merge_warp(range);
  if constexpr (Team == large_team) {
    auto* of_warps = reinterpret_cast<Range*>(ptx::shared_memory());
    if (member % warp_threads == 0) of_warps[member / warp_threads] = range;
    ptx::block_sync();  // Every warp has written its range before any reads them all.
    range = merge_warp(of_warps[member % warp_threads]);
    ptx::block_sync();  // All have read them before the next region overwrites them.
  }
  return range;
}

template <int Team>
TURNOUT_DEVICE void quantize_region(const QuantizeParams& params, const Region& region,
                                    int member) {
  const WeightView& weight = params.weight;
  Range range;
  for_each_pair<Team>(params.source, region, member,
                      [&](int64_t, int64_t, float even, float odd, bool) {
                        range.add(even);
                        range.add(odd);
                      });
  range = merge_team<Team>(range, member);
  if (params.finds_global_scales) {
    auto* globals = static_cast<float*>(weight.global_scales.data);
    const int64_t at = region.expert * weight.global_scales.strides[0];
    if (member == 0) globals[at] = quantization::global_scale(weight.spec.format, range);
    return;
  }

  Scale scale;
  if constexpr (Team == large_team) {  // int4 has no such regions, and a search would spill.
    scale = quantization::write_scale(weight, region, range, member == 0, nullptr);
  } else {
    // Each member of a warp searches all of the row, and so finds the same scale.
    const auto feed = [&](quantization::Search& search) {
      const auto add = [&](int64_t, int64_t, float even, float odd, bool) {
        const int16_t pair[] = {search.fixed(even), search.fixed(odd)};
        search.add(pair, 2);
      };
      for_each_pair<1>(params.source, region, 0, add);
    };
    scale = quantization::write_scale(weight, region, range, member == 0, feed);
  }
  const FormatInfo format = format_info(weight.spec.format);
  auto* codes = static_cast<uint8_t*>(weight.codes.data);
  const auto write = [&](int64_t channel, int64_t input, float even, float odd, bool has_odd) {
    const uint8_t low = quantization::encode(format.code, even, scale);
    const uint8_t high = has_odd ? quantization::encode(format.code, odd, scale) : uint8_t{0};
    if (format.code_bits == 4) {
      codes[index_of(weight.codes, region.expert, channel, input / 2)] =
          static_cast<uint8_t>(low | high << 4);
    } else {
      codes[index_of(weight.codes, region.expert, channel, input)] = low;
      if (has_odd) codes[index_of(weight.codes, region.expert, channel, input + 1)] = high;
    }
  };
  for_each_pair<Team>(params.source, region, member, write);
}

template <int Team>
__global__ void __launch_bounds__(cta_threads<Team>, 1)
    quantize_regions(const __grid_constant__ QuantizeParams params) {
  constexpr int cta_teams = cta_threads<Team> / Team;
  const Grid& grid = params.grid;
  const WeightSpec& spec = params.weight.spec;
  const int64_t regions = spec.experts * grid.rows * grid.columns;
  const int member = static_cast<int>(threadIdx.x) % Team;
  int64_t index = int64_t{blockIdx.x} * cta_teams + threadIdx.x / Team;
  for (; index < regions; index += int64_t{gridDim.x} * cta_teams) {
    const int64_t row = index / grid.columns;
    const Region region =
        quantization::region_at(spec, grid, row / grid.rows, row % grid.rows, index % grid.columns);
    quantize_region<Team>(params, region, member);
  }
}

template <int Team>
void launch_teams(const QuantizeParams& params, cudaStream_t stream) {
  constexpr int64_t most_ctas = 1 << 20;
  const int64_t regions = params.weight.spec.experts * params.grid.rows * params.grid.columns;
  const int64_t ctas = ceil_div<int64_t>(regions, cta_threads<Team> / Team);
  const LaunchShape shape{
      .ctas = std::min(ctas, most_ctas),
      .threads = cta_threads<Team>,
      .shared_bytes = Team == large_team ? int{sizeof(Range)} * warp_threads : 0};
  launch(quantize_regions<Team>, shape, params, stream);
}

/// Chooses a team whose members each have tens of weights or more, to repay the choice of a scale.
void launch_grid(const QuantizeParams& params, cudaStream_t stream) {
  const Grid& grid = params.grid;
  if (grid.channels > 1) return launch_teams<large_team>(params, stream);
  if (grid.inputs > 128) return launch_teams<warp_threads>(params, stream);
  launch_teams<1>(params, stream);
}

}  // namespace

void quantize_weight(const WeightView& quantized, const TensorView& source, cudaStream_t stream) {
  const WeightSpec& spec = quantized.spec;
  if (format_info(spec.format).has_global_scale) {
    launch_grid({quantized, source, Grid{spec.out_features, spec.in_features, 1, 1}, true}, stream);
  }
  launch_grid({quantized, source, quantization::grid_of(quantized), false}, stream);
}

}  // namespace turnout::cuda
