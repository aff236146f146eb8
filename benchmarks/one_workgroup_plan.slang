// The baseline of vulkan_plan.py: the plan in one workgroup, after the design of oarust's
// moe_expert_plan. It counts with shared atomics, then takes the routes 256 at a time and ranks
// each such chunk with one prefix sum for each expert. It takes up to 256 experts and only valid
// int32 ids.

StructuredBuffer<uint> ids;
RWStructuredBuffer<uint> counts;
RWStructuredBuffer<uint> offsets;
RWStructuredBuffer<uint> packed_token;
RWStructuredBuffer<uint> packed_expert;
RWStructuredBuffer<uint> packed_slot;
RWStructuredBuffer<uint> inverse;

static const uint threads = 256;

groupshared uint next_row[threads];
groupshared uint sums[2][threads];

// How many threads up to this one are `chosen`. Two copies of the sums need one barrier a step.
uint chosen_so_far(bool chosen, uint thread) {
  uint sum = chosen ? 1 : 0;
  [ForceUnroll]
  for (uint step = 0; step < 8; ++step) {
    sums[step % 2][thread] = sum;
    GroupMemoryBarrierWithGroupSync();
    if (thread >= (1u << step)) sum += sums[step % 2][thread - (1u << step)];
  }
  return sum;
}

[shader("compute")]
[numthreads(threads, 1, 1)]
void plan(uniform uint routes, uniform uint top_k, uniform uint experts,
          uint thread: SV_GroupIndex) {
  next_row[thread] = 0;
  GroupMemoryBarrierWithGroupSync();
  for (uint route = thread; route < routes; route += threads) {
    InterlockedAdd(next_row[ids[route]], 1);
  }
  GroupMemoryBarrierWithGroupSync();
  if (thread == 0) {
    uint rows = 0;
    for (uint expert = 0; expert < experts; ++expert) {
      let count = next_row[expert];
      counts[expert] = count;
      offsets[expert] = rows;
      next_row[expert] = rows;
      rows += count;
    }
    offsets[experts] = rows;
  }
  GroupMemoryBarrierWithGroupSync();

  for (uint chunk = 0; chunk < routes; chunk += threads) {
    let route = chunk + thread;
    uint own = experts;
    if (route < routes) own = ids[route];
    uint row = route < routes ? next_row[own] : 0;
    for (uint expert = 0; expert < experts; ++expert) {
      let place = chosen_so_far(own == expert, thread);
      if (own == expert) row += place - 1;
      if (thread == threads - 1) next_row[expert] += place;
    }
    GroupMemoryBarrierWithGroupSync();
    if (route < routes) {
      packed_token[row] = route / top_k;
      packed_expert[row] = own;
      packed_slot[row] = route;
      inverse[route] = row;
    }
  }
}
