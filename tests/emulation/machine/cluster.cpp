// Clusters of two CTAs.
#include "turnout/tile/ptx/cluster.h"

#include <utility>

#include "machine/copy.h"
#include "machine/fault.h"
#include "machine/mbarrier.h"
#include "machine/scheduler.h"
#include "turnout/tile/ptx/copy.h"

namespace turnout::tile::ptx {

using namespace emulation;

namespace {

Block& peer(const char* user) {
  Block* other = current->block->peer;
  if (other == nullptr) fault(user, " needs a launch in clusters of two");
  if (other->live_threads == 0) fault(user, " reaches for a block that has ended");
  return *other;
}

}  // namespace

void cluster_sync() {
  Block& block = *current->block;
  Block& other = peer("cluster_sync");
  block.at_pair_sync.push_back(current);
  if (std::ssize(block.at_pair_sync) + std::ssize(other.at_pair_sync) < 2 * block.thread_count) {
    return suspend({Wait::cluster});
  }
  block.at_pair_sync.pop_back();
  for (Block* each : {&block, &other}) {
    for (Thread* waiter : std::exchange(each->at_pair_sync, {})) wake(*waiter);
  }
}

void arrive_at_peer(SharedAddress barrier, bool arrives) {
  if (!arrives) return;
  arrive(find_mbarrier(peer("arrive_at_peer"), barrier));
  step_aside();
}

void send_to_peer(SharedAddress to, uint32_t value, SharedAddress barrier) {
  Block& other = peer("send_to_peer");
  other.shared.start_write(to, 4, 4, "send_to_peer");
  after_copy([=, &other] {
    other.shared.finish_write(to, &value, 4, Proxy::async);
    expect_bytes(barrier_of_landed_copy(other, barrier), -4);
  });
}

void tma_multicast(SharedAddress to, const void* from, uint32_t bytes, SharedAddress barrier,
                   Eviction eviction) {
  Block& other = peer("tma_multicast");
  tma_load_bulk(to, from, bytes, barrier, eviction);
  find_mbarrier(other, barrier);
  other.shared.start_write(to, bytes, 16, "tma_multicast");
  after_copy([=, &other] {
    other.shared.finish_write(to, from, bytes, Proxy::async);
    expect_bytes(barrier_of_landed_copy(other, barrier), -int64_t{bytes});
  });
}

}  // namespace turnout::tile::ptx
