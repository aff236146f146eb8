#include "offload/worker.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <span>
#include <utility>

#include "api/layer.h"
#include "api/message.h"
#include "cpu/read_ahead.h"

namespace turnout::offload {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

uint64_t acquire(uint64_t& word) { return std::atomic_ref(word).load(std::memory_order_acquire); }

void release(uint64_t& word, uint64_t value) {
  std::atomic_ref(word).store(value, std::memory_order_release);
}

/// Spins through the gaps between layers and steps, and then sleeps. A GPU cannot wake a thread, so
/// it naps for a small part of the time that it has already waited.
template <class Condition>
void wait_until(const Condition& holds) {
  constexpr Clock::duration spinning = 5ms, longest_nap = 10ms;
  const Clock::time_point start = Clock::now();
  while (!holds()) {
    const Clock::duration waited = Clock::now() - start;
    if (waited > spinning) std::this_thread::sleep_for(std::min(waited / 32, longest_nap));
  }
}

}  // namespace

Worker::Worker(Mailbox* mailbox, int64_t mailbox_bytes)
    : mailbox_(mailbox), mailbox_bytes_(mailbox_bytes), thread_(&Worker::serve, this) {
  pthread_setname_np(thread_.native_handle(), "turnout worker");
}

Worker::~Worker() {
  stops_ = true;
  thread_.join();
}

int32_t Worker::add(const Experts& experts, int64_t* uses) {
  const std::lock_guard lock(mutex_);
  layers_.push_back({experts, uses});
  return static_cast<int32_t>(layers_.size()) - 1;
}

void Worker::serve() {
  Job job;
  for (uint64_t served = 0, guessed = 0;;) {
    const auto has_request = [&] { return acquire(mailbox_->request) != served; };
    const auto has_guess = [&] {
      return guessed != served && acquire(mailbox_->guessed_after) == served;
    };
    wait_until([&] { return stops_ || has_request() || has_guess(); });
    if (stops_) return;
    if (!has_request()) {
      read_ahead(guessed = served, job.threads);
      continue;
    }
    served = acquire(mailbox_->request);
    job = mailbox_->job;  // A copy, since a GPU that has timed out sends the next job.
    if (acquire(mailbox_->failure) == 0) {
      const std::lock_guard lock(mutex_);
      try {
        run(job);
      } catch (...) {
        error_ = std::current_exception();
        release(mailbox_->failure, static_cast<uint64_t>(Failure::on_cpu));
      }
    }
    release(mailbox_->response, served | (acquire(mailbox_->failure) != 0 ? failed_bit : 0));
  }
}

void Worker::run(const Job& job) {
  const std::span<const int32_t> fetched = std::exchange(fetched_, {});
  const Contents contents(job);
  if (static_cast<size_t>(job.layer) >= layers_.size() || contents.end > mailbox_bytes_) {
    fail("the GPU sent ", job.tokens, " tokens for layer ", job.layer,
         ", which this worker cannot take; load the model again");
  }
  const auto& [experts, uses] = layers_[job.layer];
  const int64_t count = experts.up.spec.experts;
  const auto array = [&](int64_t offset, DType type, int64_t columns) {
    return view(Contents::at<std::byte>(mailbox_, offset), type, {job.tokens, columns});
  };
  const int32_t* ids = Contents::at<int32_t>(mailbox_, contents.ids);
  bool has_work = false;
  for (int route = 0; route < job.tokens * job.top_k; ++route) {
    const bool is_ours = ids[route] >= 0;
    const int32_t expert = is_ours ? ids[route] : on_gpu(ids[route]);
    if (expert < 0 || expert >= count) continue;
    int64_t& used = uses[(is_ours ? 0 : count) + expert];
    std::atomic_ref(used).store(used + 1, std::memory_order_relaxed);
    has_work |= is_ours;
  }
  if (!has_work) {
    std::fill_n(Contents::at<float>(mailbox_, contents.y), int64_t{job.tokens} * job.hidden, 0.0F);
    return;
  }
  const turnout::Layer layer = {.experts = experts};
  const LayerInputs inputs = {
      .x = array(contents.x, job.dtype, job.hidden),
      .ids = array(contents.ids, DType::int32, job.top_k),
      .weights = array(contents.weights, DType::float32, job.top_k),
      .read_ahead = guess_.layer == job.layer ? fetched : std::span<const int32_t>()};
  CheckedLayer call(layer, inputs);
  const size_t bytes = call.check_output(array(contents.y, DType::float32, job.hidden));
  if (bytes > workspace_.size()) workspace_ = std::vector<std::byte>(bytes);
  call.run({workspace_.data(), workspace_.size(), nullptr, job.threads});
}

void Worker::read_ahead(uint64_t served, int threads) {
  const std::lock_guard lock(mutex_);
  guess_ = mailbox_->guess;
  fetched_ = {};
  if (static_cast<size_t>(guess_.layer) >= layers_.size()) return;
  const Experts& experts = layers_[guess_.layer].experts;
  const std::span ids(guess_.experts, std::clamp(guess_.count, 0, Guess::capacity));
  const auto exists = [&](int32_t id) { return id >= 0 && id < experts.up.spec.experts; };
  if (ids.empty() || !std::ranges::all_of(ids, exists)) return;
  const auto has_request = [&] { return acquire(mailbox_->request) != served; };
  fetched_ = cpu::read_ahead(experts, ids, threads, has_request);
}

void Worker::finish(std::chrono::nanoseconds timeout) {
  const Clock::time_point deadline = Clock::now() + timeout;
  const auto is_idle = [&] {
    return (acquire(mailbox_->response) & ~failed_bit) == acquire(mailbox_->request);
  };
  wait_until([&] { return is_idle() || Clock::now() > deadline; });
  if (is_idle()) {
    if (acquire(mailbox_->failure) == 0) return;
    const std::lock_guard lock(mutex_);
    release(mailbox_->failure, 0);
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }
  fail<DeviceError>("the CPU's experts did not answer the GPU within ",
                    std::chrono::duration<double>(timeout).count(),
                    " s, as when the process is suspended or swapped out; call again");
}

void dismiss_idle_threads() {
  [[maybe_unused]] volatile int team = 0;  // The compiler would drop an empty region.
#pragma omp parallel num_threads(2)
  if (omp_get_thread_num() == 0) team = omp_get_num_threads();
}

}  // namespace turnout::offload
