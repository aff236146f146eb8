// Step 1: c = a * b, as plainly as tiles allow. A block is one warpgroup, which computes 64 x 128
// of c and waits for each load and each product.
#include "turnout/tile/matmul.h"

#include "turnout/tile/load_store.h"

using namespace turnout::tile;

struct Operands {
  SharedTile<bf16, 64, 64> a;
  SharedTile<bf16, 64, 128> b;
};

/// a is [m, k] and b is [k, n]. Launch ceil(m / 64) * ceil(n / 128) blocks of 128 threads.
__global__ void __launch_bounds__(128)
    plain_matmul(Matrix<bf16> c, Matrix<const bf16> a, Matrix<const bf16> b) {
  auto& tiles = shared_storage<Operands>();
  const int across = (c.columns() + 127) / 128;
  const int row = blockIdx.x / across * 64;
  const int column = blockIdx.x % across * 128;

  RegisterTile<float, 128> sums = {};
  for (int k = 0; k < a.columns(); k += 64) {
    warpgroup::load(tiles.a, a, {row, k});  // Past the edges it loads zeros.
    warpgroup::load(tiles.b, b, {k, column});
    warpgroup::matmul(sums, tiles.a, tiles.b);
  }
  warpgroup::store(c, sums, {row, column});
}
