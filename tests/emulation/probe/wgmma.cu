// Probes ptx/wgmma.h and the descriptors of shared_tile.h: every type, source of `a` and width.
#include <utility>

#include "cuda/weights/panel_tile.h"
#include "number_format.h"
#include "probe.h"
#include "turnout/tile/detail/wgmma.h"
#include "turnout/tile/ptx/barrier.h"
#include "turnout/tile/ptx/shared.h"
#include "turnout/tile/shared_tile.h"

namespace turnout::probe {
namespace {

namespace ptx = tile::ptx;
using tile::slab_bytes;

constexpr int rows = 64;
constexpr int max_width = 256;
constexpr int first_sum = 3;

enum class Source { registers, swizzled, columns };

/// Matrices are row-major, with 128 bytes in each row of `a` and `b`.
struct Params {
  const uint8_t* a;
  const uint8_t* b;
  uint32_t* sums;
  Source source;
  bool accumulate;
};

constexpr int a_offset = max_width * slab_bytes;
constexpr int panel_tile_offset = a_offset + 48;
constexpr int shared_bytes = panel_tile_offset + rows * slab_bytes;

TURNOUT_DEVICE void store_operands(const Params& params) {
  using Swizzled = tile::detail::SwizzledTile<tile::s8>;
  uint8_t* shared = ptx::shared_memory();
  const int byte = static_cast<int>(threadIdx.x);
  for (int row = 0; row < max_width; ++row) {
    shared[Swizzled::offset(row, byte)] = params.b[row * slab_bytes + byte];
  }
  for (int row = 0; row < rows; ++row) {
    const int offset = params.source == Source::columns
                           ? panel_tile_offset + cuda::PanelTile<tile::s8>::offset(row, byte)
                           : a_offset + Swizzled::offset(row, byte);
    shared[offset] = params.a[row * slab_bytes + byte];
  }
  ptx::fence_proxy_async();
  ptx::block_sync();
}

template <class T, bool InRegisters>
TURNOUT_DEVICE auto first_operand(const Params& params, int row, int step) {
  if constexpr (InRegisters) {
    tile::detail::Fragment<T> fragment;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const int byte = step * 32 + word / 2 * 16 + threadIdx.x % 4 * 4;
      fragment.registers.word[word] =
          *reinterpret_cast<const uint32_t*>(params.a + (row + word % 2 * 8) * slab_bytes + byte);
    }
    tile::detail::pin(fragment);
    return fragment;
  } else {
    const tile::SharedAddress base = ptx::shared_address(ptx::shared_memory());
    return params.source == Source::columns
               ? cuda::PanelTile<T>{base + panel_tile_offset}.step(step)
               : tile::detail::SwizzledTile<T>{base + a_offset}.step(step);
  }
}

template <class T, bool InRegisters, int Width>
__global__ void __launch_bounds__(128) multiply(const Params params) {
  store_operands(params);
  const tile::detail::SwizzledTile<T> b{ptx::shared_address(ptx::shared_memory())};
  const int row = static_cast<int>(threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4);
  decltype(first_operand<T, InRegisters>(params, 0, 0)) a[tile::detail::slab_steps];
#pragma unroll
  for (int step = 0; step < tile::detail::slab_steps; ++step) {
    a[step] = first_operand<T, InRegisters>(params, row, step);
  }
  tile::detail::Accumulator<typename T::Sum, Width> sums;
#pragma unroll
  for (auto& sum : sums.value) sum = first_sum;
  tile::detail::pin<Width>(sums);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < tile::detail::slab_steps; ++step) {
    tile::detail::wgmma<Width>(sums, a[step], b.step(step), step > 0 || params.accumulate);
    if (step % 2 == 1) ptx::wgmma_commit();
  }
  ptx::wgmma_wait<1>();
  ptx::wgmma_wait<0>();
  tile::detail::pin<Width>(sums);
#pragma unroll
  for (int i = 0; i < Width / 2; ++i) {
    const int column = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
    auto* to = reinterpret_cast<typename T::Sum*>(params.sums);
    to[(row + i / 2 % 2 * 8) * max_width + column] = sums.value[i];
  }
}

/// Both operands as bytes, with `b` after `a`, and their values.
struct Operands {
  std::vector<uint8_t> bytes;
  std::vector<double> values;
  int depth;

  double a(int row, int k) const { return values[row * depth + k]; }
  double b(int column, int k) const { return values[(rows + column) * depth + k]; }
};

