// Packs routes by expert: a stable counting sort in three passes. docs/vulkan.md says how to bind
// and dispatch them.
//
// The routes are cut into equal chunks, one for each workgroup. `count` counts a chunk's routes by
// expert, `scan` sums each expert's counts over the chunks, and `place` gives each route its row.
// No pass uses a subgroup operation, waits for another workgroup, or shares more than the 16 KiB
// that every Vulkan device has.

// The push constants of every pass.
struct Sizes {
  uint routes;    // tokens * top_k
  uint top_k;
  uint experts;   // 1 to max_experts
  uint chunks;    // At least 1. The result does not depend on it.
  uint id_words;  // 1 for int32 ids, 2 for int64
};

[[vk::binding(0, 0)]] StructuredBuffer<uint> ids;              // [route, word]
[[vk::binding(1, 0)]] RWStructuredBuffer<uint> counts;         // [expert]
[[vk::binding(2, 0)]] RWStructuredBuffer<uint> offsets;        // [expert + 1]
[[vk::binding(3, 0)]] RWStructuredBuffer<uint> packed_token;   // [row]
[[vk::binding(4, 0)]] RWStructuredBuffer<uint> packed_expert;  // [row]
[[vk::binding(5, 0)]] RWStructuredBuffer<uint> packed_slot;    // [row]
[[vk::binding(6, 0)]] RWStructuredBuffer<uint> inverse;        // [route]
// [chunk, expert]. After `count`, the chunk's routes; after `scan`, those of all earlier chunks;
// within `place`, the row that the chunk's next route gets.
[[vk::binding(7, 0)]] globallycoherent RWStructuredBuffer<uint> workspace;

static const uint threads = 256;
static const uint max_experts = 4096;
static const uint nothing = 0xFFFFFFFF;  // -1

struct Span {
  uint begin;
  uint end;
};

// Piece `index` of `length` things cut into `pieces`. The last pieces may be short or empty.
Span cut(uint length, uint pieces, uint index) {
  let size = (length + pieces - 1) / pieces;
  return {min(index * size, length), min(index * size + size, length)};
}

uint counter_at(Sizes sizes, uint chunk, uint expert) { return chunk * sizes.experts + expert; }

// Read as unsigned, a negative id is too large as well.
uint expert_of(Sizes sizes, uint route) {
  let low = ids[route * sizes.id_words];
  uint high = 0;
  if (sizes.id_words == 2) high = ids[route * 2 + 1];
  return low < sizes.experts && high == 0 ? low : nothing;
}

// ---- Pass 1: one workgroup for each chunk.

groupshared uint histogram[max_experts];

[shader("compute")]
[numthreads(threads, 1, 1)]
void count(uniform Sizes sizes, uint3 group: SV_GroupID, uint thread: SV_GroupIndex) {
  for (uint expert = thread; expert < sizes.experts; expert += threads) histogram[expert] = 0;
  GroupMemoryBarrierWithGroupSync();

  let chunk = cut(sizes.routes, sizes.chunks, group.x);
  for (uint route = chunk.begin + thread; route < chunk.end; route += threads) {
    let expert = expert_of(sizes, route);
    if (expert != nothing) InterlockedAdd(histogram[expert], 1);
  }
  GroupMemoryBarrierWithGroupSync();

  for (uint expert = thread; expert < sizes.experts; expert += threads) {
    workspace[counter_at(sizes, group.x, expert)] = histogram[expert];
  }
}

// ---- Pass 2: one workgroup for every 8 experts, each of which 32 threads share.

static const uint scan_experts = 8;
static const uint scan_parts = threads / scan_experts;

groupshared uint partial_sums[threads];

// The sum of `value` over the threads `thread - stride`, `thread - 2 * stride` and so on.
// Every thread calls it, once in a pass. It leaves each thread's inclusive sum in `partial_sums`.
uint sum_before(uint value, uint thread, uint stride) {
  uint sum = value;
  partial_sums[thread] = sum;
  GroupMemoryBarrierWithGroupSync();
  for (uint reach = stride; reach < threads; reach *= 2) {
    if (thread >= reach) sum += partial_sums[thread - reach];
    GroupMemoryBarrierWithGroupSync();  // All have read the last step's sums.
    partial_sums[thread] = sum;
    GroupMemoryBarrierWithGroupSync();  // All have written this step's.
  }
  return sum - value;
}

