// Pinned memory through which a GPU hands tokens to the CPU's experts, with no call on the host.
//
//     GPU, send:     writes the job, its routes and x, and then releases `request`
//     worker:        acquires `request`, writes y, and then releases `response`
//     GPU, receive:  acquires `response`, and reads y
//
// While it waits, `receive` may also leave a Guess.
//
// Requests are numbered on the GPU, so a CUDA graph can replay both kernels. One is under way at a
// time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/portable.h"
#include "turnout/tensor.h"

namespace turnout::offload {

struct Job {
  int32_t layer = 0;  ///< As `Worker::add` numbered it.
  int32_t tokens = 0;
  int32_t top_k = 0;
  int32_t hidden = 0;
  DType dtype = DType::bfloat16;  ///< Of x.
  int32_t threads = 0;
};

/// The experts that the next request will probably need, best first. The CPU would otherwise idle
/// until then, so it reads them into its caches. A wrong guess changes no result.
struct Guess {
  static constexpr int capacity = 8;

  int32_t layer = 0;
  int32_t count = 0;
  int32_t experts[capacity] = {};
};

enum class Failure : uint64_t { none, on_cpu, timed_out };

/// Set in a response that has no y.
inline constexpr uint64_t failed_bit = uint64_t{1} << 63;

/// Starts as zeros. Each side writes cache lines of its own.
struct Mailbox {
  alignas(128) uint64_t request;
  Job job;
  alignas(128) uint64_t guessed_after;  ///< The request. It releases `guess`.
  Guess guess;
  alignas(128) uint64_t response;
  /// A Failure. While there is one, neither side works or waits, so the rest of a step ends at
  /// once. `Worker::finish` clears it.
  alignas(128) uint64_t failure;
};

/// A route to an expert that the GPU runs itself. The CPU skips negative ids, and only counts
/// these. The function is its own inverse.
TURNOUT_HOST_DEVICE constexpr int32_t on_gpu(int32_t id) { return -2 - id; }

/// The arrays that follow the Mailbox. They start on the same boundaries whatever their size.
struct Contents {
  TURNOUT_HOST_DEVICE constexpr explicit Contents(const Job& job)
      : weights(after(ids, int64_t{job.tokens} * job.top_k * 4)),
        x(after(weights, int64_t{job.tokens} * job.top_k * 4)),
        y(after(x, int64_t{job.tokens} * job.hidden * 2)),
        end(after(y, int64_t{job.tokens} * job.hidden * 4)) {}

  int64_t ids = sizeof(Mailbox);  ///< int32 [tokens, top_k]
  int64_t weights;                ///< float32 [tokens, top_k]
  int64_t x;                      ///< 16-bit floats [tokens, hidden]
  int64_t y;                      ///< float32 [tokens, hidden]
  int64_t end;

  template <class T>
  static TURNOUT_HOST_DEVICE T* at(Mailbox* mailbox, int64_t offset) {
    return reinterpret_cast<T*>(reinterpret_cast<std::byte*>(mailbox) + offset);
  }

 private:
  static TURNOUT_HOST_DEVICE constexpr int64_t after(int64_t start, int64_t bytes) {
    return round_up<int64_t>(start + bytes, 128);
  }
};

}  // namespace turnout::offload
