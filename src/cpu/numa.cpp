#include "cpu/numa.h"

#include <linux/mempolicy.h>
#include <omp.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "core/portable.h"
#include "core/tuning.h"
#include "cpu/backend.h"
#include "cpu/layout.h"

namespace turnout::cpu {
namespace {

using NodeMask = uint64_t;
constexpr int mask_bits = 64;

/// With OMP_PROC_BIND, the caller's own affinity is a single place.
std::vector<int> usable_cpus() {
  std::vector<int> cpus;
  for (int place = 0; place < omp_get_num_places(); ++place) {
    const size_t first = cpus.size();
    cpus.resize(first + static_cast<size_t>(omp_get_place_num_procs(place)));
    omp_get_place_proc_ids(place, cpus.data() + first);
  }
  cpu_set_t affinity;
  if (!cpus.empty() || sched_getaffinity(0, sizeof(affinity), &affinity) != 0) return cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &affinity)) cpus.push_back(cpu);
  }
  return cpus;
}

bool is_on_node(int cpu, int id) {
  const std::string link =
      "/sys/devices/system/node/node" + std::to_string(id) + "/cpu" + std::to_string(cpu);
  return access(link.c_str(), F_OK) == 0;
}

std::vector<int> detect() {
  int policy = MPOL_DEFAULT;
  NodeMask allowed = 0;
  syscall(SYS_get_mempolicy, &policy, nullptr, 0UL, nullptr, 0UL);
  syscall(SYS_get_mempolicy, nullptr, &allowed, mask_bits + 1UL, nullptr, MPOL_F_MEMS_ALLOWED);
  const std::vector<int> cpus = usable_cpus();
  std::vector<int> ids;
  for (int id = 0; policy == MPOL_DEFAULT && id < mask_bits && ids.size() < Nodes::most; ++id) {
    if ((allowed >> id & 1) == 0) continue;
    if (std::ranges::any_of(cpus, [&](int cpu) { return is_on_node(cpu, id); })) ids.push_back(id);
  }
  return ids;
}

/// Linux's numbers for the nodes. Empty if memory is not ours to place.
const std::vector<int>& node_ids() {
  static const std::vector<int> ids = detect();
  return ids;
}

}  // namespace

Nodes::Nodes() : count_(tuning().cpu_nodes), is_pretended_(count_ > 0) {
  count_ = std::clamp(is_pretended_ ? count_ : static_cast<int>(node_ids().size()), 1, most);
}

int Nodes::of_thread() const {
  if (count_ == 1) return 0;
  if (is_pretended_) return omp_get_thread_num() % count_;
  unsigned id = 0;
  syscall(SYS_getcpu, nullptr, &id, nullptr);
  const auto index = std::ranges::find(node_ids(), static_cast<int>(id)) - node_ids().begin();
  return static_cast<int>(index) % count_;
}

/// A preference, so a full node overflows into the others. It is only advice, so may fail.
void CpuBackend::place_experts(const PackedWeight& packed) const {
  const Nodes nodes;
  const int64_t experts = packed.spec.experts;
  if (nodes.count() == 1 || experts == 1 || node_ids().empty()) return;
  const auto start_of = [&](int node) {
    const auto first_expert = ceil_div<int64_t>(node * experts, nodes.count());
    return reinterpret_cast<uintptr_t>(packed.data) +
           static_cast<uintptr_t>(first_expert * layout_of(packed).expert_bytes());
  };
  for (int node = 0; node < nodes.count(); ++node) {
    const uintptr_t first = round_up(start_of(node), huge_page_bytes);
    const uintptr_t end = start_of(node + 1) / huge_page_bytes * huge_page_bytes;
    const NodeMask mask = NodeMask{1} << node_ids()[static_cast<size_t>(node) % node_ids().size()];
    if (first < end) {
      syscall(SYS_mbind, first, end - first, MPOL_PREFERRED, &mask, mask_bits + 1UL, MPOL_MF_MOVE);
    }
  }
}

}  // namespace turnout::cpu
