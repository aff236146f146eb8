// Step 3: an epilogue of one's own on the grouped GEMM. For row r of expert e it computes
//
//     out[r] = scales[r] * mish(rows[r] * weights[e]^T + bias[e])
//
// with an activation that Turnout's own kernels do not have.
#include "turnout/tile/grouped_gemm.h"
#include "turnout/tile/load_store.h"
#include "turnout/tile/map.h"

using namespace turnout::tile;

/// x * tanh(log(1 + e^x)), with one exponential. From 20 on, the factor is 1.
__device__ inline float mish(float x) {
  const float power = expf(fminf(x, 20.0F));
  const float square = power * (power + 2.0F);
  return x * square / (square + 2.0F);
}

/// `offsets` is that of turnout.plan, and `rows` are in its order. Launch 384 threads a block.
__global__ void __launch_bounds__(grouped_gemm_threads, 1)
    grouped_mish(Matrix<bf16> out, const __grid_constant__ Tma<const bf16> rows,
                 const __grid_constant__ Tma<const bf16> weights, const int32_t* offsets,
                 Matrix<const float> bias, Vector<const float> scales) {
  using Sums = RegisterTile<float, grouped_gemm_columns>;
  block::grouped_gemm(rows, weights, offsets, [&](Sums& sums, GroupedTile tile) {
    PerColumn<float, grouped_gemm_columns> biases;
    PerRow<float> factors;
    warpgroup::load(biases, bias, {tile.expert, tile.column});
    warpgroup::load(factors, scales, {tile.row});
    warpgroup::map(
        sums, [](float sum, float added, float factor) { return factor * mish(sum + added); }, sums,
        biases, factors);
    warpgroup::store(out.first_rows(tile.end_row), sums, {tile.row, tile.column});
  });
}
