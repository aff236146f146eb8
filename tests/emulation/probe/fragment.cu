// Probes ptx/fragment.h.
#include "turnout/tile/ptx/fragment.h"

#include "probe.h"
#include "turnout/tile/ptx/shared.h"
#include "turnout/tile/ptx/warp.h"

namespace turnout::probe {
namespace {

namespace ptx = tile::ptx;

struct Params {
  const tile::Quad* in;
  tile::Quad* out;
};

__host__ __device__ constexpr int row_given_by(int lane) { return (lane * 11 + 5) % 32; }

__global__ void load(const Params params) {
  const int lane = static_cast<int>(threadIdx.x);
  auto* rows = reinterpret_cast<tile::Quad*>(ptx::shared_memory());
  rows[lane] = params.in[lane];
  ptx::warp_sync();
  params.out[lane] = ptx::load_matrices(ptx::shared_address(rows + row_given_by(lane)));
}

}  // namespace

void probe_fragments() {
  const std::vector<uint32_t> in = random_bits<uint32_t>(32 * 4, 7);
  const DeviceArray<uint32_t> on_device(in);
  const DeviceArray<uint32_t> out(32 * 4);
  cuda::launch(load, {.threads = 32, .shared_bytes = 32 * 16},
               {reinterpret_cast<const tile::Quad*>(on_device.data()),
                reinterpret_cast<tile::Quad*>(out.data())},
               nullptr);
  const std::vector<uint32_t> got = out.download();
  Check check("load_matrices");
  for (int lane = 0; lane < 32; ++lane) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      check.equal(got[lane * 4 + matrix], in[row_given_by(8 * matrix + lane / 4) * 4 + lane % 4]);
    }
  }
}

}  // namespace turnout::probe
