// Compile with -march=native.
#include "ceilings.h"

#include <immintrin.h>
#include <omp.h>

#include <algorithm>
#include <cstdint>
#include <ctime>

namespace {

using Line = int64_t __attribute__((vector_size(64), aligned(1)));
using Ints = int32_t __attribute__((vector_size(64)));
using Floats = float __attribute__((vector_size(64)));

volatile int64_t sink;

/// Each thread reads `Streams` parts of its share side by side.
template <int Streams>
double read_streams(const Line* lines, size_t count, int threads) {
  constexpr size_t lines_ahead = 64;
  const size_t length = count / threads / Streams;
  const double start = clock_seconds(threads);
#pragma omp parallel num_threads(threads)
  {
    const Line* own = lines + omp_get_thread_num() * Streams * length;
    Line sum = {};
    for (size_t i = 0; i < length; ++i) {
      for (int stream = 0; stream < Streams; ++stream) {
        __builtin_prefetch(own + stream * length + i + lines_ahead, 0, 2);
        sum ^= own[stream * length + i];
      }
    }
    int64_t total = 0;
    for (int i = 0; i < 8; ++i) total ^= sum[i];
    sink = total;
  }
  return static_cast<double>(length * Streams * threads * sizeof(Line)) /
         (clock_seconds(threads) - start);
}

/// `dot(sum, operand)` does `operations` operations. Enough sums are in flight to hide its latency.
template <class Vector, class Dot>
double rate_of(const Dot& dot, int operations, int threads) {
  constexpr int chains = 24;
  constexpr int rounds = 1 << 20;
  const double start = clock_seconds(threads);
#pragma omp parallel num_threads(threads)
  {
    const Ints operand = Ints{} + static_cast<int32_t>(0x3F813F83 + (sink & 15));
    Vector sums[chains];
#pragma GCC unroll 24
    for (int i = 0; i < chains; ++i) sums[i] = Vector(operand + i);
    for (int round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
      for (int i = 0; i < chains; ++i) sums[i] = Vector(dot(sums[i], operand));
    }
#pragma GCC unroll 24
    for (int i = 1; i < chains; ++i) sums[0] -= sums[i];
    sink = Ints(sums[0])[0];
  }
  return 1.0 * operations * chains * rounds * threads / (clock_seconds(threads) - start);
}

}  // namespace

double clock_seconds(int threads) {
  timespec time;
  clock_gettime(threads == 1 ? CLOCK_THREAD_CPUTIME_ID : CLOCK_MONOTONIC, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
}

double read_bandwidth(const void* data, size_t bytes, int threads) {
  const auto* lines = static_cast<const Line*>(data);
  const size_t half = bytes / sizeof(Line) / 2;
  return std::max(read_streams<1>(lines, half, threads),
                  read_streams<4>(lines + half, half, threads));
}

double int8_rate([[maybe_unused]] int threads) {
#ifdef __AVX512VNNI__
  const auto dot = [](auto sum, auto x) {
    return _mm512_dpbusd_epi32(__m512i(sum), __m512i(x), __m512i(x));
  };
  return rate_of<Ints>(dot, 128, threads);
#else
  return 0;
#endif
}

double bfloat16_rate([[maybe_unused]] int threads) {
#ifdef __AVX512BF16__
  const auto dot = [](auto sum, auto x) {
    return _mm512_dpbf16_ps(__m512(sum), __m512bh(x), __m512bh(x));
  };
  return rate_of<Floats>(dot, 64, threads);
#else
  return 0;
#endif
}
