// Probes the exchanges of ptx/warp.h, and ptx/shared.h.
#include "turnout/tile/ptx/warp.h"

#include <algorithm>

#include "probe.h"
#include "turnout/tile/ptx/shared.h"

namespace turnout::probe {
namespace {

namespace ptx = tile::ptx;

constexpr int threads = 256;

struct Params {
  const uint32_t* in;
  uint32_t* out;
};

enum Exchange { shuffled, voted, matched, largest, smallest, elected, synced, exchanges };

__global__ void exchange(const Params params) {
  const int thread = static_cast<int>(threadIdx.x);
  const uint32_t value = params.in[thread];
  uint32_t* out = params.out + thread * exchanges;
  out[shuffled] = ptx::shuffle(value, static_cast<int>(value % 64));
  out[voted] = ptx::ballot(value % 3 == 0);
  out[matched] = ptx::match(static_cast<int>(value % 7) - 3);
  out[largest] = ptx::warp_max(value);
  out[smallest] = ptx::warp_min(value);
  out[elected] = __popc(ptx::ballot(ptx::elect_one()));
  reinterpret_cast<uint32_t*>(ptx::shared_memory())[thread] = value;
  ptx::warp_sync();
  const tile::SharedAddress base = ptx::shared_address(ptx::shared_memory());
  out[synced] = *ptx::shared_pointer<uint32_t>(base + (thread ^ 21) * 4) + base % 1024;
}

void probe_exchanges() {
  const std::vector<uint32_t> in = random_bits<uint32_t>(threads, 2);
  const DeviceArray<uint32_t> on_device(in);
  const DeviceArray<uint32_t> out(threads * exchanges);
  cuda::launch(exchange, {.threads = threads, .shared_bytes = threads * 4},
               {on_device.data(), out.data()}, nullptr);
  const std::vector<uint32_t> got = out.download();

  // A reference gets the values of the thread's warp, and its lane.
  const auto expect = [&](const char* name, Exchange which, auto reference) {
    Check check(name);
    for (int thread = 0; thread < threads; ++thread) {
      check.equal(got[thread * exchanges + which], reference(&in[thread / 32 * 32], thread % 32));
    }
  };
  const auto lanes_where = [](const uint32_t* warp, auto condition) {
    uint32_t lanes = 0;
    for (int lane = 0; lane < 32; ++lane) lanes += condition(warp[lane]) ? 1U << lane : 0;
    return lanes;
  };
  expect("shuffle", shuffled, [](auto* warp, int lane) { return warp[warp[lane] % 32]; });
  expect("ballot", voted, [&](auto* warp, int) {
    return lanes_where(warp, [](uint32_t value) { return value % 3 == 0; });
  });
  expect("match", matched, [&](auto* warp, int lane) {
    return lanes_where(warp, [&](uint32_t value) { return value % 7 == warp[lane] % 7; });
  });
  expect("warp_max", largest, [](auto* warp, int) { return *std::max_element(warp, warp + 32); });
  expect("warp_min", smallest, [](auto* warp, int) { return *std::min_element(warp, warp + 32); });
  expect("elect_one", elected, [](auto*, int) { return 1U; });
  expect("warp_sync, shared_memory and its addresses", synced,
         [](auto* warp, int lane) { return warp[lane ^ 21]; });
}

/// Scatters the lanes' rows, so that the addresses are seen to matter.
__host__ __device__ constexpr int row_of_lane(int lane) { return lane * 5 % 32; }

__global__ void store_matrices(const Params params) {
  const int lane = static_cast<int>(threadIdx.x);
  const tile::SharedAddress base = ptx::shared_address(ptx::shared_memory());
  ptx::stmatrix_transposed(base + row_of_lane(lane) * 16,
                           reinterpret_cast<const tile::Quad*>(params.in)[lane]);
  ptx::warp_sync();
  reinterpret_cast<tile::Quad*>(params.out)[lane] =
      *ptx::shared_pointer<tile::Quad>(base + lane * 16);
}

/// Only the inverse of the store gives each lane its own words back.
__global__ void store_and_load_matrices(const Params params) {
  const int lane = static_cast<int>(threadIdx.x);
  const tile::SharedAddress row =
      ptx::shared_address(ptx::shared_memory()) + row_of_lane(lane) * 16;
  ptx::stmatrix_transposed(row, reinterpret_cast<const tile::Quad*>(params.in)[lane]);
  ptx::warp_sync();
  reinterpret_cast<tile::Quad*>(params.out)[lane] = ptx::ldmatrix_transposed(row);
}

void probe_transposed_ldmatrix() {
  const std::vector<uint32_t> in = random_bits<uint32_t>(32 * 4, 4);
  const DeviceArray<uint32_t> on_device(in);
  const DeviceArray<uint32_t> out(in.size());
  cuda::launch(store_and_load_matrices, {.threads = 32, .shared_bytes = 32 * 16},
               {on_device.data(), out.data()}, nullptr);
  const std::vector<uint32_t> got = out.download();
  Check check("ldmatrix_transposed");
  for (size_t i = 0; i < in.size(); ++i) check.equal(got[i], in[i], i);
}

void probe_stmatrix() {
  const std::vector<uint32_t> in = random_bits<uint32_t>(32 * 4, 3);
  const DeviceArray<uint32_t> on_device(in);
  const DeviceArray<uint16_t> out(32 * 8);
  cuda::launch(store_matrices, {.threads = 32, .shared_bytes = 32 * 16},
               {on_device.data(), reinterpret_cast<uint32_t*>(out.data())}, nullptr);
  const std::vector<uint16_t> got = out.download();
  Check check("stmatrix_transposed");
  for (int lane = 0; lane < 32; ++lane) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      for (int half = 0; half < 2; ++half) {
        const int column = lane % 4 * 2 + half;
        check.equal(got[row_of_lane(8 * matrix + column) * 8 + lane / 4],
                    in[lane * 4 + matrix] >> 16 * half & 0xFFFF);
      }
    }
  }
}

}  // namespace

void probe_warp() {
  probe_exchanges();
  probe_stmatrix();
  probe_transposed_ldmatrix();
}

}  // namespace turnout::probe
