// Kernels for test_moves.py. Most take the tile of `in` at `from` along one path to `out` at `to`.
#include "turnout/tile/load_store.h"
#include "turnout/tile/map.h"
#include "turnout/tile/tma.h"

using namespace turnout::tile;

template <class T, int Rows, int Columns>
__global__ void through_shared(Global<T> out, Index to, Global<const T> in, Index from) {
  auto& tile = shared_storage<SharedTile<T, Rows, Columns>>();
  warpgroup::load(tile, in, from);
  warpgroup::store(out, tile, to);
}

template <class T, int Rows, int Columns>
__global__ void through_pipeline(Global<T> out, Index to, Global<const T> in, Index from) {
  auto& pipeline = shared_storage<Pipeline<SharedTile<T, Rows, Columns>, 1>>();
  pipeline.initialize(1);
  Producer producer(pipeline);
  Consumer consumer(pipeline);
  warpgroup::load_async(producer.acquire(), in, from, producer);
  producer.commit();
  warpgroup::store(out, consumer.take(), to);
}

template <class T, int Rows, int Columns>
__global__ void through_tma(const __grid_constant__ Tma<T> out, Index to,
                            const __grid_constant__ Tma<const T> in, Index from) {
  auto& pipeline = shared_storage<Pipeline<SharedTile<T, Rows, Columns>, 1>>();
  pipeline.initialize(1);
  Producer producer(pipeline);
  Consumer consumer(pipeline);
  warpgroup::load_async(producer.acquire(), in, from, producer);
  producer.commit();
  auto& tile = consumer.take();
  warpgroup::store_async(out, tile, to);
  warpgroup::wait_for_stores();
  tile(warpgroup::thread_index() % Rows, warpgroup::thread_index() / Rows) = {};
}

template <class Out, class Held, class In, int Columns>
__global__ void through_registers(Global<Out> out, Index to, Global<const In> in, Index from) {
  RegisterTile<Held, Columns> tile;
  warpgroup::load(tile, in, from);
  warpgroup::store(out, tile, to);
}

template <class Out, class In, int Columns>
__global__ void registers_then_shared(Global<Out> out, Index to, Global<const In> in, Index from) {
  auto& shared = shared_storage<SharedTile<Out, 64, Columns>>();
  RegisterTile<In, Columns> tile;
  warpgroup::load(tile, in, from);
  warpgroup::store(shared, tile);
  warpgroup::store(out, shared, to);
}

template <class Out, class In, int Columns>
__global__ void shared_then_registers(Global<Out> out, Index to, Global<const In> in, Index from) {
  auto& shared = shared_storage<SharedTile<In, 64, Columns>>();
  RegisterTile<Out, Columns> tile;
  warpgroup::load(shared, in, from);
  warpgroup::load(tile, shared);
  warpgroup::store(out, tile, to);
}

/// Row `to.row` of `out` goes by registers first, and the next row by shared memory first.
template <class V>
__global__ void through_vectors(Global<float> out, Index to, Global<const bf16> in, Index from) {
  auto& shared = shared_storage<SharedVector<f16, V::length>>();
  V vector;
  warpgroup::load(vector, in, from);
  warpgroup::store(shared, vector);
  warpgroup::store(out, shared, to);
  ++from.row;
  ++to.row;
  warpgroup::load(shared, in, from);
  warpgroup::load(vector, shared);
  warpgroup::store(out, vector, to);
}

/// `in` is [batches, Depth, rows, Columns]. `out` gets its first two rows with batch and depth
/// exchanged, and `facts` what the layout says of itself.
template <int Depth, int Columns>
__global__ void from_raw_pointers(float* out, int64_t* facts, const float* in, int batches,
                                  int rows) {
  const Global<const float, dynamic, Depth, dynamic, Columns> source(in, batches, rows);
  const auto target = Global<float>(out, batches, Depth, rows, Columns)
                          .with_strides(rows * Columns, batches * rows * Columns, Columns)
                          .first_rows(2);
  const Index at = {static_cast<int>(blockIdx.x / Depth), static_cast<int>(blockIdx.x % Depth), 0,
                    0};
  RegisterTile<float, 8> tile;
  warpgroup::load(tile, source, at);
  warpgroup::store(target, tile, at);
  if (blockIdx.x != 0 || threadIdx.x != 0) return;
  const int64_t told[] = {source.batches(),
                          source.depth(),
                          source.rows(),
                          source.columns(),
                          source.batch_stride(),
                          source.depth_stride(),
                          source.row_stride(),
                          &source[{1, 2, 3, 4}] - source.data(),
                          source.first_rows(99).rows(),
                          source.first_rows(-1).rows()};
  for (const int64_t fact : told) *facts++ = fact;
}

/// One warpgroup loads a square and a vector. The other writes out[r][c] = in[c][r] + vector[c].
template <int Size>
__global__ void shared_elements(Matrix<float, Size, Size> out, Matrix<const float, Size, Size> in,
                                Vector<const float, Size> added) {
  struct Storage {
    SharedTile<float, Size, Size> loaded;
    SharedTile<float, Size, Size> turned;
    SharedVector<float, Size> vector;
  };
  auto& shared = shared_storage<Storage>();
  if (warpgroup::index() == 0) {
    warpgroup::load(shared.loaded, in, {});
    warpgroup::load(shared.vector, added, {});
  }
  block::sync();
  if (warpgroup::index() == 0) return;
  for (int i = warpgroup::thread_index(); i < Size * Size; i += warpgroup_threads) {
    shared.turned(i / Size, i % Size) = shared.loaded(i % Size, i / Size) + shared.vector[i % Size];
  }
  warpgroup::sync();
  warpgroup::store(out, shared.turned, {});
}

/// Each of two consumers copies every matrix of `first` and `second`, which share each stage.
template <int Stages>
__global__ void relay(Global<float, 2> out, const __grid_constant__ Tma<const float> first,
                      Global<const float, 1> second) {
  struct Both {
    SharedTile<float, 64, 32> tiles[2];
  };
  auto& pipeline = shared_storage<Pipeline<Both, Stages>>();
  pipeline.initialize(2);
  const int role = warpgroup::index();
  if (role == 2) {
    Producer producer(pipeline);
    for (int depth = 0; depth < first.depth(); ++depth) {
      Both& stage = producer.acquire();
      warpgroup::load_async(stage.tiles[0], first, {depth, 0, 0}, producer);
      warpgroup::load_async(stage.tiles[1], second, {depth, 0, 0}, producer);
      producer.commit();
    }
  } else {
    Consumer consumer(pipeline);
    for (int depth = 0; depth < first.depth(); ++depth) {
      const Both& stage = consumer.take();
      warpgroup::store(out, stage.tiles[0], {role, depth, 0, 0});
      warpgroup::store(out, stage.tiles[1], {role, depth, 0, 32});
      consumer.release();
    }
  }
}
