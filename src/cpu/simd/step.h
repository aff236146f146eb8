// The kernels of core/step.h: RMS norm, and attention for one token.
#pragma once

#include "cpu/simd/epilogue.h"

namespace turnout::cpu {
namespace {

constexpr int run_length = 64;  ///< The values or tokens that are handled at once.
constexpr int span_vectors = head_width_multiple / lanes;

TURNOUT_INLINE float sum_of(Floats values) {
  using Four = float __attribute__((vector_size(16)));
  Four parts[lanes / 4];
  std::memcpy(parts, &values, sizeof(parts));
  for (int i = 1; i < lanes / 4; ++i) parts[0] += parts[i];
  const Four pairs = parts[0] + __builtin_shufflevector(parts[0], parts[0], 2, 3, 0, 1);
  return pairs[0] + pairs[1];
}

inline void normalize(const NormCall& call, int64_t row) {
  const Span x = row_of(call.x, row);
  const Span weight = {static_cast<std::byte*>(call.weight.data), call.weight.dtype,
                       call.weight.strides[0]};
  const int64_t width = call.x.shape[1];
  float values[run_length];
  float factors[run_length];
  Floats squares = {};
  for (int64_t first = 0; first < width; first += run_length) {
    const int count = static_cast<int>(std::min<int64_t>(run_length, width - first));
    read_floats(values, x.from(first), count, run_length);
    for (int i = 0; i < run_length; i += lanes) {
      squares = multiply_add(load<Floats>(values + i), load<Floats>(values + i), squares);
    }
  }
  const float mean = sum_of(squares) / static_cast<float>(width);
  const float inverse = 1.0F / __builtin_sqrtf(mean + call.epsilon);
  for (int64_t first = 0; first < width; first += run_length) {
    const int count = static_cast<int>(std::min<int64_t>(run_length, width - first));
    read_floats(values, x.from(first), count, run_length);
    read_floats(factors, weight.from(first), count, run_length);
    for (int i = 0; i < run_length; i += lanes) {
      const Floats factor = load<Floats>(factors + i) + call.offset;
      store(values + i, load<Floats>(values + i) * inverse * factor);
    }
    write_floats(row_of(call.out, row).from(first), values, count);
  }
}

inline void rotate(const Span& target, const Span& source, int width, const float* matrix,
                   int64_t stride) {
  float plain[widest_head];
  float rotated[widest_head];
  read_floats(plain, source, width, width);
  for (int first = 0; matrix != nullptr && first < width; first += head_width_multiple) {
    Floats sums[span_vectors] = {};
    for (int input = 0; input < width; ++input) {
      const float* row = matrix + input * stride + first;
      TURNOUT_UNROLL
      for (int i = 0; i < span_vectors; ++i) {
        sums[i] = multiply_add(load<Floats>(row + i * lanes), splat(plain[input]), sums[i]);
      }
    }
    std::memcpy(rotated + first, sums, sizeof(sums));
  }
  write_floats(target, matrix != nullptr ? rotated : plain, width);
}

/// An online softmax over runs of tokens, so that no memory grows with their number.
template <DType Type, int Heads>
class Attention {
 public:
  explicit Attention(const AttentionJob& job) : job_(job) {
    float sinks[lanes];
    const bool has_sinks = job.sinks.data != nullptr;
    if (has_sinks) read_floats(sinks, job.sinks, Heads, lanes);
    for (int head = 0; head < Heads; ++head) {
      tops_[head] = has_sinks ? std::max(sinks[head], lowest) : lowest;
      totals_[head] = has_sinks ? exponential(splat(sinks[head] - tops_[head]))[0] : 0.0F;
      std::fill_n(sums_[head], job.width, 0.0F);
    }
  }

  void run() {
    for (int64_t first = 0; first < job_.tokens; first += run_length) {
      const int count = static_cast<int>(std::min<int64_t>(run_length, job_.tokens - first));
      score(first, count);
      weigh(first, count);
      add_values(first, count);
    }
    for (int head = 0; head < Heads; ++head) {
      // As in torch, a head that may see no token gives zeros.
      const float inverse = totals_[head] == 0.0F ? 0.0F : 1.0F / totals_[head];
      for (int i = 0; i < job_.width; ++i) sums_[head][i] *= inverse;
      write_floats(job_.out.from(int64_t{head} * job_.width), sums_[head], job_.width);
    }
  }

