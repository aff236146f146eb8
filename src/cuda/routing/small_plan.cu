// The plan of a decode step, where all that counts is how many instructions lie between the logits
// and the first weight load. A thread has one route, and finds its row by comparing with all
// others.
#include "core/tuning.h"
#include "cuda/activations/convert_rows.cuh"
#include "cuda/common/runtime.h"
#include "cuda/routing/plan.h"
#include "cuda/routing/route.cuh"

namespace turnout::cuda {
namespace {

constexpr int max_routes = 128;
constexpr int route_bits = 7;
constexpr uint32_t no_expert = 0x7FFFFFFF;

struct Storage {
  tile::Quad keys[max_routes / 4];  ///< Expert, then route: rows come in this order.
  int32_t ids[max_routes];
  float weights[max_routes];
  int32_t tiles;
  int32_t rows;
};

/// How many routes come before this one, before its expert's, and before the next expert's.
struct Position {
  int row = 0;
  int first = 0;
  int end = 0;
};

TURNOUT_DEVICE Position position_of(uint32_t key, const Storage& storage, int routes) {
  const uint32_t lowest = key >> route_bits << route_bits;
  Position position;
#pragma unroll 1
  for (int first = 0; first < routes; first += 4) {
    const tile::Quad others = storage.keys[first / 4];
#pragma unroll
    for (const uint32_t other : others.word) {
      position.row += other < key ? 1 : 0;
      position.first += other < lowest ? 1 : 0;
      position.end += other < lowest + max_routes ? 1 : 0;
    }
  }
  return position;
}

TURNOUT_DEVICE void route_tokens(const PlanJob& job, Storage& storage) {
  const int token = static_cast<int>(threadIdx.x) / tile::warp_threads;
  if (token < job.tokens) {
    const int first_key = token * job.route.key_count();
    Router(job.route, reinterpret_cast<uint32_t*>(&storage + 1) + first_key, token)
        .run({storage.ids, DType::int32, job.top_k}, {storage.weights, DType::float32, job.top_k},
             token);
  }
  ptx::block_sync();
}

__global__ void __launch_bounds__(convert_warps * 32, 1)
    plan_few_routes(const __grid_constant__ PlanJob job) {
  const int route = static_cast<int>(threadIdx.x);
  const int routes = job.tokens * job.top_k;
  const int token = route / job.top_k;
  const int slot = route - token * job.top_k;
  follow_previous_kernel();
  if (blockIdx.x > 0) return convert_in_cta(job.convert, static_cast<int>(blockIdx.x) - 1);
  auto& storage = *reinterpret_cast<Storage*>(ptx::shared_memory());
  const bool routing = job.route.logits.present();
  if (routing) route_tokens(job, storage);
  if (route >= max_routes) return;
  int expert = -1;
  float weight = 0.0F;
  if (route < routes) {
    weight = routing ? storage.weights[route] : job.weights.real(token, slot);
    expert = local_expert(job, routing ? storage.ids[route] : job.ids.integer(token, slot));
  }
  const uint32_t key = expert >= 0 ? expert << route_bits | route : no_expert;
  storage.keys[route / 4].word[route % 4] = key;
  if (route == 0) storage.tiles = storage.rows = 0;
  ptx::bar_sync(1, max_routes);
  const PlanArrays& out = job.out;
  if (expert >= 0) {
    const Position at = position_of(key, storage, routes);
    out.inverse[route] = at.row;
    out.packed_token[at.row] = token;
    out.packed_expert[at.row] = expert;
    out.packed_weight[at.row] = weight;
    if (at.row == at.first) {
      // The tiles' order decides only which SM runs each, so atomics may hand out their places.
      atomicAdd(&storage.rows, at.end - at.first);
      for (int row = at.first; row < at.end; row += out.table.width) {
        out.table.tiles[atomicAdd(&storage.tiles, 1)] = {expert, row,
                                                         min(at.end - row, out.table.width)};
      }
    }
  } else if (route < routes) {
    out.inverse[route] = -1;
  }
  ptx::bar_sync(1, max_routes);
  if (route == 0) {
    out.table.publish_count(storage.tiles);
    *out.packed_rows = storage.rows;
  }
}

}  // namespace

void plan_layer(PlanJob job, int cta_shared_bytes, cudaStream_t stream) {
  const int shared_bytes =
      static_cast<int>(sizeof(Storage)) + convert_warps * job.route.key_count() * 4;
  const int most_tokens = job.route.logits.present() ? convert_warps : max_routes;
  if (job.tokens > most_tokens || job.tokens * job.top_k > max_routes ||
      shared_bytes > cta_shared_bytes || tuning().plan_chunk_tokens > 0) {
    return plan(job, stream);
  }
  const int64_t convert_ctas = shape_conversion(job.convert);
  launch(plan_few_routes,
         {.ctas = 1 + convert_ctas,
          .threads = convert_warps * tile::warp_threads,
          .shared_bytes = shared_bytes,
          .pdl = true},
         job, stream);
}

}  // namespace turnout::cuda
