// The plan of a decode step, where all that counts is how many instructions lie between the logits
// and the first weight load. A thread has one route. Atomics hand out the rows and the tiles: their
// order decides where a route is computed, and never its bits.
#include "core/tuning.h"
#include "cuda/common/runtime.h"
#include "cuda/routing/plan.h"
#include "cuda/routing/route.cuh"
#include "cuda/routing/spare_cta.cuh"

namespace turnout::cuda {
namespace {

constexpr int max_routes = convert_warps * tile::warp_threads;

/// A number for each expert follows it, and then each warp's keys.
struct Storage {
  int32_t ids[max_routes];
  float weights[max_routes];
  int32_t tiles;
  int32_t rows;
};

TURNOUT_DEVICE void route_tokens(const PlanJob& job, Storage& storage, uint32_t* keys) {
  const int warp = static_cast<int>(threadIdx.x) / tile::warp_threads;
#pragma unroll 1
  for (int token = warp; token < job.tokens; token += convert_warps) {
    Router(job.route, keys + warp * job.route.key_count(), token)
        .run({storage.ids, DType::int32, job.top_k}, {storage.weights, DType::float32, job.top_k},
             token);
  }
}

/// An expert's first route. Returns its first row.
TURNOUT_DEVICE int claim_rows(const TileTable& table, Storage& storage, int expert, int rows) {
  const int first = atomicAdd(&storage.rows, rows);
#pragma unroll 1
  for (int row = 0; row < rows; row += table.width) {
    table.tiles[atomicAdd(&storage.tiles, 1)] = {expert, first + row, min(rows - row, table.width)};
  }
  return first;
}

__global__ void __launch_bounds__(max_routes, 1)
    plan_few_routes(const __grid_constant__ PlanJob job) {
  if (blockIdx.x > 0) {
    follow_previous_kernel();
    return run_spare_cta(job, static_cast<int>(blockIdx.x) - 1);
  }
  auto& storage = *reinterpret_cast<Storage*>(ptx::shared_memory());
  auto* counts = reinterpret_cast<int32_t*>(&storage + 1);  // Later, the first rows.
  const int route = static_cast<int>(threadIdx.x);
  const bool exists = route < job.tokens * job.top_k;
  const int token = route / job.top_k;
  const int slot = route - token * job.top_k;
  for (int expert = route; expert < job.experts; expert += max_routes) counts[expert] = 0;
  if (route == 0) storage.tiles = storage.rows = 0;
  if (route < tile::warp_threads) prefetch_bias(job.route);
  follow_previous_kernel();

  const bool routing = job.route.logits.present();
  if (routing) route_tokens(job, storage, reinterpret_cast<uint32_t*>(counts + job.experts));
  ptx::block_sync();
  int expert = -1;
  float weight = 0.0F;
  if (exists) {
    weight = routing ? storage.weights[route] : job.weights.real(token, slot);
    expert = local_expert(
        job, routing ? storage.ids[route] : job.ids.integer(token, slot) - job.senders.id_offset());
  }
  const int rank = expert >= 0 ? atomicAdd(&counts[expert], 1) : -1;
  ptx::block_sync();
  const PlanArrays& out = job.out;
  if (rank == 0) counts[expert] = claim_rows(out.table, storage, expert, counts[expert]);
  ptx::block_sync();
  const int row = expert >= 0 ? counts[expert] + rank : -1;
  if (exists) out.inverse[route] = row;
  if (expert >= 0) {
    out.packed_token[row] = token;
    out.packed_expert[row] = expert;
    out.packed_weight[row] = weight;
    job.senders.address(row, route);
  }
  if (route == 0) {
    out.table.publish_count(storage.tiles);
    *out.packed_rows = storage.rows;
  }
}

}  // namespace

void plan_layer(PlanJob job, cudaStream_t stream) {
  const int shared_bytes =
      static_cast<int>(sizeof(Storage)) + (job.experts + convert_warps * job.route.key_count()) * 4;
  // A warp routes a second token in less time than a second launch takes, unless experts are many.
  const int passes = job.route.experts <= 128 ? 2 : 1;
  const int most_tokens = job.route.logits.present() ? passes * convert_warps : max_routes;
  if (job.tokens > most_tokens || job.tokens * job.top_k > max_routes ||
      shared_bytes > least_cta_shared_bytes || tuning().plan_chunk_tokens > 0) {
    return plan(job, stream);
  }
  const int64_t convert_ctas = shape_conversion(job.convert);
  launch(plan_few_routes,
         {.ctas = 1 + job.prefetch.ctas() + convert_ctas,
          .threads = max_routes,
          .shared_bytes = shared_bytes,
          .pdl = true},
         job, stream);
}

}  // namespace turnout::cuda
