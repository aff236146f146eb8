// Step 2: c = a * b^T at about the speed of cuBLAS. One warpgroup loads, four stages ahead, while
// two others each multiply 64 x 256 of c. A block stays on its SM and takes tile after tile, so the
// loads of the next tile overlap the stores of this one.
#include "turnout/tile/load_store.h"
#include "turnout/tile/matmul.h"
#include "turnout/tile/tma.h"

using namespace turnout::tile;

constexpr int tile_rows = 128;
constexpr int tile_columns = 256;
constexpr int step = 64;
constexpr int band = 16;  // Rows of tiles. Blocks that run together then share a and b in L2.

struct Stage {
  SharedTile<bf16, 64, step> a[2];
  SharedTile<bf16, tile_columns, step> b;
};

/// The corner of tile number `tile` of c, counting down the columns of one band after another.
__device__ inline Index corner_of(int tile, int down, int across) {
  const int first = tile / (band * across) * band;
  const int height = min(band, down - first);
  const int within = tile % (band * across);
  return {(first + within % height) * tile_rows, within / height * tile_columns};
}

/// a is [m, k] and b is [n, k]. Each is a Tma or a Matrix: `load_async` takes either.
template <class A, class B>
__device__ __forceinline__ void multiply_tiles(Matrix<bf16> c, const A& a, const B& b) {
  auto& pipeline = shared_storage<Pipeline<Stage, 4>>();
  pipeline.initialize(2);
  const int down = (c.rows() + tile_rows - 1) / tile_rows;
  const int across = (c.columns() + tile_columns - 1) / tile_columns;

  const int half = warpgroup::index();
  if (half == 2) {
    warpgroup::shrink_registers<72>();
    Producer producer(pipeline);
    for (int tile = blockIdx.x; tile < down * across; tile += gridDim.x) {
      const Index corner = corner_of(tile, down, across);
      for (int k = 0; k < a.columns(); k += step) {
        Stage& stage = producer.acquire();
        warpgroup::load_async(stage.a[0], a, {corner.row, k}, producer);
        warpgroup::load_async(stage.a[1], a, {corner.row + 64, k}, producer);
        warpgroup::load_async(stage.b, b, {corner.column, k}, producer);
        producer.commit();
      }
    }
  } else {
    warpgroup::grow_registers<216>();
    Consumer consumer(pipeline);
    for (int tile = blockIdx.x; tile < down * across; tile += gridDim.x) {
      RegisterTile<float, tile_columns> sums = {};
      for (int k = 0; k < a.columns(); k += step) {
        const Stage& stage = consumer.take();
        warpgroup::matmul_async(sums, stage.a[half], transposed(stage.b));
        // One product stays in flight, so the tensor cores never idle. The one before it is done.
        warpgroup::wait_for_matmul<1>(sums);
        if (k > 0) consumer.release();
      }
      warpgroup::wait_for_matmul(sums);
      if (a.columns() > 0) consumer.release();
      const Index corner = corner_of(tile, down, across);
      warpgroup::store(c, sums, {corner.row + half * 64, corner.column});
    }
  }
}

// Launch any of these with 384 threads, and one block for each SM.

/// For a caller that can make descriptors, as turnout.tile does for torch tensors.
__global__ void __launch_bounds__(384, 1)
    matmul_from_descriptors(Matrix<bf16> c, const __grid_constant__ Tma<const bf16> a,
                            const __grid_constant__ Tma<const bf16> b) {
  multiply_tiles(c, a, b);
}

/// For a caller that passes only pointers and integers, as tinygrad does.
__global__ void __launch_bounds__(384, 1)
    matmul_from_pointers(bf16* c, const bf16* a, const bf16* b, int m, int n, int k) {
  multiply_tiles(Matrix<bf16>(c, m, n), Matrix<const bf16>(a, m, k), Matrix<const bf16>(b, n, k));
}

/// The same with static extents, for TinyJit, which replays no constant integers.
template <int M, int N, int K>
__global__ void __launch_bounds__(384, 1) matmul_of_shape(bf16* c, const bf16* a, const bf16* b) {
  multiply_tiles(Matrix<bf16>(c, M, N), Matrix<const bf16, M, K>(a), Matrix<const bf16, N, K>(b));
}
