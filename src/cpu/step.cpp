// Divides the work of core/step.h among threads.
#include "core/step.h"

#include <cstddef>
#include <cstdint>

#include "core/report.h"
#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace turnout::cpu {
namespace {

Span token_of(const TensorView& cache, int64_t sequence, int64_t head, int64_t token) {
  const Span all = {static_cast<std::byte*>(cache.data), cache.dtype};
  return all.from(sequence * cache.strides[0] + head * cache.strides[1] + token * cache.strides[2]);
}

class AttentionStep {
 public:
  AttentionStep(const AttentionCall& call, const StepKernels& kernels)
      : call_(call),
        kernels_(kernels),
        width_(static_cast<int>(call.keys.shape[3])),
        heads_(call.out.shape[1] / width_),
        kv_heads_(call.keys.shape[1]),
        together_(heads_ / kv_heads_ % 2 == 0 ? 2 : 1) {}

  void run(const Resources& resources) const {
    const int64_t batch = call_.out.shape[0];
    const int64_t products = batch * heads_ * width_ * (call_.position - call_.first + width_);
    in_parallel(thread_count(resources, static_cast<double>(products) / 4), [&] {
#pragma omp for schedule(static)
      for (int64_t i = 0; i < batch * kv_heads_; ++i) append(i / kv_heads_, i % kv_heads_);
#pragma omp for schedule(static) nowait
      for (int64_t i = 0; i < batch * heads_; i += together_) attend(i / heads_, i % heads_);
    });
  }

 private:
  void read_head(const Span& target, int64_t sequence, int64_t head, bool rotated) const {
    const TensorView& rotation = call_.rotation;
    const float* matrix = nullptr;
    if (rotated && rotation.present()) {
      matrix = static_cast<const float*>(rotation.data) + sequence * rotation.strides[0];
    }
    kernels_.rotate(target, row_of(call_.heads, sequence).from(head * width_), width_, matrix,
                    rotation.strides[1]);
  }

  void append(int64_t sequence, int64_t head) const {
    read_head(token_of(call_.keys, sequence, head, call_.position), sequence, heads_ + head, true);
    read_head(token_of(call_.values, sequence, head, call_.position), sequence,
              heads_ + kv_heads_ + head, false);
  }

  void attend(int64_t sequence, int64_t head) const {
    float queries[2 * widest_head];
    const Span rotated = {reinterpret_cast<std::byte*>(queries)};
    for (int64_t i = 0; i < together_; ++i) {
      read_head(rotated.from(i * width_), sequence, head + i, true);
    }
    const TensorView& sinks = call_.sinks;
    const Span all_sinks = {static_cast<std::byte*>(sinks.data), sinks.dtype, sinks.strides[0]};
    const int64_t shared = head / (heads_ / kv_heads_);
    const int size = element_bytes(call_.keys.dtype);
    kernels_.attend({.out = row_of(call_.out, sequence).from(head * width_),
                     .queries = queries,
                     .heads = together_,
                     .width = width_,
                     .cache_type = call_.keys.dtype,
                     .keys = token_of(call_.keys, sequence, shared, call_.first).data,
                     .values = token_of(call_.values, sequence, shared, call_.first).data,
                     .key_stride = call_.keys.strides[2] * size,
                     .value_stride = call_.values.strides[2] * size,
                     .tokens = call_.position + 1 - call_.first,
                     .mask = row_of(call_.mask, sequence),
                     .sinks = sinks.present() ? all_sinks.from(head) : Span{},
                     .scale = call_.scale});
  }

  const AttentionCall& call_;
  const StepKernels& kernels_;
  int width_;
  int64_t heads_;
  int64_t kv_heads_;
  int together_;  ///< The query heads of one job.
};

}  // namespace

void rms_norm(const NormCall& call, const Resources& resources) {
  const StepKernels& kernels = instruction_set({}).kernels->step;
  const int64_t rows = call.x.shape[0];
  in_parallel(thread_count(resources, static_cast<double>(rows * call.x.shape[1])), [&] {
#pragma omp for schedule(static) nowait
    for (int64_t row = 0; row < rows; ++row) kernels.normalize(call, row);
  });
}

void attend(const AttentionCall& call, const Resources& resources) {
  const InstructionSet& set = instruction_set({});
  AttentionStep(call, set.kernels->step).run(resources);
  report_kernel({.kernel = "attention", .family = set.name});
}

}  // namespace turnout::cpu