[shader("compute")]
[numthreads(threads, 1, 1)]
void scan(uniform Sizes sizes, uint3 group: SV_GroupID, uint thread: SV_GroupIndex) {
  let expert = group.x * scan_experts + thread % scan_experts;
  let part = thread / scan_experts;
  let exists = expert < sizes.experts;
  let chunks = cut(exists ? sizes.chunks : 0, scan_parts, part);

  uint own = 0;
  for (uint chunk = chunks.begin; chunk < chunks.end; ++chunk) {
    own += workspace[counter_at(sizes, chunk, expert)];
  }
  uint before = sum_before(own, thread, scan_experts);
  for (uint chunk = chunks.begin; chunk < chunks.end; ++chunk) {
    let routes = workspace[counter_at(sizes, chunk, expert)];
    workspace[counter_at(sizes, chunk, expert)] = before;
    before += routes;
  }
  if (exists && part == scan_parts - 1) counts[expert] = before;
}

// ---- Pass 3: one workgroup for each chunk, which it takes in tiles of one route a thread.

// To rank its route, a thread needs the set of the tile's threads that have the same expert. A bit
// set for each expert would take 128 KiB. But an id is two digits in base 64, so that set is the
// intersection of one for the low digit and one for the high digit: 4 KiB for any number of experts.
static const uint base = 64;
static const uint set_words = threads / 32;

// [word, low digits and then high digits], so that different digits fall in different banks.
groupshared uint digit_sets[set_words][2 * base];

uint low_set(uint expert) { return expert % base; }
uint high_set(uint expert) { return base + expert / base; }

struct Rank {
  uint before;  // The tile's earlier routes to the same expert.
  uint total;   // All of its routes to that expert.
};

// Every thread calls it, with a barrier between two calls.
Rank rank_in_tile(uint expert, uint thread) {
  for (uint i = thread; i < set_words * 2 * base; i += threads) {
    digit_sets[i / (2 * base)][i % (2 * base)] = 0;
  }
  GroupMemoryBarrierWithGroupSync();

  let own_word = thread / 32;
  let own_bit = 1u << (thread % 32);
  if (expert != nothing) {
    InterlockedOr(digit_sets[own_word][low_set(expert)], own_bit);
    InterlockedOr(digit_sets[own_word][high_set(expert)], own_bit);
  }
  GroupMemoryBarrierWithGroupSync();

  Rank rank = {0, 0};
  if (expert == nothing) return rank;
  for (uint word = 0; word < set_words; ++word) {
    let same = digit_sets[word][low_set(expert)] & digit_sets[word][high_set(expert)];
    if (word == own_word) rank.before = rank.total + countbits(same & (own_bit - 1));
    rank.total += countbits(same);
  }
  return rank;
}

// Adds each expert's offset to the chunk's counters, and returns the number of rows in use. Every
// workgroup sums the counts for itself, which saves a pass.
uint start_rows(Sizes sizes, uint chunk, uint thread) {
  let experts = cut(sizes.experts, threads, thread);
  uint own = 0;
  for (uint expert = experts.begin; expert < experts.end; ++expert) own += counts[expert];
  uint offset = sum_before(own, thread, 1);
  for (uint expert = experts.begin; expert < experts.end; ++expert) {
    workspace[counter_at(sizes, chunk, expert)] += offset;
    if (chunk == 0) offsets[expert] = offset;
    offset += counts[expert];
  }
  let rows = partial_sums[threads - 1];
  if (chunk == 0 && thread == 0) offsets[sizes.experts] = rows;
  return rows;
}

void write_row(uint row, uint token, uint expert, uint route) {
  packed_token[row] = token;
  packed_expert[row] = expert;
  packed_slot[row] = route;
}

[shader("compute")]
[numthreads(threads, 1, 1)]
void place(uniform Sizes sizes, uint3 group: SV_GroupID, uint thread: SV_GroupIndex) {
  let rows = start_rows(sizes, group.x, thread);
  let chunk = cut(sizes.routes, sizes.chunks, group.x);
  for (uint tile = chunk.begin; tile < chunk.end; tile += threads) {
    let route = tile + thread;
    uint expert = nothing;
    if (route < chunk.end) expert = expert_of(sizes, route);
    let rank = rank_in_tile(expert, thread);

    AllMemoryBarrierWithGroupSync();  // The chunk's counters are up to date.
    uint row = nothing;
    if (expert != nothing) row = workspace[counter_at(sizes, group.x, expert)] + rank.before;
    AllMemoryBarrierWithGroupSync();  // All have read them, so each expert's last route moves on.
    if (expert != nothing) {
      if (rank.before + 1 == rank.total) workspace[counter_at(sizes, group.x, expert)] = row + 1;
      write_row(row, route / sizes.top_k, expert, route);
    }

    if (route < chunk.end) {
      inverse[route] = row;
      // There are as many rows as routes, so each route clears its namesake if that is unused.
      if (route >= rows) write_row(route, nothing, nothing, nothing);
    }
  }
}
