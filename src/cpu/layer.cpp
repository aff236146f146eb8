// The MoE layer, in one parallel region:
//
//     stage | router | route, stage | sort | up, activation, stage, down | combine, down | combine
//
// Each | is a barrier. A shared expert takes each step beside the routed ones. A block of rows can
// start its down GEMM as soon as it is staged. That GEMM computes one band of outputs at a time, so
// that the routes' FP32 outputs are still in cache when they are combined, and the workspace stays
// small.
#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

#include "core/limits.h"
#include "core/numbers.h"
#include "core/report.h"
#include "core/workspace.h"
#include "cpu/backend.h"
#include "cpu/linear.h"
#include "cpu/projection.h"
#include "cpu/threads.h"

namespace turnout::cpu {
namespace {

/// The type of `x` decides, if `x` is not quantized: a float32 `out` only skips the last rounding.
/// The workspace is sized by the type of `out`, and that for float32 is large enough for any `x`.
DType arithmetic_type_of(const LayerCall& call) {
  return call.options.x_scales.present() ? call.out.dtype : call.x.dtype;
}

/// The type between the projections. Float16 could overflow there, so it becomes float32. Codes
/// by group are so fine that rounding to bfloat16 first would add to their error.
DType hidden_type_of(const Experts& experts, DType dtype) {
  if (experts.down.compute == Compute::int8_group) return DType::float32;
  const bool narrow = dtype == DType::bfloat16 || experts.up.compute != Compute::native;
  return narrow ? DType::bfloat16 : DType::float32;
}

int64_t band_panels_of(const Experts& experts, int64_t routes) {
  constexpr int64_t cached_bytes = 4 << 20;
  constexpr int64_t fewest = 4;  // Each band reads every staged row again.
  const int64_t panels = layout_of(experts.down).panels;
  const int64_t fitting = cached_bytes / (std::max<int64_t>(routes, 1) * panel_channels * 4);
  return ceil_div(panels, ceil_div(panels, std::max(fitting, fewest)));
}

struct Buffers {
  Buffers(void* workspace, const Experts& experts, int64_t tokens, int64_t top_k, DType dtype) {
    const int64_t routes = tokens * top_k;
    const int64_t count = experts.up.spec.experts;
    const DType hidden_type = hidden_type_of(experts, dtype);
    // With a scale for each expert, a token's routes no longer share its codes.
    const int64_t input_rows = experts.up_static_scales.present() ? routes : tokens;
    hidden_row_bytes =
        round_up<int64_t>(experts.up.spec.out_features * element_bytes(hidden_type), cache_line);
    band_panels = band_panels_of(experts, routes);
    panel_stride = routes * panel_channels;
    const bool has_one_band = band_panels == layout_of(experts.down).panels;

    WorkspaceCutter cutter(workspace);
    ids = cutter.take<int32_t>(routes);
    weights = cutter.take<float>(routes);
    row_routes = cutter.take<int32_t>(routes);
    ends = cutter.take<int32_t>(count);
    blocks = cutter.take<Block>(most_blocks(routes, count));
    up_rows = cutter.take<std::byte>(input_rows * gemm_of(experts.up, dtype, false).row_bytes);
    hidden = cutter.take<std::byte>(routes * hidden_row_bytes);
    down_rows = cutter.take<std::byte>(routes * gemm_of(experts.down, dtype, false).row_bytes);
    bands[0] = cutter.take<float>(band_panels * panel_stride);
    bands[1] = cutter.take<float>(has_one_band ? 0 : band_panels * panel_stride);
    bytes = cutter.used_bytes();
  }

