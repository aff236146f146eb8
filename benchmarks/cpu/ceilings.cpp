// Compile with -march=native.
#include "ceilings.h"

#include <immintrin.h>
#include <omp.h>

#include <algorithm>
#include <cstdint>
#include <ctime>

namespace {

#ifdef __AVX512BW__
constexpr int vector_bytes = 64;
constexpr int chains = 24;
#else
constexpr int vector_bytes = 32;
constexpr int chains = 12;
#endif

using Line = int64_t __attribute__((vector_size(64), aligned(1)));
using Shorts = int16_t __attribute__((vector_size(vector_bytes)));
using Ints = int32_t __attribute__((vector_size(vector_bytes)));
using Floats = float __attribute__((vector_size(vector_bytes)));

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

/// `dot(sum, operand)` does `operations` operations. Several accumulators hide its latency.
template <class Vector, class Dot>
double rate_of(const Dot& dot, int operations, int threads) {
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

double int8_rate(int threads) {
#ifdef __AVX512VNNI__
  const auto dot = [](Ints sum, Ints x) {
    return _mm512_dpbusd_epi32(__m512i(sum), __m512i(x), __m512i(x));
  };
  return rate_of<Ints>(dot, 128, threads);
#else
  const auto dot = [](Shorts sum, Ints x) {
#ifdef __AVX512BW__
    return sum + Shorts(_mm512_maddubs_epi16(__m512i(sum), __m512i(x)));
#else
    return sum + Shorts(_mm256_maddubs_epi16(__m256i(sum), __m256i(x)));
#endif
  };
  return rate_of<Shorts>(dot, 2 * vector_bytes, threads);
#endif
}

double bfloat16_rate(int threads) {
  const auto fma = [](Floats sum, Ints x) {
#ifdef __AVX512BW__
    return _mm512_fmadd_ps(__m512(x), __m512(x), sum);
#else
    return _mm256_fmadd_ps(__m256(x), __m256(x), sum);
#endif
  };
  const double in_float32 = rate_of<Floats>(fma, vector_bytes / 2, threads);
#ifdef __AVX512BF16__
  const auto dot = [](Floats sum, Ints x) {
    return _mm512_dpbf16_ps(sum, __m512bh(x), __m512bh(x));
  };
  return std::max(in_float32, rate_of<Floats>(dot, 64, threads));
#else
  return in_float32;
#endif
}
