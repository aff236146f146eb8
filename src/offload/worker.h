// The thread that answers a mailbox, by running the CPU's experts.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "offload/mailbox.h"
#include "turnout/experts.h"

namespace turnout::offload {

/// It calls neither CUDA nor Python, so nothing that waits for the GPU can hold it up. The caller
/// keeps all memory that it names alive.
class Worker {
 public:
  Worker(Mailbox* mailbox, int64_t mailbox_bytes);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  /// Returns the layer's number. `uses` [2, experts] counts the routes that the CPU ran, and those
  /// that the GPU did.
  int32_t add(const Experts& experts, int64_t* uses);

  /// Call it when the GPU has sent all that it will. It waits for the last response, and then
  /// throws what failed on either side, after which the mailbox works again.
  void finish(std::chrono::nanoseconds timeout);

 private:
  struct Layer {
    Experts experts;
    int64_t* uses;
  };

  void serve();
  void run(const Job& job);
  void read_ahead(uint64_t served, int threads);

  Mailbox* mailbox_;
  int64_t mailbox_bytes_;
  std::mutex mutex_;  ///< Guards the next three.
  std::vector<Layer> layers_;
  std::vector<std::byte> workspace_;
  std::exception_ptr error_;
  Guess guess_;
  std::span<const int32_t> fetched_;  ///< Its experts that were read ahead for the next job.
  std::atomic<bool> stops_ = false;
  std::thread thread_;
};

/// Ends all but one of the OpenMP threads that the calling thread keeps for its next parallel
/// region. libgomp spins between regions only while it has no more threads than there are CPUs. If
/// it counted these idle ones, the worker's team would fall asleep after every layer.
void dismiss_idle_threads();

}  // namespace turnout::offload