 private:
  static constexpr int size = element_bytes(Type);
  static constexpr float lowest = -0x1.FFFFFEp127F;

  void score(int64_t first, int count) {
    const int width = job_.width;
    for (int token = 0; token < count; ++token) {
      const std::byte* key = job_.keys + (first + token) * job_.key_stride;
      const std::byte* value = job_.values + (first + token) * job_.value_stride;
      Floats products[Heads] = {};
      for (int start = 0; start < width; start += head_width_multiple) {
        __builtin_prefetch(value + start * size);
        __builtin_prefetch(key + 16 * job_.key_stride + start * size);
        TURNOUT_UNROLL
        for (int i = 0; i < head_width_multiple; i += lanes) {
          const Floats part = load_as(Type, key + (start + i) * size);
          TURNOUT_UNROLL
          for (int head = 0; head < Heads; ++head) {
            const Floats query = load<Floats>(job_.queries + head * width + start + i);
            products[head] = multiply_add(part, query, products[head]);
          }
        }
      }
      TURNOUT_UNROLL
      for (int head = 0; head < Heads; ++head) scores_[head][token] = sum_of(products[head]);
    }
  }

  /// Turns the scores into weights, relative to the highest score so far.
  void weigh(int64_t first, int count) {
    float mask[run_length] = {};
    if (job_.mask.data != nullptr) read_floats(mask, job_.mask.from(first), count, run_length);
    std::fill(mask + count, mask + run_length, -__builtin_inff());
    for (int head = 0; head < Heads; ++head) {
      float* scores = scores_[head];
      std::fill(scores + count, scores + run_length, 0.0F);
      Floats highest = splat(tops_[head]);
      for (int i = 0; i < run_length; i += lanes) {
        const Floats masked = load<Floats>(scores + i) * job_.scale + load<Floats>(mask + i);
        store(scores + i, masked);
        highest = masked > highest ? masked : highest;
      }
      float top = highest[0];
      for (int i = 1; i < lanes; ++i) top = std::max(top, float{highest[i]});
      Floats total = {};
      for (int i = 0; i < run_length; i += lanes) {
        const Floats weights = exponential(load<Floats>(scores + i) - top);
        store(scores + i, weights);
        total += weights;
      }
      decays_[head] = exponential(splat(tops_[head] - top))[0];
      totals_[head] = totals_[head] * decays_[head] + sum_of(total);
      tops_[head] = top;
    }
  }

  void add_values(int64_t first, int count) {
    for (int start = 0; start < job_.width; start += head_width_multiple) {
      Floats sums[Heads][span_vectors];
      TURNOUT_UNROLL
      for (int i = 0; i < Heads * span_vectors; ++i) {
        const int head = i / span_vectors;
        sums[head][i % span_vectors] =
            load<Floats>(sums_[head] + start + i % span_vectors * lanes) * decays_[head];
      }
      for (int token = 0; token < count; ++token) {
        const std::byte* value = job_.values + (first + token) * job_.value_stride + start * size;
        TURNOUT_UNROLL
        for (int i = 0; i < span_vectors; ++i) {
          const Floats part = load_as(Type, value + i * lanes * size);
          TURNOUT_UNROLL
          for (int head = 0; head < Heads; ++head) {
            sums[head][i] = multiply_add(part, splat(scores_[head][token]), sums[head][i]);
          }
        }
      }
      TURNOUT_UNROLL
      for (int i = 0; i < Heads * span_vectors; ++i) {
        const int head = i / span_vectors;
        store(sums_[head] + start + i % span_vectors * lanes, sums[head][i % span_vectors]);
      }
    }
  }

  const AttentionJob& job_;
  float tops_[Heads];
  float totals_[Heads];
  float decays_[Heads];  ///< How much the last run has shrunk the weights of earlier ones.
  float scores_[Heads][run_length];
  float sums_[Heads][widest_head];
};

template <DType Type>
void attend_to(const AttentionJob& job) {
  job.heads == 2 ? Attention<Type, 2>(job).run() : Attention<Type, 1>(job).run();
}

inline void attend_once(const AttentionJob& job) {
  if (job.cache_type == DType::bfloat16) return attend_to<DType::bfloat16>(job);
  if (job.cache_type == DType::float16) return attend_to<DType::float16>(job);
  attend_to<DType::float32>(job);
}

constexpr StepKernels step_kernels = {normalize, rotate, attend_once};

}  // namespace
}  // namespace turnout::cpu
