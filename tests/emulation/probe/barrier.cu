// Probes ptx/barrier.h, and the moving of registers between warpgroups.
#include "turnout/tile/ptx/barrier.h"

#include "probe.h"
#include "turnout/tile/ptx/shared.h"
#include "turnout/tile/ptx/warp.h"

namespace turnout::probe {
namespace {

namespace ptx = tile::ptx;

constexpr int threads = 384;
constexpr int rounds = 9;

struct Params {
  const uint32_t* in;
  uint32_t* out;
};

/// Each round passes every value to another warp of its group: a warpgroup, or the block.
template <int Group>
__global__ void __launch_bounds__(threads, 1) rotate(const Params params) {
  const int thread = static_cast<int>(threadIdx.x);
  const auto sync = [=] {
    if constexpr (Group == threads) {
      ptx::block_sync();
    } else {
      ptx::bar_sync(15 - thread / Group, Group);
    }
  };
  auto* slots = reinterpret_cast<uint32_t*>(ptx::shared_memory()) + thread / Group * Group;
  uint32_t value = params.in[thread];
  for (int round = 0; round < rounds; ++round) {
    slots[thread % Group] = value;
    sync();
    value = slots[(thread + 37) % Group];
    // After the last round, only one warp waits for the others.
    if (Group == threads || round + 1 < rounds) {
      sync();
    } else if (thread % Group < 32) {
      ptx::bar_sync_unaligned(15 - thread / Group, Group);
    } else {
      ptx::bar_arrive(15 - thread / Group, Group);
    }
  }
  params.out[thread] = value;
}

template <int Group>
void probe_rotation(const char* name) {
  const std::vector<uint32_t> in = random_bits<uint32_t>(threads, 4);
  const DeviceArray<uint32_t> on_device(in);
  const DeviceArray<uint32_t> out(threads);
  cuda::launch(rotate<Group>, {.threads = threads, .shared_bytes = threads * 4},
               {on_device.data(), out.data()}, nullptr);
  const std::vector<uint32_t> got = out.download();
  Check check(name);
  for (int thread = 0; thread < threads; ++thread) {
    check.equal(got[thread], in[thread / Group * Group + (thread + 37 * rounds) % Group]);
  }
}

struct Mailbox {
  uint64_t full;
  uint64_t empty;
  uint32_t values[128];
};

/// The last warpgroup hands the two others a row of values in each phase.
__global__ void __launch_bounds__(threads, 1) hand_over(const Params params) {
  const int thread = static_cast<int>(threadIdx.x);
  auto& mailbox = *reinterpret_cast<Mailbox*>(ptx::shared_memory());
  const tile::SharedAddress full = ptx::shared_address(&mailbox.full);
  const tile::SharedAddress empty = ptx::shared_address(&mailbox.empty);
  if (thread == 0) {
    ptx::mbarrier_init(full, 128);
    ptx::mbarrier_init(empty, 256 / 32);
  }
  ptx::block_sync();
  if (thread >= 256) {
    ptx::shrink_registers<40>();
    for (int round = 0; round < rounds; ++round) {
      ptx::mbarrier_wait(empty, round % 2 ^ 1);
      mailbox.values[thread % 128] = params.in[round * 128 + thread % 128];
      ptx::mbarrier_arrive(full);
    }
  } else {
    ptx::grow_registers<232>();
    for (int round = 0; round < rounds; ++round) {
      if (!ptx::mbarrier_test(full, round % 2)) ptx::mbarrier_wait(full, round % 2);
      // The next phase needs this warp's arrival.
      const bool tests_agree =
          ptx::mbarrier_test(full, round % 2) && !ptx::mbarrier_test(full, round % 2 ^ 1);
      params.out[round * 256 + thread] = tests_agree ? mailbox.values[thread * 5 % 128] : 0;
      ptx::warp_sync();
      ptx::mbarrier_arrive(empty, thread % 32 == round);
    }
  }
}

void probe_mbarriers() {
  const std::vector<uint32_t> in = random_bits<uint32_t>(rounds * 128, 5);
  const DeviceArray<uint32_t> on_device(in);
  const DeviceArray<uint32_t> out(rounds * 256);
  cuda::launch(hand_over, {.threads = threads, .shared_bytes = sizeof(Mailbox)},
               {on_device.data(), out.data()}, nullptr);
  const std::vector<uint32_t> got = out.download();
  Check check("mbarrier phases, with registers moved");
  for (int i = 0; i < rounds * 256; ++i) check.equal(got[i], in[i / 256 * 128 + i * 5 % 128]);
}

__global__ void reverse(const Params params) {
  ptx::launch_dependents();
  ptx::wait_for_previous_kernel();
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  params.out[index] = params.in[gridDim.x * blockDim.x - 1 - index] + 1;
}

void probe_chain() {
  constexpr int blocks = 20;
  constexpr int size = blocks * 64;
  const std::vector<uint32_t> in = random_bits<uint32_t>(size, 6);
  const DeviceArray<uint32_t> arrays[] = {DeviceArray<uint32_t>(in), DeviceArray<uint32_t>(size)};
  for (int round = 0; round < rounds; ++round) {
    cuda::launch(reverse, {.ctas = blocks, .threads = 64, .pdl = true},
                 {arrays[round % 2].data(), arrays[1 - round % 2].data()}, nullptr);
  }
  static_assert(rounds % 2 == 1);
  const std::vector<uint32_t> got = arrays[1].download();
  Check check("wait_for_previous_kernel, launch_dependents");
  for (int i = 0; i < size; ++i) check.equal(got[i], in[size - 1 - i] + rounds);
}

}  // namespace

void probe_barriers() {
  probe_rotation<threads>("block_sync");
  probe_rotation<128>("bar_sync, bar_sync_unaligned, bar_arrive");
  probe_mbarriers();
  probe_chain();
}

}  // namespace turnout::probe