  int64_t hidden_row_bytes;
  int64_t band_panels;
  int64_t panel_stride;  ///< Within a band.
  int32_t* ids;          ///< [route], the local expert or -1
  float* weights;        ///< [route]
  int32_t* row_routes;   ///< [row]
  int32_t* ends;         ///< [expert]
  Block* blocks;
  std::byte* up_rows;    ///< [token] or [route], staged
  std::byte* hidden;     ///< [row, I]
  std::byte* down_rows;  ///< [row], staged
  float* bands[2];       ///< [panel, route, 64]. One is combined while the other is filled.
  size_t bytes;
};

class Layer {
 public:
  Layer(const LayerCall& call, void* workspace)
      : call_(call),
        experts_(call.experts),
        tokens_(call.out.shape[0]),
        top_k_(call.routing.top_k),
        stages_routes_(experts_.up_static_scales.present() && !call.options.x_scales.present()),
        hidden_type_(hidden_type_of(experts_, arithmetic_type_of(call))),
        up_(instruction_set(experts_.up), experts_.up, arithmetic_type_of(call)),
        down_(instruction_set(experts_.up), experts_.down, arithmetic_type_of(call)),
        buffers_(workspace, experts_, tokens_, top_k_, call.out.dtype),
        scheduler_(buffers_.blocks, experts_.up.spec.experts,
                   std::min(block_rows_of(up_.gemm), block_rows_of(down_.gemm)),
                   {up_panels(), buffers_.band_panels, up_panels() + down_.gemm.weight.panels},
                   call.read_ahead) {}

  double work() const { return top_k_ * (up_.work(tokens_) + down_.work(tokens_)); }

  /// One thread prepares a few tokens faster than all could, since they would need another barrier.
  bool prepares_alone() const { return tokens_ <= 4; }

  void prepare_alone() {
    for (int64_t token = 0; token < tokens_; ++token) prepare(token);
    sort_routes();
  }

  /// All threads call this. After a barrier, one of them sorts the routes.
  void prepare() const {
#pragma omp for schedule(static) nowait
    for (int64_t token = 0; token < tokens_; ++token) prepare(token);
  }

  void sort_routes() {
    const int64_t count = experts_.up.spec.experts;
    const auto routes = static_cast<int32_t>(tokens_ * top_k_);
    const int32_t* ids = buffers_.ids;
    int32_t* ends = buffers_.ends;
    std::fill_n(ends, count, 0);
    for (int32_t route = 0; route < routes; ++route) {
      if (ids[route] >= 0) ++ends[ids[route]];
    }
    for (int32_t expert = 0, row = 0; expert < count; ++expert) {
      const int32_t first_row = row;
      row += ends[expert];
      ends[expert] = first_row;
      if (row > first_row) scheduler_.add(expert, first_row, row);
    }
    for (int32_t route = 0; route < routes; ++route) {
      if (ids[route] >= 0) buffers_.row_routes[ends[ids[route]]++] = route;
    }
  }

  /// All threads. Nothing is written to the output, nor is the addend read, before a barrier.
  void project() {
    TileRange claimed = scheduler_.claim();
    scheduler_.work_until(up_panels(), up_.has_wide_tiles(), claimed,
                          [this](TileRange range, TileRange next) { project_up(range, next); });
    const int64_t panels = down_.gemm.weight.panels;
    for (int64_t first = 0, turn = 0; first < panels; first += buffers_.band_panels, turn ^= 1) {
      const int64_t count = std::min(buffers_.band_panels, panels - first);
      run_band(buffers_.bands[turn], first, count, claimed);
    }
  }

  void report() const {
    report_kernel({.kernel = "layer", .family = instruction_set(experts_.up).name});
  }

 private:
  /// The scheduler counts the panels of the down projection after these.
  int64_t up_panels() const { return up_.gemm.weight.panels; }
  TileRange in_down(TileRange range) const {
    return {range.block, range.panel - up_panels(), range.panels};
  }

  void run_band(float* band, int64_t first, int64_t panels, TileRange& claimed) {
    scheduler_.work_until(up_panels() + first + panels, down_.has_wide_tiles(), claimed,
                          [&](TileRange range, TileRange next) {
                            range = in_down(range);
                            project_down(range, next,
                                         band + (range.panel - first) * buffers_.panel_stride);
                          });
#pragma omp barrier
    constexpr int64_t piece_panels = 4;  // Even one token is shared among threads.
#pragma omp for collapse(2) schedule(static) nowait
    for (int64_t panel = 0; panel < panels; panel += piece_panels) {
      for (int64_t token = 0; token < tokens_; ++token) {
        combine(token, band + panel * buffers_.panel_stride, first + panel,
                std::min(piece_panels, panels - panel));
      }
    }
  }

  int32_t local_expert(int64_t id) const {
    const TensorView& map = call_.options.expert_map;
    if (map.present())
      id = id >= 0 && id < map.shape[0] ? load_integer(map, id * map.strides[0]) : -1;
    return id >= 0 && id < experts_.up.spec.experts ? static_cast<int32_t>(id) : -1;
  }

