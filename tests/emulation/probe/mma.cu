// Probes ptx/mma.h and `ldmatrix`: that mma and wgmma give the same bits for any values, and exact
// sums for small integers.
#include "turnout/tile/ptx/mma.h"

#include "number_format.h"
#include "probe.h"
#include "turnout/tile/detail/wgmma.h"
#include "turnout/tile/ptx/barrier.h"
#include "turnout/tile/shared_tile.h"

namespace turnout::probe {
namespace {

namespace ptx = tile::ptx;
using tile::slab_bytes;

constexpr int rows = 64;
constexpr int width = 8;
constexpr int depth = slab_bytes / 2;
constexpr int cases = 64;

/// A block's `operands` are a[rows][depth], then b[width][depth]. Its sums are [rows][width].
struct Params {
  const uint16_t* operands;
  uint32_t* by_warp;
  uint32_t* by_warpgroup;
};

template <class T>
__global__ void __launch_bounds__(128) multiply_both_ways(const Params params) {
  using Swizzled = tile::detail::SwizzledTile<T>;
  const int thread = static_cast<int>(threadIdx.x);
  const int lane = thread % 32;
  const auto* operands =
      reinterpret_cast<const uint8_t*>(params.operands + blockIdx.x * (rows + width) * depth);
  for (int row = 0; row < rows + width; ++row) {
    ptx::shared_memory()[Swizzled::offset(row, thread)] = operands[row * slab_bytes + thread];
  }
  ptx::fence_proxy_async();
  ptx::block_sync();
  const Swizzled a{ptx::shared_address(ptx::shared_memory())};
  const Swizzled b{a.address + rows * slab_bytes};
  tile::detail::Accumulator<float, width> by_warp = {};
  tile::detail::Accumulator<float, width> by_warpgroup = {};
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < tile::detail::slab_steps; ++step) {
    tile::detail::wgmma<width>(by_warpgroup, a.step(step), b.step(step), step > 0);
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  tile::detail::pin<width>(by_warpgroup);
#pragma unroll
  for (int step = 0; step < tile::detail::slab_steps; ++step) {
    const tile::Quad left = ptx::ldmatrix(
        a.address + Swizzled::offset(thread / 32 * 16 + lane % 16, step * 32 + lane / 16 * 16));
    const tile::Quad right =
        ptx::ldmatrix(b.address + Swizzled::offset(lane % 8, step / 2 * 64 + lane / 8 * 16));
    ptx::mma<T>(by_warp.value, left, right.word[step % 2 * 2], right.word[step % 2 * 2 + 1]);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = static_cast<int>(blockIdx.x) * rows + thread / 32 * 16 + lane / 4 + i / 2 * 8;
    const int index = row * width + lane % 4 * 2 + i % 2;
    params.by_warp[index] = __float_as_uint(by_warp.value[i]);
    params.by_warpgroup[index] = __float_as_uint(by_warpgroup.value[i]);
  }
}

template <class T>
void probe_type(const std::string& type, NumberFormat format) {
  std::vector<uint16_t> codes = random_bits<uint16_t>(cases * (rows + width) * depth, 5);
  // Small integers come first. Then exponents spread ever wider, around 1 and from the subnormals.
  const int exponents = (1 << format.exponent_bits) - 1;
  for (size_t i = 0; i < codes.size(); ++i) {
    const int index = static_cast<int>(i) / ((rows + width) * depth);
    const int spread = std::min(index, exponents);
    const bool is_low = index % 2 == 1 && static_cast<int>(i) / depth % (rows + width) < rows;
    const uint32_t kept = codes[i] & (format.sign() | ((1U << format.mantissa_bits) - 1));
    const int exponent = (is_low ? 0 : (exponents - spread) / 2) +
                         (codes[i] >> format.mantissa_bits & exponents) % std::max(spread, 1);
    codes[i] = static_cast<uint16_t>(index == 0 ? format.encode(codes[i] % 9 - 4)
                                                : kept | exponent << format.mantissa_bits);
  }
  const DeviceArray<uint16_t> operands(codes);
  const DeviceArray<uint32_t> by_warp(cases * rows * width);
  const DeviceArray<uint32_t> by_warpgroup(cases * rows * width);
  cuda::launch(multiply_both_ways<T>,
               {.ctas = cases, .threads = 128, .shared_bytes = (rows + width) * slab_bytes},
               {operands.data(), by_warp.data(), by_warpgroup.data()}, nullptr);
  const std::vector<uint32_t> got = by_warp.download();
  const std::vector<uint32_t> other = by_warpgroup.download();

  Check exact("mma " + type + " and ldmatrix");
  for (int i = 0; i < rows * width; ++i) {
    double sum = 0;
    for (int k = 0; k < depth; ++k) {
      sum += format.decode(codes[i / width * depth + k]) *
             format.decode(codes[(rows + i % width) * depth + k]);
    }
    exact.equal(got[i], f32_format.encode(sum), i);
  }
  Check same("mma " + type + ", the bits of wgmma");
  for (size_t i = 0; i < got.size(); ++i) same.equal(got[i] ^ other[i], 0, i);
}

}  // namespace

void probe_mma() {
  probe_type<tile::bf16>("bf16", bf16_format);
  probe_type<tile::f16>("f16", f16_format);
}

}  // namespace turnout::probe