/// `draw` turns random bits into a code and its value.
template <class T, class Draw>
Operands make_operands(Draw draw) {
  Operands operands = {{}, {}, slab_bytes / T::bytes};
  for (const uint32_t bits : random_bits<uint32_t>((rows + max_width) * operands.depth, 8)) {
    const auto [code, value] = draw(bits);
    for (int i = 0; i < T::bytes; ++i)
      operands.bytes.push_back(static_cast<uint8_t>(code >> 8 * i));
    operands.values.push_back(value);
  }
  return operands;
}

template <class T, int Width, class Reference>
void expect_product(Check& check, const Operands& operands, Source source, Reference reference) {
  const DeviceArray<uint8_t> bytes(operands.bytes);
  const DeviceArray<uint32_t> sums(rows * max_width);
  for (const bool accumulate : {false, true}) {
    cuda::launch(source == Source::registers ? multiply<T, true, Width> : multiply<T, false, Width>,
                 {.threads = 128, .shared_bytes = shared_bytes},
                 {bytes.data(), bytes.data() + rows * slab_bytes, sums.data(), source, accumulate},
                 nullptr);
    const std::vector<uint32_t> got = sums.download();
    for (int row = 0; row < rows; ++row) {
      for (int column = 0; column < Width; ++column) {
        const double sum = reference(operands, row, column, accumulate ? first_sum : 0);
        const uint32_t bits = tile::same_type<T, tile::s8>
                                  ? static_cast<uint32_t>(static_cast<int32_t>(sum))
                                  : f32_format.encode(sum);
        check.equal(got[row * max_width + column], bits, Width);
      }
    }
  }
}

double exact_sum(const Operands& operands, int row, int column, double sum) {
  for (int k = 0; k < operands.depth; ++k) sum += operands.a(row, k) * operands.b(column, k);
  return sum;
}

template <class T, int... Sixteens>
void probe_widths(const std::string& type, const Operands& operands,
                  std::integer_sequence<int, Sixteens...>) {
  const std::pair<Source, const char*> sources[] = {{Source::registers, ", a in registers"},
                                                    {Source::swizzled, ", a swizzled"},
                                                    {Source::columns, ", a in columns"}};
  for (const auto& [source, words] : sources) {
    Check check("wgmma " + type + words);
    (expect_product < T, Sixteens == 0 ? 8 : 16 * Sixteens > (check, operands, source, exact_sum),
     ...);
  }
}

constexpr auto every_width = std::make_integer_sequence<int, max_width / 16 + 1>();

template <class T>
void probe_small_integers(const std::string& type, NumberFormat format) {
  const Operands operands = make_operands<T>([&](uint32_t bits) {
    const double value = static_cast<int>(bits % 9) - 4;
    return std::pair(format.encode(value), value);
  });
  probe_widths<T>(type, operands, every_width);
}

/// The sum as FP8 tensor cores take it: each step keeps 13 bits below its largest exponent.
double fp8_sum(const Operands& operands, int row, int column, double sum) {
  constexpr int none = -1000;
  const auto exponent = [](double x, int least) {
    return x == 0 ? none : std::max(std::ilogb(x), least);
  };
  const auto cut = [](double x, int top) {
    return std::ldexp(std::trunc(std::ldexp(x, 13 - top)), top - 13);
  };
  for (int first = 0; first < operands.depth; first += 32) {
    int top = exponent(sum, -126);
    for (int k = first; k < first + 32; ++k) {
      top = std::max(top, exponent(operands.a(row, k), -6) + exponent(operands.b(column, k), -6));
    }
    sum = cut(sum, top);
    for (int k = first; k < first + 32; ++k) {
      sum += cut(operands.a(row, k) * operands.b(column, k), top);
    }
    sum = cut(sum, exponent(sum, -126));
  }
  return sum;
}

void probe_fp8_rounding() {
  const Operands operands = make_operands<tile::e4m3>([](uint32_t bits) {
    const uint32_t code = bits % 127 | (bits >> 24 & 0x80);
    return std::pair(code, e4m3_format.decode(code));
  });
  Check check("wgmma e4m3, rounding of any values");
  expect_product<tile::e4m3, 64>(check, operands, Source::swizzled, fp8_sum);
}

}  // namespace

void probe_wgmma() {
  probe_small_integers<tile::bf16>("bf16", bf16_format);
  probe_small_integers<tile::f16>("f16", f16_format);
  probe_small_integers<tile::e4m3>("e4m3", e4m3_format);
  const Operands bytes = make_operands<tile::s8>([](uint32_t bits) {
    return std::pair(bits, static_cast<double>(static_cast<int8_t>(bits)));
  });
  probe_widths<tile::s8>("s8", bytes, every_width);
  probe_fp8_rounding();
}

}  // namespace turnout::probe