  std::byte* up_row(int64_t route) const {
    return buffers_.up_rows + (stages_routes_ ? route : route / top_k_) * up_.gemm.row_bytes;
  }
  std::byte* hidden_row(int64_t row) const {
    return buffers_.hidden + row * buffers_.hidden_row_bytes;
  }
  std::byte* down_row(int64_t row) const { return buffers_.down_rows + row * down_.gemm.row_bytes; }

  /// Finds a token's experts and weights, and stages it.
  void prepare(int64_t token) const {
    int32_t* ids = buffers_.ids + token * top_k_;
    float* weights = buffers_.weights + token * top_k_;
    if (call_.logits.present()) {
      route_token(ids, weights, call_.logits, token, call_.routing);
      for (int slot = 0; slot < top_k_; ++slot) ids[slot] = local_expert(ids[slot]);
    } else {
      const Span given = row_of(call_.weights, token);
      const int64_t* strides = call_.ids.strides;
      for (int slot = 0; slot < top_k_; ++slot) {
        ids[slot] = local_expert(load_integer(call_.ids, token * strides[0] + slot * strides[1]));
        weights[slot] = load_float(given.data, given.dtype, slot * given.stride);
      }
    }
    RowSource source{row_of(call_.x, token), row_of(call_.options.x_scales, token)};
    for (int slot = 0; slot < top_k_; ++slot) {
      if (ids[slot] < 0) continue;
      if (stages_routes_) {
        source.static_scale = static_scale_of(experts_.up_static_scales, ids[slot]);
        source.multiplier = experts_.weights_on_input ? weights[slot] : 1.0F;
      }
      up_.kernels.stage(up_row(token * top_k_ + slot), up_.gemm, source);
      if (!stages_routes_) return;
    }
  }

  /// A block's `finished_panels`, once its rows are ready for the down projection.
  static constexpr int32_t staged = -1;

  static bool is_staged(Block& block) {
    return std::atomic_ref(block.finished_panels).load(std::memory_order_acquire) == staged;
  }

  /// `held` is the block whose staged down rows are already in this thread's cache.
  NextTile next_tile(TileRange next, const Block* held) const {
    if (next.block == nullptr || next.panel < up_panels()) return up_.start_of(next);
    NextTile tile = down_.start_of(in_down(next));
    if (next.block != held && is_staged(*next.block)) {
      tile.rows = down_row(next.block->first_row);
      tile.row_bytes = next.block->rows * down_.gemm.row_bytes;
    }
    return tile;
  }

  void project_up(TileRange range, TileRange next) const {
    Block& block = *range.block;
    const std::byte* rows[largest_block_rows];
    std::byte* targets[largest_block_rows];
    float weights[largest_block_rows];
    for (int i = 0; i < block.rows; ++i) {
      const int32_t route = buffers_.row_routes[block.first_row + i];
      rows[i] = up_row(route);
      targets[i] = hidden_row(block.first_row + i);
      weights[i] = buffers_.weights[route];
    }
    // The GEMM is linear, so a routing weight on its input can be applied in the epilogue.
    up_.run(range, rows,
            {.row_factors = experts_.weights_on_input && !stages_routes_ ? weights : nullptr,
             .bias = row_of(experts_.up_bias, block.expert),
             .gate_bias = row_of(experts_.gate_bias, block.expert),
             .activation = &experts_.activation,
             .targets = targets,
             .dtype = hidden_type_},
            next_tile(next, nullptr));

    // A row's scale needs the whole row, so the thread that finishes a block stages it.
    const auto panels = static_cast<int32_t>(range.panels);
    if ((std::atomic_ref(block.finished_panels) += panels) < up_panels()) return;
    const float* scale = static_scale_of(experts_.down_static_scales, block.expert);
    for (int i = 0; i < block.rows; ++i) {
      down_.kernels.stage(down_row(block.first_row + i), down_.gemm,
                          {.values = {targets[i], hidden_type_}, .static_scale = scale});
    }
    std::atomic_ref(block.finished_panels).store(staged, std::memory_order_release);
  }

