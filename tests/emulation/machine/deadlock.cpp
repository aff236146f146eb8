#include "machine/deadlock.h"

#include <sstream>

namespace turnout::emulation {
namespace {

std::string describe_wait(const Thread& thread) {
  const Warp& warp = *thread.warp;
  const bool follows_leader = thread.wait.kind == Wait::lanes && warp.gathered == 0;
  const Wait wait = follows_leader ? warp.leader->wait : thread.wait;
  std::ostringstream text;
  if (wait.kind == Wait::lanes) {
    text << "in " << warp.collective << ", waiting for the rest of the warp";
  } else if (wait.kind == Wait::named_barrier) {
    const NamedBarrier& barrier = thread.block->named_barriers[wait.index];
    text << "at barrier " << wait.index << ", which " << barrier.arrived << " of "
         << barrier.threads << " threads have reached";
  } else if (wait.kind == Wait::mbarrier) {
    const Mbarrier& barrier = thread.block->mbarriers[wait.index];
    text << "at the mbarrier at byte " << barrier.address - SharedMemory::first_address
         << ", whose phase " << barrier.phase << " lacks " << barrier.missing_arrivals << " of "
         << barrier.arrivals << " arrivals and " << barrier.missing_bytes << " bytes";
  } else if (wait.kind == Wait::cluster) {
    text << "in cluster_sync";
  } else {
    text << "ended";
  }
  return text.str();
}

}  // namespace

std::string describe_deadlock(const Block& block) {
  std::ostringstream text;
  text << "deadlock in block " << block.index;
  for (int first = 0, last = 0; first < block.thread_count; first = ++last) {
    const std::string wait = describe_wait(block.threads[first]);
    while (last + 1 < block.thread_count && describe_wait(block.threads[last + 1]) == wait) ++last;
    if (first == last) {
      text << "\n  thread " << first << ": " << wait;
    } else {
      text << "\n  threads " << first << " to " << last << ": " << wait;
    }
  }
  return text.str();
}

}  // namespace turnout::emulation
