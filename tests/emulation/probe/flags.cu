// Probes ptx/flags.h.
#include "turnout/tile/ptx/copy.h"
#include "turnout/tile/ptx/flags.h"

#include "probe.h"

namespace turnout::probe {
namespace {

namespace ptx = tile::ptx;

constexpr int blocks = 3;  // Few enough to run together anywhere.

struct Params {
  uint64_t* counters;  ///< Blocks that have written, and tickets.
  uint32_t* words;     ///< [block], then a quad.
  uint32_t* out;       ///< [block][2], then [ticket]
  tile::Quad* quads;   ///< [block]
};

__global__ void exchange(const Params params) {
  const uint32_t block = blockIdx.x;
  if (threadIdx.x != 0) return;
  ptx::prefetch_line(params.words);
  ptx::prefetch_bytes(params.words, 16);
  params.words[block] = 100 + block;
  ptx::add_release(params.counters, 1);
  while (ptx::load_acquire(params.counters) != blocks) ptx::poll_again();
  params.out[block * 2] = ptx::load_relaxed(params.words + (block + 1) % blocks);

  ptx::store_relaxed(params.words + 4 + block, block + 1);
  tile::Quad quad = {};
  while (quad.word[0] == 0 || quad.word[1] == 0 || quad.word[2] == 0) {
    quad = ptx::load_relaxed(reinterpret_cast<const tile::Quad*>(params.words + 4));
    ptx::poll_again();
  }
  ptx::store_global(params.quads + block, {block, 1, 2, 3});
  params.out[block * 2 + 1] = quad.word[0] + quad.word[1] * 10 + quad.word[2] * 100;

  uint64_t ticket = 0;
  for (uint64_t held = 0;; ticket = held) {
    held = ptx::compare_and_swap(params.counters + 1, ticket, ticket + 1);
    if (held == ticket) break;
  }
  params.out[blocks * 2 + ticket] = 1;
}

}  // namespace

void probe_flags() {
  const DeviceArray<uint64_t> counters(std::vector<uint64_t>(2));
  const DeviceArray<uint32_t> words(std::vector<uint32_t>(8));
  const DeviceArray<uint32_t> out(blocks * 3);
  const DeviceArray<tile::Quad> quads{std::vector<tile::Quad>(blocks)};
  cuda::launch(exchange, {.ctas = blocks, .threads = 32},
               {counters.data(), words.data(), out.data(), quads.data()}, nullptr);
  const std::vector<uint32_t> got = out.download();
  Check check("flags between blocks");
  for (int block = 0; block < blocks; ++block) {
    check.equal(got[block * 2], 100 + (block + 1) % blocks);
    check.equal(got[block * 2 + 1], 321);
    check.equal(got[blocks * 2 + block], 1);
    const tile::Quad quad = quads.download()[block];
    for (int i = 0; i < 4; ++i) check.equal(quad.word[i], i == 0 ? block : i);
  }
}

}  // namespace turnout::probe