  /// `results` is the first panel's part of a band.
  void project_down(TileRange range, TileRange next, float* results) const {
    Block& block = *range.block;
    // This cannot deadlock: all up tiles have a thread, which runs them before any down tile.
    wait_until([&] { return is_staged(block); });
    const std::byte* rows[largest_block_rows];
    std::byte* targets[largest_block_rows];
    for (int i = 0; i < block.rows; ++i) {
      const int64_t route = buffers_.row_routes[block.first_row + i];
      rows[i] = down_row(block.first_row + i);
      targets[i] = reinterpret_cast<std::byte*>(results + route * panel_channels);
    }
    down_.run(range, rows,
              {.bias = row_of(experts_.down_bias, block.expert),
               .targets = targets,
               .first_target = range.panel * panel_channels,
               .panel_gap = buffers_.panel_stride - panel_channels},
              next_tile(next, &block));
  }

  /// `results` is where `first_panel` starts in its band.
  void combine(int64_t token, const float* results, int64_t first_panel, int64_t panels) const {
    const int64_t first_output = first_panel * panel_channels;
    const float* values[limits::top_k];
    float weights[limits::top_k];
    int routes = 0;
    for (int64_t route = token * top_k_; route < (token + 1) * top_k_; ++route) {
      if (buffers_.ids[route] < 0) continue;
      values[routes] = results + route * panel_channels;
      weights[routes++] = experts_.weights_on_input ? 1.0F : buffers_.weights[route];
    }
    Span addend = row_of(call_.options.addend, token);
    if (addend.data != nullptr) addend = addend.from(first_output);
    down_.kernels.combine({row_of(call_.out, token).from(first_output), addend,
                           std::min(panels * panel_channels, down_.outputs - first_output), routes,
                           values, weights, buffers_.panel_stride});
  }

  const LayerCall& call_;
  const Experts& experts_;
  int64_t tokens_;
  int top_k_;
  bool stages_routes_;
  DType hidden_type_;
  Projection up_;
  Projection down_;
  Buffers buffers_;
  Scheduler scheduler_;
};

class WholeLayer {
 public:
  explicit WholeLayer(const WholeLayerCall& call) {
    if (call.shared) add(0, *call.shared);
    add(1, call.routed);
  }

  void run(const Resources& resources) {
    double work = 0;
    bool has_router = false;
    bool alone = false;
    for_each(routers_, [&](const Linear& router) { work += router.work(), has_router = true; });
    for_each(layers_,
             [&](const Layer& layer) { work += layer.work(), alone = layer.prepares_alone(); });
    if (alone && !has_router) {
      const DefaultRounding rounding;
      for_each(layers_, &Layer::prepare_alone);
    }
    in_parallel(thread_count(resources, work), [&] {
      if (has_router) write_logits();
      if (!alone) {
        for_each(layers_, [](const Layer& layer) { layer.prepare(); });
#pragma omp barrier
      }
      if (!alone || has_router) {
#pragma omp single
        for_each(layers_, alone ? &Layer::prepare_alone : &Layer::sort_routes);
      }
      for_each(layers_, &Layer::project);
    });
    for_each(routers_, &Linear::report);
    for_each(layers_, &Layer::report);
  }

 private:
  void add(int index, const Branch& branch) {
    if (branch.router) routers_[index].emplace(*branch.router, branch.router_resources.workspace);
    layers_[index].emplace(branch.experts, branch.experts_resources.workspace);
  }

  template <class Step, class Function>
  static void for_each(std::optional<Step> (&steps)[2], const Function& function) {
    for (std::optional<Step>& step : steps) {
      if (step) std::invoke(function, *step);
    }
  }

  void write_logits() {
    for_each(routers_, [](const Linear& router) { router.prepare(); });
#pragma omp barrier
    for_each(routers_, [](Linear& router) { router.multiply(); });
#pragma omp barrier
  }

  std::optional<Linear> routers_[2];  ///< The shared expert's comes first.
  std::optional<Layer> layers_[2];
};

}  // namespace

size_t CpuBackend::layer_workspace_bytes(const Experts& experts, int64_t tokens, int64_t top_k,
                                         DType dtype) const {
  return Buffers(nullptr, experts, tokens, top_k, dtype).bytes;
}

void CpuBackend::layer(const WholeLayerCall& call) const {
  WholeLayer(call).run(call.routed.experts_resources);
}

}  // namespace turnout::cpu
