// Probes ptx/cluster.h.
#include "turnout/tile/ptx/cluster.h"

#include "probe.h"
#include "turnout/tile/ptx/barrier.h"
#include "turnout/tile/ptx/shared.h"

namespace turnout::probe {
namespace {

namespace ptx = tile::ptx;

constexpr int blocks = 6;
constexpr int half_words = 16;
constexpr int words = 2 * half_words + 1;

struct Params {
  const uint32_t* in;  ///< [block][half_words]
  uint32_t* out;       ///< [block][words]
};

struct alignas(16) Storage {
  uint32_t received[words];  ///< Both blocks' input, then the other's number.
  uint64_t full;
  uint64_t done;
};

__global__ void share(const Params params) {
  auto& storage = *reinterpret_cast<Storage*>(ptx::shared_memory());
  const tile::SharedAddress received = ptx::shared_address(storage.received);
  const tile::SharedAddress full = ptx::shared_address(&storage.full);
  const tile::SharedAddress done = ptx::shared_address(&storage.done);
  const uint32_t block = blockIdx.x;
  if (threadIdx.x == 0) {
    ptx::mbarrier_init(full, 1);
    ptx::mbarrier_init(done, 1);
    ptx::fence_proxy_async();
  }
  ptx::cluster_sync();
  if (threadIdx.x == 0) {
    ptx::mbarrier_arrive_expect(full, words * 4);
    ptx::tma_multicast(received + block % 2 * half_words * 4, params.in + block * half_words,
                       half_words * 4, full, tile::Eviction::normal);
    ptx::send_to_peer(received + 2 * half_words * 4, block, full);
  }
  ptx::mbarrier_wait(full, 0);
  if (threadIdx.x < words) params.out[block * words + threadIdx.x] = storage.received[threadIdx.x];
  ptx::arrive_at_peer(done, threadIdx.x == 37);
  ptx::mbarrier_wait(done, 0);
}

}  // namespace

void probe_clusters() {
  const std::vector<uint32_t> in = random_bits<uint32_t>(blocks * half_words, 8);
  const DeviceArray<uint32_t> on_device(in);
  const DeviceArray<uint32_t> out(blocks * words);
  cuda::launch(share,
               {.ctas = blocks, .threads = 64, .shared_bytes = sizeof(Storage), .clustered = true},
               {on_device.data(), out.data()}, nullptr);
  const std::vector<uint32_t> got = out.download();
  Check check("clusters of two CTAs");
  for (int block = 0; block < blocks; ++block) {
    for (int i = 0; i < 2 * half_words; ++i) {
      check.equal(got[block * words + i], in[block / 2 * 2 * half_words + i]);
    }
    check.equal(got[block * words + 2 * half_words], block ^ 1);
  }
}

}  // namespace turnout::probe
