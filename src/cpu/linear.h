// Dense and grouped GEMMs: stage every row, then sweep the tiles.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/backend.h"
#include "core/report.h"
#include "core/workspace.h"
#include "cpu/projection.h"

namespace turnout::cpu {

struct LinearBuffers {
  LinearBuffers(void* workspace, const TensorView& x, const PackedWeight& weight) {
    WorkspaceCutter cutter(workspace);
    offsets = cutter.take<int64_t>(weight.spec.experts + 1);
    blocks = cutter.take<Block>(most_blocks(x.shape[0], weight.spec.experts));
    rows = cutter.take<std::byte>(x.shape[0] * gemm_of(weight, x.dtype, false).row_bytes);
    bytes = cutter.used_bytes();
  }

  int64_t* offsets;  ///< [E + 1], in order and in range
  Block* blocks;
  std::byte* rows;
  size_t bytes;
};

class Linear {
 public:
  Linear(const LinearCall& call, void* workspace)
      : call_(call),
        projection_(instruction_set(call.weight), call.weight, call.x.dtype),
        buffers_(workspace, call.x, call.weight),
        scheduler_(buffers_.blocks, call.weight.spec.experts, block_rows_of(projection_.gemm),
                   {projection_.gemm.weight.panels}) {
    const int64_t rows = call.x.shape[0];
    int64_t* offsets = buffers_.offsets;
    for (int64_t e = 0; e <= call.weight.spec.experts; ++e) {
      const int64_t given = call.offsets.present()
                                ? load_integer(call.offsets, e * call.offsets.strides[0])
                                : e * rows;
      offsets[e] = std::clamp(given, e == 0 ? 0 : offsets[e - 1], rows);
      if (e > 0) scheduler_.add(e - 1, offsets[e - 1], offsets[e]);
    }
  }

  double work() const { return projection_.work(call_.x.shape[0]); }

  /// All threads of a parallel region call this, and then `multiply` after a barrier.
  void prepare() const {
#pragma omp for schedule(static) nowait
    for (int64_t row = 0; row < call_.x.shape[0]; ++row) prepare(row);
  }

  void multiply() {
    TileRange claimed = scheduler_.claim();
    scheduler_.work_until(projection_.gemm.weight.panels, projection_.has_wide_tiles(), claimed,
                          [this](TileRange range, TileRange next) { multiply(range, next); });
  }

  void report() const {
    report_kernel({.kernel = "linear", .family = instruction_set(call_.weight).name});
  }

 private:
  std::byte* staged(int64_t row) const { return buffers_.rows + row * projection_.gemm.row_bytes; }

  /// Stages a row, or writes its zeros if it has no expert.
  void prepare(int64_t row) const {
    const int64_t experts = call_.weight.spec.experts;
    const int64_t* offsets = buffers_.offsets;
    const int64_t expert = std::upper_bound(offsets, offsets + experts + 1, row) - offsets - 1;
    if (expert < 0 || expert == experts) {
      projection_.kernels.combine(
          {.target = row_of(call_.out, row), .outputs = projection_.outputs});
      return;
    }
    const RowSource source{row_of(call_.x, row), row_of(call_.options.x_scales, row),
                           static_scale_of(call_.options.static_scales, expert)};
    projection_.kernels.stage(staged(row), projection_.gemm, source);
  }

  void multiply(TileRange range, TileRange next) const {
    const Block& block = *range.block;
    const std::byte* rows[largest_block_rows];
    std::byte* targets[largest_block_rows];
    for (int i = 0; i < block.rows; ++i) {
      rows[i] = staged(block.first_row + i);
      targets[i] = row_of(call_.out, block.first_row + i).data;
    }
    projection_.run(range, rows,
                    {.bias = row_of(call_.options.bias, block.expert),
                     .alpha = call_.alpha,
                     .targets = targets,
                     .dtype = call_.out.dtype,
                     .stride = call_.out.strides[1]},
                    projection_.start_of(next));
  }

  const LinearCall& call_;
  Projection projection_;
  LinearBuffers buffers_;
  Scheduler scheduler_;
};

}  // namespace turnout::cpu
